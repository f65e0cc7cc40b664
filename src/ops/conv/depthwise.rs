//! Convolution with one filter for each channel, which is bound by memory.

use super::gather::Job;
use super::{Conv, ConvShape, Direction, Planner, Problem, sum_parts};
use crate::config::Activation;
use crate::opencl::Grid;
use crate::ops::batchnorm::Moments;
use crate::ops::{Arg, Plan, Target, Tiling, Variant};
use crate::{args, kernel};

pub const VARIANT: Variant<Problem, Planner> = Variant {
    name: "depthwise",
    summary: "a filter per channel: weights in registers, and a tile of pixels from one window",
    runs_on: |_| Ok(()),
    tilings,
    preferred: |_, _| true,
    plan,
};

/// The most weights that a GPU's item holds in registers.
const WEIGHTS: usize = 100;
/// The kernel unrolls its window, so a filter's reach and the stride have limits.
const MAX_REACH: usize = 25;
const MAX_STRIDE: usize = 4;
/// The values that a CPU's part should read: its groups revisit them, a vector at a time.
const CACHED: usize = 32 << 10;

/// `band` is the most vectors that a group spans, and `groups` how many a compute unit gets.
fn tilings(target: &Target, &Problem { direction, shape, .. }: &Problem) -> Vec<Tiling> {
    let ConvShape { groups, size, stride, dilation, padding, .. } = shape;
    let padded = shape.padded_filters();
    if groups == 1
        || (shape.input.channels, shape.filters, shape.padded_channels) != (groups, groups, padded)
        || 2 * shape.taps() > WEIGHTS
        || ((size - 1) * dilation).max(padding) >= MAX_REACH
        || stride > MAX_STRIDE
    {
        return Vec::new();
    }
    let tiles: &[[usize; 2]] = match (direction, stride) {
        (_, 1) => &[[4, 2], [5, 2], [4, 1], [2, 2], [8, 1]],
        (Direction::InputGradient, _) => &[[4, 2], [2, 2], [4, 4], [8, 2]],
        _ => &[[2, 2], [4, 1], [2, 1], [5, 1]],
    };
    let whole = |side: usize| match direction {
        Direction::InputGradient => side.next_multiple_of(stride),
        _ => side,
    };
    let tiling = |[rows, columns]: [usize; 2], lanes, items, band, groups| {
        let tile = [("ROWS", whole(rows)), ("COLUMNS", whole(columns)), ("LANES", lanes)];
        let launch = [("GROUP_SIZE", items), ("band", band), ("groups", groups)];
        Tiling(tile.into_iter().chain(launch).map(|(name, size)| (name.into(), size)).collect())
    };
    let lanes = if 4 * shape.taps() <= WEIGHTS / 2 { 4 } else { 2 };
    let fitting = target.info().local_bytes / (shape.taps().max(3) * lanes * size_of::<f32>());
    let items = 1 << fitting.clamp(1, target.group_size().min(128)).ilog2();
    let mut all = Vec::new();
    if target.is_cpu() {
        let wide = target.info().vector_width >= 16 && padded.is_multiple_of(16);
        let lanes = if target.is_bf16() { 4 } else { 8 << usize::from(wide) };
        all.extend(tiles.iter().map(|&tile| tiling(tile, lanes, 1, 1, 4)));
    }
    // A CPU gets one of these too, so that its tests cover a GPU's kernel.
    let launches = [(32, 4), (32, 3), (32, 2), (32, 8), (8, 4), (64, 4)];
    let grouped = tiles.iter().flat_map(|&tile| {
        launches.map(|(band, groups)| tiling(tile, lanes, items, items.min(band), groups))
    });
    all.extend(grouped.take(if target.is_cpu() { 1 } else { usize::MAX }));
    all
}

fn plan(plan: &mut Plan, conv: &Conv, tiling: &Tiling) -> Option<Moments> {
    let (Problem { direction, shape, .. }, items) = (conv.problem(), tiling["GROUP_SIZE"]);
    let is_transposed = direction == Direction::InputGradient;
    let (from, to) = if is_transposed { (conv.y, conv.x) } else { (conv.x, conv.y) };
    let (down, across) = (to.height.div_ceil(tiling["ROWS"]), to.width.div_ceil(tiling["COLUMNS"]));
    let (count, vectors) = (to.batch * down * across, to.padded / tiling["LANES"]);
    let bands = vectors.div_ceil(tiling["band"]);
    let band = vectors.div_ceil(bands);
    let mut parts = (plan.target.info().compute_units * tiling["groups"] / bands).max(1);
    if items == 1 {
        parts = parts.max(from.pixels() * from.padded / CACHED);
    }
    let chunk = count.div_ceil(parts).next_multiple_of(items / band);
    let parts = count.div_ceil(chunk);
    let grid = Grid { groups: [bands, parts, 1], items: [items, 1, 1] };
    // The kernel's `Tiles`.
    let sizes = [from.height, from.width, to.height, to.width, to.channels, to.padded];
    let tiles = [&sizes[..], &[down, across, count, chunk, band]].concat();
    let tiles = Arg::Value(tiles.iter().flat_map(|&size| (size as u32).to_ne_bytes()).collect());

    let source = (kernel!("conv/lanes.cl", "conv/depthwise.cl").tiling(tiling))
        .define("PASS", direction as u8)
        .define("SIZE", shape.size)
        .define("STRIDE", shape.stride)
        .define("DILATION", shape.dilation)
        .define("PADDING", shape.padding)
        .activation(Activation::Linear);
    match Job::from(conv) {
        Job::Product { epilogue, .. } => {
            let moments = epilogue.moments(plan, parts, to.padded);
            let args = [args![from, conv.weights, to, tiles], epilogue.args(moments, conv.weights)];
            let source = source.activation(epilogue.activation);
            plan.launch(&source, "conv_depthwise", grid, args.concat()).flops = shape.flops();
            moments
        }
        Job::Correlation { gradient } => {
            let partials = plan.floats(parts * gradient.len);
            let args = args![from, to, partials, tiles];
            plan.launch(&source, "conv_depthwise_weight_gradient", grid, args).flops =
                shape.flops();
            sum_parts(plan, partials, parts, gradient);
            None
        }
    }
}
