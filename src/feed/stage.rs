//! Pinned memory that images are decoded into, and that goes up on a queue of its own.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::Result;
use rayon::prelude::*;

use super::store::{Decoded, Facts, Store};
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
    pub fn new(device: &Device) -> Result<Self> {
        let (queue, pinned) = (device.new_queue(false)?, Pinned::new(device, 0)?);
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

    /// Appends `bytes`, padded to `room`, and says where they start.
    pub fn add(&mut self, bytes: &[u8], room: usize) -> Result<usize> {
        self.reserve(room)?;
        self.pinned.values()?[self.used..][..bytes.len()].copy_from_slice(bytes);
        self.used += room;
        Ok(self.used - room)
    }

    /// Appends distinct images, in any order. The core that decodes one copies it here at once,
    /// while it is in that core's cache.
    pub fn add_images(&mut self, store: &Store, images: &[usize]) -> Result<Places> {
        let free = Mutex::new((self.used, &mut self.pinned.values::<u8>()?[self.used..]));
        let claim = |room: usize| {
            let (used, rest) = &mut *free.lock().expect("no thread panics with this lock");
            let place = rest.split_off_mut(..room)?;
            *used += room;
            Some((*used - room, place))
        };
        // Sizes are not known beforehand, so what does not fit is set aside.
        let copy = |Decoded { facts, pixels }: &Decoded| match claim(Tile::room(facts.size)) {
            Some((start, place)) => {
                place[..pixels.len()].copy_from_slice(pixels);
                (*facts, Ok(start))
            }
            None => (*facts, Err(pixels.clone())),
        };
        let copied: Vec<_> =
            images.par_iter().with_max_len(1).map(|&image| store.with(image, copy)).collect();
        let rooms = |fitted: bool| -> usize {
            let copies = copied.iter().flatten().filter(|(_, start)| start.is_ok() == fitted);
            copies.map(|(facts, _)| Tile::room(facts.size)).sum()
        };
        self.used += rooms(true);
        self.reserve(rooms(false))?;
        let mut settle = |(facts, start): (Facts, Result<usize, Vec<u8>>)| {
            Ok((start.or_else(|pixels| self.add(&pixels, Tile::room(facts.size)))?, facts))
        };
        Ok(images
            .iter()
            .zip(copied)
            .map(|(&image, copy)| (image, copy.and_then(&mut settle)))
            .collect())
    }

    /// Moves the contents, of which there are some, to byte `start` of `to`, and waits for that.
    pub fn upload(&mut self, to: &Buffer, start: usize) -> Result<()> {
        let range = start..start + std::mem::take(&mut self.used);
        self.queue.upload(&mut self.pinned, to, range)?.doze()
    }
}
