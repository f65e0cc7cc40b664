//! Tensor maps: the copy engine's descriptions of tensors, written on the device at binding.

use crate::opencl::Grid;
use crate::ops::conv::ConvShape;
use crate::ops::{Arg, Plan, Slice, Tensor};
use crate::{args, kernel};

pub const MAP_BYTES: usize = 128;

/// A bf16 tensor of four dimensions, innermost first, and the box that one copy moves.
pub struct Map {
    values: Slice,
    sizes: [usize; 4],
    /// Of the outer three dimensions, in values.
    strides: [usize; 3],
    tile: [usize; 4],
    /// The box takes every `step`-th value of the middle two dimensions.
    step: usize,
}

/// The argument for a tensor that a kernel reaches through a map.
pub fn indirect(tensor: Tensor) -> Arg {
    Arg::Indirect(Slice { len: tensor.pixels() * tensor.padded, ..tensor.span(2) })
}

impl Map {
    /// The box is some channels of a block's width, height and images.
    pub fn pixels(tensor: Tensor, channels: usize, block: [usize; 3], step: usize) -> Self {
        let row = tensor.width * tensor.stride;
        Self {
            values: tensor.span(2),
            sizes: [tensor.padded, tensor.width, tensor.height, tensor.batch],
            strides: [tensor.stride, row, tensor.height * row],
            tile: [channels, block[0], block[1], block[2]],
            step,
        }
    }

    /// The box is some channels, filters and taps.
    pub fn weights(shape: &ConvShape, values: Slice, tile: [usize; 3]) -> Self {
        let padded = shape.padded_channels / shape.groups;
        Self {
            values,
            sizes: [padded, shape.padded_filters(), shape.taps(), 1],
            strides: [shape.taps() * padded, padded, values.len],
            tile: [tile[0], tile[1], tile[2], 1],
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

    /// The maps as a kernel's `Maps` argument. They hold addresses, so the kernel must also take
    /// their tensors as [`Arg::Indirect`], which keeps those alive and in place.
    pub fn argument(plan: &mut Plan, maps: &[Self]) -> Arg {
        let written = plan.constant(&vec![0u8; maps.len() * MAP_BYTES]);
        Self::write_to(plan, maps, written);
        Arg::Contents(written)
    }

    /// Writes the maps into a constant, one after another.
    pub fn write_to(plan: &mut Plan, maps: &[Self], written: Slice) {
        for (index, map) in maps.iter().enumerate() {
            let Self { values, sizes, strides: [a, b, c], tile, step } = *map;
            let [sizes, strides, tile] = [sizes, [a, b, c, 0], tile].map(Arg::joined);
            let to = written.part(index * MAP_BYTES, MAP_BYTES);
            let args = args![to, values, sizes, strides, tile, step];
            let source = kernel!("ptx/hopper.cl", "conv/wgmma/map.cl");
            plan.launch(&source, "tensor_map", Grid::linear(1, 1), args).once = true;
        }
    }
}
