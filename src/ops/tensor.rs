//! Handles to parts of a plan's buffers.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};

use super::{Plan, Target};
use crate::config::Shape;
use crate::opencl::Buffer;

/// A channel count with its zero padding.
pub fn padded(channels: usize) -> usize {
    channels.next_multiple_of(8)
}

/// The padded channel count of an image.
pub fn padded_input(channels: usize) -> usize {
    if channels <= 4 { 4 } else { padded(channels) }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub(super) usize);

/// Consecutive elements: `SLICE(type, name)` in a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice {
    pub buffer: BufferId,
    pub offset: usize,
    pub len: usize,
    pub element_bytes: usize,
}

impl Slice {
    #[must_use]
    pub fn part(self, start: usize, len: usize) -> Self {
        assert!(start + len <= self.len);
        Self { offset: self.offset + start, len, ..self }
    }
}

/// `f32` results for each of several parts of a tensor's pixels, one part after another.
#[derive(Clone, Copy, Debug)]
pub struct Partials {
    pub values: Slice,
    pub parts: usize,
}

impl Partials {
    /// Scratch memory with `len` values for each part.
    pub fn new(plan: &mut Plan, parts: usize, len: usize) -> Self {
        Self { values: plan.floats(parts * len), parts }
    }
}

/// Channels-last activations in the plan's precision: `TENSOR(name)` in a kernel.
/// `common.cl` states the layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub buffer: BufferId,
    pub offset: usize,
    /// Values from one pixel to the next.
    pub stride: usize,
    pub batch: usize,
    pub height: usize,
    pub width: usize,
    pub channels: usize,
    /// `channels` with the zero padding.
    pub padded: usize,
}

impl Tensor {
    /// Pixels of `padded` values, with no gaps.
    pub fn dense(
        Slice { buffer, offset, .. }: Slice,
        batch: usize,
        shape: Shape,
        padded: usize,
    ) -> Self {
        let Shape { width, height, channels } = shape;
        Self { buffer, offset, stride: padded, batch, height, width, channels, padded }
    }

    pub fn shape(&self) -> Shape {
        Shape { width: self.width, height: self.height, channels: self.channels }
    }

    pub fn pixels(&self) -> usize {
        self.batch * self.height * self.width
    }

    /// Some of the channels. `first` is a multiple of 8, and so is `channels` unless they are the last.
    #[must_use]
    pub fn view(self, first: usize, channels: usize) -> Self {
        assert!(Self::is_view(first, channels, self.channels));
        let padded = padded(channels).min(self.padded);
        Self { offset: self.offset + first, channels, padded, ..self }
    }

    /// Whether these channels, out of `total`, can be a view.
    pub fn is_view(first: usize, channels: usize, total: usize) -> bool {
        first.is_multiple_of(8) && (channels.is_multiple_of(8) || first + channels == total)
    }

    /// Each image of a dense tensor as one pixel, whose channels include the padding.
    #[must_use]
    pub fn flattened(self) -> Self {
        assert_eq!(self.stride, self.padded);
        let channels = self.height * self.width * self.padded;
        Self { stride: channels, height: 1, width: 1, channels, padded: channels, ..self }
    }

    /// The values from the first to the last, given the size of one.
    pub fn span(&self, element_bytes: usize) -> Slice {
        let len = (self.pixels() - 1) * self.stride + self.padded;
        Slice { buffer: self.buffer, offset: self.offset, len, element_bytes }
    }

    /// For each value in NCHW order, its place in [`Self::span`].
    pub(super) fn places(self) -> impl Iterator<Item = usize> {
        let area = self.height * self.width;
        (0..self.batch * self.channels * area).map(move |at| {
            let (image, channel) = (at / area / self.channels, at / area % self.channels);
            (image * area + at % area) * self.stride + channel
        })
    }
}

/// A labelled box, as centre and size in fractions of the input. A classifier's image has one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Truth {
    pub x: f32,
    pub y: f32,
    pub w: f32,
    pub h: f32,
    pub class: u32,
}

/// The labels of a mini-batch.
#[derive(Clone, Copy, Debug)]
pub struct Truths {
    /// `[images][max_boxes]` of [`Truth`].
    pub boxes: Slice,
    /// One `u32` per image.
    pub counts: Slice,
    pub max_boxes: usize,
}

/// The buffers through which a mini-batch enters a network.
#[derive(Clone)]
pub struct Batch {
    pub size: usize,
    pub max_boxes: usize,
    pub images: Buffer,
    pub boxes: Buffer,
    pub counts: Buffer,
}

impl Batch {
    /// Room for `size` images of up to the shape `largest`.
    pub fn new(target: &Target, size: usize, largest: Shape, max_boxes: usize) -> Result<Self> {
        let device = &target.device;
        Ok(Self {
            size,
            max_boxes,
            images: Buffer::zeroed(device, Self::image_bytes(target, size, largest))?,
            boxes: Buffer::zeroed(device, size * max_boxes * size_of::<Truth>())?,
            counts: Buffer::zeroed(device, size * size_of::<u32>())?,
        })
    }

    pub(super) fn image_bytes(target: &Target, size: usize, shape: Shape) -> usize {
        size * shape.height * shape.width * padded_input(shape.channels) * target.precision.bytes()
    }

    /// The images as a dense tensor of this shape.
    pub fn images(&self, plan: &mut Plan, shape: Shape) -> Tensor {
        let values = plan.external(&self.images, plan.target.precision.bytes());
        Tensor::dense(values, self.size, shape, padded_input(shape.channels))
    }

    pub fn truths(&self, plan: &mut Plan) -> Truths {
        Truths {
            boxes: plan.external(&self.boxes, size_of::<Truth>()),
            counts: plan.external(&self.counts, size_of::<u32>()),
            max_boxes: self.max_boxes,
        }
    }
}
