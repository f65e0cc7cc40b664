//! The geometry of a convolution.

use std::fmt::Display;

use crate::config::Shape;
use crate::fields;
use crate::ops::{Arg, padded};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConvShape {
    pub batch: usize,
    pub input: Shape,
    /// The input's channels with their padding: a multiple of 8, or 4 for an image.
    pub padded_channels: usize,
    pub filters: usize,
    pub size: usize,
    pub stride: usize,
    /// Zeros on each side, in pixels.
    pub padding: usize,
    pub dilation: usize,
    pub groups: usize,
}

impl ConvShape {
    /// A dense 1x1 convolution.
    pub fn pointwise(batch: usize, input: Shape, padded_channels: usize, filters: usize) -> Self {
        let (size, stride, padding, dilation, groups) = (1, 1, 0, 1, 1);
        Self { batch, input, padded_channels, filters, size, stride, padding, dilation, groups }
    }

    pub fn output(&self) -> Shape {
        let reach = (self.size - 1) * self.dilation + 1;
        let along = |input| (input + 2 * self.padding - reach) / self.stride + 1;
        Shape {
            width: along(self.input.width),
            height: along(self.input.height),
            channels: self.filters,
        }
    }

    pub fn output_pixels(&self) -> usize {
        self.batch * self.output().height * self.output().width
    }

    pub fn padded_filters(&self) -> usize {
        padded(self.filters)
    }

    pub fn taps(&self) -> usize {
        self.size * self.size
    }

    pub fn weights_len(&self) -> usize {
        let channels =
            if self.groups == 1 { self.padded_channels } else { self.input.channels / self.groups };
        self.padded_filters() * self.taps() * channels
    }

    /// Where a weight lies on the device. `channel` counts within the filter's group.
    ///
    /// With one group: `[padded filters][taps][padded channels]`.
    /// With more: `[taps][channels of a group][padded filters]`.
    pub fn weight_place(&self, filter: usize, tap: usize, channel: usize) -> usize {
        if self.groups == 1 {
            (filter * self.taps() + tap) * self.padded_channels + channel
        } else {
            (tap * (self.input.channels / self.groups) + channel) * self.padded_filters() + filter
        }
    }

    /// Of any one pass.
    pub fn flops(&self) -> u64 {
        let per_pixel = self.filters * self.taps() * (self.input.channels / self.groups);
        2 * self.output_pixels() as u64 * per_pixel as u64
    }
}

/// The `Geometry` of `kernels/conv/geometry.cl`.
impl From<ConvShape> for Arg {
    fn from(shape: ConvShape) -> Self {
        let (input, output) = (shape.input, shape.output());
        fields![
            fields![shape.batch, input.height, input.width, input.channels, shape.padded_channels],
            fields![output.height, output.width, shape.filters, shape.padded_filters()],
            fields![shape.size, shape.stride, shape.padding, shape.dilation, shape.groups],
        ]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    Forward,
    InputGradient,
    WeightGradient,
}

/// What a choice of kernel depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub direction: Direction,
    pub shape: ConvShape,
    /// Whether this is part of an inference so light that launches bound it. It then has a bias.
    pub light: bool,
}

impl Display for Problem {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let direction = match self.direction {
            Direction::Forward if self.light => "light inference",
            Direction::Forward => "forward",
            Direction::InputGradient => "input gradient",
            Direction::WeightGradient => "weight gradient",
        };
        write!(f, "{direction} {}", self.shape)
    }
}

impl Display for ConvShape {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { batch, input, filters, size, stride, padding, dilation, groups, .. } = *self;
        write!(f, "{batch}x{input} to {filters}, {size}x{size}/{stride}")?;
        let usual =
            [("padding", padding, size / 2), ("dilation", dilation, 1), ("groups", groups, 1)];
        let mut unusual = usual.into_iter().filter(|(_, value, usual)| value != usual);
        unusual.try_for_each(|(name, value, _)| write!(f, " {name} {value}"))
    }
}
