//! Winograd's F(4x4, 3x3): a quarter of the multiplications, as 36 products of any [`Multiplier`].
//!
//! Tiles are transformed into scratch memory a chunk at a time, which bounds that memory.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::gather::{Gather, Panels, staggered};
use super::multiplier::{self, Correlation, Multiplier, Operands, Output, Product};
use super::{Conv, ConvShape, Direction, Epilogue, Pass, Problem};
use crate::config::{Activation, Shape};
use crate::opencl::{Grid, Source};
use crate::ops::batchnorm::Moments;
use crate::ops::{Arg, Partials, Plan, Slice, Target, Tensor, Tiling, sum_parts};
use crate::{args, kernel};

/// The values of a transformed tile.
pub const PLANES: usize = 36;
/// The tiles that share a part of the batch-norm statistics.
pub const PART: usize = 4;
/// Each chunk passes over all the transformed weights, so none is cut smaller than this.
const LEAST_CHUNK: usize = 256;

/// Whether the problem is a dense 3x3 convolution that keeps its size, and its weights would fit.
pub fn applies(target: &Target, problem: &Problem) -> bool {
    let ConvShape { size, stride, padding, dilation, padded_channels, .. } = problem.shape;
    // With as much again for the padding of panels.
    let bytes = 2 * PLANES * padded_channels * problem.shape.padded_filters() * size_of::<f32>();
    multiplier::is_dense(problem)
        && (size, stride, padding, dilation) == (3, 1, 1, 1)
        && padded_channels >= 8
        && bytes as u64 <= target.info().max_buffer_bytes
}

/// What each plane multiplies, for this many tiles.
fn matrix(Problem { direction, shape, .. }: &Problem, tiles: usize) -> Gather {
    let (channels, filters) = (shape.padded_channels, shape.padded_filters());
    match direction {
        Direction::InputGradient => Gather::matrix(tiles, filters, channels),
        _ => Gather::matrix(tiles, channels, filters),
    }
}

/// The same for one of as few equal chunks as keep the planes near `scratch_mib`.
pub fn chunk_matrix(problem: &Problem, scratch_mib: usize) -> Gather {
    let (shape, tiles) = (problem.shape, tiles(&problem.shape));
    let tile_bytes = PLANES * (shape.padded_channels + shape.padded_filters()) * size_of::<f32>();
    let chunks = tiles.div_ceil(((scratch_mib << 20) / tile_bytes).max(LEAST_CHUNK));
    matrix(problem, tiles.div_ceil(chunks).next_multiple_of(LEAST_CHUNK / 2).min(tiles))
}

/// The 4x4 tiles that cover the whole batch.
pub fn tiles(shape: &ConvShape) -> usize {
    Sheets::new(shape).tiles(shape.batch)
}

/// How images are laid side by side. `kernels/conv/winograd_tiles.cl` explains it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct Sheets {
    size: [u32; 2],
    images: [u32; 2],
    tiles: [u32; 2],
}

impl Sheets {
    /// The layout with the fewest tiles, of those that fill whole sheets.
    fn new(shape: &ConvShape) -> Self {
        let size = [shape.input.height as u32, shape.input.width as u32];
        let layouts = (1..=8).flat_map(|down| (1..=8).map(move |across| [down, across]));
        let sheets =
            layouts.filter(|[down, across]| shape.batch.is_multiple_of((down * across) as usize));
        let tiles = |images: [u32; 2]| [0, 1].map(|i| (images[i] * (size[i] + 1) - 1).div_ceil(4));
        (sheets.map(|images| Self { size, images, tiles: tiles(images) }))
            .min_by_key(|sheets| sheets.tiles(shape.batch))
            .expect("one image a sheet always fits")
    }

    fn tiles(&self, batch: usize) -> usize {
        batch / (self.images[0] * self.images[1]) as usize
            * (self.tiles[0] * self.tiles[1]) as usize
    }
}

/// Scratch memory for a chunk of transformed tiles: `[PLANES][tiles][padded]`.
#[derive(Clone, Copy)]
struct Planes {
    values: Slice,
    padded: usize,
    step: usize,
}

impl Planes {
    fn new(plan: &mut Plan, tiles: usize, padded: usize) -> Self {
        let step = staggered(tiles * padded);
        Self { values: plan.floats(PLANES * step), padded, step }
    }

    /// The bytes that a transform moves: each tile's 16 pixels, and its planes.
    fn traffic(&self, chunk: &Range<usize>) -> u64 {
        ((16 + PLANES) * chunk.len() * self.padded * size_of::<f32>()) as u64
    }

    /// The first plane, as a row of pixels.
    fn tensor(&self, tiles: usize) -> Tensor {
        let shape = Shape { width: tiles, height: 1, channels: self.padded };
        Tensor::dense(self.values, 1, shape, self.padded)
    }
}

/// Adds to a multiplier's tiling the size of a chunk, and the transforms' vector width.
pub fn tiling(tiling: Tiling, scratch_mib: usize, lanes: usize) -> Tiling {
    tiling.with("scratch_mib", scratch_mib).with("lanes", lanes)
}

/// Plans a pass with a [`tiling`].
pub fn plan<M: Multiplier>(plan: &mut Plan, conv: &Conv, tiling: &Tiling) -> Option<Moments> {
    let (transforms, multiplier) =
        (Transforms::new(conv, tiling["lanes"]), M::new(&plan.target, tiling));
    let (tiles, matrix) =
        (transforms.matrix.cells(), chunk_matrix(&conv.problem(), tiling["scratch_mib"]));
    let chunks =
        (0..tiles).step_by(matrix.cells()).map(|first| first..tiles.min(first + matrix.cells()));
    let [left, right] =
        [matrix.depth(), matrix.width()].map(|padded| Planes::new(plan, matrix.cells(), padded));
    let operands = |count: usize| Operands {
        gather: Gather::matrix(count, left.padded, right.padded),
        from: left.tensor(count),
        to: right.tensor(count),
        planes: PLANES,
        from_plane: left.step,
        to_plane: right.step,
    };
    if let Pass::WeightGradient { gradient } = conv.pass {
        let parts = multiplier.parts(&matrix, PLANES);
        let sums = plan.floats(parts * PLANES * left.padded * right.padded);
        for chunk in chunks {
            transforms.spread(plan, "winograd_input", conv.x, left, &chunk);
            transforms.spread(plan, "winograd_delta", conv.y, right, &chunk);
            let correlation = Correlation { operands: operands(chunk.len()), out: sums, parts };
            plan.adding(chunk.start > 0, |plan| multiplier.correlate(plan, &correlation));
        }
        transforms.gradient(plan, sums, parts, gradient);
        return None;
    }
    let (from, to, epilogue) = conv.product();
    let packed = transforms.weights(plan, multiplier.panels(&matrix));
    let (output, moments) = transforms.output(plan, to, epilogue, packed);
    let run = if moments.is_some() { PART } else { 1 };
    let source = transforms.source.clone().activation(epilogue.activation);
    for chunk in chunks {
        transforms.spread(plan, "winograd_input", from, left, &chunk);
        let (operands, epilogue) = (operands(chunk.len()), Epilogue::default());
        multiplier.multiply(plan, &Product { operands, packed, epilogue });
        let args = [output.clone(), transforms.chunk_args(right, &chunk), args![run]].concat();
        let grid = plan.items(chunk.len().div_ceil(run) * to.padded / transforms.lanes);
        plan.launch(&source, "winograd_output", grid, args).bytes = right.traffic(&chunk);
    }
    moments
}

/// The launches of one pass, other than its products.
pub struct Transforms<'a> {
    conv: &'a Conv,
    source: Source,
    lanes: usize,
    pub sheets: Arg,
    /// What each plane multiplies.
    pub matrix: Gather,
}

impl<'a> Transforms<'a> {
    /// They take up to `lanes` channels at once.
    pub fn new(conv: &'a Conv, lanes: usize) -> Self {
        let matrix = matrix(&conv.problem(), tiles(&conv.shape));
        let lanes = lanes.min(1 << (matrix.depth() | matrix.width()).trailing_zeros());
        let source = kernel!("conv/lanes.cl", "conv/winograd_tiles.cl", "conv/winograd.cl");
        let source = source.define("LANES", lanes).activation(Activation::Linear);
        Self { conv, source, lanes, sheets: Arg::value(Sheets::new(&conv.shape)), matrix }
    }

    /// Transforms the weights into `panels` for each plane.
    pub fn weights(&self, plan: &mut Plan, panels: Panels) -> Slice {
        let (Panels { count, depth, width }, step) = (panels, panels.plane_step());
        let packed = plan.floats(PLANES * step);
        let forward = self.conv.is_forward();
        let (rows, columns) = (self.matrix.depth(), self.matrix.width());
        let args =
            args![self.conv.weights, packed, step, forward, rows, columns, count, depth, width];
        let grid = small_groups(plan, panels.len() / 8 / self.lanes);
        plan.launch(&self.source, "winograd_weights", grid, args);
        packed
    }

    /// The kernels' `OUTPUT`, and the moments of `y` if they are wanted.
    pub fn output(&self, plan: &mut Plan, y: Tensor, epilogue: Epilogue, unused: Slice) -> Output {
        let (args, moments) = epilogue.args(plan, y, self.matrix.cells().div_ceil(PART), unused);
        ([args![y], args, args![y.channels]].concat(), moments)
    }

    /// Turns `sums[parts][PLANES][filters][channels]` into the weight gradient.
    pub fn gradient(&self, plan: &mut Plan, sums: Slice, parts: usize, gradient: Slice) {
        let (filters, channels) = (self.matrix.width(), self.matrix.depth());
        // A small gradient has many parts, and too few items below for a GPU to add them quickly.
        if parts > 4 && !plan.target.is_cpu() {
            let total = plan.floats(sums.len / parts);
            plan.adding(false, |plan| sum_parts(plan, Partials { values: sums, parts }, total));
            return self.gradient(plan, total, 1, gradient);
        }
        let args = args![sums, gradient, parts, filters, channels, Arg::Clock];
        let grid = small_groups(plan, filters * channels / self.lanes);
        plan.launch(&self.source, "winograd_gradient", grid, args);
    }

    fn spread(
        &self,
        plan: &mut Plan,
        kernel: &'static str,
        x: Tensor,
        planes: Planes,
        chunk: &Range<usize>,
    ) {
        let grid = plan.items(chunk.len() * planes.padded / self.lanes);
        let args = [args![x], self.chunk_args(planes, chunk)];
        plan.launch(&self.source, kernel, grid, args.concat()).bytes = planes.traffic(chunk);
    }

    /// The kernels' `CHUNK`.
    fn chunk_args(&self, planes: Planes, chunk: &Range<usize>) -> Vec<Arg> {
        let Planes { values, padded, step } = planes;
        args![values, step, padded, self.sheets.clone(), chunk.start, chunk.len()]
    }
}

/// A row of `items` that reaches every compute unit even when they are few.
fn small_groups(plan: &Plan, items: usize) -> Grid {
    let size = plan.target.group_size().min(32);
    Grid::linear(items.div_ceil(size), size)
}
