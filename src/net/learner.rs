//! A network that is ready to train on one device.

use anyhow::Result;

use super::forward::{Forward, Training};
use super::{Arena, Parameters, backward};
use crate::config::{Network, Train};
use crate::opencl::Buffer;
use crate::ops::head::Head;
use crate::ops::update::{self, Record};
use crate::ops::{Batch, Guard, Memory, Phase, Plan, Pool, Replay, Target};

/// Records in [`Learner::ring`].
pub const RING_LEN: usize = 1024;

#[derive(Clone, Copy)]
pub struct Setup<'a> {
    /// The network at each input size that training uses; at least one.
    pub networks: &'a [Network],
    pub train: &'a Train,
    /// Images in one pass on this device.
    pub mini_batch: usize,
    /// The most boxes that an image can have.
    pub max_boxes: usize,
    /// For each layer, whether its batch norm started from nothing.
    pub fresh: &'a [bool],
}

impl Setup<'_> {
    /// The plan of a pass for each input size, and last that of the update, made without
    /// allocating. They say which kernels a [`Learner`] would use.
    pub fn sketch(&self, target: &Target) -> Result<Vec<Plan>> {
        let Learner { mut passes, update, .. } = Learner::plan(&target.dry(), self)?;
        passes.push(update);
        Ok(passes)
    }

    /// What a [`Learner`] would take.
    pub fn memory(&self, target: &Target) -> Result<Memory> {
        Ok(Memory::of(&Vec::from_iter(&self.sketch(target)?)))
    }
}

/// A step fills [`Self::batch`] and runs one of [`Self::passes`] for each mini-batch, and then runs
/// [`Self::update`]. Nothing is allocated or compiled after [`Self::new`].
pub struct Learner<Steps = Replay> {
    /// All zero at first.
    pub parameters: Parameters,
    pub batch: Batch,
    /// Forward, loss and backward, for each of [`Setup::networks`]. Layers finish their gradients
    /// in descending order.
    pub passes: Vec<Steps>,
    pub update: Steps,
    /// The [`Record`] of each step, at `step % RING_LEN`.
    pub ring: Buffer,
    /// The heads of the first pass. Their tensors can be read only if they are kept before binding.
    pub heads: Vec<Head>,
}

impl Learner {
    pub fn new(target: &Target, setup: &Setup) -> Result<Self> {
        Learner::plan(target, setup)?.bind()
    }

    pub fn guard(&self) -> Result<Guard> {
        Guard::new(&self.update.plan.target, self.passes.iter().chain([&self.update]))
    }
}

impl Learner<Plan> {
    pub fn plan(target: &Target, setup: &Setup) -> Result<Self> {
        let Setup { networks, train, mini_batch, max_boxes, fresh } = *setup;
        let (nominal, inputs) = (&networks[0], networks.iter().map(|network| network.input));
        let largest = inputs.max_by_key(|input| input.width * input.height).unwrap_or_default();
        let parameters = Parameters::new(target, nominal, false, &Arena::all(train))?;
        let batch = Batch::new(target, mini_batch, largest, max_boxes)?;
        let ring = Buffer::zeroed(&target.device, RING_LEN * size_of::<Record>())?;
        let (layout, frozen) = (&parameters.layout, nominal.frozen(train));

        let (mut passes, mut heads) = (Vec::new(), None);
        for network in networks {
            let mut plan = Plan::new(target);
            let gradients = parameters.slice(&mut plan, Arena::Gradients)?;
            let (images, truths) =
                (batch.images(&mut plan, network.input), batch.truths(&mut plan));
            let training = Some(Training { gradients, fresh });
            let forward = Forward::plan(&mut plan, network, &parameters, images, training)?;
            heads.get_or_insert(backward::plan(&mut plan, &forward, truths, gradients, frozen)?);
            passes.push(plan);
        }

        let mut update = Plan::new(target);
        update.phase = Phase::Update;
        let (arenas, records) =
            (parameters.arenas(&mut update)?, update.external(&ring, size_of::<Record>()));
        update::update(
            &mut update,
            train,
            &arenas,
            &layout.segments(nominal, frozen, fresh),
            records,
        )?;
        Ok(Self { parameters, batch, passes, update, ring, heads: heads.unwrap_or_default() })
    }

    pub fn bind(self) -> Result<Learner> {
        let Self { parameters, batch, passes, update, ring, heads } = self;
        let all: Vec<_> = passes.iter().chain([&update]).collect();
        Plan::compile(&all)?;
        let pool = Pool::new(&update.target.device, &all)?;
        let passes = passes.into_iter().map(|plan| Replay::in_pool(plan, &pool));
        let (passes, update) = (passes.collect::<Result<_>>()?, Replay::in_pool(update, &pool)?);
        Ok(Learner { parameters, batch, passes, update, ring, heads })
    }
}
