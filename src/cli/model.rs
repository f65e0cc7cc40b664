//! MODEL on the command line, and a pass of it over image files.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, bail, ensure};

use super::{Options, Overrides};
use crate::data::Task;
use crate::eval::{Filter, Prediction, Predictor};
use crate::format::{Model, ModelOptions};
use crate::net::Folded;
use crate::ops::Target;
use crate::{threads, tune};

#[derive(clap::Args)]
pub struct ModelArgs {
    /// A run folder, a checkpoint, or a config with --weights
    #[arg(value_name = "MODEL")]
    pub path: PathBuf,
    /// The weights for a .toml or .cfg
    #[arg(long, value_name = "FILE")]
    pub weights: Option<PathBuf>,
    /// Class names, one a line
    #[arg(long, value_name = "FILE")]
    pub names: Option<PathBuf>,
}

impl ModelArgs {
    pub fn load(&self, Overrides { set }: &Overrides) -> Result<Model> {
        let (weights, names) = (self.weights.clone(), self.names.clone());
        Model::load(&self.path, &ModelOptions { weights, names, overrides: set.clone() })
    }

    pub fn load_for(&self, task: Task, options: &Options) -> Result<Model> {
        let model = self.load(&options.overrides)?;
        match Task::of(&model.config) {
            own if own == task => Ok(model),
            Task::Detect => bail!("this model is a detector; use `trainer detect`"),
            Task::Classify => bail!("this model is a classifier; use `trainer classify`"),
        }
    }
}

/// A model, a device, and the model's weights ready for it.
pub struct Opened<'a> {
    model: &'a Model,
    pub target: Target,
    pub weights: Folded,
}

impl<'a> Opened<'a> {
    pub fn new(model: &'a Model, options: &Options) -> Result<Self> {
        let job = tune::Job { config: &model.config, batch: 1, training: false };
        let fold = || Folded::new(&model.config.network()?, &model.weights);
        let (weights, target) = threads::beside(fold, || tune::open(&options.device, job));
        Ok(Self { model, target: target?, weights: weights? })
    }

    /// Passes over image files as [`Predictor::run`] does. One that cannot be read is an error only
    /// after the others have had their turn.
    pub fn each_image<T: Send>(
        &self,
        paths: &[PathBuf],
        filter: Filter,
        work: impl Fn(usize, Prediction) -> Result<T> + Sync,
        mut sink: impl FnMut(T) -> Result<()> + Send,
    ) -> Result<()> {
        let Self { model, target, weights } = self;
        let (started, mut unreadable) = (Instant::now(), 0);
        let mut predictor = Predictor::new(target, &model.config, paths.into(), filter, false)?;
        let work = |index, read: Result<Prediction>| read.map(|prediction| work(index, prediction));
        predictor.run(weights, work, |read| match read {
            Ok(worked) => sink(worked?),
            Err(error) => {
                log::error!("{error:#}");
                unreadable += 1;
                Ok(())
            }
        })?;
        log_rate(paths.len(), started);
        ensure!(unreadable == 0, "{unreadable} of {} images could not be read", paths.len());
        Ok(())
    }
}

/// Says how fast a pass over images was, if they were enough to tell. A predictor decodes while it
/// is being made, so `started` is from before that.
pub fn log_rate(images: usize, started: Instant) {
    let seconds = started.elapsed().as_secs_f64();
    if images >= 100 {
        log::info!("{images} images in {seconds:.2} s: {:.0} images/s", images as f64 / seconds);
    }
}
