//! The thread that validates snapshots and writes the run folder, so that no step waits for either.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender};

use anyhow::{Result, bail};

use super::cadence::{Duty, backup_period};
use super::folder::CURVES;
use super::metrics::{Metrics, Row};
use crate::data::Dataset;
use crate::eval::{Evaluation, Rules, Validator};
use crate::format::{BEST, Checkpoint, LAST, Weights, darknet, set_aside, write_atomically};
use crate::net::{Arena, Folded, Layout, Learner, Parameters};
use crate::opencl::{Device, Pinned};
use crate::ops::{Guard, Target};
use crate::report::pictures;

/// The parameters and optimiser state after one step, on their way to the host.
pub struct Snapshot {
    arenas: Vec<(Arena, Pinned)>,
    guard: Guard,
    step: u64,
    seen: u64,
}

impl Snapshot {
    pub fn new(device: &Device, learner: &Learner, arenas: Vec<Arena>) -> Result<Self> {
        let (layout, guard) = (&learner.parameters.layout, learner.guard()?);
        let kept = arenas.into_iter().filter(|&arena| arena != Arena::Gradients);
        let pin = |arena| Ok((arena, Pinned::new(device, layout.len * size_of::<f32>())?));
        Ok(Self { arenas: kept.map(pin).collect::<Result<_>>()?, guard, step: 0, seen: 0 })
    }

    /// Enqueues the copies between two steps, and does not wait.
    pub fn take(&mut self, device: &Device, from: &Parameters, step: u64, seen: u64) -> Result<()> {
        (self.step, self.seen) = (step, seen);
        for (arena, host) in &mut self.arenas {
            device.queue().download(from.buffer(*arena)?, 0..host.bytes(), host)?;
        }
        self.guard.look()
    }

    fn unpack(&mut self, layout: &Layout, into: &mut Checkpoint) -> Result<()> {
        self.guard.confirm()?;
        let Checkpoint { model, state } = into;
        (state.step, model.seen, state.average) = (self.step, self.seen, None);
        state.moments.clear();
        for (arena, host) in &mut self.arenas {
            let values = layout.unpack(host.values()?);
            if let Some(layer) = values.layers.iter().position(|layer| !layer.is_finite()) {
                bail!(
                    "the weights of layer {layer} have overflowed by step {}, and were not saved. \
                     The likely cause is too high a learning rate: lower train.learning_rate",
                    self.step
                );
            }
            match arena {
                Arena::Values => model.weights = values,
                Arena::Average => state.average = Some(values),
                Arena::Moment(_) | Arena::Gradients => state.moments.push(values),
            }
        }
        Ok(())
    }
}

/// Finished steps, and perhaps the state after the last of them.
pub struct Entry {
    pub rows: Vec<Row>,
    pub snapshot: Option<(Snapshot, Duty)>,
}

pub struct Keeper<'a> {
    pub folder: &'a Path,
    /// The start of the names of Darknet's `.weights` files.
    pub backup: Option<&'a Path>,
    /// Those that this run has written. Any other is renamed rather than replaced.
    pub backed_up: Mutex<HashSet<PathBuf>>,
    /// Whether any snapshot may need validating.
    pub validates: bool,
    pub layout: Layout,
    pub metrics: Metrics,
    /// The latest snapshot.
    pub checkpoint: Checkpoint,
    /// Of the latest snapshot that was validated.
    pub evaluation: Option<Evaluation>,
}

impl Keeper<'_> {
    /// Handles `entries` in order until their sender goes. Hands each snapshot back to `spent`.
    pub fn run(
        mut self,
        target: &Target,
        dataset: &Dataset,
        entries: Receiver<Entry>,
        spent: Sender<Snapshot>,
    ) -> Result<Self> {
        let config = self.checkpoint.model.config.clone();
        if !self.folder.join(LAST).exists() {
            self.checkpoint.save(&self.folder.join(LAST))?;
        }
        let target = Target { device: target.device.with_own_queue()?, ..target.clone() };
        let validator = || Validator::new(&target, &config, dataset, Rules::DARKNET, true);
        let mut validator = self.validates.then(validator).transpose()?;
        for Entry { rows, snapshot } in entries {
            let Some((mut snapshot, duty)) = snapshot else {
                self.metrics.append(&rows, &[])?;
                continue;
            };
            snapshot.unpack(&self.layout, &mut self.checkpoint)?;
            // Nobody takes it back after the last step.
            _ = spent.send(snapshot);
            let (mut scores, mut is_best) = (Vec::new(), false);
            if let Some(validator) = validator.as_mut().filter(|_| duty.validate) {
                let network = self.checkpoint.model.config.network()?;
                let evaluation =
                    validator.run(&Folded::new(&network, self.weights())?, |_, _| Ok(()))?;
                let state = &mut self.checkpoint.state;
                is_best = state.best_score.is_none_or(|best| evaluation.fitness() >= best);
                if is_best {
                    state.best_score = Some(evaluation.fitness());
                }
                let mark = if is_best { " (best)" } else { "" };
                log::info!("step {}: {}{mark}", state.step, evaluation.summary());
                scores = evaluation.values[..2].to_vec();
                self.evaluation = Some(evaluation);
            }
            self.metrics.append(&rows, &scores)?;
            self.write(dataset, is_best, duty)?;
        }
        self.draw_curves()?;
        Ok(self)
    }

    /// The weights to run: their average, where there is one.
    fn weights(&self) -> &Weights {
        self.checkpoint.state.average.as_ref().unwrap_or(&self.checkpoint.model.weights)
    }

    /// `last` goes last: a run that is killed before it does the rest again when it resumes.
    fn write(&self, dataset: &Dataset, is_best: bool, duty: Duty) -> Result<()> {
        let (step, train) = (self.checkpoint.state.step, &self.checkpoint.model.config.train);
        let is_final = step == train.steps;
        let mut evaluation = self.evaluation.iter().filter(|_| is_final);
        let (drawn, saved) = rayon::join(
            || evaluation.try_for_each(|last| pictures::validation(self.folder, dataset, last)),
            || if is_best { self.save(BEST).and_then(|()| self.back_up("best")) } else { Ok(()) },
        );
        saved?;
        if duty.save {
            if step.is_multiple_of(backup_period(train)) {
                self.back_up(&step.to_string())?;
            }
            if is_final {
                self.back_up("final")?;
            }
            self.back_up("last")?;
            self.save(LAST)?;
            self.draw_curves()?;
        }
        drawn
    }

    fn save(&self, name: &str) -> Result<()> {
        self.metrics.sync()?;
        self.checkpoint.save(&self.folder.join(name))
    }

    fn back_up(&self, label: &str) -> Result<()> {
        let Some(prefix) = self.backup else { return Ok(()) };
        let (mut path, model) = (PathBuf::from(prefix), &self.checkpoint.model);
        path.as_mut_os_string().push(format!("_{label}.weights"));
        if self.backed_up.lock().unwrap().insert(path.clone()) {
            set_aside(&path)?;
        }
        darknet::write(&path, &model.config.network()?, self.weights(), model.seen)
    }

    fn draw_curves(&self) -> Result<()> {
        let svg = self.metrics.history.svg()?;
        write_atomically(&self.folder.join(CURVES), |file| Ok(file.write_all(svg.as_bytes())?))
    }
}
