//! A network's parameters and optimiser state on the device.

use anyhow::{Context, Result, ensure};
use half::bf16;
use half::vec::HalfFloatVecExt;

use super::Layout;
use crate::config::{Network, Optimizer, Train};
use crate::format::Weights;
use crate::opencl::{Buffer, Device};
use crate::ops::update::Arenas;
use crate::ops::{Plan, Slice, Target};

/// One `f32` for each place of the [`Layout`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arena {
    Values,
    Gradients,
    Moment(usize),
    Average,
}

impl Arena {
    /// The arenas that training with these settings has.
    pub fn all(train: &Train) -> Vec<Self> {
        let moments = if train.optimizer == Optimizer::Sgd { 1 } else { 2 };
        let average = (train.ema > 0.0).then_some(Self::Average);
        [Self::Values, Self::Gradients]
            .into_iter()
            .chain((0..moments).map(Self::Moment))
            .chain(average)
            .collect()
    }
}

/// A plan's view of the parameters.
#[derive(Clone, Copy)]
pub(super) struct Views {
    pub values: Slice,
    /// The values in the plan's precision.
    pub stored: Slice,
}

/// Weights as inference wants them. They need no device, so they can be made while one is opening.
pub struct Folded {
    values: Vec<f32>,
    rounded: Vec<bf16>,
}

impl Folded {
    pub fn new(network: &Network, weights: &Weights) -> Result<Self> {
        let values = Layout::new(network, true).pack(&weights.folded())?;
        Ok(Self { rounded: Vec::from_f32_slice(&values), values })
    }
}

pub struct Parameters {
    pub layout: Layout,
    device: Device,
    arenas: Vec<(Arena, Buffer)>,
    shadow: Option<Buffer>,
}

impl Parameters {
    pub(super) fn new(
        target: &Target,
        network: &Network,
        folded: bool,
        arenas: &[Arena],
    ) -> Result<Self> {
        let (layout, device) = (Layout::new(network, folded), target.device.clone());
        let zeros = |element_bytes| Buffer::zeroed(&device, layout.len * element_bytes);
        let arenas = arenas
            .iter()
            .map(|&arena| Ok((arena, zeros(size_of::<f32>())?)))
            .collect::<Result<_>>()?;
        let shadow = target.is_bf16().then(|| zeros(size_of::<bf16>())).transpose()?;
        Ok(Self { layout, device, arenas, shadow })
    }

    pub fn buffer(&self, arena: Arena) -> Result<&Buffer> {
        let found = self.arenas.iter().find(|(name, _)| *name == arena);
        found.map(|(_, buffer)| buffer).with_context(|| format!("there is no arena {arena:?}"))
    }

    pub fn upload(&self, arena: Arena, weights: &Weights) -> Result<()> {
        let values = self.layout.pack(weights)?;
        self.device.queue().write(self.buffer(arena)?, 0, &values)?;
        let shadow = self.shadow.as_ref().filter(|_| arena == Arena::Values);
        shadow.map_or(Ok(()), |to| {
            self.device.queue().write(to, 0, &Vec::<bf16>::from_f32_slice(&values))
        })
    }

    /// Fills the values of an [`super::Inference`].
    pub fn upload_folded(&self, Folded { values, rounded }: &Folded) -> Result<()> {
        ensure!(values.len() == self.layout.len, "the weights are for another network");
        self.device.queue().write(self.buffer(Arena::Values)?, 0, values)?;
        self.shadow.as_ref().map_or(Ok(()), |to| self.device.queue().write(to, 0, rounded))
    }

    /// Waits for the device, and reads an arena.
    pub fn download(&self, arena: Arena) -> Result<Weights> {
        let values = self.device.queue().read(self.buffer(arena)?, 0, self.layout.len)?;
        Ok(self.layout.unpack(&values))
    }

    pub(super) fn slice(&self, plan: &mut Plan, arena: Arena) -> Result<Slice> {
        Ok(plan.external(self.buffer(arena)?, size_of::<f32>()))
    }

    pub(super) fn views(&self, plan: &mut Plan) -> Result<Views> {
        let values = self.slice(plan, Arena::Values)?;
        let shadow = self.shadow.as_ref().map(|shadow| plan.external(shadow, size_of::<bf16>()));
        Ok(Views { values, stored: shadow.unwrap_or(values) })
    }

    pub(super) fn arenas(&self, plan: &mut Plan) -> Result<Arenas> {
        let Views { values, stored } = self.views(plan)?;
        Ok(Arenas {
            values,
            shadow: (stored != values).then_some(stored),
            gradients: self.slice(plan, Arena::Gradients)?,
            moments: (0..).map_while(|index| self.slice(plan, Arena::Moment(index)).ok()).collect(),
            average: self.slice(plan, Arena::Average).ok(),
        })
    }
}
