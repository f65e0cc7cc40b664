//! Darknet's `.data` file, which names image lists and a file of class names.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use itertools::Itertools;
use rayon::prelude::*;

use super::{Entry, Label, Query, Source, is_split, numbered, yolo};
use crate::data::files::{self, MAX_CLASSES, SMALL_FILE};
use crate::data::problem::quote;
use crate::data::{Level, Problem, Task};

/// The `key = value` lines of a `.data` file.
#[derive(Debug)]
pub struct DataFile {
    file: PathBuf,
    /// Where its relative paths may start.
    bases: Vec<PathBuf>,
    /// Key, value and line, without the keys that have no value.
    entries: Vec<(String, String, usize)>,
}

impl DataFile {
    pub fn read(path: &Path) -> Result<Self, Problem> {
        let text = files::read_text(path, SMALL_FILE)?;
        let mut entries = Vec::new();
        for (number, line) in files::lines(&text).filter(|line| !line.1.starts_with(['#', ';'])) {
            let Some((key, value)) = line.split_once('=') else {
                let message = format!("expected `key = value`, found {}", quote(line));
                return Err(Problem::error(path, Some(number), message));
            };
            entries.push((key.trim().to_lowercase(), value.trim().to_owned(), number));
        }
        entries.retain(|entry| !entry.1.is_empty());
        Ok(Self { file: path.into(), bases: files::bases(&[path]), entries })
    }

    fn entry(&self, key: &str) -> Option<(&str, usize)> {
        self.entries.iter().find(|entry| entry.0 == key).map(|(_, value, line)| (&**value, *line))
    }

    /// The first value given for `key`.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.entry(key).map(|(value, _)| value)
    }

    /// The input given for `key`, as it is spelt if it cannot be found.
    pub fn path(&self, key: &str) -> Option<PathBuf> {
        let text = self.get(key)?;
        files::locate_from(&self.file, text, &self.bases).or(Some(files::portable(text)))
    }

    /// The folder to write into that `key` gives, or else one of that name: from the working
    /// folder, as in Darknet, unless it exists only from the file's own.
    pub fn output(&self, key: &str) -> PathBuf {
        let Some(text) = self.get(key) else { return key.into() };
        let bases = [&[PathBuf::new()], &self.bases[..]].concat();
        files::locate(text, &bases).unwrap_or(files::portable(text))
    }

    /// A warning if the path given for `key` can be read as either of two files.
    fn doubt(&self, key: &str) -> Option<Problem> {
        let text = self.get(key)?;
        let readings = files::readings(text, &self.bases).flat_map(dunce::canonicalize);
        let (used, other) = readings.unique().next_tuple()?;
        let (text, used, other) = (quote(text), used.display(), other.display());
        let message = format!("{text} is taken to be {used}, and not {other}");
        Some(Problem { level: Level::Warning, ..self.error(key, message) })
    }

    /// A problem on the line that sets `key`.
    fn error(&self, key: &str, message: String) -> Problem {
        Problem::error(&self.file, self.entry(key).map(|(_, line)| line), message)
    }

    /// [`Self::path`], which must exist.
    pub fn existing(&self, key: &str) -> Result<PathBuf, Problem> {
        let message = match self.get(key).map(quote) {
            Some(text) => format!("cannot find {text} from the working folder or this file's own"),
            None => format!("has no `{key} = FILE` line"),
        };
        self.path(key).filter(|path| path.exists()).ok_or(self.error(key, message))
    }

    /// The names under `key`, or else as many numbers as `classes` says.
    fn classes(&self, key: &str, problems: &mut Vec<Problem>) -> Result<Vec<String>, Problem> {
        let stated = self.get("classes").map(|text| {
            let count = text.split(['#', ';']).next().and_then(|text| text.trim().parse().ok());
            let message = format!("`classes` is {}; expected 1 to {MAX_CLASSES}", quote(text));
            count.filter(|n| (1..=MAX_CLASSES).contains(n)).ok_or(self.error("classes", message))
        });
        let stated = stated.transpose()?;
        if self.get(key).is_none() {
            return Ok(numbered(stated.unwrap_or(0)));
        }
        let file = self.existing(key)?;
        let names = files::read_names(&file)?;
        if let Some(count) = stated.filter(|count| *count != names.len()) {
            let (file, names) = (file.display(), names.len());
            let message = format!("`classes` is {count}, but {file} has {names}; using {names}");
            problems.push(Problem { level: Level::Warning, ..self.error("classes", message) });
        }
        Ok(names)
    }
}

pub(super) fn read(path: &Path, query: Query) -> Result<Source> {
    let data = DataFile::read(path)?;
    let has_labels = data.get("labels").is_some();
    let classifies = query.task.map_or(has_labels, |task| task == Task::Classify);
    let mut problems = Vec::new();
    let names = if classifies && has_labels { "labels" } else { "names" };
    if classifies {
        data.existing(names)?;
    }
    let classes = data.classes(names, &mut problems)?;
    let entries = |list: PathBuf| {
        let bases = files::bases(&[&list, path]);
        match classifies {
            true => classify(&list, &bases, &classes),
            false => yolo::listed_entries(&list, &bases),
        }
    };
    let keys = data.entries.iter().map(|entry| &*entry.0);
    let splits: Vec<_> = keys.filter(|key| is_split(key)).collect();
    let [train, valid] = query.choose(&splits, <&str>::to_string)?;
    problems
        .extend([train, valid, Some(&names)].iter().flatten().filter_map(|key| data.doubt(key)));
    let train = match query.train {
        true => entries(data.existing(train.unwrap_or(&"train"))?)?,
        false => Vec::new(),
    };
    let has_difficult = valid == Some(&"valid") && data.get("difficult").is_some() && !classifies;
    let mut valid = match valid.map(|key| data.existing(key)) {
        // Darknet trains without reading this list, so projects often name one that they lack.
        Some(Err(missing)) if query.train && query.valid_split.is_none() => {
            let message = format!("{}; there will be no validation", missing.message);
            problems.push(Problem::warning(path, missing.line, message));
            Vec::new()
        }
        Some(list) => entries(list?)?,
        None => Vec::new(),
    };
    if has_difficult && !valid.is_empty() {
        add_difficult(&mut valid, &data.existing("difficult")?)?;
    }
    let (format, valid) = ("Darknet", Some(valid));
    let lists = splits.iter().filter_map(|key| data.path(key)).collect();
    Ok(Source { format, classifies, classes, train, valid, lists, problems, ..Source::default() })
}

/// Each line of `list` is an imaginary image beside the validation image of that line, whose label
/// file holds the real one's difficult objects.
fn add_difficult(valid: &mut [Entry], list: &Path) -> Result<()> {
    let listed = super::read_list(list)?;
    if listed.len() != valid.len() {
        let message = format!("has {} lines, and `valid` has {}", listed.len(), valid.len());
        bail!(Problem::error(list, None, message));
    }
    valid.par_iter_mut().zip(listed).for_each(|(entry, image)| {
        let twin = yolo::entry(entry.image.with_file_name(image.file_name().unwrap_or_default()));
        let difficult = |label| Label { difficult: true, line: None, ..label };
        entry.labels.extend(twin.labels.into_iter().map(difficult));
        entry.problems.extend(twin.problems.into_iter().filter(Problem::is_error));
    });
    Ok(())
}

/// Gives each image the class whose name occurs in its path.
fn classify(list: &Path, bases: &[PathBuf], classes: &[String]) -> Result<Vec<Entry>> {
    let by_name: HashMap<&str, usize> = classes.iter().map(|name| &**name).zip(0..).collect();
    let lengths: BTreeSet<_> = classes.iter().map(String::len).collect();
    let names_in = |text: &str| -> BTreeSet<usize> {
        let parts = lengths.iter().flat_map(|length| {
            (0..text.len()).filter_map(move |start| text.get(start..start + length))
        });
        parts.filter_map(|part| by_name.get(part).copied()).collect()
    };
    // The name nearest the end wins, so that `cats-and-dogs/dog/1.jpg` is a dog, and a name does
    // not count inside a longer one, so that `class10` is not `class1`.
    let class_of = |image: &Path| -> Result<usize> {
        let path = format!("/{}", image.with_extension("").display());
        let tails = path.rmatch_indices(std::path::is_separator).map(|(at, _)| &path[at..]);
        let found = tails.map(names_in).find(|found| !found.is_empty()).unwrap_or_default();
        let inside = |a: &usize| found.iter().any(|b| a != b && classes[*b].contains(&classes[*a]));
        match found.iter().filter(|class| !inside(class)).collect::<Vec<_>>()[..] {
            [class] => Ok(*class),
            [] => bail!("no class name occurs in the path {}", image.display()),
            [a, b, ..] => {
                let (a, b) = (quote(&classes[*a]), quote(&classes[*b]));
                bail!("{} reads two ways: both {a} and {b} occur in it", image.display())
            }
        }
    };
    super::listed(list, bases, |image, line| match class_of(&image) {
        Ok(class) => Entry::of_class(image, class),
        Err(error) => {
            let problems = vec![Problem::error(list, Some(line), error)];
            Entry { image, problems, ..Entry::default() }
        }
    })
}
