//! Brings images into a network's input, without a step ever waiting for an upload.
//!
//! Training images are decoded once and stay on the device if they all fit its budget. Otherwise
//! they travel with their mini-batches, from host memory as far as its budget goes and from their
//! files beyond that. The batches are the same either way.

mod packer;
mod pipe;
mod stage;
mod store;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use half::bf16;
use image::RgbImage;
use itertools::Itertools;

use crate::config::{Config, Shape};
use crate::data::draw::{self, Draw, Scene};
use crate::data::{Bounds, Encoded, Fit, Sample, Task, View};
use crate::ops::sample::{Picture, Tile};
use crate::ops::{Batch, Target, Truth};
use packer::{PACKET_BYTES, Packed, Packer, packet_images, slots};
use pipe::Pipe;
use store::{Shrink, Store};

pub use draw::{max_boxes, sizes};

/// The default budget for decoded images in host memory.
const HOST_MIB: usize = 2048;
/// The default budget on a device is its memory divided by this.
const DEVICE_PARTS: u64 = 4;
/// Validation images get the host's budget divided by this, on top of it.
const VALIDATION_PARTS: usize = 4;

fn host_budget(config: &Config) -> usize {
    config.data.cache_mib.unwrap_or(HOST_MIB).saturating_mul(1 << 20)
}

fn shrink(config: &Config, augmented: bool) -> Shrink {
    let net = &config.net;
    let nominal = Shape { width: net.width, height: net.height, channels: net.channels };
    let input = sizes(config).pop().filter(|_| augmented).unwrap_or(nominal);
    Shrink { input, fit: Fit::new(Task::of(config), net.letterbox), augmented }
}

/// The bytes that the training images take once decoded, largest first.
fn rooms(config: &Config, samples: &[Sample]) -> Vec<usize> {
    let shrink = shrink(config, config.augment.enabled);
    let room = |sample: &Sample| Tile::room(shrink.size([sample.width, sample.height]));
    samples.iter().map(room).sorted_unstable().rev().collect()
}

/// The most that a packet can take, if its scenes have up to `pieces` images and `boxes`. `rooms`
/// are those of the images that may travel in it, largest first.
fn slot_bytes(mini_batch: usize, pieces: usize, boxes: usize, rooms: &[usize]) -> usize {
    let earlier = if mini_batch < packet_images() { packet_images() } else { 0 };
    let images: usize = rooms.iter().take(earlier + mini_batch * pieces).sum();
    let scene = size_of::<Picture>() + boxes * size_of::<Truth>();
    // The eighth is for padding between mini-batches.
    PACKET_BYTES * 9 / 8 + images + (mini_batch + 1) * scene
}

/// The device memory that a [`Feeder`] needs at least.
pub fn staging_bytes(config: &Config, samples: &[Sample], mini_batch: usize) -> usize {
    let (pieces, boxes) = (draw::max_pieces(config), max_boxes(config, samples));
    let bytes = slot_bytes(mini_batch, pieces, boxes, &rooms(config, samples));
    slots(bytes) * bytes
}

/// One device's part of the training.
#[derive(Clone, Debug)]
pub struct Share {
    /// The first step to feed, counted from 1.
    pub first_step: u64,
    /// Where each of the device's mini-batches starts in a step's whole batch.
    pub firsts: Vec<usize>,
    /// The device memory that is free for images.
    pub spare_bytes: u64,
}

/// Feeds training batches without end.
pub struct Feeder {
    pipe: Pipe,
    /// The size of the images, and where they are kept.
    pub description: String,
}

impl Feeder {
    /// Returns at once, and decodes in the background.
    pub fn new(
        target: &Target,
        batch: &Batch,
        config: &Config,
        samples: &[Sample],
        share: Share,
    ) -> Result<Self> {
        ensure!(!samples.is_empty() && !share.firsts.is_empty(), "there are no images to train on");
        let (pieces, boxes) = (draw::max_pieces(config), max_boxes(config, samples));
        ensure!(boxes <= batch.max_boxes, "the batch has no room for the boxes");
        let (info, rooms) = (target.info(), rooms(config, samples));
        let total: usize = rooms.iter().sum();
        let stated = config.data.cache_mib.map(|mib| (mib as u64) << 20);
        let budget = stated.unwrap_or(info.global_bytes / DEVICE_PARTS);
        let limits = [budget, share.spare_bytes, info.max_buffer_bytes, Tile::REACH];
        let is_resident = limits.iter().all(|limit| total as u64 <= *limit);
        let (kept, travelling) =
            if is_resident { (0, Vec::new()) } else { (host_budget(config), rooms) };
        let slot_bytes = slot_bytes(batch.size, pieces, boxes, &travelling);
        let description = match (total.div_ceil(1 << 20), kept >> 20) {
            (mib, _) if is_resident => format!("{mib} MiB, decoded once and kept on the device"),
            (mib, _) if total <= kept => format!("{mib} MiB, decoded once and kept in host memory"),
            (mib, kept) => {
                format!("{mib} MiB, of which {kept} are kept and the rest decoded as needed")
            }
        };

        let paths = samples.iter().map(|sample| sample.image.clone()).collect();
        let store = Store::new(target, paths, shrink(config, config.augment.enabled), kept);
        let resident = is_resident.then_some(total);
        let (mut draw, config, size) = (Draw::new(config, samples), config.clone(), batch.size);
        let places = (share.first_step..).flat_map(move |step| {
            let shape = draw::size_at(&config, step);
            share.firsts.clone().into_iter().map(move |first| (step, shape, first))
        });
        let orders = places.map(move |(step, shape, first)| {
            (shape, (first..first + size).map(|index| draw.scene(step, index, shape)).collect())
        });
        let packer = Packer { target: target.clone(), size, store, resident, slot_bytes };
        Ok(Self { pipe: Pipe::new(packer, batch, orders)?, description })
    }

    /// Waits for the first mini-batch, and so for all the images if they stay on the device.
    pub fn wait(&mut self) -> Result<()> {
        self.pipe.wait()
    }

    /// Enqueues the launch that fills the batch with the next mini-batch, and gives its size.
    pub fn advance(&mut self) -> Result<Shape> {
        let packed = self.pipe.advance()?;
        packed.images.into_iter().try_for_each(|image| image.map(drop))?;
        Ok(packed.shape)
    }
}

/// An image in the input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Placed {
    /// In pixels, after EXIF rotation.
    pub width: u32,
    pub height: u32,
    /// In fractions of the input.
    pub frame: Bounds,
}

/// Feeds files in order, unaugmented and at the nominal size.
pub struct Images {
    pipe: Pipe,
    fit: Fit,
    batches: usize,
    done: usize,
}

impl Images {
    /// With `repeat`, the images stay decoded, and a new pass follows each.
    pub fn new(
        target: &Target,
        batch: &Batch,
        config: &Config,
        paths: Vec<PathBuf>,
        repeat: bool,
    ) -> Result<Self> {
        let shrink = shrink(config, false);
        let (count, size) = (paths.len(), batch.size);
        let batches = count.div_ceil(size);
        // Growing a slot stalls the first packets, so a long pass guesses from its first image.
        let first = (batches > 2).then(|| Encoded::with_file(&paths[0], |image| Ok(image.size())));
        let room = first.and_then(Result::ok).map(|first| Tile::room(shrink.size(first)));
        let slot_bytes =
            room.map_or(0, |room| slot_bytes(size, 1, 0, &vec![room; size + packet_images()]));
        let kept = if repeat { host_budget(config) / VALIDATION_PARTS } else { 0 };
        let store = Store::new(target, paths, shrink, kept);
        let firsts =
            (0..count).step_by(size).cycle().take(if repeat { usize::MAX } else { batches });
        let orders = firsts.map(move |first| {
            (shrink.input, (first..count).take(size).map(Scene::plain).collect())
        });
        let packer = Packer { target: target.clone(), size, store, resident: None, slot_bytes };
        Ok(Self { pipe: Pipe::new(packer, batch, orders)?, fit: shrink.fit, batches, done: 0 })
    }

    /// Enqueues the launch that fills the batch with the next files, or ends a pass with `None`.
    /// The places of files that fail, and those past the last file, are grey.
    pub fn advance(&mut self) -> Result<Option<Vec<Result<Placed>>>> {
        if self.done == self.batches {
            self.done = 0;
            return Ok(None);
        }
        self.done += 1;
        let Packed { shape, images, .. } = self.pipe.advance()?;
        let frame = |size| View::plain(self.fit, size, shape).frame_in(shape);
        let place = |size @ [width, height]: [u32; 2]| Placed { width, height, frame: frame(size) };
        Ok(Some(images.into_iter().map(|size| size.map(place)).collect()))
    }
}

/// The first `count` images of the input, with four values a pixel.
fn read_input(target: &Target, batch: &Batch, shape: Shape, count: usize) -> Result<Vec<f32>> {
    let (queue, values) = (target.device.queue(), count * shape.width * shape.height * 4);
    match target.is_bf16() {
        true => Ok(queue.read(&batch.images, 0, values)?.into_iter().map(bf16::to_f32).collect()),
        false => queue.read(&batch.images, 0, values),
    }
}

/// An image of the input, with its boxes.
pub type Fed = (RgbImage, Vec<Truth>);

/// Waits for the device, and gives up to `count` images of the batch with their boxes.
pub fn read_back(target: &Target, batch: &Batch, shape: Shape, count: usize) -> Result<Vec<Fed>> {
    let (queue, count) = (target.device.queue(), count.min(batch.size));
    let values = read_input(target, batch, shape, count)?;
    let boxes: Vec<Truth> = queue.read(&batch.boxes, 0, count * batch.max_boxes)?;
    let counts: Vec<u32> = queue.read(&batch.counts, 0, count)?;
    let picture = |(index, values): (usize, &[f32])| {
        let image = RgbImage::from_fn(shape.width as u32, shape.height as u32, |x, y| {
            let pixel = &values[4 * (y as usize * shape.width + x as usize)..];
            [0, 1, 2].map(|channel| (255.0 * pixel[channel % shape.channels] + 0.5) as u8).into()
        });
        (image, boxes[index * batch.max_boxes..][..counts[index] as usize].to_vec())
    };
    Ok(values.chunks(4 * shape.width * shape.height).enumerate().map(picture).collect())
}
