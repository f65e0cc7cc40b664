//! When to validate and when to save.

use std::time::Instant;

use super::Request;
use super::start::Start;
use crate::config::Train;

/// What to do with the state after a step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Duty {
    pub validate: bool,
    pub save: bool,
}

/// The steps between Darknet's numbered `.weights` files.
pub fn backup_period(train: &Train) -> u64 {
    if train.steps < 10_000 { 1_000 } else { 10_000 }
}

pub struct Cadence<'a> {
    /// The step at which the run ends or pauses.
    pub last_step: u64,
    /// Whether any step up to that is to be validated.
    pub validates: bool,
    train: &'a Train,
    eval_every: u64,
    has_backups: bool,
    saved_step: u64,
    saved_at: Instant,
}

impl<'a> Cadence<'a> {
    pub fn new(start: &'a Start, request: &Request, has_backups: bool) -> Self {
        let (train, first) = (&start.config().train, start.checkpoint.state.step);
        let valid = start.dataset.valid.len();
        // About ten times in a run, with twenty images trained on for each one validated.
        let rare = (train.steps / 10).min(2_000).max((20 * valid / train.batch) as u64);
        let eval_every = train.eval_every.unwrap_or(rare.max(1).next_multiple_of(100));
        let eval_every = if valid == 0 { 0 } else { eval_every };
        let last_step =
            train.steps.min(first.saturating_add(request.stop_after.unwrap_or(u64::MAX)));
        let count = |step: u64| step.checked_div(eval_every);
        let validates = valid > 0 && (last_step == train.steps || count(last_step) > count(first));
        let (saved_step, saved_at) = (first, Instant::now());
        Self { last_step, validates, train, eval_every, has_backups, saved_step, saved_at }
    }

    /// What must follow `step`. It depends on the step alone, so a resumed run does the same.
    pub fn required(&self, step: u64) -> Duty {
        let (train, is_final) = (self.train, step == self.train.steps);
        let backup = self.has_backups && step.is_multiple_of(backup_period(train));
        Duty {
            validate: is_final || step.is_multiple_of(self.eval_every),
            save: is_final || backup || step.is_multiple_of(train.save_every.unwrap_or(0)),
        }
    }

    /// Whether a save is due as soon as the one before is out of the way.
    pub fn is_overdue(&self, step: u64) -> bool {
        let (train, seconds) = (self.train, self.saved_at.elapsed().as_secs_f32());
        let (steps, least_seconds) = (if self.has_backups { 100 } else { 1_000 }, 10.0);
        (train.save_seconds > 0.0 && seconds >= train.save_seconds)
            || (train.save_every.is_none()
                && step - self.saved_step >= steps
                && seconds >= least_seconds)
    }

    pub fn mark_saved(&mut self, step: u64) {
        (self.saved_step, self.saved_at) = (step, Instant::now());
    }
}
