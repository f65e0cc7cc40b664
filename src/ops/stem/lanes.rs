//! The first layer in plain `f32`; `kernels/stem/lanes/tile.cl` describes the method.

use super::{Planned, Planner, Problem, RECORD, Saved, Stem, grid, is_stem};
use crate::opencl::{Grid, Source};
use crate::ops::conv::multiplier::needs_f32;
use crate::ops::{Partials, Plan, Tensor, Tiling, Variant};
use crate::{args, kernel};

pub const SIMD: Variant<Problem, Planner> = Variant {
    name: "simd/stem",
    runs_on: |target| if target.is_cpu() { needs_f32(target) } else { Err("needs a CPU") },
    tilings: |target, problem| {
        let lanes = target.info().vector_width.clamp(8, 16).min(problem.shape.padded_filters());
        tilings(problem, &[[1, 32, 4, lanes, lanes, 16]])
    },
    preferred: |_, _| true,
    plan: Planner { forward, backward },
};

pub const TILED: Variant<Problem, Planner> = Variant {
    name: "tiled/stem",
    runs_on: |target| match target.group_size() >= 64 && target.info().local_bytes >= 32 << 10 {
        true => needs_f32(target),
        false => Err("needs groups of 64 and 32 KiB of local memory"),
    },
    tilings: |target, problem| {
        // A task's δ must fit in local memory too.
        let rows =
            if problem.pool || problem.shape.stride == 2 || !problem.training { 8 } else { 2 };
        let items = target.group_size().min(128);
        let lanes = if problem.shape.stride == 1 { [[2, 1], [4, 2]] } else { [[4, 1], [2, 2]] };
        tilings(problem, &lanes.map(|[forward, backward]| [items, 16, rows, forward, backward, 12]))
    },
    preferred: |_, _| true,
    plan: Planner { forward, backward },
};

/// `forward` and `backward` are an item's filters in those passes, and `groups` is for each
/// compute unit.
const NAMES: [&str; 6] = ["ITEMS", "COLUMNS", "ROWS", "forward", "backward", "groups"];

fn tilings(problem: &Problem, sizes: &[[usize; 6]]) -> Vec<Tiling> {
    sizes.iter().filter(|_| is_stem(problem)).map(|&sizes| Tiling::named(NAMES, sizes)).collect()
}

/// A multiple of `groups` for each compute unit that keeps the items' running sums short, and so
/// accurate. A lone item sums each task apart anyway.
fn enough_groups(plan: &Plan, tiling: &Tiling, tasks: usize, groups: usize) -> usize {
    const MOST_TASKS: usize = 32;
    let least = tasks.div_ceil(MOST_TASKS * plan.target.info().compute_units);
    if tiling["ITEMS"] == 1 { groups } else { least.next_multiple_of(groups) }
}

/// The program and the launch size for the `forward` kernel, or else for all the others.
fn program(plan: &Plan, stem: &Stem, tiling: &Tiling, forward: bool) -> (Source, Grid) {
    let lanes = tiling[if forward { "forward" } else { "backward" }];
    let source = match forward {
        false => kernel!(
            "walk.cl",
            "conv/lanes.cl",
            "batchnorm/formulas.cl",
            "stem/cells.cl",
            "stem/project.cl",
            "stem/finish.cl",
            "stem/lanes/tile.cl",
            "stem/lanes/gram.cl",
            "stem/lanes/backward.cl"
        ),
        true => kernel!(
            "walk.cl",
            "conv/lanes.cl",
            "stem/cells.cl",
            "stem/lanes/tile.cl",
            "stem/lanes/forward.cl"
        ),
    };
    let (items, filters) = (tiling["ITEMS"], stem.shape.padded_filters());
    let slab = filters.next_power_of_two().min(32).min(items * lanes);
    let source = (stem.specialise(&plan.target, source, tiling))
        .define("CHANNELS", stem.x.channels)
        .define("LANES", lanes)
        .define("SLAB", slab);
    let (tasks, slabs) = (stem.layer(tiling).1, filters.div_ceil(slab));
    let groups = enough_groups(plan, tiling, tasks * slabs, tiling["groups"]);
    (source, grid(plan, tasks, slabs, items, groups))
}

fn forward(plan: &mut Plan, planned: &Planned, y: Tensor) -> Option<Saved> {
    let (stem, tiling, known) = (&planned.stem, &planned.tiling, planned.saved);
    let (Stem { x, weights, .. }, (layer, tasks)) = (*stem, stem.layer(tiling));
    let (shift, saved) = match (stem.norm, known) {
        (None, _) => (stem.biases, None),
        (_, Some(saved)) => (saved.statistics, known),
        (Some(norm), None) => {
            let (source, _) = program(plan, stem, tiling, false);
            // With stride 2 an item holds more sums, so fewer groups run at once.
            let groups = tiling["groups"] / (2 + stem.shape.stride);
            let groups = enough_groups(plan, tiling, tasks, groups);
            // Projecting a part's sums costs as much as a few tasks.
            let grid = grid(plan, tasks.div_ceil(4), 1, tiling["ITEMS"], groups);
            let projections = Partials::new(plan, grid.groups[1], (y.padded + 1) * RECORD);
            let (Partials { values, parts }, statistics) = (projections, plan.floats(4 * y.padded));
            plan.launch(&source, "stem_gram", grid, args![x, weights, layer.clone(), values]);
            let args =
                [args![x, weights, layer.clone(), values, parts], norm.forward_arrays(statistics)]
                    .concat();
            let grid = Grid::linear(y.padded, plan.target.team_size());
            plan.launch(&source, "stem_statistics", grid, args);
            (statistics, Some(Saved { statistics, projections }))
        }
    };
    let (source, grid) = program(plan, stem, tiling, true);
    let args = args![x, weights, y, layer, shift];
    plan.launch(&source, "stem_forward", grid, args).flops = stem.shape.flops();
    saved
}

fn backward(plan: &Plan, stem: &Stem, tiling: &Tiling) -> (Source, Grid) {
    program(plan, stem, tiling, false)
}
