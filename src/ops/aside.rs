//! Work that nothing in a pass waits for, which a second queue fits into the gaps of the rest.

use super::sum_parts::{self, Sum};
use super::{BufferId, Launch, Plan, Slice, Step};

/// The work, as [`duration`] counts it, that repays the events of a second queue.
const RUN_MICROSECONDS: u64 = 15;

/// The runs from one wait of the main queue to the next. Waits cost time, and free memory.
const RUNS_PER_WAIT: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lane {
    Main,
    /// On the second queue, after all launches before it.
    Aside,
    /// On the main queue, after all launches aside too.
    Joined,
}

/// A step as a replay runs it.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub step: usize,
    pub lane: Lane,
    /// Whether the other queue waits for it. The second queue does so at once, and the main queue
    /// when the next such turn aside has been enqueued.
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
        result
    }

    /// Adds launches that may start at any time after all before them. Until [`Self::postponing`]
    /// ends, only later launches aside may write what they use or read what they write.
    pub fn aside<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> T {
        let wanted = self.target.has_tensor_cores();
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
            turns.push(Turn { step, lane, signals: false });
        }
        let (last, mut runs) = (turns.iter().rposition(|turn| turn.lane == Lane::Aside), 0);
        for at in 0..last.map_or(0, |last| last + 1) {
            let is_aside = |at| turns.get(at).is_some_and(|turn: &Turn| turn.lane == Lane::Aside);
            let (now, next) = (is_aside(at), is_aside(at + 1));
            runs += usize::from(now && !next);
            turns[at].signals =
                now != next && (next || runs % RUNS_PER_WAIT == 0 || Some(at) == last);
        }
        turns
    }

    /// For each step, the last step that may run at the same time or before it is over.
    pub(super) fn endings(&self) -> Vec<usize> {
        let mut endings: Vec<usize> = (0..self.steps.len()).collect();
        let (mut over, mut next) = (endings.len(), endings.len());
        for turn in self.turns().iter().rev().filter(|turn| turn.lane == Lane::Aside) {
            if turn.signals {
                (over, next) = (next, turn.step);
            }
            endings[turn.step] = over;
        }
        endings
    }
}
