//! The threads that run ahead of the device: they pack mini-batches and upload them.

use std::collections::VecDeque;
use std::iter::zip;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};

use anyhow::{Result, anyhow, ensure};
use bytemuck::cast_slice;
use itertools::Itertools;

use super::stage::{Places, Stage};
use super::store::{Facts, Store};
use crate::config::Shape;
use crate::data::draw::{Piece, Scene};
use crate::data::{Bounds, Fit, View};
use crate::opencl::{Buffer, Event};
use crate::ops::sample::{Picture, Sampler, Tile};
use crate::ops::{Target, Truth};
use crate::{progress, threads};

/// A packet takes mini-batches until their scenes have this many bytes, so that small ones share
/// an upload, or until [`packet_images`] images travel in it.
pub const PACKET_BYTES: usize = 1 << 20;

/// Enough images to keep every core decoding.
pub fn packet_images() -> usize {
    2 * rayon::current_num_threads()
}

/// The packets under way, which bounds how far the packer runs ahead. While one goes up, the next
/// is decoded. A third keeps the cores busy when a thread wakes late, which matters only beside
/// packets that are decoded in milliseconds.
pub fn slots(slot_bytes: usize) -> usize {
    if slot_bytes <= 128 << 20 { 3 } else { 2 }
}

/// The input size and scenes of a mini-batch.
pub type Order = (Shape, Vec<Scene>);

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
    /// Takes the event after which `buffer` is free. Dropping it unused ends the packet's lane.
    pub release: Sender<Event>,
}

/// A packet's place in line.
pub type Promise = Receiver<Result<Packet>>;

/// The images that stay on the device.
type Cache = (Buffer, Places);

/// The orders not yet taken.
struct Line<'a> {
    orders: &'a mut (dyn Iterator<Item = Order> + Send),
    promises: Sender<Promise>,
    /// The most orders for the next packet. It starts low, so that the first step starts at once.
    most: usize,
}

pub struct Packer {
    pub target: Target,
    /// The images in a mini-batch.
    pub size: usize,
    pub store: Store,
    /// The bytes of all the images, if they are to stay on the device.
    pub resident: Option<usize>,
    /// The bytes to set aside for a packet. A larger one gets more when it comes.
    pub slot_bytes: usize,
}

impl Packer {
    /// One for each packet under way.
    pub fn buffers(&self) -> Result<Vec<Buffer>> {
        let bytes = self.slot_bytes.min(self.target.info().max_buffer_bytes as usize);
        (0..slots(bytes)).map(|_| Buffer::new(&self.target.device, bytes)).collect()
    }

    /// Packs in one lane for each of `buffers`, until the orders end or no one wants the packets.
    pub fn run(
        &self,
        mut orders: impl Iterator<Item = Order> + Send,
        promises: Sender<Promise>,
        buffers: Vec<Buffer>,
        stop: &AtomicBool,
    ) -> Result<()> {
        let (sampler, ..) = Sampler::source(&self.target, self.store.shrink.input.channels);
        self.target.device.program(&sampler)?;
        let cache = self.resident.map(|bytes| self.preload(bytes, stop)).transpose()?;
        let line = Mutex::new(Line { orders: &mut orders, promises, most: 1 });
        let lanes = threads::each(buffers, |buffer| self.lane(&line, cache.as_ref(), buffer));
        lanes.into_iter().collect()
    }

    /// Decodes every image into one buffer on the device, which they fill.
    fn preload(&self, bytes: usize, stop: &AtomicBool) -> Result<Cache> {
        let device = &self.target.device;
        let (cache, all) = (Buffer::new(device, bytes)?, Vec::from_iter(0..self.store.paths.len()));
        let chunks = all.chunks(packet_images().max(PACKET_BYTES / bytes.div_ceil(all.len())));
        let (chunks, filled) = (Mutex::new(chunks), Mutex::new(0));
        let bar = progress::bar("decoding images", all.len());
        let next = || chunks.lock().ok()?.next();
        let lane = || {
            let (mut stage, mut places) = (Stage::new(device, 0)?, Places::new());
            while let Some(images) = next() {
                ensure!(!stop.load(Ordering::Relaxed), "stopped");
                let staged = stage.add_images(&self.store, images)?;
                // OpenCL lets one queue at a time write to a buffer.
                let mut filled = filled.lock().expect("no thread panics with this lock");
                let start = *filled;
                *filled += stage.used;
                for (image, place) in staged {
                    let (within, facts) = place?;
                    places.insert(image, Ok((start + within, facts)));
                }
                ensure!(*filled <= bytes, "an image changed size after it was checked");
                stage.upload(&cache, start)?;
                bar.inc(images.len() as u64);
            }
            Ok(places)
        };
        // One lane's images are decoded while the other's go up.
        let (one, other) = threads::beside(lane, lane);
        Ok((cache, one?.into_iter().chain(other?).collect()))
    }

    /// The next packet's orders, and where to send it.
    fn take(&self, line: &mut Line) -> Option<(Vec<Order>, Sender<Result<Packet>>)> {
        let (mut orders, mut bytes, mut images) = (Vec::new(), 0, 0);
        while bytes < PACKET_BYTES && images < packet_images() && orders.len() < line.most {
            let Some((shape, scenes)) = line.orders.next() else { break };
            bytes += self.size * size_of::<Picture>();
            for scene in &scenes {
                bytes += scene.objects.len() * size_of::<Truth>();
                images += if self.resident.is_some() { 0 } else { scene.pieces.len() };
            }
            orders.push((shape, scenes));
        }
        line.most = line.most.saturating_mul(2);
        let (sender, promise) = channel();
        (!orders.is_empty() && line.promises.send(promise).is_ok()).then_some((orders, sender))
    }

    /// Stages a packet while the device still reads this lane's last one from `buffer`.
    fn lane(&self, line: &Mutex<Line>, cache: Option<&Cache>, mut buffer: Buffer) -> Result<()> {
        let mut stage = Stage::new(&self.target.device, buffer.bytes())?;
        let take = || self.take(&mut *line.lock().ok()?);
        let mut last: Option<Receiver<Event>> = None;
        let mut pack = |orders: Vec<Order>| {
            let batches = self.stage(&mut stage, &orders, cache)?.into();
            let (release, released) = channel();
            if let Some(last) = last.replace(released) {
                last.recv()?.doze()?;
            }
            if buffer.bytes() < stage.used {
                buffer = Buffer::new(&self.target.device, stage.capacity())?;
            }
            stage.upload(&buffer, 0)?;
            let cache = cache.map(|(cache, _)| cache.clone());
            Ok(Packet { buffer: buffer.clone(), cache, batches, release })
        };
        while let Some((orders, sender)) = take() {
            let packet = pack(orders);
            let failed = packet.is_err();
            if sender.send(packet).is_err() || failed {
                break;
            }
        }
        Ok(())
    }

    fn stage(
        &self,
        stage: &mut Stage,
        orders: &[Order],
        cache: Option<&Cache>,
    ) -> Result<Vec<Packed>> {
        let travellers = |scenes: &[Scene]| -> Vec<usize> {
            let scenes = scenes.iter().take_while(|_| cache.is_none());
            scenes.flat_map(|scene| &scene.pieces).map(|piece| piece.image).collect()
        };
        let images = orders.iter().flat_map(|(_, scenes)| travellers(scenes)).sorted().dedup();
        let places = match cache {
            Some((_, places)) => places,
            None => &stage.add_images(&self.store, &Vec::from_iter(images))?,
        };
        let size = |image: usize| match &places[&image] {
            Ok((_, facts)) => Ok(facts.original),
            Err(error) => Err(anyhow!("{error:#}")),
        };
        let pack = |(shape, scenes): &Order| {
            let first = stage.add(&self.script(*shape, scenes, places, stage.used))?;
            let fits = u32::try_from(stage.used).is_ok();
            ensure!(fits, "a mini-batch's images take over 4 GiB; use a smaller one");
            let images = travellers(scenes).into_iter().map(size).collect();
            Ok(Packed { shape: *shape, first, images })
        };
        orders.iter().map(pack).collect()
    }

    /// A mini-batch's pictures and then its boxes, for byte `start` of a packet.
    fn script(&self, shape: Shape, scenes: &[Scene], places: &Places, start: usize) -> Vec<u8> {
        let blank = Picture { cut: [u32::MAX; 2], tiles: [Tile::blank(); 4], ..Picture::default() };
        let (mut pictures, mut truths) = (vec![blank; self.size], Vec::new());
        let boxes_start = start + size_of_val(&pictures[..]);
        let fit = self.store.shrink.fit;
        for (picture, scene) in pictures.iter_mut().zip(scenes) {
            for (tile, &Piece { image, view, colour }) in zip(&mut picture.tiles, &scene.pieces) {
                let Some(&Ok((start, Facts { original, form, mean }))) = places.get(&image) else {
                    continue;
                };
                // A letterbox is grey in inference, and a network must have seen that.
                let fill = view.filter(|_| fit != Fit::Letterbox).map(|_| mean);
                let view = view.unwrap_or_else(|| View::plain(fit, original, shape));
                *tile = Tile::new(start, form, view.pixel_map(form.size), fill, colour);
            }
            picture.cut = scene.cut;
            picture.first_word = ((boxes_start + size_of_val(&truths[..])) / 4) as u32;
            picture.count = scene.objects.len() as u32;
            for &(class, Bounds { x, y, w, h }) in &scene.objects {
                truths.push(Truth { x, y, w, h, class: class as u32 });
            }
        }
        [cast_slice(&pictures), cast_slice::<_, u8>(&truths)].concat()
    }
}
