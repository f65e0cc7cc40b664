//! One device's copy of the network, and its part of each step.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};

use super::budget::{self, Budget};
use super::exchange::Exchange;
use super::group::Member;
use super::schedule;
use super::start::{Notes, Start};
use crate::config::{Network, Shape, Train};
use crate::feed::{self, Feeder, Share};
use crate::format::Checkpoint;
use crate::net::{Arena, Learner, Setup};
use crate::ops::update::GRADIENT_LIMIT;
use crate::ops::{Clock, Target};

pub struct Replica<'a> {
    pub start: &'a Start,
    pub target: Target,
    pub learner: Learner,
    pub feeder: Feeder,
    pub budget: Budget,
    pub member: Member,
    /// The steps enqueued since the run began, and the images in them.
    pub step: u64,
    pub seen: u64,
    /// The size of the images now in the learner's batch.
    pub shape: Shape,
    /// At each size that the learner has a pass for.
    networks: Vec<Network>,
    /// Which of a step's mini-batches are this device's.
    share: Range<usize>,
    fresh_since: u64,
    pub exchange: Option<Exchange>,
    /// Whether any rank but the first has addresses to guard.
    pub others_guard: bool,
}

impl<'a> Replica<'a> {
    pub fn new(mut target: Target, start: &'a Start, mut member: Member) -> Result<Self> {
        let (Checkpoint { model, state }, samples) = (&start.checkpoint, &start.dataset.train);
        let (config, notes) = (&model.config, Notes::of(state));
        for fact in [state.step, config.train.steps, samples.len() as u64] {
            let same = member.gather(fact as u32)?.iter().all(|&other| other == fact as u32);
            ensure!(same, "the ranks do not all see the same config, checkpoint and data");
        }
        if notes.device == target.info().name {
            Arc::make_mut(&mut target.tuned).extend(notes.kernels);
        }
        let at = |size| config.trainable_at(size);
        let networks: Vec<_> = feed::sizes(config).into_iter().map(at).collect::<Result<_>>()?;
        let (train, max_boxes) = (&config.train, feed::max_boxes(config, samples));
        let setup =
            Setup { networks: &networks, train, mini_batch: 1, max_boxes, fresh: &state.fresh };

        let budget = budget::plan(&target, start, setup, &mut member)?;
        let mini_batch = budget.mini_batch;
        let learner = Learner::new(&target, &Setup { mini_batch, ..setup })?;
        let parts = |rank| train.batch / mini_batch * rank / member.size;
        let share = parts(member.rank)..parts(member.rank + 1);
        let firsts = share.clone().map(|part| part * mini_batch).collect();
        let feed = Share { first_step: state.step + 1, firsts, spare_bytes: budget.spare_bytes };
        let feeder = Feeder::new(&target, &learner.batch, config, samples, feed)?;
        for arena in Arena::all(train) {
            let values = match arena {
                Arena::Values => Some(&model.weights),
                Arena::Average => state.average.as_ref().or(Some(&model.weights)),
                Arena::Moment(index) => state.moments.get(index),
                Arena::Gradients => None,
            };
            values.map_or(Ok(()), |values| learner.parameters.upload(arena, values))?;
        }
        let exchange = || Exchange::new(&target.device, &learner, config.layers.len());
        Ok(Self {
            exchange: (member.size > 1).then(exchange).transpose()?,
            others_guard: member.gather(target.has_addresses().into())?[1..].contains(&1),
            fresh_since: notes.fresh_since,
            step: state.step,
            seen: model.seen,
            shape: networks[0].input,
            target,
            learner,
            feeder,
            budget,
            member,
            start,
            networks,
            share,
        })
    }

    /// Enqueues the next step. After an error, the parameters are still those of [`Self::step`].
    pub fn advance(&mut self) -> Result<()> {
        let (mini_batch, step) = (self.budget.mini_batch, self.step + 1);
        let train = &self.start.config().train;
        let clocks = schedule::clocks(train, mini_batch, self.fresh_since, step, self.seen);
        let (clocks, passes) = (&clocks[self.share.clone()], &mut self.learner.passes);
        for (index, clock) in clocks.iter().enumerate() {
            self.shape = self.feeder.advance()?;
            let size = self.networks.iter().position(|network| network.input == self.shape);
            let size = size.with_context(|| format!("no pass has the size {}", self.shape))?;
            let clock = Clock { accumulate: (index > 0).into(), ..*clock };
            match &mut self.exchange {
                Some(exchange) if index + 1 == clocks.len() => {
                    exchange.run(passes, size, &clock, &mut *self.member.link)?;
                }
                _ => passes[size].run(&clock)?,
            }
        }
        self.learner.update.run(&clocks[0])?;
        self.step += 1;
        self.seen = self.seen.saturating_add(train.batch as u64);
        if schedule::swap_step(train) == Some(self.step) {
            let parameters = &self.learner.parameters;
            parameters.upload(Arena::Values, &parameters.download(Arena::Average)?)?;
        }
        Ok(())
    }

    /// The loop of every rank but the first.
    pub fn follow(&mut self, stop: &AtomicBool) -> Result<()> {
        let mut guard = self.learner.guard()?;
        while self.member.await_step(stop, || guard.look().and_then(|()| guard.confirm()))? {
            self.advance()?;
        }
        self.target.device.queue().finish()
    }

    /// Says where the latest step stopped being finite, as all have `since` a step, and why that
    /// usually happens.
    pub fn diagnose(&self, since: u64) -> Result<String> {
        let (parameters, nodes) = (&self.learner.parameters, &self.networks[0].nodes);
        let weights = parameters.download(Arena::Values)?.layers;
        let gradients = parameters.download(Arena::Gradients)?.layers;
        let is_sound = |array: &Vec<f32>| array.iter().all(|value| value.abs() < GRADIENT_LIMIT);
        // The forward pass leaves each batch norm's statistics among the gradients.
        let overflows =
            |&at: &usize| !weights[at].is_finite() || !is_sound(&gradients[at].rolling_variance);
        let name = |layer: usize| format!("layer {layer} ({})", nodes[layer].layer.kind.name());
        let backward =
            gradients.iter().rposition(|layer| !layer.arrays().into_iter().all(is_sound));
        let place = match ((0..nodes.len()).find(overflows), backward) {
            (Some(layer), _) => format!("the output of {}", name(layer)),
            (None, Some(layer)) => format!("the gradient of {}", name(layer)),
            (None, None) => format!("the loss of {}", name(nodes.len() - 1)),
        };
        let Train { learning_rate, warmup, .. } = self.start.config().train;
        let cause = match since {
            1 => {
                "No weight had changed yet, so the likely cause is in the starting weights or in \
                  the images, which batch.jpg shows"
            }
            _ => &format!(
                "The likely cause is too high a learning rate: lower train.learning_rate (now \
                 {learning_rate}) or lengthen train.warmup (now {warmup})"
            ),
        };
        Ok(format!("It first shows in {place}. {cause}"))
    }
}
