//! Tensor maps: the copy engine's descriptions of tensors, written on the device at binding.

use crate::opencl::Grid;
use crate::ops::conv::ConvShape;
use crate::ops::{Arg, Plan, Slice, Tensor};
use crate::{args, kernel};

pub const MAP_BYTES: usize = 128;

/// A bf16 tensor of four dimensions, innermost first, and the box that one copy moves.
pub struct Map {
    pub values: Slice,
    pub sizes: [usize; 4],
    /// Of the outer three dimensions, in values.
    pub strides: [usize; 3],
    pub tile: [usize; 4],
    /// The box takes every `step`-th value of the middle two dimensions.
    pub step: usize,
}

/// The argument for a tensor that a kernel reaches through a map.
pub fn indirect(tensor: Tensor) -> Arg {
    Arg::Indirect(Slice { len: tensor.pixels() * tensor.padded, ..tensor.span(2) })
}

impl Map {
    pub fn pixels(
        tensor: Tensor,
        channels: usize,
        [width, height, images]: [usize; 3],
        step: usize,
    ) -> Self {
        let row = tensor.width * tensor.stride;
        Self {
            values: tensor.span(2),
            sizes: [tensor.padded, tensor.width, tensor.height, tensor.batch],
            strides: [tensor.stride, row, tensor.height * row],
            tile: [channels, width, height, images],
            step,
        }
    }

    /// The box is some channels, filters and taps.
    pub fn weights(
        shape: &ConvShape,
        values: Slice,
        [channels, filters, taps]: [usize; 3],
    ) -> Self {
        let padded = shape.padded_channels;
        Self {
            values,
            sizes: [padded, shape.padded_filters(), shape.taps(), 1],
            strides: [shape.taps() * padded, padded, values.len],
            tile: [channels, filters, taps, 1],
            step: 1,
        }
    }

    /// Only every `period`-th column and row, starting at `first`.
    pub fn phase(mut self, first: [usize; 2], period: usize) -> Self {
        for (axis, first) in first.into_iter().enumerate() {
            let skipped = first * self.strides[axis];
            self.values = self.values.part(skipped, self.values.len - skipped);
            self.sizes[axis + 1] = (self.sizes[axis + 1] - first).div_ceil(period);
            self.strides[axis] *= period;
        }
        self
    }

    /// The maps, one after another. They hold addresses, so a kernel that uses them must also take
    /// their tensors as [`Arg::Indirect`], which keeps those alive and in place.
    pub fn write(plan: &mut Plan, maps: &[Self]) -> Slice {
        let written = plan.constant(&vec![0u8; maps.len() * MAP_BYTES]);
        Self::write_to(plan, maps, written);
        written
    }

    /// [`Self::write`] into part of a constant.
    pub fn write_to(plan: &mut Plan, maps: &[Self], written: Slice) {
        let vector = |sizes: [usize; 4]| Arg::value(sizes.map(|size| size as u32));
        for (index, map) in maps.iter().enumerate() {
            let (to, [a, b, c]) = (written.part(index * MAP_BYTES, MAP_BYTES), map.strides);
            let args = args![
                to,
                map.values,
                vector(map.sizes),
                vector([a, b, c, 0]),
                vector(map.tile),
                map.step
            ];
            let source = kernel!("ptx/hopper.cl", "conv/wgmma/map.cl");
            plan.launch(&source, "tensor_map", Grid::linear(1, 1), args).once = true;
        }
    }
}
