//! A trained network, from a run folder, a checkpoint, or a config with its weights.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::{BEST, Checkpoint, LAST, Weights, darknet::WeightsFile};
use crate::config::{Config, Kernels, Precision, has_any_extension, has_extension};
use crate::data::{self, is_numbered, numbered};

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    /// With its classes set.
    pub config: Config,
    /// One per class; `0`, `1`, … where they are not known.
    pub names: Vec<String>,
    pub weights: Weights,
    /// The number of images trained on.
    pub seen: u64,
}

#[derive(Clone, Debug, Default)]
pub struct ModelOptions {
    /// The weights that go with a config: a `.weights` file, a checkpoint or a run folder.
    pub weights: Option<PathBuf>,
    /// A file of class names.
    pub names: Option<PathBuf>,
    pub overrides: Vec<String>,
}

/// Whether `path` is a run folder or a checkpoint. Darknet's files go by any name, such as `.conv.29`.
pub fn is_ours(path: &Path) -> bool {
    path.is_dir() || has_extension(path, "safetensors")
}

/// The classes in the `.names` file that goes with a `.weights` file, if it has as many.
pub(super) fn names_beside(weights: &Path, classes: usize) -> Option<Vec<String>> {
    let names = data::read_names(&weights.with_extension("names")).ok();
    names.filter(|names| names.len() == classes && !is_numbered(names))
}

impl Model {
    pub fn load(path: &Path, options: &ModelOptions) -> Result<Self> {
        let shown = path.display();
        let is_config = !path.is_dir() && has_any_extension(path, &["toml", "cfg"]);
        let mut model = match &options.weights {
            Some(weights) if is_config => Self::with_weights(path, weights, &options.overrides)?,
            Some(_) => bail!("--weights goes with a .toml or .cfg file, not with {shown}"),
            None if is_config => {
                bail!("{shown} holds no weights: add --weights FILE, or name a run folder")
            }
            None if has_extension(path, "weights") => {
                bail!("{shown} holds no network: name its .cfg, followed by --weights {shown}")
            }
            None => Self::from_checkpoint(path, &options.overrides)?,
        };
        if let Some(file) = &options.names {
            let (names, classes) = (data::read_names(file)?, model.names.len());
            let (file, count) = (file.display(), names.len());
            ensure!(
                count == classes,
                "{file} has {count} names, and the network has {classes} classes"
            );
            model.names = names;
        }
        Ok(model)
    }

    /// From a checkpoint, or from a run folder's best, or else its last.
    pub(super) fn from_checkpoint(path: &Path, overrides: &[String]) -> Result<Self> {
        let found = [BEST, LAST].map(|name| path.join(name)).into_iter().find(|file| file.exists());
        ensure!(found.is_some() || !path.is_dir(), "{} has no {BEST} or {LAST}", path.display());
        let mut model = Checkpoint::load(found.as_deref().unwrap_or(path), overrides)?.into_model();
        // The kernels that trained it were chosen for another job, and perhaps another device.
        model.config.kernels = Kernels::default();
        model.config.layers.iter_mut().for_each(|layer| layer.kernels = Default::default());
        let source = &model.config.source;
        let (text, file) = (model.config.to_toml(), source.file().to_owned());
        model.config = Config::parse(&text, file, overrides)?;
        Ok(model)
    }

    fn with_weights(path: &Path, weights: &Path, overrides: &[String]) -> Result<Self> {
        let mut config = Config::load(path, overrides)?;
        if is_ours(weights) {
            let model = Self::from_checkpoint(weights, &[])?;
            config.set_classes(model.names.len())?;
            let shapes = |config: &Config| -> Result<Vec<_>> {
                Ok(config.network()?.nodes.iter().map(|node| node.filters()).collect())
            };
            let (ours, theirs) = (shapes(&config)?, shapes(&model.config)?);
            let mut layers = 0..ours.len().max(theirs.len());
            if let Some(index) = layers.find(|&index| ours.get(index) != theirs.get(index)) {
                bail!("{} is for another network: layer {index} differs", weights.display());
            }
            return Ok(Self { config, ..model });
        }
        let file = WeightsFile::open(weights)?;
        if config.classes().is_none() {
            config = file.resized(&config).with_context(|| {
                format!("{} fits {} with no class count", weights.display(), path.display())
            })?;
        }
        let loaded = file.read_whole(&config)?;
        // Darknet's weights never met bf16, whose rounding can move a score by a few hundredths.
        if config.kernels.layers.conv.is_none() {
            config.kernels.precision.get_or_insert(Precision::F32);
        }
        if !config.is_classifier() && !config.source.states("net.letterbox") {
            log::info!(
                "assuming that images were stretched in training; if not, --set net.letterbox=true"
            );
        }
        let classes = config.network()?.classes;
        let names = names_beside(weights, classes).unwrap_or_else(|| numbered(classes));
        Ok(Self { config, names, weights: loaded.weights, seen: loaded.seen })
    }

    /// Whether the classes have real names.
    pub fn is_named(&self) -> bool {
        !is_numbered(&self.names)
    }
}
