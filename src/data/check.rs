//! Checks a whole data set, in parallel, and reports all that is wrong with it.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use rayon::prelude::*;

use super::read::Source;
use super::rules::Rules;
use super::verdicts::{Verdict, Verdicts};
use super::{Dataset, Level, Problem, Repair, Request, Sample, splits, toy};
use crate::{cache, config, progress};

pub const SKIP_HINT: &str = "to leave out the images at fault, add `--set data.skip_bad=true`";

/// A data set and all that is wrong with it.
#[derive(Debug, Default)]
pub struct Report {
    /// Without the images that have errors.
    pub dataset: Dataset,
    pub format: &'static str,
    pub classifies: bool,
    /// Whether the validation split was taken from the training images.
    pub held_out: bool,
    /// Images left out for their errors.
    pub bad_images: usize,
    /// Errors first, then by file and line.
    pub problems: Vec<Problem>,
}

impl Report {
    pub fn errors(&self) -> usize {
        self.problems.iter().filter(|problem| problem.is_error()).count()
    }

    /// The repairs, counted: "2 boxes with no area dropped".
    pub fn repairs(&self) -> Vec<String> {
        let counts = self.problems.iter().filter_map(|problem| problem.repair).counts();
        let say = |(repair, count): (Repair, usize)| {
            let nouns =
                if repair == Repair::NoLabels { ["image", "images"] } else { ["box", "boxes"] };
            format!("{count} {} {repair}", nouns[usize::from(count > 1)])
        };
        counts.into_iter().sorted().map(say).collect()
    }

    /// Logs the warnings, and fails with the errors if there are any.
    pub fn accept(self) -> Result<Dataset> {
        let abridged = |list: Vec<&Problem>, shown: usize| {
            let rest = list.len().saturating_sub(shown);
            let more = (rest > 0).then(|| format!("and {rest} more; `trainer check` lists them"));
            Vec::from_iter(list.iter().take(shown).map(ToString::to_string).chain(more))
        };
        let (errors, warnings) = self.problems.split_at(self.errors());
        let (repaired, others): (Vec<_>, Vec<_>) =
            warnings.iter().partition(|w| w.repair.is_some());
        for list in [others, repaired] {
            abridged(list, 5).iter().for_each(|warning| log::warn!("{warning}"));
        }
        if !errors.is_empty() {
            let is_any_good = !self.dataset.train.is_empty() || !self.dataset.valid.is_empty();
            let hint = (self.bad_images > 0 && is_any_good).then(|| SKIP_HINT.into());
            bail!(abridged(errors.iter().collect(), 100).into_iter().chain(hint).join("\n"));
        }
        if !self.repairs().is_empty() {
            log::info!("repaired: {}", self.repairs().join(", "));
        }
        if self.bad_images > 0 {
            log::warn!("images left out for their errors: {}", self.bad_images);
        }
        Ok(self.dataset)
    }
}

/// Reads and checks a data set, and fails if it has errors.
pub fn load(data: &config::Data, request: Request) -> Result<Dataset> {
    let report = check(data, request)?;
    if let Some(path) = data.path.as_ref().filter(|path| !path.exists()) {
        bail!(
            "{}: there is no such file or folder; if it has moved, give `--data DATA`",
            path.display()
        );
    }
    report.accept()
}

/// Reads and checks a data set, after generating it if it is the toy set.
pub fn check(data: &config::Data, request: Request) -> Result<Report> {
    let path = data.path.as_deref().context("no data set: give `--data DATA` or `[data] path`")?;
    toy::generate_if_missing(path)?;
    let cache = cache::folder().filter(|_| !cfg!(test)).map(|cache| cache.join("checks"));
    let mut verdicts = Verdicts::open(cache.as_deref(), path);
    // Scoring decodes each image at once anyway, and stops at one that it cannot.
    verdicts.trusts_headers = !request.train && !data.skip_bad;
    let mut report = match splits::read(path, data, request) {
        Ok(source) => judge(path, source, request, data.skip_bad, &mut verdicts),
        Err(problem) => Report { problems: vec![problem], ..Report::default() },
    };
    if let Err(error) = verdicts.save() {
        log::debug!("cannot remember the check: {error:#}");
    }
    if report.held_out {
        let count = report.dataset.valid.len();
        let hint = if request.train { "" } else { "; `--split all` scores every image" };
        log::info!("there is no validation split, so {count} images are held out as one{hint}");
    }
    report.problems.sort();
    Ok(report)
}

fn judge(
    path: &Path,
    source: Source,
    request: Request,
    skip_bad: bool,
    verdicts: &mut Verdicts,
) -> Report {
    let from_one = source.labels().all(|label| (1..=source.classes.len()).contains(&label.class));
    let Source { format, classifies, classes, category_ids, train, valid, mut problems, .. } =
        source;
    let valid = valid.unwrap_or_default();
    let rules = Rules { classes: classes.len(), from_one };
    let bar = progress::bar("checking images", train.len() + valid.len());
    let (mut bad_images, mut reported) = (0, BTreeSet::new());
    let splits = [("training", train, request.train), ("validation", valid, !request.train)];
    let [train, valid] = splits.map(|(name, entries, needed)| {
        let total = entries.len();
        let examined = entries.into_par_iter().map(|entry| rules.examine(entry, verdicts));
        let examined: Vec<_> = examined.inspect(|_| bar.inc(1)).collect();
        let mut samples = Vec::new();
        for (sample, verdict, mut found) in examined {
            // An image that is listed again is reported once.
            let is_news =
                !found.is_empty() && reported.insert((sample.image.clone(), found.clone()));
            verdict.into_iter().for_each(|verdict| verdicts.remember(verdict));
            match verdict.filter(|_| !found.iter().any(Problem::is_error)) {
                Some(verdict) => samples.push((sample, verdict)),
                None => bad_images += usize::from(is_news),
            }
            for problem in found.iter_mut().filter(|problem| skip_bad && problem.is_error()) {
                problem.level = Level::Warning;
                problem.message += "; the image is left out";
            }
            problems.extend(found.into_iter().filter(|_| is_news));
        }
        let explained = total > 0 && problems.iter().any(Problem::is_error);
        if needed && !explained && samples.iter().all(|(sample, _)| sample.objects.is_empty()) {
            let what = match (total, samples.len()) {
                (0, _) if !request.train => "images; `eval --split` scores another",
                (0, _) => "images",
                (_, 0) => "usable images",
                _ => "boxes at all",
            };
            problems.push(Problem::error(path, None, format!("the {name} split has no {what}")));
        }
        samples
    });
    bar.finish_and_clear();
    problems.extend(faintness(&train, &valid).into_iter().chain(overlap(&train, &valid)));
    let [train, valid] = [train, valid].map(|split| split.into_iter().map(|one| one.0).collect());
    let dataset = Dataset { classes, category_ids, train, valid };
    Report { dataset, format, classifies, held_out: source.held_out, bad_images, problems }
}

/// A warning if most of the images are faint.
fn faintness(train: &[(Sample, Verdict)], valid: &[(Sample, Verdict)]) -> Option<Problem> {
    let faint: Vec<_> =
        train.iter().chain(valid).filter(|(_, verdict)| verdict.faint > 0).collect();
    let message = format!(
        "{} such images have only a few levels in 8 bits; if they use little of their type's \
         range, stretch them to all of it, which for floats is from 0 to 1",
        faint.len()
    );
    let is_most = 2 * faint.len() > train.len() + valid.len();
    is_most.then(|| Problem::warning(&faint[0].0.image, None, message))
}

/// A warning if any image's bytes are in both splits.
fn overlap(train: &[(Sample, Verdict)], valid: &[(Sample, Verdict)]) -> Option<Problem> {
    let trained: HashMap<_, _> = train.iter().map(|(s, verdict)| (verdict.content, s)).collect();
    let mut twins =
        valid.iter().filter_map(|(s, verdict)| Some((s, trained.get(&verdict.content)?)));
    let (first, twin) = twins.next()?;
    let (shared, total, twin) = (1 + twins.count(), valid.len(), twin.image.display());
    let message = format!(
        "the splits overlap, so scores will flatter: {shared} of the {total} validation images are \
         also trained on, this one as {twin}"
    );
    Some(Problem::warning(&first.image, None, message))
}
