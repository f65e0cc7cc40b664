//! A run's progress: a live curve and a bar on a terminal, and plain lines elsewhere.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar};

use super::curves::History;
use crate::progress::styled_bar;

const REDRAW: Duration = Duration::from_millis(100);
/// Without a terminal there is a line for each twentieth of the run, and at least this often.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
/// A run that has this long to go gains from tuning first.
const LONG_RUN: Duration = Duration::from_secs(30 * 60);

pub struct Watch {
    pub history: History,
    pub images_per_s: f64,
    bar: ProgressBar,
    steps: u64,
    batch: usize,
    /// Whether tuning is still to be suggested.
    untuned: bool,
    /// Steps and when they ended. The rate is counted from the first, which includes warming up.
    first: Option<(u64, Instant)>,
    latest: (u64, Instant),
    shown: (u64, Instant),
}

impl Watch {
    /// Follows a run of `steps` from after `step`.
    pub fn new(history: History, step: u64, steps: u64, batch: usize, untuned: bool) -> Self {
        let bar = styled_bar("{prefix}{bar:24} {pos}/{len}  {wide_msg}", steps).with_position(step);
        bar.set_message("starting");
        let (latest, shown) = ((step, Instant::now()), (step, Instant::now()));
        let (first, images_per_s) = (None, 0.0);
        Self { history, images_per_s, bar, steps, batch, untuned, first, latest, shown }
    }

    /// Notes that `step` has just ended, and shows it if it is time to.
    pub fn show(&mut self, step: u64) {
        if step == self.latest.0 {
            return;
        }
        let (since, then) = self.first.unwrap_or(self.latest);
        self.latest = (step, Instant::now());
        let is_warm = self.first.is_some() || step == self.steps;
        self.first.get_or_insert(self.latest);
        let pace = then.elapsed().div_f64((step - since) as f64);
        self.images_per_s = self.batch as f64 / pace.as_secs_f64();
        let left = pace.saturating_mul((self.steps - step) as u32);

        let (piped, silence) = (self.bar.is_hidden(), self.shown.1.elapsed());
        let twentieth = |step| 20 * step / self.steps;
        let is_due = match piped {
            true => twentieth(step) > twentieth(self.shown.0) || silence > LONGEST_SILENCE,
            false => silence > REDRAW,
        };
        if !(is_due && is_warm) {
            return;
        }
        self.shown = self.latest;
        let (loss, speed) = (self.history.recent_loss.unwrap_or(f32::NAN), self.images_per_s);
        let status = format!("loss {loss:.4}, {speed:.0} images/s, {:#} left", HumanDuration(left));
        if piped {
            log::info!("step {step}/{}: {status}", self.steps);
        } else {
            self.bar.set_prefix(self.history.text(self.steps) + "\n");
            self.bar.set_message(status);
            self.bar.set_position(step);
        }
        if self.untuned && left > LONG_RUN && step - since >= 10 {
            self.untuned = false;
            log::info!("This is a long run, and `trainer tune` may shorten it.");
        }
    }
}
