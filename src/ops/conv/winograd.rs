//! Winograd's F(4x4, 3x3): a quarter of the multiplications, as 36 products of any [`Multiplier`].
//!
//! Tiles are transformed into scratch memory a chunk at a time, which bounds that memory.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::gather::{self, Epilogue, Gather, Job, Multiplier, Operands, Panels, Update};
use super::{Conv, ConvShape, Direction, Pass, Problem};
use crate::config::Activation;
use crate::opencl::Source;
use crate::ops::batchnorm::Moments;
use crate::ops::{Arg, Plan, Slice, Target, Tensor, Tiling};
use crate::{args, kernel};

/// The values of a transformed tile.
pub const PLANES: usize = 36;
/// The tiles that share a part of the batch-norm statistics.
const RUN: usize = 4;
/// Each chunk passes over all the transformed weights, so none is cut smaller than this.
const LEAST_CHUNK: usize = 256;

/// Whether the problem is a dense 3x3 convolution that keeps its size, and its weights would fit.
pub fn applies(target: &Target, problem: &Problem) -> bool {
    let ConvShape { size, stride, padding, dilation, padded_channels, .. } = problem.shape;
    // With as much again for the padding of panels.
    let bytes = 2 * PLANES * padded_channels * problem.shape.padded_filters() * size_of::<f32>();
    gather::is_dense(problem)
        && (size, stride, padding, dilation) == (3, 1, 1, 1)
        && padded_channels >= 8
        && bytes as u64 <= target.info().max_buffer_bytes
}

/// The matrix that each plane multiplies, for as many tiles as `scratch_mib` holds.
pub fn chunk_matrix(Problem { direction, shape }: &Problem, scratch_mib: usize) -> Gather {
    let (channels, filters, tiles) = (shape.padded_channels, shape.padded_filters(), tiles(shape));
    let room = (scratch_mib << 20) / (PLANES * (channels + filters) * size_of::<f32>());
    let chunks = tiles.div_ceil(room.max(LEAST_CHUNK));
    let chunk = tiles.div_ceil(chunks).next_multiple_of(LEAST_CHUNK / 2).min(tiles);
    match direction {
        Direction::InputGradient => Gather::matrix(chunk, filters, channels),
        _ => Gather::matrix(chunk, channels, filters),
    }
}

/// The 4x4 tiles that cover the whole batch.
pub fn tiles(shape: &ConvShape) -> usize {
    Sheets::new(shape).tiles(shape.batch)
}

/// How images are laid side by side. `kernels/conv/winograd.cl` explains it.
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
        let step = gather::staggered(tiles * padded);
        Self { values: plan.floats(PLANES * step), padded, step }
    }

    /// The first plane, as a row of pixels.
    fn tensor(&self, tiles: usize) -> Tensor {
        let (Slice { buffer, offset, .. }, padded) = (self.values, self.padded);
        Tensor {
            buffer,
            offset,
            stride: padded,
            batch: 1,
            height: 1,
            width: tiles,
            channels: padded,
            padded,
        }
    }
}

struct Winograd<'a, M> {
    conv: &'a Conv,
    multiplier: M,
    source: Source,
    lanes: usize,
    sheets: Sheets,
    /// The product of one plane of a full chunk.
    matrix: Gather,
}

/// Adds to a multiplier's tiling the size of a chunk, and the channels that a transform takes at once.
pub fn tiling(mut tiling: Tiling, scratch_mib: usize, lanes: usize) -> Tiling {
    tiling.0.extend([("scratch_mib".into(), scratch_mib), ("lanes".into(), lanes)]);
    tiling
}

/// Plans a pass with a [`tiling`].
pub fn plan<M: Multiplier>(plan: &mut Plan, conv: &Conv, tiling: &Tiling) -> Option<Moments> {
    let matrix = chunk_matrix(&conv.problem(), tiling["scratch_mib"]);
    let lanes = tiling["lanes"].min(1 << (matrix.depth() | matrix.width()).trailing_zeros());
    let source = kernel!("conv/lanes.cl", "conv/winograd.cl").define("LANES", lanes);
    let (multiplier, sheets) = (M::new(&plan.target, tiling), Sheets::new(&conv.shape));
    let source = source.activation(Activation::Linear);
    let winograd = Winograd { conv, multiplier, source, lanes, sheets, matrix };
    match Job::from(conv) {
        Job::Product { from, to, epilogue } => winograd.product(plan, from, to, epilogue),
        Job::Correlation { gradient } => {
            winograd.correlation(plan, gradient);
            None
        }
    }
}

impl<M: Multiplier> Winograd<'_, M> {
    fn product(
        &self,
        plan: &mut Plan,
        from: Tensor,
        to: Tensor,
        epilogue: Epilogue,
    ) -> Option<Moments> {
        let packed = self.transform_weights(plan);
        let [left, result] = self.scratch(plan);
        let moments = epilogue.moments(plan, self.tiles().div_ceil(RUN), to.padded);
        let run = if moments.is_some() { RUN } else { 1 };
        let source = self.source.clone().activation(epilogue.activation);
        for tiles in self.chunks() {
            self.transform(plan, "winograd_input", from, left, &tiles);
            let operands = self.operands(left, result, tiles.len());
            self.multiplier.multiply(plan, &operands, packed, Epilogue::NONE);
            let args = [
                self.args(to, result, &tiles),
                epilogue.args(moments, packed),
                args![to.channels, run],
            ];
            let grid = plan.items(tiles.len().div_ceil(run) * to.padded / self.lanes);
            plan.launch(&source, "winograd_output", grid, args.concat()).bytes =
                traffic(result, &tiles);
        }
        moments
    }

    fn correlation(&self, plan: &mut Plan, gradient: Slice) {
        let (filters, channels) = (self.matrix.width(), self.matrix.depth());
        let parts = self.multiplier.parts(&self.matrix, PLANES);
        let sums = plan.floats(parts * PLANES * filters * channels);
        let [patches, deltas] = self.scratch(plan);
        for tiles in self.chunks() {
            self.transform(plan, "winograd_input", self.conv.x, patches, &tiles);
            self.transform(plan, "winograd_delta", self.conv.y, deltas, &tiles);
            let update = if tiles.start == 0 { Update::Overwrite } else { Update::Add };
            let operands = self.operands(patches, deltas, tiles.len());
            self.multiplier.correlate(plan, &operands, sums, parts, update);
        }
        let args = args![sums, gradient, parts, filters, channels, Arg::Clock];
        plan.launch(
            &self.source,
            "winograd_gradient",
            plan.items(filters * channels / self.lanes),
            args,
        );
    }

    fn transform_weights(&self, plan: &mut Plan) -> Slice {
        let panels = self.multiplier.panels(&self.matrix);
        let (Panels { count, depth, width }, step) = (panels, panels.plane_step());
        let (packed, forward) =
            (plan.floats(PLANES * step), matches!(self.conv.pass, Pass::Forward { .. }));
        let (rows, columns) = (self.matrix.depth(), self.matrix.width());
        let args =
            args![self.conv.weights, packed, step, forward, rows, columns, count, depth, width];
        plan.launch(
            &self.source,
            "winograd_weights",
            plan.items(panels.len() / 8 / self.lanes),
            args,
        );
        packed
    }

    fn transform(
        &self,
        plan: &mut Plan,
        kernel: &'static str,
        tensor: Tensor,
        planes: Planes,
        tiles: &Range<usize>,
    ) {
        let grid = plan.items(tiles.len() * planes.padded / self.lanes);
        plan.launch(&self.source, kernel, grid, self.args(tensor, planes, tiles)).bytes =
            traffic(planes, tiles);
    }

    /// A tensor, and the kernels' `PLANES`.
    fn args(&self, tensor: Tensor, planes: Planes, tiles: &Range<usize>) -> Vec<Arg> {
        let Planes { values, padded, step } = planes;
        args![tensor, values, step, Arg::value(self.sheets), tiles.start, tiles.len(), padded]
    }

    fn operands(&self, from: Planes, to: Planes, tiles: usize) -> Operands {
        Operands {
            gather: Gather::matrix(tiles, from.padded, to.padded),
            from: from.tensor(tiles),
            to: to.tensor(tiles),
            planes: PLANES,
            from_plane: from.step,
            to_plane: to.step,
        }
    }

    fn scratch(&self, plan: &mut Plan) -> [Planes; 2] {
        [self.matrix.depth(), self.matrix.width()]
            .map(|padded| Planes::new(plan, self.matrix.cells(), padded))
    }

    fn tiles(&self) -> usize {
        self.sheets.tiles(self.conv.shape.batch)
    }

    fn chunks(&self) -> impl Iterator<Item = Range<usize>> {
        let (tiles, chunk) = (self.tiles(), self.matrix.cells());
        (0..tiles).step_by(chunk).map(move |first| first..tiles.min(first + chunk))
    }
}

/// The bytes that a transform moves: each tile's 16 pixels, and its planes.
fn traffic(planes: Planes, tiles: &Range<usize>) -> u64 {
    ((16 + PLANES) * tiles.len() * planes.padded * size_of::<f32>()) as u64
}
