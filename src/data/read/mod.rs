//! One reader per format. A reader finds the images and parses their labels; `check` judges them.
//!
//! An error that is not a [`Problem`] is about the whole of the path that was given to [`read`].

mod classes;
mod coco;
mod darknet;
mod folder;
mod pose;
mod ultralytics;
mod unlisted;
mod voc;
mod yolo;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;
use rayon::prelude::*;

use super::problem::quote;
use super::{Problem, Repair, Task, files};
use crate::config::{has_any_extension, has_extension};

pub use darknet::DataFile;
pub(super) use unlisted::unlisted;

/// A label as its file gives it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Label {
    pub class: usize,
    /// Centre and size, in the entry's unit.
    pub bounds: [f64; 4],
    pub line: Option<usize>,
    /// The annotation's id, in a file that has no useful lines.
    pub id: Option<u64>,
    pub difficult: bool,
    pub crowd: bool,
    /// The other reading of a YOLO line that has more than a box.
    pub pose: Option<Box<pose::Pose>>,
}

/// Centre and size from two opposite corners.
fn between([x1, y1, x2, y2]: [f64; 4]) -> [f64; 4] {
    [(x1 + x2) / 2.0, (y1 + y2) / 2.0, (x2 - x1).abs(), (y2 - y1).abs()]
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Unit {
    #[default]
    Fractions,
    /// With the image size that the label file states, if it does.
    Pixels(Option<[f64; 2]>),
}

/// An image and its labels.
#[derive(Clone, Debug, Default)]
pub(super) struct Entry {
    pub image: PathBuf,
    pub id: Option<u64>,
    /// The file that the labels came from.
    pub file: PathBuf,
    pub unit: Unit,
    pub labels: Vec<Label>,
    /// Each label's class, where files give it by name.
    pub names: Vec<String>,
    /// The image is known not to exist, and `problems` says so.
    pub absent: bool,
    pub problems: Vec<Problem>,
}

impl Entry {
    /// The image that `file` spells as `text`, which `fault` leads up to.
    fn absent(text: &str, file: &Path, line: Option<usize>, fault: &str) -> Self {
        let problems = vec![Problem::error(file, line, format!("{fault} {}", quote(text)))];
        Self { image: files::portable(text), absent: true, problems, ..Self::default() }
    }

    fn unlabelled(image: PathBuf, tried: &[PathBuf]) -> Self {
        let tried = tried.iter().map(|path| path.display()).join(", ");
        let message = format!("no label file, so it is a background; tried {tried}");
        let problem = Problem::warning(&image, None, message).repaired(Repair::NoLabels);
        Self { image, problems: vec![problem], ..Self::default() }
    }

    fn of_class(image: PathBuf, class: usize) -> Self {
        let label = Label { class, bounds: [0.5, 0.5, 1.0, 1.0], ..Label::default() };
        Self { file: image.clone(), image, labels: vec![label], ..Self::default() }
    }
}

/// The `entry` of each image that `list` names from one of `bases`, given also its line.
fn listed(
    list: &Path,
    bases: &[PathBuf],
    entry: impl Fn(PathBuf, usize) -> Entry + Sync,
) -> Result<Vec<Entry>> {
    let text = files::read_text(list, files::LARGE_FILE)?;
    let lines = files::lines(&text).filter(|(_, text)| !files::is_junk(&files::portable(text)));
    let entry = |(line, text)| match files::locate_from(list, text, bases) {
        Some(image) => entry(image, line),
        None => Entry::absent(text, list, Some(line), "cannot find the image"),
    };
    Ok(Vec::from_iter(lines).into_par_iter().map(entry).collect())
}

/// Reads image paths, one a line, from the working folder or the list's own.
pub fn read_list(path: &Path) -> Result<Vec<PathBuf>> {
    let entries =
        listed(path, &files::bases(&[path]), |image, _| Entry { image, ..Entry::default() })?;
    Ok(entries.into_iter().map(|entry| entry.image).collect())
}

/// A data set before it is checked.
#[derive(Debug, Default)]
pub(super) struct Source {
    pub format: &'static str,
    pub classifies: bool,
    /// Empty if nothing names the classes.
    pub classes: Vec<String>,
    pub category_ids: Option<Vec<u64>>,
    pub train: Vec<Entry>,
    /// `None` asks for a share of `train` to be held out.
    pub valid: Option<Vec<Entry>>,
    pub held_out: bool,
    /// The files that name each split's images, used or not. Empty if the splits are whole folders.
    pub lists: Vec<PathBuf>,
    /// Whether the data says that its boxes are followed by keypoints.
    pub has_keypoints: bool,
    pub problems: Vec<Problem>,
}

impl Source {
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.train.iter().chain(self.valid.iter().flatten())
    }

    pub fn labels(&self) -> impl Iterator<Item = &Label> {
        self.entries().flat_map(|entry| &entry.labels)
    }
}

/// What to read.
#[derive(Clone, Copy)]
pub(super) struct Query<'a> {
    pub task: Option<Task>,
    /// A reader may leave the training split out if this is false.
    pub train: bool,
    pub train_split: Option<&'a str>,
    pub valid_split: Option<&'a str>,
}

const TRAIN_NAMES: [&str; 3] = ["train", "training", "trainval"];
const VALID_NAMES: [&str; 5] = ["val", "valid", "validation", "test", "testing"];

/// The name without a year, as in `train2017`.
fn without_year(name: &str) -> &str {
    name.trim_end_matches(|c: char| c.is_ascii_digit())
}

fn is_split(name: &str) -> bool {
    TRAIN_NAMES.iter().chain(&VALID_NAMES).any(|split| *split == without_year(name))
}

impl Query<'_> {
    fn names(&self, split: &str) -> bool {
        [self.train_split, self.valid_split].contains(&Some(split))
    }

    /// Picks the training and validation splits among `all` that the data has, by their `name`.
    fn choose<'a, T>(
        &self,
        all: &'a [T],
        name: impl Fn(&T) -> String,
    ) -> Result<[Option<&'a T>; 2]> {
        let splits: Vec<_> = all.iter().map(name).collect();
        let find = |name: &str| {
            let exact = splits.iter().position(|split| split.eq_ignore_ascii_case(name));
            exact.or_else(|| splits.iter().position(|split| without_year(split) == name))
        };
        let pick = |named: Option<&str>, usual: &[&str]| {
            let Some(name) = named else { return Ok(usual.iter().find_map(|name| find(name))) };
            let synonyms = &VALID_NAMES[..3];
            let synonym =
                || synonyms.iter().filter(|_| synonyms.contains(&name)).find_map(|s| find(s));
            find(name).or_else(synonym).map(Some).with_context(|| {
                let known = if splits.is_empty() { "none".into() } else { splits.join(", ") };
                format!("has no split `{name}`; its splits: {known}")
            })
        };
        // Scoring needs no training split, but may hold its images out of one.
        let named = self.train_split.filter(|name| self.train || find(name).is_some());
        let chosen = [pick(named, &TRAIN_NAMES)?, pick(self.valid_split, &VALID_NAMES)?];
        let used = chosen.iter().flatten().map(|&at| &splits[at]);
        for first in used.clone().filter(|split| !self.names(split)) {
            let mut alike = splits.iter().filter(|it| without_year(it) == without_year(first));
            if let Some(second) = alike.find(|split| !used.clone().contains(split)) {
                log::warn!(
                    "the split `{first}` is used, and `{second}` is left out; \
                     data.train_split and data.valid_split choose"
                );
            }
        }
        Ok(chosen.map(|at| Some(&all[at?])))
    }
}

/// Names for classes that have none.
pub fn numbered(classes: usize) -> Vec<String> {
    (0..classes).map(|class| class.to_string()).collect()
}

/// Whether `names` are only those that [`numbered`] gives.
pub fn is_numbered(names: &[String]) -> bool {
    names == numbered(names.len())
}

pub(super) fn read(path: &Path, query: Query) -> Result<Source, Problem> {
    let source = if path.is_dir() {
        folder::read(path, query)
    } else if !path.exists() {
        Err(anyhow!("there is no such file or folder"))
    } else if has_extension(path, "data") {
        darknet::read(path, query)
    } else if has_any_extension(path, &["yaml", "yml"]) {
        ultralytics::read(path, query)
    } else if has_extension(path, "json") {
        coco::read_file(path, query)
    } else {
        Err(anyhow!("expected a folder, a Darknet .data, a data.yaml or a COCO .json"))
    };
    source.map(|source| pose::settle(path, source)).map_err(|error| Problem::about(path, error))
}
