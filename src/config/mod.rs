//! TOML and Darknet `.cfg` files as plain structs. Knows nothing of OpenCL.
//!
//! Text becomes a [`Document`] of flat keys (`document`, `darknet`), each struct's `keys` turns that
//! into a [`Config`] and back (`recipe`, `kinds`), and `shapes` makes a [`Network`] of it.

mod activation;
mod classes;
mod darknet;
mod document;
mod fine_tuning;
mod heads;
mod kernels;
mod keys;
mod kinds;
mod layer;
pub mod limits;
mod network;
mod presets;
mod recipe;
mod rule;
mod shapes;
#[cfg(test)]
pub(crate) mod tests;
mod text;

use std::{path::Path, sync::Arc};

pub use activation::*;
use anyhow::{Result, bail, ensure};
pub use document::Document;
use document::Origin;
pub use heads::*;
use itertools::Itertools;
pub use kernels::*;
use keys::{Key, Keys};
pub use kinds::*;
pub use layer::*;
pub use network::*;
pub use recipe::*;
pub use text::*;

const SECTIONS: [&str; 5] = ["data", "train", "augment", "kernels", "net"];

/// Everything that describes a training run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub data: Data,
    pub train: Train,
    pub augment: Augment,
    pub kernels: Kernels,
    pub net: Net,
    pub layers: Vec<Layer>,
    /// Where each key was written.
    pub source: Arc<Document>,
}

impl Config {
    /// Reads a TOML or `.cfg` file, applies `section.key=value` overrides and logs any warnings.
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self> {
        refuse_other_inputs(path)?;
        let config = Self::parse(&read_text(path, limits::CONFIG_MIB)?, path, overrides)?;
        config.source.warnings.iter().for_each(|warning| log::warn!("{warning}"));
        Ok(config)
    }

    /// Parses `text` as if it were the file at `path`, whose extension says whether it is a `.cfg`.
    /// The layers are known to fit together afterwards.
    pub fn parse(text: &str, path: impl AsRef<Path>, overrides: &[String]) -> Result<Self> {
        let path = path.as_ref();
        let mut document = match has_extension(path, "cfg") {
            true => darknet::read(text, path)?,
            false => Document::from_toml(text, path)?,
        };
        let (of_layers, others): (Vec<_>, _) =
            overrides.iter().partition(|argument| argument.starts_with("layers."));
        others.into_iter().try_for_each(|argument| document.set(argument))?;
        document.expand_preset()?;
        of_layers.into_iter().try_for_each(|argument| document.set(argument))?;
        let mut config = Self::from_document(document)?;
        if let Some(data) = &mut config.data.path
            && matches!(config.source.entries["data.path"].origin, Origin::Line(_))
        {
            // A backslash separates on every system, so that a config made on Windows travels.
            let portable = data.to_string_lossy().replace('\\', "/");
            *data = path.parent().unwrap_or(path).join(portable);
        }
        config.trial_network()?;
        if let Some(classes) = config.classes() {
            config.set_classes(classes)?;
        }
        Ok(config)
    }

    fn from_document(mut document: Document) -> Result<Self> {
        let sections = [&SECTIONS[..], &["layers"]].concat();
        for key in document.entries.keys() {
            let (at, (section, rest)) =
                (document.locate(key), key.split_once('.').unwrap_or((key, "")));
            ensure!(
                !rest.is_empty(),
                "{at}: `{key}` belongs in a section: {}",
                sections.join(", ")
            );
            if !sections.contains(&section) {
                bail!("{at}: unknown section `{section}`; {}", expected_one_of(section, &sections));
            }
        }
        let (mut config, mut classes, mut anchors) = (Self::default(), None, vec![]);
        let [data, train, augment, kernels, mut net] = config.section_keys(Some(&document));
        net.key("classes", &mut classes, None, rule::auto(heads::CLASSES));
        net.key("anchors", &mut anchors, vec![], rule::sizes());
        net.key("preset", &mut String::new(), String::new(), rule::word());
        [&data, &train, &augment, &kernels, &net].into_iter().try_for_each(Keys::finish)?;
        for Key { path, is_idle, .. } in train.listed {
            if is_idle && document.states(&path) {
                let (at, name) = (document.locate(&path), &document.entries[&path].spelling);
                document.warnings.push(format!("{at}: `{name}` has no effect under this policy"));
            }
        }
        ensure!(!document.layers.is_empty(), "{}: there are no layers", document.file.display());
        // Defaults depend on the layers around, so the first pass finds out what those are.
        config.layers = vec![Layer::default(); document.layers.len()];
        for _pass in 0..2 {
            for index in 0..config.layers.len() {
                config.layer_keys(index, Some(&document)).finish()?;
            }
        }
        config.source = Arc::new(document);
        if config.source.states("net.classes") {
            config.forget_classes();
        }
        if !anchors.is_empty() {
            config.set_anchors(&anchors)?;
        }
        classes.map_or(Ok(()), |classes| config.set_classes(classes))?;
        Ok(config)
    }

    /// A pass over each of `SECTIONS`.
    fn section_keys<'a>(&mut self, source: Option<&'a Document>) -> [Keys<'a>; 5] {
        let mut passes = SECTIONS.map(|section| Keys::new(source, section));
        let [data, train, augment, kernels, net] = &mut passes;
        self.data.keys(data);
        self.train.keys(train);
        self.augment.keys(augment);
        self.kernels.keys(kernels);
        self.net.keys(net);
        passes
    }

    /// TOML that parses to this config from any folder, and whatever the defaults later become.
    pub fn to_toml(&self) -> String {
        let mut config = self.clone();
        config.data.path = config.data.path.map(|path| std::path::absolute(&path).unwrap_or(path));
        let table = |title: String, keys: Keys| {
            let line = |key: Key| Some(format!("{} = {}\n", key.name, key.value?));
            title + &String::from_iter(keys.listed.into_iter().filter_map(line))
        };
        let sections = SECTIONS.iter().zip(config.section_keys(None));
        let layers = (0..self.layers.len())
            .map(|index| table(format!("[[layers]] # {index}\n"), config.layer_keys(index, None)));
        sections.map(|(name, keys)| table(format!("[{name}]\n"), keys)).chain(layers).join("\n")
    }

    /// Warns of a batch that stock `.cfg` files have for testing.
    pub fn warn_of_test_batch(&self) {
        if self.train.batch == 1 {
            log::warn!(
                "{}: a batch of 1 is for testing, and will not train well; set it to 64 or so, \
                 as with `--set train.batch=64`",
                self.locate("train.batch")
            );
        }
    }

    /// Where a key such as `kernels.conv` or `layers.3.kernels.conv` was given, to start a message.
    pub fn locate(&self, key: &str) -> String {
        self.source.locate(key)
    }
}

/// Says what to do with a model or a data set that was given in place of a config.
fn refuse_other_inputs(path: &Path) -> Result<()> {
    let advice = if has_any_extension(path, &["safetensors", "weights"])
        || path.join("metrics.csv").exists()
    {
        "a model goes after `--resume` or `--weights`"
    } else if path.is_dir() || has_any_extension(path, &["data", "yaml", "yml", "json"]) {
        "`trainer init` writes one for a data set"
    } else {
        return Ok(());
    };
    bail!("{}: expected a .toml or .cfg config; {advice}", path.display())
}
