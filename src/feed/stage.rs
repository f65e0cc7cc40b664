//! Pinned memory that images are decoded into, and that goes up on a queue of its own.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::Result;

use super::store::{Facts, Store};
use crate::opencl::{Buffer, Device, Pinned, Queue};
use crate::ops::sample::Tile;

/// The byte at which each image starts, or why it is missing.
pub type Places = HashMap<usize, Result<(usize, Facts)>>;

pub struct Stage {
    device: Device,
    queue: Queue,
    pinned: Pinned,
    /// The bytes filled since the last upload.
    pub used: usize,
}

impl Stage {
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        let (queue, pinned) = (device.new_queue(false)?, Pinned::new(device, bytes)?);
        Ok(Self { device: device.clone(), queue, pinned, used: 0 })
    }

    pub fn capacity(&self) -> usize {
        self.pinned.bytes()
    }

    fn reserve(&mut self, more: usize) -> Result<()> {
        let (used, needed) = (self.used, self.used + more);
        if self.capacity() < needed {
            let roomy = (needed + needed / 4).min(self.device.info().max_buffer_bytes as usize);
            let mut larger = Pinned::new(&self.device, roomy.max(needed))?;
            larger.values::<u8>()?[..used].copy_from_slice(&self.pinned.values()?[..used]);
            self.pinned = larger;
        }
        Ok(())
    }

    /// Appends `bytes`, and says where they start, which is a multiple of [`Tile::ALIGNMENT`].
    pub fn add(&mut self, bytes: &[u8]) -> Result<usize> {
        let room = bytes.len().next_multiple_of(Tile::ALIGNMENT);
        self.reserve(room)?;
        self.pinned.values()?[self.used..][..bytes.len()].copy_from_slice(bytes);
        self.used += room;
        Ok(self.used - room)
    }

    /// Appends distinct images in any order, decoded straight into place by all cores.
    pub fn add_images(&mut self, store: &Store, images: &[usize]) -> Result<Places> {
        let free = Mutex::new((self.used, &mut self.pinned.values::<u8>()?[self.used..]));
        let fetch = |image: usize| {
            // Sizes are not known beforehand, so what does not fit is set aside.
            let (mut start, mut aside) = (0, Vec::new());
            let facts = store.fetch(image, |size| {
                let (room, aside) = (Tile::room(size), &mut aside);
                let (used, rest) = &mut *free.lock().expect("no thread panics with this lock");
                let Some(place) = rest.split_off_mut(..room) else {
                    *aside = vec![0; room];
                    return aside;
                };
                start = std::mem::replace(used, *used + room);
                place
            });
            facts.map(|facts| (facts, start, aside))
        };
        // A job for each image, so that the cores take all stages' images in order of asking. With
        // parallel iterators, a core that waits for one stage takes on the whole of the next.
        let mut fetched = Vec::from_iter(images.iter().map(|_| None));
        rayon::in_place_scope(|cores| {
            for (&image, fetched) in images.iter().zip(&mut fetched) {
                cores.spawn(move |_| *fetched = Some(fetch(image)));
            }
        });
        self.used = free.into_inner().expect("no thread panics with this lock").0;
        self.reserve(fetched.iter().flatten().flatten().map(|(.., aside)| aside.len()).sum())?;
        let mut settle = |(facts, start, aside): (Facts, usize, Vec<u8>)| {
            Ok((if aside.is_empty() { start } else { self.add(&aside)? }, facts))
        };
        let places = fetched.into_iter().flatten().map(|fetched| fetched.and_then(&mut settle));
        Ok(images.iter().copied().zip(places).collect())
    }

    /// Moves the contents, of which there are some, to byte `start` of `to`, and waits for that.
    pub fn upload(&mut self, to: &Buffer, start: usize) -> Result<()> {
        let range = start..start + std::mem::take(&mut self.used);
        self.queue.upload(&mut self.pinned, to, range)?.doze()
    }
}
