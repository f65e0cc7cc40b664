//! Ultralytics' `data.yaml`, which names the classes and each split's folders or lists.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_yaml_ng::Value;

use super::{Entry, Query, Source, is_split, numbered, yolo};
use crate::data::Problem;
use crate::data::files::{self, MAX_CLASSES, SMALL_FILE};
use crate::data::problem::quote;

struct Yaml<'a> {
    path: &'a Path,
    text: String,
    value: Value,
}

impl<'a> Yaml<'a> {
    fn read(path: &'a Path) -> Result<Self, Problem> {
        // YAML does not indent with tabs or no-break spaces, but editors and web pages do.
        let text = files::read_text(path, SMALL_FILE)?.replace('\t', "  ").replace('\u{a0}', " ");
        let value = serde_yaml_ng::from_str(&text)
            .map_err(|error| Problem::error(path, error.location().map(|at| at.line()), error))?;
        Ok(Self { path, text, value })
    }

    /// A problem on the line that sets `key`.
    fn error(&self, key: &str, message: impl std::fmt::Display) -> Problem {
        let sets = |line: &str| line.split(':').next().map(str::trim) == Some(key);
        let line = files::lines(&self.text).find(|(_, line)| sets(line));
        Problem::error(self.path, line.map(|(number, _)| number), message)
    }

    fn classes(&self) -> Result<Vec<String>, Problem> {
        let count = self.value["nc"].as_u64().map(|count| count as usize);
        let names: Option<Vec<_>> = match &self.value["names"] {
            Value::Null => count.filter(|count| *count <= MAX_CLASSES).map(numbered),
            Value::Sequence(names) => names.iter().map(scalar).collect(),
            Value::Mapping(names) => {
                let name = |at: usize| names.get(Value::from(at)).or(names.get(at.to_string()));
                (0..names.len()).map(|class| name(class).and_then(scalar)).collect()
            }
            _ => None,
        };
        let expected =
            "expected `names` to list the classes, or to number them from 0 without gaps";
        let names = names.ok_or_else(|| self.error("names", expected))?;
        if let Some(count) = count.filter(|count| *count != names.len()) {
            let message = format!("`nc` is {count}, but `names` has {}", names.len());
            return Err(self.error("nc", message));
        }
        Ok(names)
    }

    /// Where relative paths may start. `path` often names a folder on another machine, and
    /// exporters write `../train` for a folder beside the file.
    fn bases(&self) -> Vec<PathBuf> {
        let own = files::parent(self.path);
        let around = [own.to_owned(), own.join(".."), PathBuf::new()];
        let root = scalar(&self.value["path"]).filter(|root| !root.is_empty());
        let roots = root.map(|root| around.map(|base| base.join(files::portable(&root))));
        roots.into_iter().flatten().chain([own.into(), PathBuf::new()]).collect()
    }

    /// The folders and lists of `split`.
    fn paths(&self, split: &str) -> Result<Vec<PathBuf>, Problem> {
        let items = match &self.value[split] {
            Value::Sequence(items) => &items[..],
            item => std::slice::from_ref(item),
        };
        let bases = self.bases();
        let locate = |item| {
            let expected = format!("expected `{split}` to name a folder or a list of images");
            let text = scalar(item).ok_or_else(|| self.error(split, expected))?;
            let beside = || files::locate(text.strip_prefix("../")?, &bases);
            let path = files::locate(&text, &bases).or_else(beside);
            path.ok_or_else(|| self.error(split, format!("cannot find {}", quote(&text))))
        };
        items.iter().map(locate).collect()
    }

    fn entries(&self, split: &str) -> Result<Vec<Entry>> {
        let (bases, mut entries) = (self.bases(), Vec::new());
        for path in self.paths(split)? {
            entries.extend(if path.is_dir() {
                yolo::entries(files::images_below(&path)?)
            } else {
                yolo::listed_entries(&path, &[&[files::parent(&path).into()], &bases[..]].concat())?
            });
        }
        Ok(entries)
    }

    fn splits(&self) -> Vec<&str> {
        let entries = self.value.as_mapping().into_iter().flatten();
        let given = entries.filter(|(_, value)| !value.is_null() && value.as_str() != Some(""));
        let keys = given.filter_map(|(key, _)| key.as_str());
        keys.filter(|key| is_split(&key.to_lowercase())).collect()
    }
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        Value::Bool(flag) => Some(flag.to_string()),
        _ => None,
    }
}

/// Whether `path` describes a data set, and is not some other YAML file.
pub(super) fn is_one(path: &Path) -> bool {
    files::name(path).starts_with("data") || Yaml::read(path).is_ok_and(|y| !y.splits().is_empty())
}

pub(super) fn read(path: &Path, query: Query) -> Result<Source> {
    let yaml = Yaml::read(path)?;
    let classes = yaml.classes()?;
    let splits = yaml.splits();
    let [train, valid] = query.choose(&splits, <&str>::to_string)?;
    let valid = valid.map(|split| yaml.entries(split)).transpose()?;
    let train = match query.train || valid.is_none() {
        true => yaml.entries(train.unwrap_or(&"train"))?,
        false => Vec::new(),
    };
    let (format, has_keypoints) = ("Ultralytics", !yaml.value["kpt_shape"].is_null());
    let paths = splits.iter().flat_map(|split| yaml.paths(split).unwrap_or_default());
    let lists = paths.filter(|path| path.is_file()).collect();
    Ok(Source { format, classes, train, valid, lists, has_keypoints, ..Source::default() })
}
