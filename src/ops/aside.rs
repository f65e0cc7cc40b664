//! Work that nothing in a pass waits for, which a second queue fits into the gaps of the rest.

use super::sum_parts::{self, Sum};
use super::{BufferId, Launch, Plan, Slice, Step};

/// The work, as [`duration`] counts it, that repays the events of a second queue.
const RUN_MICROSECONDS: u64 = 15;

/// Each trial of dropping waits passes over the whole plan, so a deep network tries several at once.
const MOST_TRIALS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lane {
    Main,
    /// On the second queue, after all launches before it.
    Aside,
    /// The same, and the main queue waits for it once the next such launch has been enqueued.
    Awaited,
    /// On the main queue, after all launches aside too.
    Joined,
}

impl Lane {
    pub fn is_aside(self) -> bool {
        matches!(self, Self::Aside | Self::Awaited)
    }
}

/// A step as a replay runs it.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub step: usize,
    pub lane: Lane,
    /// Whether the other queue waits for it.
    pub signals: bool,
}

/// What [`Plan::postponing`] has not placed yet.
#[derive(Clone)]
pub(super) struct Postponed {
    pub arena: BufferId,
    /// Sums into the arena that wait to share a launch.
    pub sums: Vec<Sum>,
    steps: Vec<Step>,
    /// Whether launches are being added for [`Plan::aside`].
    open: bool,
}

/// Roughly the microseconds that a launch takes on a large GPU.
fn duration(step: &Step) -> u64 {
    match step {
        Step::Launch(Launch { once: false, flops, bytes, .. }) => {
            3 + flops / 500_000_000 + bytes / 3_000_000
        }
        _ => 0,
    }
}

fn assign(steps: &mut [Step], lane: Lane) {
    for step in steps {
        if let Step::Launch(launch) = step {
            launch.lane = lane;
        }
    }
}

impl Plan {
    /// Lets `body` put launches [`Self::aside`], and lets its [`super::sum_parts`] into `arena`
    /// share launches. Nothing in `body` may read those gradients.
    pub fn postponing<T>(&mut self, arena: Slice, body: impl FnOnce(&mut Self) -> T) -> T {
        self.postponed =
            Some(Postponed { arena: arena.buffer, sums: vec![], steps: vec![], open: false });
        let result = body(self);
        let Some(Postponed { sums, steps, .. }) = self.postponed.take() else { unreachable!() };
        // What is left may read the results of earlier runs.
        let start = self.steps.len();
        self.steps.extend(steps);
        sum_parts::launch(self, &sums);
        assign(&mut self.steps[start..], Lane::Joined);
        self.drop_waits();
        result
    }

    /// A wait for the second queue costs time, and frees the memory that its launches used. So only
    /// the last stays, and those without which memory would come near its peak, where it packs badly.
    fn drop_waits(&mut self) {
        let mut awaited = self.turns();
        awaited.retain(|turn| turn.lane == Lane::Awaited);
        awaited.pop();
        let limit = self.peak(0) / 16 * 15;
        for some in awaited.chunks(awaited.len() / MOST_TRIALS + 1) {
            let set = |plan: &mut Self, lane| {
                some.iter().for_each(|turn| assign(&mut plan.steps[turn.step..=turn.step], lane));
            };
            set(self, Lane::Aside);
            if self.peak(some[0].step) > limit {
                set(self, Lane::Awaited);
            }
        }
    }

    /// Adds launches that may start at any time after all before them. Until [`Self::postponing`]
    /// ends, only later launches aside may write what they use or read what they write.
    pub fn aside<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> T {
        // OpenCL forbids two queues to use a buffer that either writes, so launches must name none.
        let wanted = self.target.has_addresses() && self.target.is_bf16();
        let Some(postponed) = self.postponed.as_mut().filter(|it| wanted && !it.open) else {
            return body(self);
        };
        postponed.open = true;
        let start = self.steps.len();
        let result = body(self);
        let Some(Postponed { steps, open, .. }) = &mut self.postponed else { unreachable!() };
        *open = false;
        steps.extend(self.steps.drain(start..));
        if steps.iter().map(duration).sum::<u64>() >= RUN_MICROSECONDS {
            assign(steps, Lane::Aside);
            let last = steps.len() - 1;
            assign(&mut steps[last..], Lane::Awaited);
            self.steps.append(steps);
        }
        result
    }

    /// The steps that a replay runs.
    pub(super) fn turns(&self) -> Vec<Turn> {
        let mut turns: Vec<Turn> = Vec::new();
        for (step, kind) in self.steps.iter().enumerate() {
            let lane = match kind {
                Step::Launch(launch) if launch.once => continue,
                Step::Launch(launch) => launch.lane,
                // The host waits for the launch before.
                Step::Host { .. } => turns.last().map_or(Lane::Main, |turn| turn.lane),
            };
            if let Some(last) = turns.last_mut().filter(|last| !last.lane.is_aside()) {
                last.signals = lane.is_aside();
            }
            turns.push(Turn { step, lane, signals: lane == Lane::Awaited });
        }
        turns
    }

    /// For each step, the last step that may run at the same time or before it is over.
    pub(super) fn endings(&self) -> Vec<usize> {
        let mut endings: Vec<usize> = (0..self.steps.len()).collect();
        let (mut over, mut next) = (endings.len(), endings.len());
        for turn in self.turns().iter().rev().filter(|turn| turn.lane.is_aside()) {
            if turn.signals {
                (over, next) = (next, turn.step);
            }
            endings[turn.step] = over;
        }
        endings
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Precision;
    use crate::opencl::{Grid, Source};
    use crate::ops::{Clock, Partials, Replay, Target, sum_parts};
    use crate::{args, kernel};

    /// A backward pass of layers that each free `kept` floats, and put a gradient of `flops` aside.
    fn backward(layers: usize, kept: usize, flops: u64) -> Plan {
        let target = Target { nvidia_sm: 90, ..crate::verify::tests::target(Precision::Bf16) };
        let mut plan = Plan::new(&target);
        let launch = |plan: &mut Plan, args, flops| {
            plan.launch(&kernel!("walk.cl"), "", Grid::linear(1, 1), args).flops = flops;
        };
        let arena = plan.constant(&vec![0f32; 4 * layers]);
        let saved: Vec<_> = (0..layers).map(|_| plan.floats(kept)).collect();
        saved.iter().for_each(|&x| launch(&mut plan, args![x], 0));
        plan.postponing(arena, |plan| {
            for (layer, &x) in saved.iter().enumerate().rev() {
                let (delta, partials) = (plan.floats(1024), plan.floats(8));
                launch(plan, args![delta], 0);
                plan.aside(|plan| {
                    launch(plan, args![x, delta, partials], flops);
                    sum_parts(
                        plan,
                        Partials { values: partials, parts: 2 },
                        arena.part(4 * layer, 4),
                    );
                });
                launch(plan, args![delta], 0);
            }
        });
        plan
    }

    fn count(plan: &Plan, keep: fn(Lane) -> bool) -> usize {
        plan.launches().filter(|launch| keep(launch.lane)).count()
    }

    #[test]
    fn short_launches_gather_into_runs_and_the_rest_joins_them() {
        let plan = backward(7, 1024, 0);
        assert_eq!(count(&plan, Lane::is_aside), 5);
        assert_eq!(count(&plan, |lane| lane == Lane::Joined), 2 + 1);
        assert_eq!(plan.turns().iter().filter(|turn| turn.signals).count(), 2);
    }

    #[test]
    fn waits_stay_only_while_memory_is_near_its_peak() {
        let waits = count(&backward(40, 1 << 20, 1 << 40), |lane| lane == Lane::Awaited);
        assert!((2..10).contains(&waits), "{waits}");
    }

    #[test]
    fn a_launch_aside_shares_no_memory_with_those_that_may_run_beside_it() {
        let plan = backward(40, 4096, 1 << 32);
        let (places, mut running, mut awaited) = (plan.pack(), Vec::<Slice>::new(), 0);
        for Turn { step, lane, .. } in plan.turns() {
            let slices = plan.steps[step].slices(&plan.target);
            match lane {
                Lane::Aside => running.extend(slices),
                Lane::Awaited => {
                    running.extend(slices);
                    running.drain(..awaited);
                    awaited = running.len();
                }
                Lane::Joined => {}
                Lane::Main => {
                    let place = |slice: &Slice| places[slice.buffer.0].clone().map(|it| it.bytes);
                    for other in running.iter().filter(|other| **other != slices[0]) {
                        let Some((a, b)) = place(other).zip(place(&slices[0])) else { continue };
                        assert!(a.end <= b.start || b.end <= a.start, "step {step}");
                    }
                }
            }
        }
        assert!(awaited > 0);
    }

    #[test]
    fn the_main_queue_waits_even_where_runs_aside_follow_each_other() {
        const COPY: &str = "
__kernel void copy(SLICE(volatile uint, from), SLICE(uint, to), uint reads) {
    while (reads--) *START(to) = *START(from);
}";
        let common = include_str!("../../kernels/common.cl");
        let files = vec![("common.cl", common), ("copy.cl", COPY)].leak();
        let mut plan = Plan::new(&crate::verify::tests::target(Precision::F32));
        let [reused, seen, later, idle] = [1u32, 0, 2, 0].map(|value| plan.constant(&[value]));
        let launches = [
            (Lane::Awaited, reused, seen, 1u32 << if plan.target.is_cpu() { 28 } else { 16 }),
            (Lane::Main, idle, idle, 0),
            (Lane::Awaited, idle, idle, 0),
            (Lane::Aside, idle, idle, 0),
            (Lane::Main, later, reused, 1),
        ];
        for (lane, from, to, reads) in launches {
            let args = args![from, to, reads];
            plan.launch(&Source::new(files), "copy", Grid::linear(1, 1), args).lane = lane;
        }
        assert_eq!(plan.endings()[0], 2);
        let mut replay = Replay::new(plan).unwrap();
        replay.run(&Clock::default()).unwrap();
        assert_eq!([seen, reused].map(|it| replay.read::<u32>(it).unwrap()[0]), [1, 2]);
    }
}
