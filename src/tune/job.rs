//! The operations that a network will ask of a device.

use anyhow::Result;

use crate::config::{Config, Train};
use crate::net::{Inference, Setup};
use crate::ops::{Chosen, Plan, Target};
use crate::verify::{Case, suite};

/// Boxes in a synthetic image.
const BOXES: usize = 15;

/// Passes of a network at its nominal size.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub config: &'a Config,
    /// Images in one pass.
    pub batch: usize,
    pub training: bool,
}

/// One operation at one shape, and the layers that run it.
pub struct Work {
    pub case: Box<dyn Case>,
    pub chosen: Chosen,
    pub layers: Vec<usize>,
}

/// `config`, with twenty classes if it leaves their number to the data.
pub fn with_classes(config: &Config) -> Result<Config> {
    let mut config = config.clone();
    if config.classes().is_none() {
        config.set_classes(20)?;
    }
    Ok(config)
}

impl<'a> Job<'a> {
    /// Training on one device, with the subdivisions that `config` states.
    pub fn training(config: &'a Config) -> Self {
        let batch = (config.train.batch / config.train.subdivisions.unwrap_or(1)).max(1);
        Self { config, batch, training: true }
    }

    /// Calls `act` with the setup in which a step is one pass over synthetic labels.
    pub(super) fn with_setup<T>(self, act: impl FnOnce(&Setup) -> Result<T>) -> Result<T> {
        let (config, mini_batch) = (self.config, self.batch);
        let (networks, fresh) = (&[config.network()?], &vec![false; config.layers.len()]);
        let train = &Train { batch: mini_batch, ..config.train.clone() };
        let max_boxes = if config.is_classifier() { 1 } else { BOXES };
        act(&Setup { networks, train, mini_batch, max_boxes, fresh })
    }

    /// The plan of one pass, which cannot be bound.
    pub(super) fn sketch(self, target: &Target) -> Result<Plan> {
        let config = &with_classes(self.config)?;
        if !self.training {
            return Ok(Inference::new(&target.dry(), &config.network()?, self.batch)?.plan);
        }
        Job { config, ..self }.with_setup(|setup| Ok(setup.sketch(target)?.swap_remove(0)))
    }

    /// The different operations for which `target` would choose a variant.
    pub fn workload(self, target: &Target) -> Result<Vec<Work>> {
        let mut all: Vec<Work> = Vec::new();
        for chosen in self.sketch(target)?.chosen {
            if let Some(same) = all.iter_mut().find(|work| work.chosen.problem == chosen.problem) {
                same.layers.extend(chosen.layer);
            } else if let Some(case) = suite::of_choice(&chosen) {
                all.push(Work { case, layers: Vec::from_iter(chosen.layer), chosen });
            }
        }
        Ok(all)
    }
}
