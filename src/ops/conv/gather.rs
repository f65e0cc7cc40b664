//! The matrices of a dense convolution: the pixels that a product gathers, and its weights' panels.

use bytemuck::{Pod, Zeroable};

use super::{Conv, ConvShape, Direction, Problem};
use crate::config::Shape;
use crate::ops::{Arg, Plan, Slice};
use crate::{args, kernel};

/// The left matrix of a product. `kernels/conv/gather.cl` explains the fields.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Gather {
    batch: u32,
    grid: [u32; 2],
    from_size: [u32; 2],
    from_first: [i32; 2],
    from_step: u32,
    tap_step: u32,
    taps: [u32; 2],
    from_channels: u32,
    from_padded: u32,
    to_size: [u32; 2],
    to_first: [u32; 2],
    to_step: u32,
    to_channels: u32,
    to_padded: u32,
}

impl Gather {
    /// From the input to the output.
    pub fn forward(shape: &ConvShape) -> Self {
        let (input, output) = (shape.input, shape.output());
        let grid = [output.height as u32, output.width as u32];
        Self {
            batch: shape.batch as u32,
            grid,
            from_size: [input.height as u32, input.width as u32],
            from_first: [-(shape.padding as i32); 2],
            from_step: shape.stride as u32,
            tap_step: shape.dilation as u32,
            taps: [shape.size as u32; 2],
            from_channels: input.channels as u32,
            from_padded: shape.padded_channels as u32,
            to_size: grid,
            to_first: [0; 2],
            to_step: 1,
            to_channels: shape.filters as u32,
            to_padded: shape.padded_filters() as u32,
        }
    }

    /// A plain matrix of `cells` rows and `depth` columns, times `width` columns, a multiple of 8.
    pub fn matrix(cells: usize, depth: usize, width: usize) -> Self {
        let input = Shape { width: cells, height: 1, channels: depth };
        Self::forward(&ConvShape::pointwise(1, input, depth, width))
    }

    /// The rows of the matrix.
    pub fn cells(&self) -> usize {
        self.batch as usize * self.grid[0] as usize * self.grid[1] as usize
    }

    /// The columns of the matrix.
    pub fn depth(&self) -> usize {
        (self.taps[0] * self.taps[1] * self.from_padded) as usize
    }

    /// The columns of the product.
    pub fn width(&self) -> usize {
        self.to_padded as usize
    }

    /// Whether cell `i` reads pixel `i` alone, and stands for pixel `i`.
    pub fn is_matrix(&self) -> bool {
        (self.taps, self.from_first, self.from_step, self.to_step) == ([1; 2], [0; 2], 1, 1)
            && self.grid == self.from_size
    }

    pub fn flops(&self) -> u64 {
        let depth = self.taps[0] * self.taps[1] * self.from_channels;
        2 * self.cells() as u64 * u64::from(depth) * u64::from(self.to_channels)
    }
}

impl From<Gather> for Arg {
    fn from(gather: Gather) -> Self {
        Self::value(gather)
    }
}

/// One dense product of a pass, and which of the convolution's taps it uses.
#[derive(Clone, Copy, Debug)]
pub struct Phase {
    pub gather: Gather,
    first_tap: usize,
    /// The steps through the convolution's taps, down and across.
    tap_steps: [i32; 2],
}

impl Phase {
    /// The products of a pass. An input gradient has one for each remainder of the input's row and
    /// column by the stride, as those decide which taps reach a pixel.
    pub fn all(Problem { direction, shape, .. }: &Problem) -> Vec<Self> {
        let (forward, size) = (Gather::forward(shape), shape.size as i32);
        if *direction != Direction::InputGradient {
            return vec![Self { gather: forward, first_tap: 0, tap_steps: [size, 1] }];
        }
        let ConvShape { stride, padding, dilation, .. } = *shape;
        let period = (1..stride).find(|n| (n * dilation).is_multiple_of(stride)).unwrap_or(stride);
        // Along one axis: the number of taps, the last of them, and the output that it reaches.
        let along = |first: u32| {
            let distance = |tap| (first as usize + padding) as i32 - (tap * dilation) as i32;
            let taps = (0..shape.size).filter(|&tap| distance(tap) % stride as i32 == 0);
            let last = taps.clone().next_back().unwrap_or(0);
            (taps.count() as u32, last, distance(last) / stride as i32)
        };
        let [rows, columns] = forward.from_size.map(|size| 0..size.min(stride as u32));
        let firsts = rows.flat_map(|row| columns.clone().map(move |column| [row, column]));
        let phase = |to_first: [u32; 2]| {
            let [down, across] = to_first.map(along);
            let gather = Gather {
                batch: forward.batch,
                grid: [0, 1].map(|i| (forward.from_size[i] - to_first[i]).div_ceil(stride as u32)),
                from_size: forward.to_size,
                from_first: [down.2, across.2],
                from_step: 1,
                tap_step: (period * dilation / stride) as u32,
                taps: [down.0, across.0],
                from_channels: forward.to_channels,
                from_padded: forward.to_padded,
                to_size: forward.from_size,
                to_first,
                to_step: stride as u32,
                to_channels: forward.from_channels,
                to_padded: forward.from_padded,
            };
            let back = -(period as i32);
            Self {
                gather,
                first_tap: down.1 * shape.size + across.1,
                tap_steps: [back * size, back],
            }
        };
        firsts.map(phase).collect()
    }

    /// Copies this phase's weights into `panels`.
    pub fn pack(&self, plan: &mut Plan, conv: &Conv, panels: Panels) -> Slice {
        let (Self { gather, first_tap, tap_steps: [down, across] }, packed) =
            (*self, plan.floats(panels.len()));
        let mut args = args![conv.weights, packed, gather, conv.is_forward(), conv.shape.taps()];
        args.extend(args![first_tap, down, across, panels.count, panels.depth, panels.width]);
        let source = kernel!("conv/gather.cl", "conv/pack.cl");
        plan.launch(&source, "conv_pack", plan.items(panels.len() / 16), args);
        packed
    }
}

/// The layout of a right matrix: `[count][depth][width]`, padded with zeros.
#[derive(Clone, Copy, Debug)]
pub struct Panels {
    pub count: usize,
    pub depth: usize,
    pub width: usize,
}

impl Panels {
    /// Panels of `width` columns, whose rows are a multiple of `step`. Both are multiples of four.
    pub fn new(gather: &Gather, width: usize, step: usize) -> Self {
        let depth = gather.depth().max(1).next_multiple_of(step);
        Self { count: gather.width().div_ceil(width), depth, width }
    }

    pub fn len(&self) -> usize {
        self.count * self.depth * self.width
    }

    /// Values from the panels of one plane to those of the next.
    pub fn plane_step(&self) -> usize {
        staggered(self.len())
    }
}

/// A step of at least `len` values that puts the same place of each plane in another cache set.
pub fn staggered(len: usize) -> usize {
    len.next_multiple_of(64) + 32
}
