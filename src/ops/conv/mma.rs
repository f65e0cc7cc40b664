//! Dense convolution on the tensor cores of NVIDIA sm_80 and later, through `mma.sync`.

use super::{Conv, ConvShape, Direction, Epilogue, Pass, Planner, Problem, in_parts};
use crate::opencl::{Grid, Source};
use crate::ops::batchnorm::Moments;
use crate::ops::walk::divisor;
use crate::ops::{Arg, Plan, Slice, Target, Tiling, Variant};
use crate::{args, kernel};

pub const VARIANT: Variant<Problem, Planner> = Variant {
    name: "tensor/mma",
    runs_on,
    tilings,
    preferred: |target, _| target.nvidia_sm >= 80,
    plan,
};

/// Whether `kernels/ptx/warp.cl` works here. A CPU emulates it, which is only of use to tests.
pub fn runs_on(target: &Target) -> Result<(), &'static str> {
    let emulates = target.is_cpu() && target.info().max_work_group >= 256;
    match (target.is_bf16(), target.nvidia_sm >= 80) {
        (true, native) if native || emulates => Ok(()),
        (false, true) => Err("needs precision = \"bf16\""),
        _ => Err("needs NVIDIA compute capability 8.0 or newer"),
    }
}

/// The bytes of local memory that the groups on one compute unit share. OpenCL reports less.
pub fn shared_memory(target: &Target) -> usize {
    match target.nvidia_sm {
        80 | 87 => 164 << 10,
        90..110 => 228 << 10,
        80.. => 100 << 10,
        _ => target.info().local_bytes.saturating_sub(8 << 10),
    }
}

/// Whether a group is known to get more than the 48 KiB of local memory that the driver reports.
pub fn has_large_groups(target: &Target) -> bool {
    target.nvidia_sm == 90
}

/// The defines of `kernels/conv/mma_tiles.cl`.
const NAMES: [&str; 6] = ["TILE_M", "TILE_N", "TILE_K", "WARPS_M", "WARPS_N", "STAGES"];

// No tiling needs over the 48 KiB of local memory that every driver promises a group.
const GATHER_TILES: &[[usize; 6]] = &[
    [128, 128, 32, 2, 2, 3],
    [256, 64, 32, 4, 1, 2],
    [128, 64, 32, 2, 2, 3],
    [64, 64, 64, 2, 2, 3],
    [128, 32, 32, 4, 1, 3],
    [128, 16, 32, 4, 1, 3],
];

const WEIGHT_TILES: &[[usize; 6]] = &[
    [128, 128, 32, 2, 2, 3],
    [64, 256, 32, 1, 4, 2],
    [64, 128, 32, 2, 2, 4],
    [32, 128, 32, 1, 4, 4],
    [16, 64, 64, 1, 4, 4],
];

/// The rows and columns of a pass's matrix product, and how many such products it has.
fn product(Problem { direction, shape, .. }: &Problem) -> (usize, usize, usize) {
    match direction {
        Direction::Forward => (shape.output_pixels(), shape.padded_filters(), 1),
        Direction::InputGradient => {
            let (width, height) = phase_size(shape);
            (shape.batch * height * width, shape.padded_channels, shape.stride.pow(2))
        }
        Direction::WeightGradient => {
            (shape.padded_filters(), shape.taps() * shape.padded_channels, 1)
        }
    }
}

fn phase_size(shape: &ConvShape) -> (usize, usize) {
    (shape.input.width.div_ceil(shape.stride), shape.input.height.div_ceil(shape.stride))
}

/// The tiles along a product's rows, and the tiles that go with each of those.
fn tiles(problem: &Problem, tiling: &Tiling) -> (usize, usize) {
    let (rows, columns, products) = product(problem);
    (rows.div_ceil(tiling["TILE_M"]), columns.div_ceil(tiling["TILE_N"]) * products)
}

fn items(tiling: &Tiling) -> usize {
    32 * tiling["WARPS_M"] * tiling["WARPS_N"]
}

/// An estimate of the groups that the device runs at once; 0 if not even one fits.
fn resident(target: &Target, tiling: &Tiling) -> usize {
    let (m, n) = (tiling["TILE_M"], tiling["TILE_N"]);
    let bytes = 2 * (tiling["STAGES"] * (m + n) * tiling["TILE_K"]).max(m * n) + 1024;
    let registers = m * n + 96 * items(tiling);
    (shared_memory(target) / bytes).min(65536 / registers).clamp(0, 4) * target.info().compute_units
}

fn tilings(target: &Target, problem: &Problem) -> Vec<Tiling> {
    let Problem { direction, shape, .. } = *problem;
    if shape.groups > 1 || direction == Direction::InputGradient && shape.padded_channels < 8 {
        return Vec::new();
    }
    let split = direction == Direction::WeightGradient;
    let mut tilings: Vec<Tiling> = (if split { WEIGHT_TILES } else { GATHER_TILES }.iter())
        .map(|sizes| Tiling::named(NAMES, *sizes))
        .filter(|tiling| resident(target, tiling) > 0)
        .collect();
    // A tile costs its arithmetic and its copies. A split sum fills the device with any tiles.
    let cost = |tiling: &Tiling| {
        let ((down, across), m, n) = (tiles(problem, tiling), tiling["TILE_M"], tiling["TILE_N"]);
        let at_once = if split { 1 } else { target.info().compute_units };
        (down * across).div_ceil(at_once) * (m * n + 64 * (m + n))
    };
    tilings.sort_by_key(cost);
    let limit = tilings.first().map_or(0, |best| cost(best) * 7 / 5);
    tilings.retain(|tiling| cost(tiling) <= limit);
    tilings
}

fn specialise(source: Source, problem: &Problem, tiling: &Tiling) -> Source {
    (source.tiling(tiling))
        .flag("A_TRANSPOSED", problem.direction == Direction::WeightGradient)
        .flag("B_TRANSPOSED", problem.direction != Direction::Forward)
        .define("PIECE", problem.shape.padded_channels.min(8))
}

fn plan(plan: &mut Plan, conv: &Conv, tiling: &Tiling) -> Option<Moments> {
    if let Pass::WeightGradient { gradient } = conv.pass {
        weight_gradient(plan, conv, gradient, tiling);
        return None;
    }
    let Conv { shape, weights, .. } = *conv;
    let (from, to, Epilogue { bias, activation, accumulate, moments }) = conv.product();
    let size = if conv.is_forward() { (to.width, to.height) } else { phase_size(&shape) };
    let extra = bias.is_some() || accumulate;
    let (mut parts, across) = tiles(&conv.problem(), tiling);
    let moments = moments.then(|| {
        parts = parts.min((resident(&plan.target, tiling) / across).max(1));
        Moments::new(plan, parts, 3 * to.padded)
    });
    let source = kernel!(
        "ptx/warp.cl",
        "walk.cl",
        "conv/geometry.cl",
        "conv/mma_tiles.cl",
        "conv/mma_gather.cl"
    );
    let source = (specialise(source, &conv.problem(), tiling).activation(activation))
        .flag("MOMENTS", moments.is_some());
    let unused = weights.part(0, 0);
    let (bias, values) = (bias.unwrap_or(unused), moments.map_or(unused, |m| m.values));
    let [width, height, depth] = [size.0, size.1, from.padded].map(divisor);
    let args = args![from, weights, to, bias, values, extra, shape, width, height, depth, parts];
    let grid = Grid::linear(parts * across, items(tiling));
    plan.launch(&source, "conv_mma_gather", grid, args).flops = shape.flops();
    moments
}

fn weight_gradient(plan: &mut Plan, conv: &Conv, gradient: Slice, tiling: &Tiling) {
    /// Fewer steps than this do not repay writing a part and reading it back.
    const LEAST_STEPS: usize = 8;
    let Conv { shape, x, y, .. } = *conv;
    let (down, across) = tiles(&conv.problem(), tiling);
    let (slots, all) =
        (resident(&plan.target, tiling), shape.output_pixels().div_ceil(tiling["TILE_K"]));
    let time = |parts: &usize| {
        (parts * down * across).div_ceil(slots) * (all.div_ceil(*parts) + 2 * LEAST_STEPS)
    };
    let most = (all / LEAST_STEPS).min(4 * slots / (down * across));
    let steps = all.div_ceil((1..=most).min_by_key(time).unwrap_or(1));
    let parts = all.div_ceil(steps);
    let source = kernel!(
        "ptx/warp.cl",
        "walk.cl",
        "conv/geometry.cl",
        "conv/mma_tiles.cl",
        "conv/mma_weights.cl"
    );
    let source = specialise(source, &conv.problem(), tiling);
    let grid = Grid { groups: [across, down, parts], items: [items(tiling), 1, 1] };
    let [width, height] = [y.width, y.height].map(divisor);
    in_parts(plan, parts, gradient, |plan, sums| {
        let args = args![x, y, sums, shape, width, height, steps, Arg::Clock];
        plan.launch(&source, "conv_mma_weights", grid, args).flops = shape.flops();
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Activation, Precision};
    use crate::verify::{ConvCase, Trials, suite};

    /// On a CPU this checks the indexing, through the twins in `kernels/ptx/warp.cl`.
    #[test]
    fn every_pass_matches_float64() {
        let target = crate::verify::tests::target(Precision::Bf16);
        if let Err(reason) = runs_on(&target) {
            return eprintln!("SKIPPED: tensor/mma {reason}");
        }
        let image = ConvCase::shape([2, 21, 17, 3], 13, 5, 1);
        let strided = ConvCase::shape([3, 15, 12, 20], 75, 3, 2);
        let dilated = ConvShape { padding: 2, dilation: 2, ..strided };
        for plain in [image, strided, dilated].into_iter().flat_map(suite::passes) {
            let forward = plain.problem.direction == Direction::Forward;
            let activation =
                (forward && plain.problem.shape == dilated).then_some(Activation::Leaky);
            let case = ConvCase { activation, accumulate: !forward, strided: true, ..plain };
            assert_eq!(Trials::default().check(&target, &case, VARIANT.name).unwrap(), 1);
        }
    }
}
