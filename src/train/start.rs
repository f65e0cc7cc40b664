//! The state that training starts from: random weights, another model's, or an earlier run's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bytemuck::cast_slice;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::Request;
use crate::config::{Config, Optimizer};
use crate::data::{self, Dataset, Object, Sample, Task};
use crate::format::{self, Checkpoint, LAST, Loaded, Model, TrainState, Weights, darknet};
use crate::ops::Choice;

/// What the loop keeps in [`TrainState::extra`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Notes {
    /// The step after which the fresh layers began.
    pub fresh_since: u64,
    /// The device that `kernels` were chosen for.
    pub device: String,
    pub kernels: BTreeMap<String, Choice>,
    /// The [`Start::exam`] that the best score is from.
    pub exam: Option<u64>,
    /// The way from the run folder's real place to [`Request::backup`].
    pub backup: Option<String>,
    /// The same from the run folder as it was spelt, if a link makes that differ.
    pub backup_by_link: Option<String>,
}

impl Notes {
    pub fn of(state: &TrainState) -> Self {
        Self::deserialize(&state.extra).unwrap_or_default()
    }
}

/// Where step 1, or the step after a pause, finds things.
pub struct Start {
    pub checkpoint: Checkpoint,
    /// The file that the checkpoint was read from, unless the run is new.
    pub file: Option<PathBuf>,
    pub dataset: Dataset,
}

impl Start {
    /// Reads the config or the checkpoint. The data and a new run's weights wait for [`Self::load`].
    pub fn read(request: &Request) -> Result<Self> {
        if let Some(path) = request.resume.as_deref().filter(|path| format::is_ours(path)) {
            return Self::resume(path, request);
        }
        let Some(path) = &request.config else {
            let path = request.resume.as_deref().context("name a config to train")?;
            ensure!(path.exists(), "there is no run or checkpoint at {}", path.display());
            bail!("{} holds no network: name its .cfg too", path.display())
        };
        let mut config = Config::load(path, &request.overrides)?;
        config.data.path = request.data.clone().or(config.data.path);
        let model = Model { config, names: Vec::new(), weights: Weights::default(), seen: 0 };
        let checkpoint = Checkpoint { model, state: TrainState::default() };
        Ok(Self { checkpoint, file: None, dataset: Dataset::default() })
    }

    fn resume(path: &Path, request: &Request) -> Result<Self> {
        let file = if path.is_dir() { path.join(LAST) } else { path.into() };
        ensure!(file.exists(), "cannot resume: there is no {}", file.display());
        let mut checkpoint = Checkpoint::load(&file, &request.overrides)?;
        let Checkpoint { model, state } = &mut checkpoint;
        ensure!(
            state.fresh.len() == model.weights.layers.len(),
            "{} holds a model and no training state; fine-tune it with --weights",
            file.display()
        );
        if let Some(path) = &request.config {
            compare(path, &request.overrides, model)?;
        }
        model.config.data.path = request.data.clone().or(model.config.data.path.take());
        // One optimiser's buffers mean nothing to another.
        if (state.moments.len() == 1) != (model.config.train.optimizer == Optimizer::Sgd) {
            state.moments.clear();
        }
        let resizes = |(key, _)| matches!(key, "train.batch" | "train.subdivisions");
        if model.config.source.overrides().any(resizes) {
            state.mini_batch = 0;
        }
        Ok(Self { checkpoint, file: Some(file), dataset: Dataset::default() })
    }

    pub fn config(&self) -> &Config {
        &self.checkpoint.model.config
    }

    /// Checks the data, and makes or reads a new run's weights.
    pub fn load(&mut self, request: &Request) -> Result<()> {
        let wanted = data::Request { task: Some(Task::of(self.config())), train: true };
        self.dataset = data::load(&self.config().data, wanted)?;
        if self.file.is_some() {
            return self.dataset.align_classes(&self.checkpoint.model.names);
        }
        self.checkpoint = begin(self.config().clone(), self.dataset.classes.clone(), request)?;
        Ok(())
    }

    /// A hash of what a validation score depends on, besides the weights.
    pub fn exam(&self) -> u64 {
        let (net, mut hash) = (&self.config().net, Xxh3::new());
        hash.update(cast_slice(&[net.width, net.height, net.letterbox.into()].map(|n| n as u32)));
        for Sample { image, width, height, objects, .. } in &self.dataset.valid {
            hash.update(image.file_name().unwrap_or_default().as_encoded_bytes());
            hash.update(cast_slice(&[*width, *height]));
            for &Object { class, bounds, difficult, crowd } in objects {
                hash.update(cast_slice(&[class as u32, difficult.into(), crowd.into()]));
                hash.update(cast_slice(&bounds.corners()));
            }
        }
        hash.digest()
    }
}

/// Refuses a config for another network than a checkpoint's, and warns of other settings.
fn compare(path: &Path, overrides: &[String], model: &Model) -> Result<()> {
    let mut given = Config::load(path, overrides)?;
    given.forget_classes();
    given.set_classes(model.names.len())?;
    let outputs = |config: &Config| -> Result<Vec<_>> {
        Ok(config.network()?.nodes.iter().map(|node| node.output.channels).collect())
    };
    let (kept, path) = (&model.config, path.display());
    ensure!(
        outputs(&given)? == outputs(kept)?,
        "{path} is another network than the checkpoint's; to fine-tune, use --weights"
    );
    given.train.subdivisions = kept.train.subdivisions;
    if (&given.train, &given.augment, &given.net) != (&kept.train, &kept.augment, &kept.net) {
        log::warn!("the run keeps its own settings where {path} differs; change them with --set");
    }
    Ok(())
}

fn begin(mut config: Config, names: Vec<String>, request: &Request) -> Result<Checkpoint> {
    // `detector train` keeps to its .cfg, with which its backup files are read back.
    if request.weights.is_some() && request.backup.is_none() {
        config.forget_classes();
        config.suit_fine_tuning();
    }
    config.set_classes(names.len())?;
    let (seed, layers) = (config.train.seed, config.layers.len());
    let Loaded { weights, seen, loaded } = match (&request.weights, &request.resume) {
        (Some(path), _) => {
            let (cfg, layers) = (request.weights_cfg.clone(), request.weights_layers);
            let source = format::Source { path: path.clone(), config: cfg, layers };
            Loaded { seen: 0, ..format::transfer(&source, &config, &names, seed)? }
        }
        (None, Some(path)) => darknet::read(path, &config, seed)?,
        (None, None) => {
            let weights = Weights::random(&config.network()?, seed);
            Loaded { weights, seen: 0, loaded: vec![false; layers] }
        }
    };
    let (step, steps) = (seen / config.train.batch as u64, config.train.steps);
    ensure!(steps > 0, "{}: there are no steps to train", config.locate("train.steps"));
    if let Some(path) = request.resume.as_ref().filter(|_| step >= steps) {
        bail!(
            "{} has seen {seen} images, which is step {step} of {steps}, so nothing would be \
             trained; to fine-tune from step 0, use --weights (Darknet's -clear)",
            path.display()
        );
    }
    let nodes = config.network()?.nodes;
    let lacking = (0..layers).find(|&index| !loaded[index] && nodes[index].filters().is_some());
    if let Some((path, index)) = request.resume.as_ref().zip(lacking).filter(|_| step > 0) {
        log::warn!(
            "{} lacks layer {index}, which starts random although the run is at step {step}; the \
             file may be cut short. To start at step 0, use --weights (Darknet's -clear)",
            path.display()
        );
    }
    config.warn_of_test_batch();
    if config.train.freeze > 0 && !loaded.contains(&true) {
        log::warn!("{}: the frozen layers stay random", config.locate("train.freeze"));
    }
    let state = TrainState {
        step,
        fresh: loaded.iter().map(|loaded| !loaded).collect(),
        extra: serde_json::to_value(Notes { fresh_since: step, ..Notes::default() })?,
        ..TrainState::default()
    };
    Ok(Checkpoint { model: Model { config, names, weights, seen }, state })
}
