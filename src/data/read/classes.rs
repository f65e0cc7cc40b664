//! A folder of images for each class, perhaps inside a folder for each split.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use itertools::Itertools;

use super::folder::{divide, folders_to, left_out};
use super::{Entry, Query, Source, TRAIN_NAMES, VALID_NAMES, is_split};
use crate::data::Problem;
use crate::data::problem::quote;

/// What lies in one of the folders at the top.
struct Top {
    /// Whether it holds only another of its own name, as an unpacked archive often does.
    is_doubled: bool,
    /// The folders of images within that.
    inner: BTreeSet<String>,
}

fn tops(root: &Path, images: &[PathBuf]) -> BTreeMap<String, Top> {
    let chains = images.iter().map(|image| folders_to(root, image).take(3).collect_vec()).unique();
    let by_top =
        chains.filter(|chain| !chain.is_empty()).into_group_map_by(|chain| chain[0].clone());
    let top = |(name, chains): (String, Vec<Vec<String>>)| {
        let is_doubled = chains.iter().all(|chain| chain.len() == 3 && chain[1] == name);
        let inner = chains.iter().filter_map(|chain| chain.get(1 + usize::from(is_doubled)));
        (name, Top { is_doubled, inner: inner.cloned().collect() })
    };
    by_top.into_iter().map(top).collect()
}

/// Two folders such as `training_set` and `test_set` that hold classes, and have one in common.
fn worded_splits(tops: &BTreeMap<String, Top>) -> Option<[&str; 2]> {
    let find = |words: &[&str]| {
        let says = |name: &str, word: &&str| {
            name.split(|c: char| !c.is_alphabetic()).any(|part| part.eq_ignore_ascii_case(word))
        };
        words.iter().find_map(|word| tops.iter().find(|(name, _)| says(name, word)))
    };
    let (train, valid) = (find(&TRAIN_NAMES)?, find(&VALID_NAMES)?);
    let is_alike = train.1.inner.len() > 1 && !train.1.inner.is_disjoint(&valid.1.inner);
    (train.0 != valid.0 && is_alike).then_some([train.0, valid.0])
}

pub(super) fn read(root: &Path, images: Vec<PathBuf>, query: Query) -> Result<Source> {
    let (tops, mut query) = (tops(root, &images), query);
    // A lone `train` among the folders is a class: a split has folders of its own.
    let any_top = |holds: &dyn Fn(&str) -> bool| {
        tops.iter().any(|(name, top)| !top.inner.is_empty() && holds(name))
    };
    let is_usual = any_top(&|name| is_split(&name.to_lowercase()));
    let worded = worded_splits(&tops).filter(|_| !is_usual);
    let has_splits = is_usual || worded.is_some() || any_top(&|name| query.names(name));
    if let Some([train, valid]) = worded {
        query.train_split = query.train_split.or(Some(train));
        query.valid_split = query.valid_split.or(Some(valid));
    }
    let class = |image: &Path| {
        let mut folders = folders_to(root, image);
        let first = folders.next()?;
        if has_splits { folders.nth(tops[&first].is_doubled.into()) } else { Some(first) }
    };
    let (images, strays): (Vec<_>, Vec<_>) = images.into_iter().partition(|i| class(i).is_some());
    let (train, mut valid, mut problems) = match has_splits {
        true => divide(root, images, query)?,
        false => (query.choose(&[], String::clone).map(|_| images)?, None, Vec::new()),
    };
    problems.extend(left_out(&strays, "in no class's folder"));

    let trained: BTreeSet<_> = train.iter().filter_map(|image| class(image)).collect();
    let untrained = |image: &PathBuf| class(image).filter(|class| !trained.contains(class));
    if !trained.is_empty() {
        // Competitions keep their unlabelled images in a folder such as `test/images`.
        let is_unlabelled = |valid: &mut Vec<PathBuf>| {
            query.valid_split.is_none()
                && valid.iter().map(untrained).all_equal_value().is_ok_and(|class| class.is_some())
        };
        let unlabelled = valid.take_if(is_unlabelled).unwrap_or_default();
        problems.extend(left_out(&unlabelled, "in no class that is trained on"));
        if let Some((image, class)) = valid.iter().flatten().find_map(|i| Some((i, untrained(i)?)))
        {
            let message = format!("its class {} has no training images", quote(&class));
            problems.push(Problem::warning(image, None, message));
        }
    }
    let scored = valid.iter().flatten().filter_map(|image| class(image));
    let classes = Vec::from_iter(BTreeSet::from_iter(scored.chain(trained)));
    if classes.len() < 2 {
        bail!(match query.task {
            Some(_) => "a classifier needs a folder of images for each of two or more classes",
            None => "found images but no labels: no YOLO, VOC or COCO files, and no class folders",
        });
    }
    let entry = |image: PathBuf| {
        let class = classes.partition_point(|name| Some(name) < class(&image).as_ref());
        Entry::of_class(image, class)
    };
    let read = |images: Vec<PathBuf>| images.into_iter().map(entry).collect();
    let (train, valid) = (read(train), valid.map(read));
    let format = "class folders";
    Ok(Source { format, classifies: true, classes, train, valid, problems, ..Source::default() })
}
