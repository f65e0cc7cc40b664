//! Reductions of each row of an array to one number.

use std::fmt::Display;

use anyhow::Result;

use super::{Arg, Launch, Plan, Slice, Step, Target, Tiling, Variant};
use crate::opencl::Grid;
use crate::{args, kernel};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    Sum,
    ArgMax,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub operation: Operation,
    pub rows: usize,
    pub length: usize,
}

impl Display for Problem {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let name = if self.operation == Operation::Sum { "sum" } else { "arg-max" };
        write!(f, "{name} of {}x{}", self.rows, self.length)
    }
}

/// A reduction, or what is left of one.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    pub problem: Problem,
    values: Slice,
    results: Slice,
    /// Whether `values` are the caller's, and not an earlier launch's results.
    first: bool,
}

pub type Planner = fn(&mut Plan, Reduction, &Tiling);

/// Sums each of the `sums.len` equal rows of `values` into `sums`, with the variant that
/// `kernels.reduce` calls for: overwritten, or added to if the clock says so. May overwrite `values`.
pub fn sum(plan: &mut Plan, values: Slice, sums: Slice) -> Result<()> {
    Reduction::new(Operation::Sum, values, sums).plan(plan)
}

/// Overwrites `results` with two words for each equal row of `values`: its maximum, and the `u32`
/// index at which that first occurs. NaN is larger than any number.
pub fn arg_max(plan: &mut Plan, values: Slice, results: Slice) -> Result<()> {
    Reduction::new(Operation::ArgMax, values, results).plan(plan)
}

const TREE: Variant<Problem, Planner> = Variant {
    name: "tree",
    runs_on: |_| Ok(()),
    tilings: |target, problem| spread(target, problem, usize::MAX),
    preferred: |_, _| true,
    plan: |plan, reduction, tiling| reduction.in_two_stages(plan, "reduce_tree", tiling),
};

/// In the order that `auto` tries them.
pub static VARIANTS: &[Variant<Problem, Planner>] = &[
    Variant {
        name: "vector",
        tilings: |_, problem| {
            let blocks = |block| problem.length.div_ceil(block).max(1);
            let tiling = |block| Tiling::from([("ITEMS", 1), ("groups", blocks(block))]);
            sums_only(problem, [1 << 15, 1 << 12].map(tiling).into())
        },
        preferred: |target, _| target.is_cpu(),
        plan: |plan, reduction, tiling| reduction.in_two_stages(plan, "reduce_vector", tiling),
        ..TREE
    },
    TREE,
    Variant {
        name: "multipass",
        tilings: |target, _| vec![[("ITEMS", target.group_size())].into()],
        plan: multipass,
        ..TREE
    },
    Variant {
        name: "atomic",
        tilings: |target, problem| sums_only(problem, spread(target, problem, 255)),
        plan: |plan, reduction, tiling| {
            let state = plan.constant(&vec![0u32; 3 * reduction.problem.rows]);
            let launch = reduction.launch(plan, "reduce_atomic", tiling, tiling["groups"], None);
            launch.args.push(state.into());
        },
        ..TREE
    },
    Variant {
        name: "halving",
        tilings: |target, problem| {
            sums_only(problem, vec![[("ITEMS", target.group_size())].into()])
        },
        plan: halving,
        ..TREE
    },
    Variant {
        name: "host",
        tilings: |target, problem| sums_only(problem, spread(target, problem, usize::MAX)),
        plan: host,
        ..TREE
    },
    Variant {
        name: "kahan",
        tilings: |_, problem| sums_only(problem, vec![[("ITEMS", 1)].into()]),
        plan: |plan, reduction, tiling| _ = reduction.launch(plan, "reduce_kahan", tiling, 1, None),
        ..TREE
    },
    Variant {
        name: "serial",
        tilings: |_, _| vec![[("ITEMS", 1)].into()],
        plan: |plan, reduction, tiling| {
            _ = reduction.launch(plan, "reduce_serial", tiling, 1, None)
        },
        ..TREE
    },
];

fn sums_only(problem: &Problem, tilings: Vec<Tiling>) -> Vec<Tiling> {
    if problem.operation == Operation::Sum { tilings } else { Vec::new() }
}

/// Tilings that fill the device, with at most `limit` groups for a row. A short row has one group,
/// which saves the second launch.
fn spread(target: &Target, problem: &Problem, limit: usize) -> Vec<Tiling> {
    let items = target.group_size();
    let useful = (problem.length / (32 * items)).clamp(1, limit);
    let tiling = |waves: usize| {
        let groups = (target.info().compute_units * waves).div_ceil(problem.rows).min(useful);
        Tiling::from([("ITEMS", items), ("groups", groups)])
    };
    [8, 16, 4].map(tiling).into()
}

impl Reduction {
    pub fn new(operation: Operation, values: Slice, results: Slice) -> Self {
        let rows = results.len / operation.words();
        let problem = Problem { operation, rows, length: values.len / rows };
        Self { problem, values, results, first: true }
    }

    fn plan(self, plan: &mut Plan) -> Result<()> {
        let (names, problem) = (plan.names("reduce"), self.problem);
        let (variant, tiling) = plan.choose("reduce", VARIANTS, names, &problem, problem)?;
        (variant.plan)(plan, self, &tiling);
        Ok(())
    }

    /// Launches `groups` for each row, which write to `partials`, or else to the results.
    fn launch<'a>(
        self,
        plan: &'a mut Plan,
        kernel: &'static str,
        tiling: &Tiling,
        groups: usize,
        partials: Option<Slice>,
    ) -> &'a mut Launch {
        let Problem { operation, rows, length } = self.problem;
        let source = match operation {
            Operation::Sum => kernel!("reduce/tree.cl", "reduce/sums.cl"),
            Operation::ArgMax => kernel!("reduce/tree.cl"),
        };
        let source = source.tiling(tiling).flag("ARG_MAX", operation == Operation::ArgMax);
        let grid = Grid { groups: [groups, rows, 1], items: [tiling["ITEMS"], 1, 1] };
        let (to, last) = (partials.unwrap_or(self.results), partials.is_none());
        let args = args![self.values, to, length, self.first, last, Arg::Clock];
        plan.launch(&source, kernel, grid, args)
    }

    /// Shortens each row to `groups` values, and gives what is left to do.
    fn shorten(
        self,
        plan: &mut Plan,
        kernel: &'static str,
        tiling: &Tiling,
        groups: usize,
    ) -> Self {
        let values = plan.floats(self.results.len * groups);
        self.launch(plan, kernel, tiling, groups, Some(values));
        Self { problem: Problem { length: groups, ..self.problem }, values, first: false, ..self }
    }

    fn in_two_stages(mut self, plan: &mut Plan, kernel: &'static str, tiling: &Tiling) {
        if tiling["groups"] > 1 {
            self = self.shorten(plan, kernel, tiling, tiling["groups"]);
        }
        self.launch(plan, kernel, tiling, 1, None);
    }
}

impl Operation {
    /// The size of one result, in 32-bit words.
    pub fn words(self) -> usize {
        if self == Self::Sum { 1 } else { 2 }
    }
}

/// The memory plan reuses a stage's buffer for the stage after next, so there are two.
fn multipass(plan: &mut Plan, mut reduction: Reduction, tiling: &Tiling) {
    while let groups @ 2.. = reduction.problem.length.div_ceil(2 * tiling["ITEMS"]) {
        reduction = reduction.shorten(plan, "reduce_multipass", tiling, groups);
    }
    reduction.launch(plan, "reduce_multipass", tiling, 1, None);
}

fn halving(plan: &mut Plan, reduction: Reduction, tiling: &Tiling) {
    let halve = |&left: &usize| (left > 2).then(|| left.div_ceil(2));
    for left in std::iter::successors(Some(reduction.problem.length), halve) {
        let groups = (left / 2).div_ceil(tiling["ITEMS"]).max(1);
        let in_place = (left > 2).then_some(reduction.values);
        let launch = reduction.launch(plan, "reduce_halving", tiling, groups, in_place);
        launch.args.push(left.into());
        launch.bytes = (reduction.problem.rows * left / 2 * 3 * size_of::<f32>()) as u64;
    }
}

fn host(plan: &mut Plan, reduction: Reduction, tiling: &Tiling) {
    let input = reduction.shorten(plan, "reduce_tree", tiling, tiling["groups"]).values;
    let output = plan.floats(reduction.problem.rows);
    plan.steps.push(Step::Host { input, output });
    // The sums of earlier mini-batches are on the device, so these join them there.
    let deliver = Reduction::new(Operation::Sum, output, reduction.results);
    deliver.launch(plan, "reduce_tree", tiling, 1, None);
}
