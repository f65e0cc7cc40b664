//! COCO JSON: a file per split, with boxes in pixels and classes by id.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use itertools::Itertools;
use rayon::prelude::*;
use serde::{Deserialize, Deserializer, de};
use serde_json::Value;

use super::{Entry, Label, Query, Source, Unit, is_split, without_year};
use crate::config::has_extension;
use crate::data::Problem;
use crate::data::files::{self, LARGE_FILE};
use crate::data::problem::quote;

#[derive(Deserialize)]
struct Coco {
    #[serde(skip)]
    file: PathBuf,
    images: Vec<Image>,
    annotations: Vec<Annotation>,
    categories: Vec<Category>,
}

#[derive(Deserialize)]
struct Image {
    id: Id,
    file_name: String,
    width: Option<Number>,
    height: Option<Number>,
}

#[derive(Deserialize)]
struct Annotation {
    id: Option<Id>,
    image_id: Id,
    category_id: Id,
    bbox: Option<Vec<Number>>,
    iscrowd: Option<Number>,
}

#[derive(Deserialize)]
struct Category {
    id: Id,
    name: String,
}

/// A number, which exporters also write as text or as a flag.
#[derive(Clone, Copy)]
struct Number(f64);

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        let flag = || value.as_bool().map(f64::from);
        let number = value.as_f64().or_else(|| files::number(value.as_str()?.trim())).or_else(flag);
        let found = || format!("expected a number, found {}", quote(&value.to_string()));
        number.map(Self).ok_or_else(|| de::Error::custom(found()))
    }
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Id {
    Number(u64),
    Text(String),
}

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        if let Some(number) = value.as_u64() {
            return Ok(Self::Number(number));
        }
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        Ok(text.trim_end_matches(".0").parse().map_or(Self::Text(text), Self::Number))
    }
}

impl Id {
    fn number(&self) -> Option<u64> {
        if let Self::Number(number) = self { Some(*number) } else { None }
    }
}

impl std::fmt::Display for Id {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Text(text) => write!(f, "{}", quote(text)),
        }
    }
}

/// The split that `file` holds, going by its name or its folder's: `instances_val2017.json`,
/// `valid/_annotations.coco.json`. Also its path with `*` in place of that word.
fn split_of(file: &Path) -> Option<(String, String)> {
    let tail = format!("{}/{}", files::name(files::parent(file)), files::name(file));
    let word = tail.rsplit(|c: char| !c.is_alphanumeric()).find(|word| is_split(word))?;
    Some((word.into(), tail.replace(word, "*")))
}

/// Reads one file, with its twin for the other split if there is one.
pub(super) fn read_file(path: &Path, query: Query) -> Result<Source> {
    let Some((split, pattern)) = split_of(path) else { return read(&[path.into()], query) };
    let own = files::parent(path);
    let folders = match pattern.split('/').next().is_some_and(|folder| folder.contains('*')) {
        true => files::folders_in(&own.join("..")),
        false => vec![own.into()],
    };
    let mut twins: Vec<_> = folders.iter().flat_map(|folder| files::files_in(folder)).collect();
    twins.retain(|twin| split_of(twin).is_some_and(|(s, p)| s != split && p == pattern));
    twins.insert(0, path.into());
    let named = Some(&*split);
    let query = match super::TRAIN_NAMES.contains(&without_year(&split)) {
        true => Query { train_split: query.train_split.or(named), ..query },
        false if twins.len() == 1 && query.train => query,
        false => Query { valid_split: query.valid_split.or(named), ..query },
    };
    read(&twins, query)
}

/// Whether `file` is a list, as detections are and a data set is not.
fn is_list(file: &Path) -> bool {
    files::first_bytes(file, 1).is_ok_and(|start| start == b"[")
}

/// Whether `file` is likely to hold labels, going by its name.
pub(super) fn is_one(file: &Path) -> bool {
    let name = files::name(file);
    let other = ["captions", "person_keypoints", "image_info", "stuff", "panoptic"];
    let mentions = |word: &&str| name.contains(word) || files::name(files::parent(file)) == *word;
    has_extension(file, "json")
        && !other.iter().any(|start| name.starts_with(start))
        && (split_of(Path::new(&name)).is_some()
            || ["instances", "annotations", "coco", "labels", "result", "data"]
                .iter()
                .any(mentions))
        && !is_list(file)
}

/// Whether `file` is meant to hold labels, going by its text.
pub(super) fn has_annotations(file: &Path) -> bool {
    files::read_text(file, LARGE_FILE).is_ok_and(|text| text.contains("\"annotations\""))
}

/// The images that `text` names, even if it has no labels for them.
pub(super) fn images_in(text: &str) -> Vec<String> {
    #[derive(Default, Deserialize)]
    struct Unlabelled {
        images: Vec<Image>,
    }
    let Unlabelled { images } = serde_json::from_str(text).unwrap_or_default();
    images.into_iter().map(|image| image.file_name).collect()
}

/// The name of the split in `file`.
fn name(file: &Path) -> String {
    split_of(file).map_or_else(|| files::stem(file), |(split, _)| split)
}

/// Reads the splits that `query` picks among `jsons`.
pub(super) fn read(jsons: &[PathBuf], query: Query) -> Result<Source> {
    let [train, valid] = match (query.choose(jsons, |file| name(file))?, jsons) {
        (_, [only]) if query.valid_split.is_none() && query.train => [Some(only), None],
        ([None, None], [only]) => [Some(only), None],
        ([None, None], _) => {
            bail!("name one of its JSON files: {}", jsons.iter().map(|file| name(file)).join(", "))
        }
        ([train, valid], _) => [train.filter(|_| query.train || valid.is_none()), valid],
    };
    let mut problems = Vec::new();
    for (used, other) in train.into_iter().chain(valid).cartesian_product(jsons) {
        if used != other && name(used) == name(other) {
            let message = format!("is left out, as {} holds the same split", used.display());
            problems.push(Problem::warning(other, None, message));
        }
    }
    let parse = |file: Option<&PathBuf>| file.map(|file| parse(file)).transpose();
    let (train, valid) = rayon::join(|| parse(train), || parse(valid));
    let (train, valid) = (train?, valid?);

    // Files may number the same class differently; the validation file's ids are the ones that
    // exported results must use.
    let all = train.iter().chain(&valid).flat_map(|coco| &coco.categories);
    let ids: HashMap<_, _> = all.clone().map(|Category { id, name }| (name, id)).collect();
    let classes: Vec<_> = all.map(|category| &category.name).unique().cloned().collect();
    let category_ids = classes.iter().map(|name| ids[name].number()).collect();
    let mut entries = |coco| entries(coco, &classes, &mut problems);
    let (train, valid) = (train.map(&mut entries).unwrap_or_default(), valid.map(entries));
    let (format, lists) = ("COCO", jsons.into());
    Ok(Source { format, classes, category_ids, train, valid, lists, problems, ..Source::default() })
}

fn parse(file: &Path) -> Result<Coco, Problem> {
    let coco = serde_json::from_str::<Coco>(&files::read_text(file, LARGE_FILE)?);
    let mut coco = coco.map_err(|error| {
        Problem::error(file, Some(error.line()), format!("cannot read it as COCO JSON: {error}"))
    })?;
    coco.categories.sort_by(|a, b| a.id.cmp(&b.id));
    for Category { id, name } in &mut coco.categories {
        *name =
            Some(files::class_name(name)).filter(|name| !name.is_empty()).unwrap_or(id.to_string());
    }
    Ok(Coco { file: file.into(), ..coco })
}

/// The folders that may hold a file's images, likeliest first.
pub(super) fn image_folders(file: &Path) -> Vec<PathBuf> {
    let own = files::parent(file);
    let stem = file.file_stem().unwrap_or_default().to_string_lossy();
    let stem = stem.trim_start_matches("instances_");
    let mut folders = Vec::new();
    for inner in [&name(file), stem, ""] {
        for base in [own.to_owned(), own.join("..")] {
            folders.push(base.join(inner));
            for images in ["images", "JPEGImages", "data"] {
                folders.extend([base.join(images).join(inner), base.join(inner).join(images)]);
            }
        }
    }
    folders.retain(|folder| folder.as_os_str().is_empty() || folder.is_dir());
    folders.push(PathBuf::new());
    folders
}

fn entries(coco: Coco, classes: &[String], problems: &mut Vec<Problem>) -> Vec<Entry> {
    let (file, folders) = (&coco.file, image_folders(&coco.file));
    let entry = |image: &Image| {
        let find = |text: &str| files::locate(text, &folders);
        let bare = || find(files::portable(&image.file_name).file_name()?.to_str()?);
        let Some(path) = find(&image.file_name).or_else(bare) else {
            return Entry::absent(&image.file_name, file, None, "cannot find the image");
        };
        let size = image.width.zip(image.height).map(|(width, height)| [width.0, height.0]);
        let unit = Unit::Pixels(size.filter(|size| size.iter().all(|side| *side > 0.0)));
        Entry { image: path, id: image.id.number(), file: file.into(), unit, ..Entry::default() }
    };
    let mut entries: Vec<_> = coco.images.par_iter().map(entry).collect();
    let mut by_id = HashMap::new();
    for (at, image) in coco.images.iter().enumerate() {
        if by_id.insert(&image.id, at).is_some() {
            problems.push(Problem::error(file, None, format!("two images have id {}", image.id)));
        }
    }
    let by_name: HashMap<_, _> = classes.iter().zip(0..).collect();
    let class_of: HashMap<_, _> =
        coco.categories.iter().map(|c| (&c.id, by_name[&c.name])).collect();
    for (at, annotation) in coco.annotations.iter().enumerate() {
        let id = annotation.id.clone().unwrap_or(Id::Number(at as u64));
        let say = |message: String| format!("annotation {id}: {message}");
        let Some(&image) = by_id.get(&annotation.image_id) else {
            let message = format!("no image has id {}; it is left out", annotation.image_id);
            problems.push(Problem::warning(file, None, say(message)));
            continue;
        };
        let entry = &mut entries[image];
        let fault = match (class_of.get(&annotation.category_id), annotation.bbox.as_deref()) {
            (Some(&class), Some(&[Number(x), Number(y), Number(w), Number(h)])) => {
                let crowd = annotation.iscrowd.is_some_and(|flag| flag.0 != 0.0);
                let (bounds, id) = ([x + w / 2.0, y + h / 2.0, w, h], id.number());
                entry.labels.push(Label { class, bounds, id, crowd, ..Label::default() });
                continue;
            }
            (None, _) => format!("no category has id {}", annotation.category_id),
            _ => "expected `bbox` to be [left, top, width, height]".into(),
        };
        entry.problems.push(Problem::error(file, None, say(fault)));
    }
    entries
}
