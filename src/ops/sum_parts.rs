//! The second stage of a gradient whose sum was split between work-groups.

use super::{Arg, Partials, Plan, Slice};
use crate::opencl::Grid;
use crate::{args, kernel};

/// The partial sums that may wait for one launch: few enough to stay in the cache.
const WAITING_BYTES: usize = 16 << 20;

/// How far apart their gradients may lie, so that other devices can soon be sent those before.
const WAITING_SPAN: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(super) struct Sum {
    partials: Partials,
    gradient: Slice,
}

impl Sum {
    fn vectors(&self) -> usize {
        self.gradient.len / 4
    }

    /// The items that share the sum for one vector, and the groups that this makes.
    fn shape(&self, plan: &Plan) -> (usize, usize) {
        let size = plan.target.group_size();
        // Short gradients have many parts.
        let wanted =
            (plan.target.info().compute_units * 1024 / self.vectors()).min(self.partials.parts / 4);
        let sharers =
            if plan.target.is_cpu() { 1 } else { 1 << wanted.clamp(1, 32.min(size)).ilog2() };
        (sharers, self.vectors().div_ceil(size / sharers))
    }
}

/// The part of the arena from the first gradient to the last.
fn span(sums: &[Sum]) -> Slice {
    let offset = sums.iter().map(|sum| sum.gradient.offset).min().unwrap_or(0);
    let end = sums.iter().map(|sum| sum.gradient.offset + sum.gradient.len).max().unwrap_or(0);
    Slice { offset, len: end - offset, ..sums[0].gradient }
}

/// Adds up the scratch memory `partials` in a fixed order into `gradient`, which is overwritten, or
/// added to if the clock says so. It holds a multiple of four `f32` values.
pub fn sum_parts(plan: &mut Plan, partials: Partials, gradient: Slice) {
    let sum = Sum { partials, gradient };
    // Small sums cost little more than their launch, so they wait to share one.
    let Some(postponed) = plan.postponed.as_mut().filter(|it| it.arena == gradient.buffer) else {
        return launch(plan, &[sum]);
    };
    let sums = &mut postponed.sums;
    sums.push(sum);
    if is_enough(sums) {
        // Sums that share a launch keep all their memory for as long as any needs it.
        let mut sums = std::mem::take(sums);
        let alone = if is_enough(&[sum]) { sums.split_off(sums.len() - 1) } else { Vec::new() };
        plan.aside(|plan| [sums, alone].iter().for_each(|sums| launch(plan, sums)));
    }
}

fn is_enough(sums: &[Sum]) -> bool {
    let bytes: usize = sums.iter().map(|sum| sum.partials.values.len * size_of::<f32>()).sum();
    span(sums).len > WAITING_SPAN || bytes > WAITING_BYTES
}

pub(super) fn launch(plan: &mut Plan, sums: &[Sum]) {
    if sums.is_empty() {
        return;
    }
    let (partials, starts) =
        plan.adjoin(&Vec::from_iter(sums.iter().map(|sum| sum.partials.values)));
    let (gradients, size, mut tasks) = (span(sums), plan.target.group_size(), Vec::new());
    for (sum, from) in sums.iter().zip(starts) {
        let ((sharers, groups), to) = (sum.shape(plan), sum.gradient.offset - gradients.offset);
        let task = |group| [from, to, sum.vectors(), sum.partials.parts, sharers, group, 0, 0];
        tasks.extend((0..groups).map(|group| task(group).map(|word| word as u32)));
    }
    let source = kernel!("sum_parts.cl").define("GROUP_SIZE", size);
    let args = args![plan.constant(&tasks), partials, gradients, Arg::Clock];
    plan.launch(&source, "sum_parts", Grid::linear(tasks.len(), size), args);
}
