//! Rank 0's loop, which reports and saves as well as training.
//!
//! This thread only enqueues. Copies of the losses and the parameters travel to the
//! [`monitor`] and on to the [`Keeper`], and their memory comes back here, which bounds how far
//! ahead of the device this thread runs.

use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{Receiver, Sender, channel};

use anyhow::{Context, Result, anyhow};

use super::cadence::{Cadence, Duty};
use super::folder::Folder;
use super::keeper::{Keeper, Snapshot};
use super::monitor::{self, Diverged, Reading, Slate};
use super::replica::Replica;
use super::{Outcome, Request, describe};
use crate::feed::{self, Fed};
use crate::format::LAST;
use crate::opencl::Pinned;
use crate::report::pictures;
use crate::report::watch::Watch;
use crate::threads::beside;

pub fn run(
    mut replica: Replica,
    request: &Request,
    folder: &Folder,
    stop: &AtomicBool,
) -> Result<Outcome> {
    let (start, device, first) = (replica.start, replica.target.device.clone(), replica.step);
    log::info!("{}", describe::summary(&replica, &folder.path)?);
    let (train, mut keeper) = (&start.config().train, Keeper::new(&replica, request, folder)?);
    let cadence = Cadence::new(start, request, keeper.backup.is_some());
    let validates = cadence.validates;

    let ((readings, to_read), (entries, to_keep)) = (channel(), channel());
    let ((spent_slates, slates), (spent_snapshots, snapshots)) = (channel(), channel());
    for _ in 0..2 {
        let ring = Pinned::new(&device, replica.learner.ring.bytes())?;
        _ = spent_slates.send(Slate { ring, stride: 1 });
    }
    _ = spent_snapshots.send(Snapshot::new(&replica)?);
    let (history, untuned) = (keeper.metrics.history.clone(), replica.target.tuned.is_empty());
    let watch = Watch::new(history, first, train.steps, train.batch, untuned);

    let (sample, to_draw) = channel();
    let draw = |images| pictures::batch(&folder.path, images, &start.dataset.classes);
    let keep = || keeper.run(validates, to_keep, spent_snapshots);
    let monitor = || monitor::run(&device, first, watch, (to_read, spent_slates), entries);
    let helpers = || beside(|| to_draw.into_iter().try_for_each(draw), || beside(keep, monitor));
    let sample = (!folder.is_resumed).then_some(sample);
    let leader = Leader { replica: &mut replica, stop, readings, slates, snapshots, sample };
    let ((drawn, (kept, monitored)), trained) = beside(helpers, || leader.train(cadence));
    // A thread fails when one after it in the chain has gone, so those are asked first.
    let images_per_s = kept.and(monitored).and_then(|speed| trained.and(drawn).map(|()| speed));
    let images_per_s = images_per_s.map_err(|error| explain(error, &replica, folder))?;
    let history = &keeper.metrics.history;
    log::info!("{}", history.text(train.steps));
    Ok(Outcome {
        run: folder.path.display().to_string(),
        step: replica.step,
        steps: train.steps,
        first_loss: history.first_loss,
        loss: history.recent_loss,
        images_per_s: Some(images_per_s),
        all_reduce_s: replica.exchange.map(|exchange| exchange.summing.as_secs_f64()),
        best_score: keeper.checkpoint.state.best_score,
        scores: keeper.evaluation.filter(|_| replica.step == train.steps),
    })
}

/// Adds the cause of a divergence, and what is left to resume from.
fn explain(error: anyhow::Error, replica: &Replica, folder: &Folder) -> anyhow::Error {
    let cause = error.downcast_ref().and_then(|&Diverged(step)| replica.diagnose(step).ok());
    let cause = cause.map_or(String::new(), |cause| format!(". {cause}"));
    let last = folder.path.join(LAST);
    match last.exists() {
        true => anyhow!("{error:#}{cause}\nThe last good checkpoint is {}", last.display()),
        false => anyhow!("{error:#}{cause}"),
    }
}

/// The replica, with this thread's ends of the channels.
struct Leader<'a, 'start> {
    replica: &'a mut Replica<'start>,
    stop: &'a AtomicBool,
    readings: Sender<Reading>,
    slates: Receiver<Slate>,
    snapshots: Receiver<Snapshot>,
    /// Takes the first batch, if that is still to be drawn.
    sample: Option<Sender<Vec<Fed>>>,
}

impl Leader<'_, '_> {
    fn train(mut self, mut cadence: Cadence) -> Result<()> {
        let first = self.replica.step;
        let (mut next_reading, mut validated) = (first + 1, false);
        let ended = loop {
            match self.advance(cadence.last_step) {
                Ok(true) => validated = false,
                stopped => break stopped.map(drop),
            }
            let step = self.replica.step;
            if step == cadence.last_step {
                break Ok(());
            }
            let mut duty = cadence.required(step);
            let mut snapshot =
                (duty != Duty::default()).then(|| self.snapshots.recv()).transpose()?;
            if cadence.is_overdue(step) {
                snapshot = snapshot.or_else(|| self.snapshots.try_recv().ok());
                duty.save |= snapshot.is_some();
            }
            if duty.save {
                cadence.mark_saved(step);
            }
            if snapshot.is_some() && self.replica.others_guard {
                self.replica.member.call_roll(false)?;
            }
            if snapshot.is_some() || step >= next_reading {
                next_reading = step + self.post(snapshot, duty, false)?;
                validated = duty.validate;
            }
        };
        // Whatever ended the loop, the parameters are those of a whole step, and worth saving. But
        // after a failure the ranks are out of step, so the others' guards cannot be asked.
        let ended = ended.and_then(|()| self.replica.member.call_roll(true));
        if ended.is_err() && self.replica.others_guard {
            return ended;
        }
        let step = self.replica.step;
        let validate = step > first && !validated && cadence.required(step).validate;
        let snapshot = Some(self.snapshots.recv()?);
        ended.and(self.post(snapshot, Duty { validate, save: true }, true).map(drop))
    }

    /// Enqueues a step, unless the group is to stop.
    fn advance(&mut self, last_step: u64) -> Result<bool> {
        let step = self.replica.step + 1;
        if step > last_step || !self.replica.member.propose_step(self.stop)? {
            return Ok(false);
        }
        self.replica.advance().with_context(|| format!("step {step} failed"))?;
        if let Some(sample) = self.sample.take() {
            let Replica { target, learner, shape, .. } = &*self.replica;
            _ = sample.send(feed::read_back(target, &learner.batch, *shape, pictures::TILES)?);
        }
        Ok(true)
    }

    /// Enqueues a reading, and says how many steps may follow before the next.
    fn post(&self, snapshot: Option<Snapshot>, duty: Duty, is_last: bool) -> Result<u64> {
        let Replica { target, learner, step, .. } = &*self.replica;
        let mut slate @ Slate { stride, .. } = self.slates.recv()?;
        target.device.queue().download(&learner.ring, 0..learner.ring.bytes(), &mut slate.ring)?;
        let snapshot = snapshot.map(|snapshot| snapshot.take(self.replica, duty)).transpose()?;
        let reading = Reading { step: *step, slate, snapshot, is_last };
        self.readings.send(reading).map_err(|_| anyhow!("the monitor has ended"))?;
        Ok(stride)
    }
}
