//! Convolution with one filter for each channel, which is bound by memory.

use super::fused::{self, Deltas, Fused, Norm, Sums, knob};
use super::{Conv, ConvShape, Direction, Pass, Planner, Problem, sum_parts};
use crate::config::Activation;
use crate::opencl::{Grid, Source};
use crate::ops::batchnorm::Moments;
use crate::ops::{Arg, Plan, Slice, Target, Tensor, Tiling, Variant};
use crate::{args, kernel};

pub const VARIANT: Variant<Problem, Planner> = Variant {
    name: "depthwise",
    summary: "a filter per channel: weights in registers, and a tile of pixels from one window",
    runs_on: |_| Ok(()),
    tilings: |target, problem| {
        tilings(target, &problem.shape, problem.direction != Direction::Forward)
    },
    preferred: |_, _| true,
    plan,
};

pub const FUSED: Variant<fused::Problem, fused::Planner> = Variant {
    name: "depthwise/fused",
    summary: "the same, fused with the batch norms around it",
    runs_on: |_| Ok(()),
    tilings: |target, problem| tilings(target, &problem.shape, problem.after.is_some()),
    preferred: |_, _| knob("DW_FUSED", 1) == 1,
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

/// `band` is the most vectors that a group spans, and `groups` how many a compute unit gets.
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
    // Rows, columns, lanes and rows loaded ahead.
    let tiles: &[[usize; 4]] = match (backward, stride) {
        (false, 1) => {
            &[[5, 2, 4, 3], [10, 2, 4, 2], [5, 4, 2, 3], [10, 4, 2, 2], [5, 2, 2, 7], [4, 1, 4, 6]]
        }
        (false, _) => {
            &[[2, 2, 4, 3], [5, 2, 4, 2], [5, 2, 2, 4], [5, 1, 4, 4], [2, 2, 2, 5], [2, 1, 4, 5]]
        }
        (true, 1) => {
            &[[5, 2, 2, 2], [10, 2, 2, 2], [5, 4, 2, 1], [10, 4, 2, 1], [5, 2, 4, 1], [10, 2, 2, 3]]
        }
        (true, _) => {
            &[[4, 4, 2, 2], [10, 2, 2, 2], [4, 2, 4, 1], [10, 4, 2, 1], [2, 2, 4, 2], [10, 2, 4, 1]]
        }
    };
    let mut tiles = tiles.to_vec();
    tiles.rotate_left(knob("DW_TILE", 0));
    let whole = |side: usize| if backward { side.next_multiple_of(stride) } else { side };
    let tiling = |[rows, columns, lanes, ahead]: [usize; 4], items: usize, groups| {
        let band = items.min(knob("DW_BAND", 128) / lanes);
        let tile = [("ROWS", whole(rows)), ("COLUMNS", whole(columns)), ("AHEAD", ahead)];
        let launch = [("LANES", lanes), ("GROUP_SIZE", items), ("band", band), ("groups", groups)];
        Tiling(tile.into_iter().chain(launch).map(|(name, size)| (name.into(), size)).collect())
    };
    let on_gpu = |[rows, columns, lanes, ahead]: [usize; 4], groups| {
        let lanes = if size > 3 { 2 } else { lanes };
        let fitting = target.info().local_bytes / ((shape.taps() + 2) * lanes * size_of::<f32>());
        let items = 1 << fitting.clamp(1, target.group_size().min(128)).ilog2();
        tiling([rows, columns, lanes, ahead], items, groups)
    };
    if target.is_cpu() {
        let wide = target.info().vector_width >= 16 && padded.is_multiple_of(16);
        let lanes = if target.is_bf16() { 4 } else { 8 << usize::from(wide) };
        let on_cpu = |&[rows, columns, ..]: &[usize; 4]| tiling([rows, columns, lanes, 0], 1, 4);
        // The last lets tests on a CPU cover a GPU's kernel.
        return tiles[..3].iter().map(on_cpu).chain([on_gpu(tiles[0], 4)]).collect();
    }
    let groups = [knob("DW_GROUPS", 2), 3, 6];
    tiles.iter().flat_map(|&tile| groups.map(|groups| on_gpu(tile, groups))).collect()
}

fn plan(
    plan: &mut Plan,
    &Conv { shape, x, y, weights, pass }: &Conv,
    tiling: &Tiling,
) -> Option<Moments> {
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
    let (items, bands) = (tiling["GROUP_SIZE"], vectors.div_ceil(tiling["band"]));
    // The width of band that keeps the most items busy.
    let band = (bands..=4 * bands)
        .map(|bands| vectors.div_ceil(bands))
        .filter(|band| *band * tiling["LANES"] >= 32.min(to.padded) || items < 16);
    let band = band
        .min_by_key(|band| vectors.div_ceil(*band) * 4096 / (items / band))
        .unwrap_or(vectors.div_ceil(bands));
    let bands = vectors.div_ceil(band);
    let mut parts = (target.info().compute_units * tiling["groups"] / bands).max(1);
    if items == 1 {
        parts = parts.max(from.pixels().max(to.pixels()) * from.padded / CACHED);
    }
    let chunk = count.div_ceil(parts).next_multiple_of(items / band);
    let sizes = [from.height, from.width, to.height, to.width, to.channels, to.padded];
    let tiles = sizes.into_iter().chain([down, across, count, chunk, band]);
    let grid = Grid { groups: [bands, count.div_ceil(chunk), 1], items: [items, 1, 1] };
    (grid, Arg::Value(tiles.flat_map(|size| (size as u32).to_ne_bytes()).collect()))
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
    let moments = moments.then(|| Moments::new(plan, fused.z, grid.groups[1]));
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
        wants(Direction::WeightGradient).then(|| plan.floats(parts * deltas.gradient.len));
    let (mut args, sums) =
        fused.backward_args(plan, deltas, partials.unwrap_or(fused.unused()), parts);
    args.push(tiles);
    let bytes = plan.bytes_of(fused.x) + plan.bytes_of(fused.z);
    let launch = plan.launch(&source, "conv_depthwise_backward", grid, args);
    (launch.flops, launch.bytes) = (passes * fused.shape.flops(), passes * bytes);
    if let Some(partials) = partials {
        sum_parts(plan, partials, parts, deltas.gradient);
    }
    sums
}
