//! YOLO label files: a line `class x y w h` per box, in fractions of the image.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use super::pose::Pose;
use super::{Entry, Label, between};
use crate::data::Problem;
use crate::data::files::{self, MAX_CLASSES, SMALL_FILE};
use crate::data::problem::quote;

/// Reads the labels of each image.
pub(super) fn entries(images: Vec<PathBuf>) -> Vec<Entry> {
    images.into_par_iter().map(entry).collect()
}

/// Where the paths in a folder's `list` may start.
pub(super) fn bases(list: &Path) -> Vec<PathBuf> {
    let root = files::parent(list);
    [vec![root.into(), root.join("images")], files::bases(&[list])].concat()
}

/// Reads the labels of each image in a list.
pub(super) fn listed_entries(list: &Path, bases: &[PathBuf]) -> Result<Vec<Entry>> {
    super::listed(list, bases, |image, _| entry(image))
}

pub(super) fn entry(image: PathBuf) -> Entry {
    let usual = label_paths(&image);
    let mut long_name = image.file_name().unwrap_or_default().to_owned();
    long_name.push(".txt");
    let unusual =
        usual.iter().flat_map(|p| [p.with_extension("TXT"), p.with_file_name(&long_name)]);
    // An empty file must not hide one that has labels.
    let mut empty = None;
    for file in usual.iter().cloned().chain(unusual).filter(|file| file.is_file()) {
        let (labels, problems) = match files::read_text(&file, SMALL_FILE) {
            Ok(text) => parse(&file, &text),
            Err(problem) => (Vec::new(), vec![problem]),
        };
        if !labels.is_empty() || !problems.is_empty() {
            return Entry { image, file, labels, problems, ..Entry::default() };
        }
        empty = Some(file);
    }
    match empty {
        Some(file) => Entry { image, file, ..Entry::default() },
        None => Entry::unlabelled(image, &usual),
    }
}

/// Where an image's labels may be: under a `labels` folder that mirrors its own, or beside it.
fn label_paths(image: &Path) -> Vec<PathBuf> {
    let beside = image.with_extension("txt");
    let parts: Vec<_> = beside.components().collect();
    let folders = parts.len().saturating_sub(1);
    let labels = Component::Normal("labels".as_ref());
    let splice = |from: usize, to: usize| -> PathBuf {
        parts[..from].iter().chain([&labels]).chain(&parts[to..]).collect()
    };
    let is_images = |part: &Component| {
        let names = ["images", "jpegimages", "image", "imgs", "img"];
        names.iter().any(|name| part.as_os_str().eq_ignore_ascii_case(name))
    };
    let mirrored = parts[..folders].iter().rposition(is_images).map(|at| splice(at, at + 1));
    let below = splice(folders, folders);
    mirrored.into_iter().chain([beside.clone(), below]).collect()
}

fn parse(file: &Path, text: &str) -> (Vec<Label>, Vec<Problem>) {
    /// A file that is not labels at all would otherwise fill the screen.
    const MOST_PROBLEMS: usize = 20;
    let (mut labels, mut problems) = (Vec::new(), Vec::new());
    for (number, line) in files::lines(text) {
        match parse_line(line) {
            Ok(label) => labels.push(Label { line: Some(number), ..label }),
            Err(_) if problems.len() == MOST_PROBLEMS => break,
            Err(error) => problems.push(Problem::error(file, Some(number), error)),
        }
    }
    (labels, problems)
}

fn parse_line(line: &str) -> Result<Label> {
    let fields = |separators: &[char]| -> Vec<&str> {
        let fields = line.split(|c: char| c.is_whitespace() || separators.contains(&c));
        fields.map(|field| field.trim_matches(',')).filter(|field| !field.is_empty()).collect()
    };
    // A comma inside a field is a decimal comma, unless nothing else separates five fields.
    let mut texts = fields(&[';', '"']);
    if texts.len() < 5 && !line.contains(';') {
        let only_commas = texts.len() == 1;
        if only_commas || line.contains('.') {
            texts = fields(&[',', '"']);
        }
        ensure!(
            texts.len() <= 5 || line.contains('.'),
            "{} reads two ways, as commas both separate the numbers and mark their decimals; \
             separate them with spaces",
            quote(line)
        );
    }
    let number = |text: &&str| {
        files::number(text)
            .with_context(|| format!("{} is not a number; expected `class x y w h`", quote(text)))
    };
    let numbers = texts.iter().map(number).collect::<Result<Vec<_>>>()?;
    let (count, is_polygon) = (numbers.len(), numbers.len() >= 7 && numbers.len() % 2 == 1);
    let miscounted = || {
        let expected = "expected `class x y w h`, or a class and a polygon's points";
        format!("{} has {count} numbers; {expected}", quote(line))
    };
    let (&[class, mut bounds @ ..], rest) =
        numbers.split_first_chunk::<5>().with_context(miscounted)?;
    let pose = (!rest.is_empty()).then(|| Pose::new(bounds, rest));
    // A polygon may seem to have flags of 0 and 1, but no coordinate is 2.
    let is_pose = |pose: &Pose| pose.has_flags && (!is_polygon || rest.contains(&2.0));
    if !pose.as_ref().is_none_or(is_pose) {
        ensure!(is_polygon, miscounted());
        let edge = |axis: usize, pick: fn(f64, f64) -> f64| {
            numbers[1 + axis..].iter().copied().step_by(2).fold(bounds[axis], pick)
        };
        let [min, max] = [f64::min, f64::max];
        bounds = between([edge(0, min), edge(1, min), edge(0, max), edge(1, max)]);
    }
    ensure!(
        class.fract() == 0.0 && (0.0..MAX_CLASSES as f64).contains(&class),
        "the class is {}; expected a whole number from 0 to under {MAX_CLASSES}",
        quote(texts[0])
    );
    ensure!(
        bounds.iter().all(|value| *value < 2.0),
        "{} seems to be in pixels; divide x and w by the image's width, and y and h by its height",
        quote(line)
    );
    Ok(Label { class: class as usize, bounds, pose: pose.map(Box::new), ..Label::default() })
}
