//! Fused 1x1 convolution with few channels, on `mma.sync`.

use super::fused::{Deltas, Fused, Planner, Problem};
use super::{mma, sum_parts};
use crate::config::Activation;
use crate::opencl::{Grid, Source};
use crate::ops::batchnorm::{Moments, Sums};
use crate::ops::{Partials, Plan, Target, Tiling, Variant};
use crate::{args, kernel};

pub const VARIANT: Variant<Problem, Planner> = Variant {
    name: "tensor/thin",
    runs_on: mma::runs_on,
    tilings,
    // Past that, the warps wait for local memory rather than for the tensors.
    preferred: |_, problem| weights(problem) < MAX_WEIGHTS,
    plan: Planner { forward, backward },
};

/// As in the kernel.
const ITEMS: usize = 256;
const WARPS: usize = ITEMS / 32;
/// The weight gradient stays in registers, 64 to an item.
const MAX_WEIGHTS: usize = 64 * ITEMS;
const MAX_CHANNELS: usize = 512;

fn sides(problem: &Problem) -> [usize; 2] {
    [problem.shape.padded_channels, problem.shape.padded_filters()]
}

/// With the padding to whole blocks.
fn weights(problem: &Problem) -> usize {
    sides(problem).map(|side| side.next_multiple_of(16)).iter().product()
}

/// `groups` is how many a compute unit gets.
fn tilings(target: &Target, problem: &Problem) -> Vec<Tiling> {
    let (shape, [channels, filters]) = (problem.shape, sides(problem));
    if (shape.size, shape.stride, shape.padding, shape.groups) != (1, 1, 0, 1)
        || channels < 8
        || channels.max(filters) > MAX_CHANNELS
        || weights(problem) > MAX_WEIGHTS
    {
        return Vec::new();
    }
    let backward = problem.after.is_some();
    let splits = if backward { 1 << (WARPS * 256 / weights(problem)).max(1).ilog2() } else { 1 };
    let [x_row, z_row] = [channels, filters].map(|side| 16 * ((side / 8) | 1));
    let tiling = |[values, stages, groups]: [usize; 3]| {
        // A small tensor is cut finer, so that each compute unit has a share.
        let share = shape.output_pixels().div_ceil(groups * target.info().compute_units);
        let pixels = (values / (channels + filters)).min(share.next_power_of_two());
        let pixels = (1 << pixels.max(1).ilog2()).max(16 * splits);
        let row = match backward {
            true => stages * (x_row + 2 * z_row) + 2 * x_row,
            false => stages * x_row + z_row,
        };
        let bytes = (pixels * row + filters * x_row).max(64 * ITEMS) + 22 * (channels + filters);
        let groups = groups.min(mma::shared_memory(target) / (bytes + 1024));
        let sizes =
            [("PIXELS", pixels), ("STAGES", stages), ("SPLITS", splits), ("groups", groups)];
        let is_capped = target.nvidia_sm > 0 && !mma::has_large_groups(target);
        (groups > 0 && !(is_capped && bytes + 1024 > 48 << 10)).then(|| Tiling::from(sizes))
    };
    // Values in a tile, stages and groups. Each group writes a whole weight gradient.
    let first = match (backward, weights(problem)) {
        (true, 6144..) => [20 << 10, 2, 1],
        (true, _) => [10 << 10, 2, 2],
        (false, _) => [10 << 10, 3, 2],
    };
    [first, [5 << 10, 3, 3], [20 << 10, 2, 1], [0, 2, 2]].into_iter().filter_map(tiling).collect()
}

/// The program, and the number of groups.
fn prepare(
    plan: &Plan,
    fused: &Fused,
    tiling: &Tiling,
    after: Option<Activation>,
) -> (Source, usize) {
    let source = kernel!("ptx/warp.cl", "conv/lanes.cl", "conv/fused.cl", "conv/thin.cl");
    let source = (fused.define(source, after.unwrap_or_default()).tiling(tiling))
        .define("LANES", 8)
        .define("CHANNELS", fused.x.padded)
        .define("FILTERS", fused.z.padded)
        .flag("BACKWARD", after.is_some());
    let tiles = fused.z.pixels().div_ceil(tiling["PIXELS"]);
    let turns = tiles.div_ceil(tiling["groups"] * plan.target.info().compute_units);
    (source, tiles.div_ceil(turns))
}

fn forward(plan: &mut Plan, fused: &Fused, tiling: &Tiling) -> Moments {
    let ((source, groups), z) = (prepare(plan, fused, tiling, None), fused.z);
    let moments = Moments::new(plan, groups, 3 * z.padded);
    let args = [fused.args(), args![z, moments.values, z.pixels()]].concat();
    plan.launch(&source, "conv_thin", Grid::linear(groups, ITEMS), args).flops =
        fused.shape.flops();
    moments
}

fn backward(plan: &mut Plan, fused: &Fused, deltas: &Deltas, tiling: &Tiling) -> Option<Sums> {
    let (source, groups) = prepare(plan, fused, tiling, Some(deltas.norm.activation));
    let partials = Partials::new(plan, groups * tiling["SPLITS"], deltas.gradient.len);
    let (mut args, sums) = fused.backward_args(plan, deltas, partials.values, groups);
    args.push(fused.z.pixels().into());
    let grid = Grid::linear(groups, ITEMS);
    plan.launch(&source, "conv_thin_backward", grid, args).flops = 2 * fused.shape.flops();
    sum_parts(plan, partials, deltas.gradient);
    sums
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Precision;
    use crate::verify::{ConvCase, tests::target};

    #[test]
    fn only_hopper_gets_over_48_kib_of_local_memory() {
        let is_able = |nvidia_sm, channels, filters| {
            let (shape, leaky) =
                (ConvCase::shape([8, 40, 40, channels], filters, 1, 1), Some(Activation::Leaky));
            let problem = Problem { shape, before: leaky, after: leaky };
            !tilings(&Target { nvidia_sm, ..target(Precision::Bf16) }, &problem).is_empty()
        };
        assert_eq!([80, 86, 90].map(|sm| is_able(sm, 128, 120)), [false, false, true]);
        assert!(is_able(86, 16, 48));
    }
}
