//! The first layer on `mma.sync`; `kernels/stem/tensor/band.cl` describes the method.

use super::{Planned, Planner, Problem, RECORD, Saved, Stem, is_stem};
use crate::opencl::{Grid, Source};
use crate::ops::conv::mma;
use crate::ops::{Partials, Plan, Target, Tensor, Tiling, Variant};
use crate::{args, kernel};

pub const VARIANT: Variant<Problem, Planner> = Variant {
    name: "tensor/stem",
    runs_on: mma::runs_on,
    tilings,
    preferred: |target, _| target.nvidia_sm >= 80,
    plan: Planner { forward, backward },
};

/// `forward` and `backward` are the groups that each compute unit gets in those passes.
fn tilings(target: &Target, problem: &Problem) -> Vec<Tiling> {
    // Without a pool, a cell of stride 1 has four pixels of δ to keep in local memory.
    let crowded = problem.training && !problem.pool && problem.shape.stride == 1;
    let rows = if crowded { 1 + usize::from(mma::has_large_groups(target)) } else { 4 };
    let backward = (mma::shared_memory(target) / (48 << 10)).clamp(1, 3);
    let tiling = |[rows, forward, backward]: [usize; 3]| {
        [("COLUMNS", 16), ("ROWS", rows), ("forward", forward), ("backward", backward)].into()
    };
    let sizes = [[rows, 3, backward], [rows, 12, 2], [rows.div_ceil(2), 4, backward]];
    if is_stem(problem) { sizes.map(tiling).into() } else { Vec::new() }
}

/// About `per_unit` groups of `warps` on each compute unit, or fewer if there are few tasks.
fn grid(plan: &Plan, tasks: usize, slabs: usize, warps: usize, per_unit: usize) -> Grid {
    super::grid(plan, tasks.div_ceil(warps), slabs, 32 * warps, per_unit)
}

fn filter_tiles(stem: &Stem) -> usize {
    stem.shape.filters.div_ceil(8).next_power_of_two().min(4)
}

/// One large group on each compute unit leaves few parts to add up.
fn gram_warps(target: &Target) -> usize {
    if mma::has_large_groups(target) { 12 } else { 4 }
}

fn program(plan: &Plan, stem: &Stem, tiling: &Tiling) -> Source {
    let source = match stem.problem().training {
        true => kernel!(
            "ptx/warp.cl",
            "walk.cl",
            "batchnorm/formulas.cl",
            "stem/cells.cl",
            "stem/project.cl",
            "stem/finish.cl",
            "stem/tensor/band.cl",
            "stem/tensor/gram.cl",
            "stem/tensor/forward.cl",
            "stem/tensor/backward.cl"
        ),
        false => kernel!(
            "ptx/warp.cl",
            "walk.cl",
            "batchnorm/formulas.cl",
            "stem/cells.cl",
            "stem/tensor/band.cl",
            "stem/tensor/forward.cl"
        ),
    };
    (stem.specialise(&plan.target, source, tiling))
        .define("FILTER_TILES", filter_tiles(stem))
        .define("GRAM_WARPS", gram_warps(&plan.target))
}

fn forward(plan: &mut Plan, planned: &Planned, y: Tensor) -> Option<Saved> {
    let (stem, tiling, known) = (&planned.stem, &planned.tiling, planned.saved);
    let (Stem { x, weights, .. }, (layer, tasks)) = (*stem, stem.layer(tiling));
    let source = program(plan, stem, tiling);
    let (rest, saved) = match (stem.norm, known) {
        (None, _) => (args![stem.biases], None),
        (Some(norm), Some(Saved { statistics, .. })) => {
            ([args![statistics, 0], norm.forward_arrays(statistics)].concat(), known)
        }
        (Some(norm), None) => {
            let warps = gram_warps(&plan.target);
            let grid = grid(plan, tasks, 1, warps, 12 / warps);
            let parts = grid.groups[1];
            let (moments, statistics) =
                (plan.floats(parts * 2 * y.padded), plan.floats(4 * y.padded));
            let projections = Partials::new(plan, parts, (y.padded + 1) * RECORD);
            let args = args![x, weights, layer.clone(), moments, projections.values];
            plan.launch(&source, "stem_gram", grid, args);
            let rest = [args![moments, parts], norm.forward_arrays(statistics)].concat();
            (rest, Some(Saved { statistics, projections }))
        }
    };
    let grid = grid(plan, tasks, y.padded.div_ceil(8 * filter_tiles(stem)), 4, tiling["forward"]);
    let args = [args![x, weights, y, layer], rest].concat();
    plan.launch(&source, "stem_forward", grid, args).flops = stem.shape.flops();
    saved
}

fn backward(plan: &Plan, stem: &Stem, tiling: &Tiling) -> (Source, Grid) {
    let (tasks, slabs) = (stem.layer(tiling).1, stem.shape.padded_filters().div_ceil(16));
    (program(plan, stem, tiling), grid(plan, tasks, slabs, 4, tiling["backward"]))
}
