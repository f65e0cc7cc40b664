//! Convolution with one filter for each channel, which is bound by memory.

use super::fused::{self, Deltas, Fused, Norm};
use super::{Conv, ConvShape, Direction, Pass, Planner, Problem, sum_parts};
use crate::config::Activation;
use crate::opencl::{Grid, Source};
use crate::ops::batchnorm::{Moments, Sums};
use crate::ops::{Arg, Partials, Plan, Slice, Target, Tensor, Tiling, Variant};
use crate::{args, kernel};

pub const VARIANT: Variant<Problem, Planner> = Variant {
    name: "depthwise",
    runs_on: |_| Ok(()),
    tilings: |target, problem| {
        tilings(target, &problem.shape, problem.direction != Direction::Forward)
    },
    preferred: |_, _| true,
    plan,
};

pub const FUSED: Variant<fused::Problem, fused::Planner> = Variant {
    name: "depthwise/fused",
    runs_on: |_| Ok(()),
    tilings: |target, problem| tilings(target, &problem.shape, problem.after.is_some()),
    // A CPU runs out of registers and is faster with the passes apart; a GPU runs out past 5x5.
    preferred: |target, problem| {
        problem.shape.size <= 5 && (!target.is_cpu() || target.kernels.portable)
    },
    plan: fused::Planner {
        forward: |plan, fused, tiling| {
            forward(plan, fused, tiling, (None, Activation::Linear), true)
                .expect("it was asked for")
        },
        backward: |plan, fused, deltas, tiling| backward(plan, fused, deltas, tiling, None),
    },
};

/// The kernels unroll their window and keep a filter in registers, which limits the geometry.
const MAX_SIZE: usize = 7;
const MAX_REACH: usize = 12;
const MAX_STRIDE: usize = 4;
/// The values that a CPU's part should read: its groups revisit them, a vector at a time.
const CACHED: usize = 32 << 10;

/// Under this many values for each compute unit, large tiles would leave a GPU idle.
const SMALL: usize = 2048;
/// The most channels that a GPU's group spans, and the fewest that fill a cache line.
const WIDEST_BAND: usize = 128;
const NARROWEST_BAND: usize = 32;

/// `groups` is how many a compute unit gets.
fn tilings(target: &Target, shape: &ConvShape, backward: bool) -> Vec<Tiling> {
    let ConvShape { groups, size, stride, dilation, padding, .. } = *shape;
    let padded = shape.padded_filters();
    if groups == 1
        || (shape.input.channels, shape.filters, shape.padded_channels) != (groups, groups, padded)
        || size > MAX_SIZE
        || ((size - 1) * dilation).max(padding) > MAX_REACH
        || stride > MAX_STRIDE
    {
        return Vec::new();
    }
    let to = if backward { shape.input } else { shape.output() };
    let tiling = |[rows, columns, lanes, ahead, groups]: [usize; 5], items: usize| {
        let whole = |side: usize| side.next_multiple_of(if backward { stride } else { 1 });
        // Equal tiles leave the last with the fewest idle rows.
        let rows = whole(to.height.div_ceil(to.height.div_ceil(rows)));
        let names = ["ROWS", "COLUMNS", "AHEAD", "LANES", "GROUP_SIZE", "groups"];
        Tiling::named(names, [rows, whole(columns), ahead, lanes, items, groups])
    };
    let on_gpu = |tile @ [_, _, lanes, ..]: [usize; 5]| {
        let fitting = target.info().local_bytes / ((shape.taps() + 2) * lanes * size_of::<f32>());
        tiling(tile, 1 << fitting.clamp(1, target.group_size().min(128)).ilog2())
    };
    // Rows, columns, lanes, rows loaded ahead, and groups. The first won on an H200 in bf16, the
    // second takes fewer registers, and the third spreads a small tensor over more items.
    let mut tiles = match (backward, size <= 3, stride) {
        (false, true, 1) => [[5, 4, 2, 3, 6], [5, 2, 2, 3, 6], [2, 2, 2, 4, 6]],
        (false, true, _) => [[2, 2, 4, 3, 6], [2, 2, 2, 3, 6], [2, 1, 2, 5, 6]],
        (true, true, 1) => [[10, 2, 2, 2, 6], [5, 2, 2, 1, 6], [2, 2, 2, 2, 6]],
        (true, true, _) => [[4, 4, 2, 2, 6], [4, 2, 2, 1, 6], [2, 2, 2, 2, 6]],
        (_, false, _) => [[5, 2, 2, 2, 2], [4, 2, 2, 1, 4], [2, 2, 2, 1, 4]],
    };
    let mut all = Vec::new();
    if target.is_cpu() {
        let wide = target.info().vector_width >= 16 && padded.is_multiple_of(16);
        let lanes = if target.is_bf16() { 4 } else { 8 << usize::from(wide) };
        let [rows, columns, ..] = tiles[1];
        let tiles = [[rows, columns], [rows, 2 * columns], [2, 2]];
        all.extend(tiles.map(|[rows, columns]| tiling([rows, columns, lanes, 0, 4], 1)));
    }
    let values = shape.batch * to.height * to.width * padded;
    if values < SMALL * target.info().compute_units {
        tiles.rotate_right(1);
    } else if !target.is_bf16() {
        tiles.rotate_left(1);
    }
    let fewer_groups =
        |[rows, columns, lanes, ahead, _]: [usize; 5]| [rows, columns, lanes, ahead, 2];
    // A CPU gets one too, so that its tests cover a GPU's kernel.
    let tiles = tiles.into_iter().chain(tiles.map(fewer_groups));
    all.extend(tiles.map(on_gpu).take(if target.is_cpu() { 1 } else { usize::MAX }));
    all
}

fn plan(plan: &mut Plan, conv: &Conv, tiling: &Tiling) -> Option<Moments> {
    let Conv { shape, x, y, weights, pass } = *conv;
    let fused = Fused { shape, x, x_norm: None, weights, z: y };
    let unused = fused.unused();
    let (direction, accumulate, gradient) = match pass {
        Pass::Forward { bias, activation, moments } => {
            return forward(plan, &fused, tiling, (bias, activation), moments);
        }
        Pass::InputGradient { accumulate, .. } => (Direction::InputGradient, accumulate, unused),
        Pass::WeightGradient { gradient } => (Direction::WeightGradient, false, gradient),
    };
    let norm = Norm { statistics: unused, activation: Activation::Linear };
    let deltas = Deltas { dy: y, norm, coefficients: unused, dx: x, accumulate, gradient };
    backward(plan, &fused, &deltas, tiling, Some(direction));
    None
}

/// The launch over the tiles of `to`, whose windows lie in `from`, and the kernels' `Tiles`.
fn tiles(target: &Target, from: Tensor, to: Tensor, tiling: &Tiling) -> (Grid, Arg) {
    let (down, across) = (to.height.div_ceil(tiling["ROWS"]), to.width.div_ceil(tiling["COLUMNS"]));
    let (count, vectors) = (to.batch * down * across, to.padded / tiling["LANES"]);
    let (items, lanes) = (tiling["GROUP_SIZE"], tiling["LANES"]);
    // The vectors that a group spans: whichever number keeps the most items busy.
    let widest = vectors.min(WIDEST_BAND / lanes).min(items);
    let turns = |band: &usize| vectors.div_ceil(*band) * items * items / (items / band);
    let band = (widest.min(NARROWEST_BAND / lanes)..=widest).rev().min_by_key(turns).unwrap_or(1);
    let bands = vectors.div_ceil(band);
    let mut parts = (target.info().compute_units * tiling["groups"] / bands).max(1);
    if items == 1 {
        parts = parts.max(from.pixels().max(to.pixels()) * from.padded / CACHED);
    }
    let chunk = count.div_ceil(parts).next_multiple_of(items / band);
    let sizes = [from.height, from.width, to.height, to.width, to.channels, to.padded];
    let tiles = sizes.into_iter().chain([down, across, count, chunk, band]);
    let grid = Grid { groups: [bands, count.div_ceil(chunk), 1], items: [items, 1, 1] };
    (grid, Arg::joined(tiles))
}

fn define(source: Source, fused: &Fused, tiling: &Tiling, activation: Activation) -> Source {
    (fused.define(source, activation).tiling(tiling))
        .define("SIZE", fused.shape.size)
        .define("STRIDE", fused.shape.stride)
        .define("DILATION", fused.shape.dilation)
        .define("PADDING", fused.shape.padding)
}

fn forward(
    plan: &mut Plan,
    fused: &Fused,
    tiling: &Tiling,
    (bias, activation): (Option<Slice>, Activation),
    moments: bool,
) -> Option<Moments> {
    let source = kernel!(
        "conv/lanes.cl",
        "conv/fused.cl",
        "conv/depthwise/tiles.cl",
        "conv/depthwise/forward.cl"
    );
    let source = define(source, fused, tiling, activation).flag("MOMENTS", moments);
    let ((grid, tiles), unused) = (tiles(&plan.target, fused.x, fused.z, tiling), fused.unused());
    let moments = moments.then(|| Moments::new(plan, grid.groups[1], 3 * fused.z.padded));
    let values = moments.map_or(unused, |moments| moments.values);
    let args =
        [fused.args(), args![bias.unwrap_or(unused), bias.is_some(), fused.z, values, tiles]];
    plan.launch(&source, "conv_depthwise", grid, args.concat()).flops = fused.shape.flops();
    moments
}

/// With `only`, the plain pass for that gradient.
fn backward(
    plan: &mut Plan,
    fused: &Fused,
    deltas: &Deltas,
    tiling: &Tiling,
    only: Option<Direction>,
) -> Option<Sums> {
    let wants = |direction| only.is_none_or(|only| only == direction);
    let source = kernel!(
        "conv/lanes.cl",
        "conv/fused.cl",
        "conv/depthwise/tiles.cl",
        "conv/depthwise/backward.cl"
    );
    let source = (define(source, fused, tiling, deltas.norm.activation))
        .flag("DX", wants(Direction::InputGradient))
        .flag("DW", wants(Direction::WeightGradient))
        .flag("Z_NORM", only.is_none());
    let (grid, tiles) = tiles(&plan.target, fused.z, fused.x, tiling);
    let (parts, passes) = (grid.groups[1], only.map_or(2, |_| 1));
    let partials =
        wants(Direction::WeightGradient).then(|| Partials::new(plan, parts, deltas.gradient.len));
    let (mut args, sums) =
        fused.backward_args(plan, deltas, partials.map_or(fused.unused(), |it| it.values), parts);
    args.push(tiles);
    let bytes = plan.bytes_of(fused.x) + plan.bytes_of(fused.z);
    let launch = plan.launch(&source, "conv_depthwise_backward", grid, args);
    (launch.flops, launch.bytes) = (passes * fused.shape.flops(), passes * bytes);
    if let Some(partials) = partials {
        sum_parts(plan, partials, deltas.gradient);
    }
    sums
}
