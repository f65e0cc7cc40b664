//! The thread that validates snapshots and writes the run folder, so that no step waits for either.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender};

use anyhow::{Result, bail};

use super::backup;
use super::cadence::{Duty, backup_period};
use super::folder::{CURVES, Folder, METRICS};
use super::metrics::Metrics;
use super::replica::Replica;
use super::start::Notes;
use super::{Request, describe};
use crate::data::Dataset;
use crate::eval::{Evaluation, Rules, Validator};
use crate::format::{BEST, Checkpoint, LAST, Weights, darknet, set_aside, write_atomically};
use crate::net::{Arena, Folded, Layout, Learner};
use crate::opencl::Pinned;
use crate::ops::update::Record;
use crate::ops::{Guard, Target};
use crate::progress;
use crate::report::pictures;

/// The parameters and optimiser state after one step, on their way to the host.
pub struct Snapshot {
    arenas: Vec<(Arena, Pinned)>,
    guard: Guard,
    pub duty: Duty,
    step: u64,
    seen: u64,
}

impl Snapshot {
    pub fn new(Replica { start, target, learner, .. }: &Replica) -> Result<Self> {
        let bytes = learner.parameters.layout.len * size_of::<f32>();
        let kept =
            Arena::all(&start.config().train).into_iter().filter(|&it| it != Arena::Gradients);
        let arenas = kept.map(|arena| Pinned::new(&target.device, bytes).map(|host| (arena, host)));
        let (guard, arenas) = (learner.guard()?, arenas.collect::<Result<_>>()?);
        Ok(Self { arenas, guard, duty: Duty::default(), step: 0, seen: 0 })
    }

    /// Enqueues the copies between two steps, and does not wait.
    pub fn take(mut self, replica: &Replica, duty: Duty) -> Result<Self> {
        let Replica { target, learner: Learner { parameters, .. }, step, seen, .. } = replica;
        for (arena, host) in &mut self.arenas {
            target.device.queue().download(parameters.buffer(*arena)?, 0..host.bytes(), host)?;
        }
        self.guard.look()?;
        Ok(Self { duty, step: *step, seen: *seen, ..self })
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
    pub rows: Vec<Record>,
    pub snapshot: Option<Snapshot>,
}

pub struct Keeper<'a> {
    folder: &'a Path,
    dataset: &'a Dataset,
    target: Target,
    layout: Layout,
    /// The start of the names of Darknet's `.weights` files.
    pub backup: Option<PathBuf>,
    /// The backup files that this process has written. Any other is renamed rather than replaced.
    backed_up: Mutex<HashSet<PathBuf>>,
    pub metrics: Metrics<'a>,
    /// The latest snapshot.
    pub checkpoint: Checkpoint,
    /// Of the latest snapshot that was validated.
    pub evaluation: Option<Evaluation>,
}

impl<'a> Keeper<'a> {
    /// Records what this run uses, and brings the metrics back to its first step.
    pub fn new(replica: &Replica<'a>, request: &'a Request, folder: &'a Folder) -> Result<Self> {
        let Replica { start, target, learner, budget, .. } = replica;
        let (mut checkpoint, config) = (start.checkpoint.clone(), start.config());
        let (state, best) = (&mut checkpoint.state, folder.path.join(BEST));
        state.mini_batch = budget.mini_batch;
        let chosen = learner.passes.iter().chain([&learner.update]).flat_map(|it| &it.plan.chosen);
        let (mut notes, exam) = (Notes::of(state), start.exam());
        let mut sections = config.source.overrides().filter_map(|(key, _)| key.split_once('.'));
        let may_differ =
            request.data.is_some() || sections.any(|it| matches!(it.0, "data" | "net"));
        let is_other_exam = notes.exam.map_or(may_differ, |old| old != exam);
        let backup = backup::find(&mut notes, request, folder, &start.checkpoint)?;
        state.extra = serde_json::to_value(Notes {
            device: target.info().name.clone(),
            kernels: chosen.map(|chosen| (chosen.problem.clone(), chosen.choice.clone())).collect(),
            exam: Some(exam),
            ..notes
        })?;
        start.file.iter().try_for_each(|file| folder.inherit(file))?;
        if is_other_exam && best.exists() {
            log::info!(
                "the validation data or the input has changed, so the best score starts afresh"
            );
            set_aside(&best)?;
        }
        state.best_score = state.best_score.filter(|_| best.exists());
        folder.write_config(&describe::resolved_config(replica))?;
        Ok(Self {
            metrics: Metrics::open(&folder.path.join(METRICS), config, state.step)?,
            folder: &folder.path,
            dataset: &start.dataset,
            target: target.clone(),
            layout: learner.parameters.layout.clone(),
            backup,
            backed_up: Mutex::default(),
            evaluation: None,
            checkpoint,
        })
    }

    /// Handles `entries` in order until their sender goes. Hands each snapshot back to `spent`.
    pub fn run(
        &mut self,
        validates: bool,
        entries: Receiver<Entry>,
        spent: Sender<Snapshot>,
    ) -> Result<()> {
        if !self.folder.join(LAST).exists() {
            self.checkpoint.save(&self.folder.join(LAST))?;
        }
        self.target.device = self.target.device.with_own_queue()?;
        let config = &self.checkpoint.model.config;
        let validator = || Validator::new(&self.target, config, self.dataset, Rules::DARKNET, true);
        let mut validator = validates.then(validator).transpose()?;
        for Entry { rows, snapshot } in entries {
            let Some(mut snapshot @ Snapshot { duty, .. }) = snapshot else {
                self.metrics.append(&rows, &[])?;
                continue;
            };
            snapshot.unpack(&self.layout, &mut self.checkpoint)?;
            // Nobody takes it back after the last step.
            _ = spent.send(snapshot);
            let (mut scores, mut is_best) = (Vec::new(), false);
            if let Some(validator) = validator.as_mut().filter(|_| duty.validate) {
                let config = &self.checkpoint.model.config;
                let weights = Folded::new(&config.network()?, self.weights())?;
                // Any other runs beside the steps, which have their own bar.
                let is_final = self.checkpoint.state.step == config.train.steps;
                let bar = is_final.then(|| progress::bar("scoring", self.dataset.valid.len()));
                let count = move |_, _: &_| {
                    bar.iter().for_each(|bar| bar.inc(1));
                    Ok(())
                };
                let evaluation = validator.run(&weights, count)?;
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
            self.write(is_best, duty)?;
        }
        self.draw_curves()
    }

    /// The weights to run: their average, where there is one.
    fn weights(&self) -> &Weights {
        self.checkpoint.state.average.as_ref().unwrap_or(&self.checkpoint.model.weights)
    }

    /// `last` goes last: a run that is killed before it does the rest again when it resumes.
    fn write(&self, is_best: bool, duty: Duty) -> Result<()> {
        let (step, train) = (self.checkpoint.state.step, &self.checkpoint.model.config.train);
        let is_final = step == train.steps;
        let mut evaluation = self.evaluation.iter().filter(|_| is_final);
        let (drawn, saved) = rayon::join(
            || {
                evaluation
                    .try_for_each(|last| pictures::validation(self.folder, self.dataset, last))
            },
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
        let Some(prefix) = &self.backup else { return Ok(()) };
        let (path, model) = (backup::file(prefix, label), &self.checkpoint.model);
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
