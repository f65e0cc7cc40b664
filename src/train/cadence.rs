//! When to validate and when to save.

use std::time::Instant;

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
    train: &'a Train,
    eval_every: u64,
    has_backups: bool,
    saved_step: u64,
    saved_at: Instant,
}

impl<'a> Cadence<'a> {
    pub fn new(train: &'a Train, step: u64, valid_images: usize, has_backups: bool) -> Self {
        // About ten times in a run, with twenty images trained on for each one validated.
        let rare = (train.steps / 10).min(2_000).max((20 * valid_images / train.batch) as u64);
        let eval_every = train.eval_every.unwrap_or(rare.max(1).next_multiple_of(100));
        let eval_every = if valid_images == 0 { 0 } else { eval_every };
        Self { train, eval_every, has_backups, saved_step: step, saved_at: Instant::now() }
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

    /// Whether any step after `first`, up to `last`, is to be validated.
    pub fn validates_within(&self, first: u64, last: u64) -> bool {
        let count = |step: u64| step.checked_div(self.eval_every);
        last == self.train.steps || count(last) > count(first)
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
