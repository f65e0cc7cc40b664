//! Samples decoded images straight into a network's input.
//!
//! Its sources change from step to step, so it is launched by itself and not from a plan.

use std::collections::hash_map::{Entry, HashMap};

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable, bytes_of};

use super::{Batch, Target};
use crate::config::Shape;
use crate::data::Form;
use crate::kernel;
use crate::opencl::{Buffer, Grid, Kernel};

/// How part of a picture comes from an image. Mirrored in `sample.cl`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Tile {
    /// For the source's column and row: the factors of x and y, a constant, and its last value.
    map: [[f32; 4]; 2],
    fill: [f32; 4],
    colour: [f32; 4],
    image: [u32; 4],
}

impl Tile {
    /// Images start at multiples of this many bytes.
    pub const ALIGNMENT: usize = 16;
    /// The most bytes of images that one buffer can hold.
    pub const REACH: u64 = Self::ALIGNMENT as u64 * u32::MAX as u64;

    /// The bytes that an image takes in a buffer, with its padding.
    pub fn room([width, height]: [u32; 2]) -> usize {
        (3 * width as usize * height as usize + 1).next_multiple_of(Self::ALIGNMENT)
    }

    /// `map` takes a pixel `[x, y, 1]` of the input to one of the image at byte `start`. `colour`
    /// is the hue shift in turns and the factors of saturation and value. `fill` is in the image's
    /// own channels, from 0 to 255, and is grey by default.
    pub fn new(
        start: usize,
        Form { size, halvings }: Form,
        map: [[f64; 3]; 2],
        fill: Option<[f32; 3]>,
        colour: [f32; 3],
    ) -> Self {
        let row = |[x, y, constant]: [f64; 3], side| {
            [x, y, constant, f64::from(side - 1)].map(|v| v as f32)
        };
        let [hue, saturation, value] = colour;
        let fill = fill.unwrap_or(halvings.map_or([127.5; 3], |_| [127.5, 128.0, 128.0]));
        let planar = halvings.map_or(0, |[across, down]| 4 | down << 1 | across);
        Self {
            map: [row(map[0], size[0]), row(map[1], size[1])],
            fill: [fill[0], fill[1], fill[2], 0.0],
            colour: [
                6.0 * hue.rem_euclid(1.0),
                saturation,
                value,
                f32::from(colour != [0.0, 1.0, 1.0]),
            ],
            image: [(start / Self::ALIGNMENT) as u32, size[0], size[1], planar],
        }
    }

    /// Grey all over.
    pub fn blank() -> Self {
        Self { map: [[0.0, 0.0, -1.0, 0.0]; 2], fill: [127.5; 4], ..Self::default() }
    }
}

/// One image of a mini-batch. Mirrored in `sample.cl`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Picture {
    /// The first column and row of the second tiles.
    pub cut: [u32; 2],
    /// Where its [`super::Truth`]s start in the script, in 32-bit words.
    pub first_word: u32,
    pub count: u32,
    /// Top left, top right, bottom left and bottom right.
    pub tiles: [Tile; 4],
}

pub struct Sampler {
    target: Target,
    batch: Batch,
    kernels: HashMap<Shape, Kernel>,
}

impl Sampler {
    pub fn new(target: &Target, batch: &Batch, input: Shape) -> Result<Self> {
        let channels = input.channels;
        ensure!(
            matches!(channels, 1 | 3),
            "images have 1 or 3 channels, but net.channels is {channels}"
        );
        Ok(Self { target: target.clone(), batch: batch.clone(), kernels: HashMap::new() })
    }

    /// The source, the pixels that a work-item writes, and the work-items in a group.
    pub fn source(target: &Target, channels: usize) -> (crate::opencl::Source, usize, usize) {
        let (run, items) = if target.is_cpu() { (1024, 1) } else { (4, target.group_size()) };
        let source = kernel!("sample.cl").define("RUN", run).flag("GREY", channels == 1);
        (target.specialise(source), run, items)
    }

    fn bind(target: &Target, batch: &Batch, shape: Shape) -> Result<Kernel> {
        let fits = Batch::image_bytes(target, batch.size, shape) <= batch.images.bytes();
        ensure!(fits, "the input buffer has no room for images of {shape}");
        let (source, run, items) = Self::source(target, shape.channels);
        let groups = (shape.width * shape.height).div_ceil(run * items);
        let grid = Grid { groups: [groups, batch.size, 1], items: [items, 1, 1] };
        let mut kernel =
            Kernel::new(&target.device, &target.device.program(&source)?, "sample", grid)?;
        for (index, buffer) in (3..).zip([&batch.images, &batch.boxes, &batch.counts]) {
            kernel.set_buffer(index, buffer)?;
        }
        for (index, size) in (6..).zip([batch.max_boxes, shape.width, shape.height]) {
            kernel.set(index, bytes_of(&(size as u32)))?;
        }
        Ok(kernel)
    }

    /// Fills the batch from the [`Picture`]s at byte `first` of `script`, on the main queue.
    pub fn launch(
        &mut self,
        shape: Shape,
        script: &Buffer,
        first: usize,
        pixels: &Buffer,
    ) -> Result<()> {
        let kernel = match self.kernels.entry(shape) {
            Entry::Occupied(bound) => bound.into_mut(),
            Entry::Vacant(place) => place.insert(Self::bind(&self.target, &self.batch, shape)?),
        };
        kernel.set_buffer(0, script)?;
        kernel.set(1, bytes_of(&(first as u32)))?;
        kernel.set_buffer(2, pixels)?;
        self.target.device.queue().launch(kernel)
    }
}
