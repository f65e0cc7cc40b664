//! Settles which images are trained on and which are scored.

use std::collections::HashSet;
use std::path::Path;

use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_64;

use super::read::{self, Entry, Query, Source};
use super::{Problem, Repair, Request, Task};
use crate::{config, progress};

/// One image in this many is held out where there is no validation split.
const HELD_OUT: usize = 10;
/// A class with this many images can spare one to be scored.
const CAN_SPARE: usize = 5;

/// Reads the splits that are asked for.
pub(super) fn read(path: &Path, data: &config::Data, request: Request) -> Result<Source, Problem> {
    let everything = data.valid_split.as_deref() == Some("all") && !request.train;
    let query = Query {
        task: request.task,
        train: request.train || everything,
        train_split: data.train_split.as_deref(),
        valid_split: data.valid_split.as_deref().filter(|_| !everything),
    };
    let _spinner = progress::spinner("reading labels");
    let mut source = read::read(path, query)?;
    if request.task == Some(Task::Classify) && !source.classifies {
        let message = format!("is {} data, with boxes, but the network classifies", source.format);
        return Err(Problem::error(path, None, message));
    }
    if source.classes.is_empty() {
        let last = source.labels().map(|label| label.class).max();
        source.classes = read::numbered(last.map_or(0, |last| last + 1));
    }
    let valid = source.valid.as_deref().unwrap_or_default();
    for (name, entries) in [("training", &source.train[..]), ("validation", valid)] {
        let problems = entries.iter().flat_map(|entry| &entry.problems);
        let (missing, total) =
            (problems.filter(|p| p.repair == Some(Repair::NoLabels)).count(), entries.len());
        if 2 * missing > total {
            let message = format!(
                "{missing} of the {total} {name} images have no label file; \
                 give each background image an empty one"
            );
            source.problems.push(Problem::error(path, None, message));
        }
    }
    if request.train {
        source.problems.extend(read::unlisted(&source));
    }
    if source.valid.is_none() && !everything && source.train.len() > 1 {
        source.valid = Some(hold_out(&mut source.train)).filter(|held| !held.is_empty());
        source.held_out = source.valid.is_some();
    }
    if everything {
        let all = source.train.drain(..).chain(source.valid.take().into_iter().flatten());
        source.valid = Some(all.unique_by(|entry| entry.image.clone()).collect());
    }
    if !request.train {
        source.train.clear();
    }
    Ok(source)
}

/// Takes the entries whose file names hash lowest, so that the choice depends on neither the run's
/// seed nor the format, and changes little when images are added. A class keeps its last training
/// image, and one that the share misses gives its lowest other, if it [`CAN_SPARE`] that.
fn hold_out(train: &mut Vec<Entry>) -> Vec<Entry> {
    fn classes(entry: &Entry) -> impl Iterator<Item = usize> {
        entry.labels.iter().filter(|label| !label.crowd).map(|label| label.class).sorted().dedup()
    }
    let key =
        |at: &usize| xxh3_64(train[*at].image.file_stem().unwrap_or_default().as_encoded_bytes());
    let (share, images) = (train.len().div_ceil(HELD_OUT), train.iter().flat_map(classes).counts());
    let (mut chosen, mut left) = (HashSet::new(), images.clone());
    for at in (0..train.len()).sorted_by_cached_key(key) {
        let is_missed = |class| left[&class] == images[&class] && images[&class] >= CAN_SPARE;
        let is_wanted = chosen.len() < share || classes(&train[at]).any(is_missed);
        if is_wanted && classes(&train[at]).all(|class| left[&class] > 1) {
            classes(&train[at]).for_each(|class| *left.entry(class).or_default() -= 1);
            chosen.insert(at);
        }
    }
    let mut places = 0..;
    train.extract_if(.., |_| places.next().is_some_and(|at| chosen.contains(&at))).collect()
}
