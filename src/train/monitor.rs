//! The thread that follows the device: it reads each step's record and shows the progress.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::cadence::Duty;
use super::keeper::{Entry, Snapshot};
use crate::net::RING_LEN;
use crate::opencl::{Device, Pinned};
use crate::ops::update::Record;
use crate::report::watch::Watch;

/// Training stops after this many steps in a row that are not finite.
const PATIENCE: u64 = 10;
/// The work between two readings of the ring. At most three such stretches are enqueued.
const STRETCH: Duration = Duration::from_millis(40);
/// The pace is taken over this many readings. After a stall they come in a burst, and the last alone
/// would let the queue, and the driver's memory for it, grow far past three stretches.
const PACE_READINGS: usize = 8;

/// Host memory for the device's ring of records, and the steps to enqueue before the next reading.
pub struct Slate {
    pub ring: Pinned,
    pub stride: u64,
}

/// A copy of the ring, and perhaps of the parameters, that was enqueued after `step`.
pub struct Reading {
    pub step: u64,
    pub slate: Slate,
    pub snapshot: Option<Snapshot>,
    /// Whether no reading follows.
    pub is_last: bool,
}

/// The error of a run whose steps are no longer finite.
#[derive(Debug, thiserror::Error)]
#[error("the loss or a gradient has overflowed at every step since {0}")]
pub struct Diverged(pub u64);

/// Passes the steps after `step` on to the keeper, until the readings end or the keeper does.
/// Returns the images per second.
pub fn run(
    device: &Device,
    mut step: u64,
    mut watch: Watch,
    (readings, spent): (Receiver<Reading>, Sender<Slate>),
    keeper: Sender<Entry>,
) -> Result<f64> {
    // A CPU's runtime keeps tens of kilobytes for each waiting step, and gains nothing by many.
    let longest_stride = if device.info().is_gpu() { RING_LEN as u64 / 2 } else { 4 };
    let (first, mut last_good) = (step, step);
    let mut recent = VecDeque::from([(step, Instant::now())]);
    for Reading { step: end, mut slate, mut snapshot, is_last } in readings {
        slate.ring.doze()?;
        let (records, mut rows) = (slate.ring.values::<Record>()?, Vec::new());
        for step in step + 1..=end {
            let record @ Record { loss, step: written, fault } = records[step as usize % RING_LEN];
            ensure!(u64::from(written) == step, "the device has lost step {step}");
            if fault == u32::MAX {
                last_good = step;
            } else if last_good + 1 == step {
                log::warn!("skipping step {step}, whose loss or gradient has overflowed");
            }
            watch.history.add_losses(step, &loss);
            rows.push(record);
        }
        let (since, then) = recent[0];
        let pace = STRETCH.div_duration_f64(then.elapsed()) * (end - since) as f64;
        slate.stride = (pace as u64).clamp(1, (2 * slate.stride).min(longest_stride));
        step = end;
        if recent.len() == PACE_READINGS {
            recent.pop_front();
        }
        recent.push_back((step, Instant::now()));
        _ = spent.send(slate);
        watch.show(step);

        // Weights that give nothing finite must not replace the last checkpoint.
        let skipped = step - last_good;
        let diverged = skipped >= if is_last { 2.min(step - first).max(1) } else { PATIENCE };
        if let Some(snapshot) = snapshot.as_mut().filter(|_| skipped > 0 && !is_last) {
            snapshot.duty = Duty::default();
        }
        let entry = Entry { rows, snapshot: snapshot.filter(|_| !diverged) };
        if keeper.send(entry).is_err() {
            break;
        }
        ensure!(!diverged, Diverged(last_good + 1));
    }
    Ok(watch.images_per_s)
}
