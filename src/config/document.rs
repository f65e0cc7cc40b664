//! A config as flat dotted keys that remember where they were written. TOML, `.cfg` and `--set` all
//! become one of these.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use toml::de::{DeArray, DeTable, DeValue, ValueDeserializer};
use toml::{Spanned, Value};

use super::limits;

/// Where a value came from.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Origin {
    Line(usize),
    /// A default of Darknet's, for the section at this line.
    Implied(usize),
    /// The whole argument of a `--set`.
    Override(String),
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub value: Value,
    pub origin: Origin,
    /// The key as the user wrote it.
    pub spelling: String,
}

/// The text that a config was read from, kept for messages.
#[derive(Clone, Debug, Default)]
pub struct Document {
    pub(super) file: PathBuf,
    pub(super) entries: BTreeMap<String, Entry>,
    /// The line at which each layer starts.
    pub(super) layers: Vec<usize>,
    /// Keys that have no effect, and values that were adjusted, each with its file and line.
    pub warnings: Vec<String>,
}

/// Configs that say the same are equal, wherever they were written.
impl PartialEq for Document {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Document {
    pub(super) fn new(file: &Path) -> Self {
        Self { file: file.into(), ..Self::default() }
    }

    pub(super) fn from_toml(text: &str, file: &Path) -> Result<Self> {
        let mut document = Self::new(file);
        let breaks: Vec<usize> = text.match_indices('\n').map(|found| found.0).collect();
        let line = |span: Range<usize>| breaks.partition_point(|&at| at < span.start) + 1;
        let root = DeTable::parse(text).map_err(|error| {
            let line = error.span().map_or(1, line);
            let source = text.lines().nth(line - 1).unwrap_or_default().trim();
            let source = source.replace(char::is_control, " ");
            anyhow!("{}: {} in `{source:.80}`", document.at(line), error.message())
        })?;
        for (key, value) in root.into_inner() {
            if key.get_ref() != "layers" {
                document.add(key.get_ref(), value, &line)?;
                continue;
            }
            let are_tables = |all: &&DeArray| all.iter().all(|layer| layer.get_ref().is_table());
            let Some(layers) = value.get_ref().as_array().filter(are_tables) else {
                bail!("{}: start each layer with [[layers]]", document.at(line(key.span())));
            };
            for layer in layers {
                let index = document.add_layer(line(layer.span()))?;
                document.add(&format!("layers.{index}"), layer.clone(), &line)?;
            }
        }
        Ok(document)
    }

    fn add(
        &mut self,
        key: &str,
        value: Spanned<DeValue>,
        line: &impl Fn(Range<usize>) -> usize,
    ) -> Result<()> {
        let at = line(value.span());
        ensure!(key.len() <= 200, "{}: unknown key `{key:.40}…`", self.at(at));
        if let DeValue::Table(table) = value.get_ref() {
            return table.iter().try_for_each(|(name, value)| {
                self.add(&format!("{key}.{}", name.get_ref()), value.clone(), line)
            });
        }
        let value = Value::deserialize(ValueDeserializer::from(value))
            .map_err(|error| anyhow!("{}: {}", self.at(at), error.message()))?;
        let spelling = last_part(key).into();
        self.entries.insert(key.into(), Entry { value, origin: Origin::Line(at), spelling });
        Ok(())
    }

    /// Starts a layer and returns its index.
    pub(super) fn add_layer(&mut self, line: usize) -> Result<usize> {
        let limit = limits::LAYERS;
        ensure!(self.layers.len() < limit, "{}: over the limit of {limit} layers", self.at(line));
        self.layers.push(line);
        Ok(self.layers.len() - 1)
    }

    /// Applies one `section.key=value`. Strings need no quotes, and lists no brackets.
    pub(super) fn set(&mut self, argument: &str) -> Result<()> {
        let Some((key, text)) = argument.split_once('=') else {
            bail!("--set {argument}: expected section.key=value, such as train.steps=100");
        };
        let (mut key, text) = (key.trim().to_string(), text.trim());
        if let Some(rest) = key.strip_prefix("layers.") {
            let count = self.layers.len();
            let layer = rest.split_once('.').and_then(|(index, name)| {
                let index = absolute_index(index.parse().ok()?, count)?;
                Some(format!("layers.{index}.{name}"))
            });
            key = layer.with_context(|| {
                format!("--set {argument}: expected layers.N.key=value, with N below {count}")
            })?;
        }
        let parse =
            |text: &str| text.parse::<Value>().ok().or_else(|| text.parse().ok().map(Value::Float));
        let list = || text.split(',').map(|item| parse(item.trim())).collect::<Option<Vec<_>>>();
        let value = parse(text).or_else(|| list().map(Value::Array)).unwrap_or_else(|| text.into());
        let is_name = key == "data.path" || key.ends_with("_split");
        let value = if is_name && !value.is_str() { text.into() } else { value };
        let origin = Origin::Override(argument.into());
        self.entries.insert(key.clone(), Entry { value, origin, spelling: key });
        Ok(())
    }

    pub fn file(&self) -> &Path {
        &self.file
    }

    pub(super) fn at(&self, line: usize) -> String {
        format!("{}:{line}", self.file.display())
    }

    /// Where `key` was given, as `file:line` or `--set …`. A key such as `layers.3.kernels.conv`
    /// that was left out gets its layer's line, and any other the file alone.
    pub fn locate(&self, key: &str) -> String {
        match self.entries.get(key).map(|entry| &entry.origin) {
            Some(Origin::Line(line) | Origin::Implied(line)) => self.at(*line),
            Some(Origin::Override(argument)) => format!("--set {argument}"),
            None => {
                let layer = key.strip_prefix("layers.").and_then(|rest| rest.split('.').next());
                let line = layer.and_then(|index| self.layers.get(index.parse::<usize>().ok()?));
                line.map_or_else(|| self.file.display().to_string(), |&line| self.at(line))
            }
        }
    }

    /// The keys that `--set` gave, with their values.
    pub fn overrides(&self) -> impl Iterator<Item = (&str, &Value)> {
        let set =
            self.entries.iter().filter(|(_, entry)| matches!(entry.origin, Origin::Override(_)));
        set.map(|(key, entry)| (key.as_str(), &entry.value))
    }

    /// Whether the user wrote `key`, in the file or with `--set`.
    pub fn states(&self, key: &str) -> bool {
        self.entries.get(key).is_some_and(|entry| !matches!(entry.origin, Origin::Implied(_)))
    }
}

/// The index below `count` that `index` means; negative ones count back from `count`.
pub(super) fn absolute_index(index: isize, count: usize) -> Option<usize> {
    let base = if index < 0 { count } else { 0 };
    base.checked_add_signed(index).filter(|&index| index < count)
}

pub(super) fn last_part(key: &str) -> &str {
    key.rsplit('.').next().unwrap_or(key)
}
