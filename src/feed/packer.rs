//! The thread that runs ahead of the device: it packs mini-batches and uploads them.

use std::collections::VecDeque;
use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender};

use anyhow::{Result, ensure};
use bytemuck::cast_slice;
use rayon::prelude::*;

use super::store::{Facts, Shrink, Store, Ticket};
use crate::config::Shape;
use crate::data::View;
use crate::data::draw::{Piece, Scene};
use crate::opencl::{Buffer, Device, Event, Pinned, Queue};
use crate::ops::Truth;
use crate::ops::sample::{Picture, Tile};

/// A packet takes mini-batches until it has this many bytes, so that small ones share an upload.
pub const PACKET_BYTES: usize = 1 << 20;

/// The input size and scenes of a mini-batch.
pub type Order = (Shape, Vec<Scene>);

/// A packet's memory on the device, and when the last launch that reads it is over.
pub type Slot = (Buffer, Option<Event>);

/// A mini-batch in a packet.
pub struct Packed {
    pub shape: Shape,
    /// Where its pictures start, in bytes.
    pub first: usize,
    /// The size in its file of each image that travels with it, or why it is blank.
    pub images: Vec<Result<[u32; 2]>>,
}

/// Mini-batches that are on the device: their pictures, their boxes, and their images unless those
/// are in `cache`.
pub struct Packet {
    pub buffer: Buffer,
    pub cache: Option<Buffer>,
    pub batches: VecDeque<Packed>,
}

/// Where each image starts in a buffer.
type Places = HashMap<usize, (usize, Facts)>;

/// A packet before it is uploaded: runs of bytes, each at a multiple of 16.
#[derive(Default)]
struct Draft {
    parts: Vec<Part>,
    bytes: usize,
}

enum Part {
    Script(Vec<u8>),
    Image(Arc<Ticket>),
}

impl Part {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Script(bytes) => bytes,
            Self::Image(ticket) => ticket.wait().map_or(&[], |decoded| &decoded.pixels),
        }
    }

    /// As [`Tile::room`] for an image.
    fn room(&self) -> usize {
        (self.bytes().len() + 1).next_multiple_of(16)
    }
}

impl Draft {
    /// Says where the part starts.
    fn add(&mut self, part: Part) -> usize {
        let start = self.bytes;
        self.bytes += part.room();
        self.parts.push(part);
        start
    }
}

pub struct Packer {
    pub device: Device,
    pub batch_size: usize,
    pub shrink: Shrink,
    pub store: Store,
    /// The number and the bytes of the images, if all are to stay on the device.
    pub resident: Option<(usize, usize)>,
    pub stop: Arc<AtomicBool>,
}

struct Uploader {
    device: Device,
    queue: Queue,
    pinned: Pinned,
}

impl Uploader {
    /// Copies a draft to pinned memory, on all cores. They free its images too, which takes as long.
    fn stage(&mut self, draft: &mut Draft) -> Result<()> {
        if self.pinned.bytes() < draft.bytes {
            let roomy =
                (draft.bytes + draft.bytes / 4).min(self.device.info().max_buffer_bytes as usize);
            self.pinned = Pinned::new(&self.device, roomy.max(draft.bytes))?;
        }
        let mut rest: &mut [u8] = self.pinned.values()?;
        let places: Vec<_> =
            draft.parts.iter().map(|part| rest.split_off_mut(..part.room())).collect();
        let copy = |(place, part): (Option<&mut [u8]>, Part)| {
            place
                .into_iter()
                .for_each(|place| place[..part.bytes().len()].copy_from_slice(part.bytes()));
        };
        let at_least = (draft.parts.len() * PACKET_BYTES).div_ceil(draft.bytes.max(1));
        places.into_par_iter().zip(draft.parts.par_drain(..)).with_min_len(at_least).for_each(copy);
        Ok(())
    }

    fn upload(&mut self, to: &Buffer, start: usize, bytes: usize) -> Result<()> {
        Event::doze(&self.queue.upload(&mut self.pinned, to, start..start + bytes)?)
    }
}

impl Packer {
    /// Sends packets until the orders end or the receiver is gone.
    pub fn run(
        mut self,
        mut orders: impl Iterator<Item = Order>,
        slots: &Receiver<Slot>,
        packets: &Sender<Result<Packet>>,
    ) -> Result<()> {
        let (queue, pinned) = (self.device.new_queue(false)?, Pinned::new(&self.device, 0)?);
        let mut uploader = Uploader { device: self.device.clone(), queue, pinned };
        let loaded = self.resident.map(|(count, bytes)| self.preload(count, bytes, &mut uploader));
        let (cache, mut places) = loaded.transpose()?.unzip();
        let mut ahead = VecDeque::<(Order, Vec<(usize, Arc<Ticket>)>)>::new();
        // Decoding must not run dry while one mini-batch is staged and the next awaited.
        let depth =
            if cache.is_some() { 1 } else { 2 + self.store.window().div_ceil(self.batch_size) };
        // The first packets are short, so that the first step starts at once.
        let mut most = 1;
        while !self.stop.load(Ordering::Relaxed) {
            let (mut draft, mut batches) = (Draft::default(), VecDeque::new());
            let mut travelling = Places::new();
            while draft.bytes < PACKET_BYTES && batches.len() < most {
                for order in orders.by_ref().take(depth - ahead.len()) {
                    let pieces =
                        order.1.iter().flat_map(|scene| &scene.pieces).filter(|_| cache.is_none());
                    let tickets = pieces
                        .map(|piece| (piece.image, self.store.request(piece.image)))
                        .collect();
                    ahead.push_back((order, tickets));
                }
                let Some(((shape, scenes), tickets)) = ahead.pop_front() else { break };
                let places = places.as_mut().unwrap_or(&mut travelling);
                let mut add = |(image, ticket): (usize, Arc<Ticket>)| {
                    let facts = ticket.wait()?.facts;
                    if let Entry::Vacant(place) = places.entry(image) {
                        place.insert((draft.add(Part::Image(ticket)), facts));
                    }
                    Ok(facts.original)
                };
                let images = tickets.into_iter().map(&mut add).collect();
                let script = self.script(shape, &scenes, places, draft.bytes);
                batches.push_back(Packed { shape, first: draft.add(Part::Script(script)), images });
                ensure!(
                    u32::try_from(draft.bytes).is_ok(),
                    "a mini-batch's images take over 4 GiB; use a smaller one"
                );
            }
            if batches.is_empty() {
                break;
            }
            most = (2 * most).min(PACKET_BYTES);
            uploader.stage(&mut draft)?;
            let Ok((mut buffer, busy)) = slots.recv() else { break };
            busy.iter().try_for_each(Event::doze)?;
            if buffer.bytes() < draft.bytes {
                buffer = Buffer::new(&self.device, uploader.pinned.bytes())?;
            }
            uploader.upload(&buffer, 0, draft.bytes)?;
            _ = packets.send(Ok(Packet { buffer, cache: cache.clone(), batches }));
        }
        Ok(())
    }

    /// Decodes every image into one buffer on the device.
    fn preload(
        &mut self,
        count: usize,
        bytes: usize,
        uploader: &mut Uploader,
    ) -> Result<(Buffer, Places)> {
        const UPLOAD_BYTES: usize = 8 << 20;
        let (cache, mut places) = (Buffer::new(&self.device, bytes)?, Places::new());
        let (mut waiting, mut ahead) = (0..count, VecDeque::new());
        let (mut draft, mut start) = (Draft::default(), 0);
        for image in 0..count {
            ensure!(!self.stop.load(Ordering::Relaxed), "stopped");
            let more = waiting.by_ref().take(self.store.window() - ahead.len());
            ahead.extend(more.map(|image| self.store.request(image)));
            let Some(ticket) = ahead.pop_front() else { break };
            let facts = ticket.wait()?.facts;
            places.insert(image, (start + draft.add(Part::Image(ticket)), facts));
            let path = self.store.path(image).display();
            ensure!(
                start + draft.bytes <= bytes,
                "{path} or an image before it changed after the check"
            );
            if draft.bytes >= UPLOAD_BYTES || image + 1 == count {
                uploader.stage(&mut draft)?;
                uploader.upload(&cache, start, draft.bytes)?;
                start += std::mem::take(&mut draft).bytes;
            }
        }
        Ok((cache, places))
    }

    /// A mini-batch's pictures and then its boxes, for byte `start` of a packet.
    fn script(&self, shape: Shape, scenes: &[Scene], places: &Places, start: usize) -> Vec<u8> {
        let blank = Picture { cut: [u32::MAX; 2], tiles: [Tile::blank(); 4], ..Picture::default() };
        let (mut pictures, mut truths) = (vec![blank; self.batch_size], Vec::new());
        let boxes_start = start + size_of_val(&pictures[..]);
        for (picture, scene) in pictures.iter_mut().zip(scenes) {
            for (tile, &Piece { image, view, colour }) in
                picture.tiles.iter_mut().zip(&scene.pieces)
            {
                let Some(&(start, Facts { original, size, mean })) = places.get(&image) else {
                    continue;
                };
                let fill = if view.is_some() { mean } else { [127.5; 3] };
                let view = view.unwrap_or_else(|| View::plain(self.shrink.fit, original, shape));
                *tile = Tile::new(start, size, view.pixel_map(size), fill, colour);
            }
            picture.cut = scene.cut;
            picture.first_word = ((boxes_start + size_of_val(&truths[..])) / 4) as u32;
            picture.count = scene.objects.len() as u32;
            truths.extend(scene.objects.iter().map(|&(class, bounds)| Truth {
                x: bounds.x,
                y: bounds.y,
                w: bounds.w,
                h: bounds.h,
                class: class as u32,
            }));
        }
        [cast_slice(&pictures), cast_slice::<_, u8>(&truths)].concat()
    }
}
