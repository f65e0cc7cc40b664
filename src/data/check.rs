//! Judges what a reader found: decodes the images, repairs what can be, and lists the rest.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::read::{self, Entry, Label, Query, Source, Unit};
use super::verdicts::{Verdict, Verdicts};
use super::{Bounds, Dataset, Level, Object, Problem, Repair, Request, Sample, Task, toy};
use crate::config;

/// The most boxes that one image may have.
pub const MAX_BOXES: usize = 10_000;
pub const SKIP_HINT: &str = "to leave out the images at fault, add `--set data.skip_bad=true`";
/// One image in this many is held out where there is no validation split.
const HELD_OUT: usize = 10;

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
        let mut counts = BTreeMap::new();
        let repairs = self.problems.iter().filter_map(|problem| problem.repair);
        repairs.for_each(|repair| *counts.entry(repair).or_insert(0) += 1);
        let say = |(repair, count): (Repair, usize)| {
            let nouns =
                if repair == Repair::NoLabels { ["image", "images"] } else { ["box", "boxes"] };
            format!("{count} {} {}", nouns[usize::from(count > 1)], repair.summary())
        };
        counts.into_iter().map(say).collect()
    }

    /// Logs the warnings, and fails with the errors if there are any.
    pub fn accept(self) -> Result<Dataset> {
        const SHOWN_ERRORS: usize = 100;
        const SHOWN_WARNINGS: usize = 5;
        let (errors, warnings) = self.problems.split_at(self.errors());
        let (repaired, others): (Vec<_>, Vec<_>) =
            warnings.iter().partition(|w| w.repair.is_some());
        for list in [others, repaired] {
            list.iter().take(SHOWN_WARNINGS).for_each(|warning| log::warn!("{warning}"));
            if list.len() > SHOWN_WARNINGS {
                log::warn!("and {} more; `trainer check` lists them", list.len() - SHOWN_WARNINGS);
            }
        }
        if !errors.is_empty() {
            let mut lines: Vec<_> =
                errors.iter().take(SHOWN_ERRORS).map(Problem::to_string).collect();
            if errors.len() > SHOWN_ERRORS {
                lines.push(format!(
                    "and {} more; `trainer check` lists them",
                    errors.len() - SHOWN_ERRORS
                ));
            }
            if self.bad_images > 0 {
                lines.push(SKIP_HINT.into());
            }
            bail!("{}", lines.join("\n"));
        }
        if !self.repairs().is_empty() {
            log::info!("repaired: {}", self.repairs().join(", "));
        }
        if self.bad_images > 0 {
            log::warn!("images left out for their errors: {}", self.bad_images);
        }
        if self.held_out {
            let count = self.dataset.valid.len();
            log::info!("there is no validation split, so {count} images are held out as one");
        }
        Ok(self.dataset)
    }
}

/// Reads and checks a data set, and fails if it has errors.
pub fn load(data: &config::Data, request: Request) -> Result<Dataset> {
    check(data, request)?.accept()
}

/// Reads and checks a data set, after generating it if it is the toy set.
pub fn check(data: &config::Data, request: Request) -> Result<Report> {
    let path = data.path.as_deref().context("no data set: give `--data DATA` or `[data] path`")?;
    toy::generate_if_missing(path)?;
    let cache = config::cache_folder().filter(|_| !cfg!(test)).map(|cache| cache.join("checks"));
    let mut verdicts = Verdicts::open(cache.as_deref(), path);
    let mut report = match splits(path, data, request) {
        Ok((source, held_out)) => {
            Report { held_out, ..judge(path, source, request, data.skip_bad, &mut verdicts) }
        }
        Err(problem) => Report { problems: vec![problem], ..Report::default() },
    };
    if let Err(error) = verdicts.save() {
        log::debug!("cannot remember the check: {error:#}");
    }
    report.problems.sort();
    report
        .problems
        .dedup_by(|a, b| a == b && (a.line.is_some() || a.repair != Some(Repair::Duplicate)));
    Ok(report)
}

/// Reads the splits that are asked for, and says whether the second was held out.
fn splits(path: &Path, data: &config::Data, request: Request) -> Result<(Source, bool), Problem> {
    let everything = data.valid_split.as_deref() == Some("all") && !request.train;
    let query = Query {
        task: request.task,
        train: request.train || everything,
        train_split: data.train_split.as_deref(),
        valid_split: data.valid_split.as_deref().filter(|_| !everything),
    };
    let mut source = read::read(path, query)?;
    if request.task == Some(Task::Classify) && !source.classifies {
        let message = format!("is {} data, with boxes, but the network classifies", source.format);
        return Err(Problem::error(path, None, message));
    }
    if source.classes.is_empty() {
        let entries = source.train.iter().chain(source.valid.iter().flatten());
        let last = entries.flat_map(|entry| &entry.labels).map(|label| label.class).max();
        source.classes = read::numbered(last.map_or(0, |last| last + 1));
    }
    let held_out = source.valid.is_none() && !everything && source.train.len() > 1;
    if held_out {
        source.valid = Some(hold_out(&mut source.train));
    }
    if everything {
        let all = source.train.drain(..).chain(source.valid.take().into_iter().flatten());
        let mut seen = HashSet::new();
        source.valid = Some(all.filter(|entry| seen.insert(entry.image.clone())).collect());
    }
    if !request.train {
        source.train.clear();
    }
    Ok((source, held_out))
}

/// Takes the entries whose file names hash lowest, so that the choice depends on neither the run's
/// seed nor the format, and changes little when images are added.
fn hold_out(train: &mut Vec<Entry>) -> Vec<Entry> {
    let key =
        |at: usize| xxh3_64(train[at].image.file_stem().unwrap_or_default().as_encoded_bytes());
    let mut order: Vec<_> = (0..train.len()).collect();
    order.sort_by_cached_key(|at| key(*at));
    let chosen: HashSet<_> = order.into_iter().take(train.len().div_ceil(HELD_OUT)).collect();
    let mut places = 0..;
    train.extract_if(.., |_| places.next().is_some_and(|at| chosen.contains(&at))).collect()
}

fn judge(
    path: &Path,
    source: Source,
    request: Request,
    skip_bad: bool,
    verdicts: &mut Verdicts,
) -> Report {
    let Source { format, classifies, classes, category_ids, train, valid, mut problems } = source;
    let valid = valid.unwrap_or_default();
    let labels = || train.iter().chain(&valid).flat_map(|entry| &entry.labels);
    let from_one = labels().all(|label| (1..=classes.len()).contains(&label.class));
    let rules = Rules { classes: classes.len(), from_one };
    let style = ProgressStyle::with_template("checking images {wide_bar} {pos}/{len}, {eta} left");
    let bar = ProgressBar::new((train.len() + valid.len()) as u64);
    bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));

    let mut bad_images = 0;
    let splits = [("training", train, request.train), ("validation", valid, !request.train)];
    let [train, valid] = splits.map(|(name, entries, needed)| {
        let total = entries.len();
        let examined = entries.into_par_iter().map(|entry| rules.examine(entry, verdicts));
        let examined: Vec<_> = examined.inspect(|_| bar.inc(1)).collect();
        let (mut samples, mut contents, mut unlabelled) = (Vec::new(), Vec::new(), 0);
        for (sample, verdict, mut found) in examined {
            unlabelled += found.iter().filter(|p| p.repair == Some(Repair::NoLabels)).count();
            verdict.into_iter().for_each(|verdict| verdicts.remember(verdict));
            match verdict.filter(|_| !found.iter().any(Problem::is_error)) {
                Some(verdict) => {
                    samples.push(sample);
                    contents.push(verdict.content);
                }
                None => bad_images += 1,
            }
            for problem in found.iter_mut().filter(|problem| skip_bad && problem.is_error()) {
                problem.level = Level::Warning;
                problem.message += "; the image is left out";
            }
            problems.extend(found);
        }
        let fault = if total == 0 {
            let hint = if request.train { "" } else { "; name another with `--split`" };
            Some(format!("the {name} split has no images{hint}")).filter(|_| needed)
        } else if 2 * unlabelled > total {
            Some(format!(
                "{unlabelled} of the {total} {name} images have no label file; \
                 give each background image an empty one"
            ))
        } else if samples.iter().all(|sample| sample.objects.is_empty()) && needed {
            let explained = !skip_bad && samples.len() < total;
            let what = if samples.is_empty() { "usable images" } else { "boxes at all" };
            Some(format!("the {name} split has no {what}")).filter(|_| !explained)
        } else {
            None
        };
        problems.extend(fault.map(|message| Problem::error(path, None, message)));
        (samples, contents)
    });
    bar.finish_and_clear();

    let trained: HashMap<_, _> = train.1.iter().zip(&train.0).collect();
    let twins = valid.1.iter().zip(&valid.0).filter_map(|(c, v)| Some((v, trained.get(c)?)));
    if let ref shared @ [(first, twin), ..] = twins.collect::<Vec<_>>()[..] {
        let message = format!(
            "the splits overlap, so scores will flatter: {} of the {} validation images are also \
             trained on, this one as {}",
            shared.len(),
            valid.0.len(),
            twin.image.display()
        );
        problems.push(Problem::warning(&first.image, None, message));
    }
    let dataset = Dataset { classes, category_ids, train: train.0, valid: valid.0 };
    Report { dataset, format, classifies, held_out: false, bad_images, problems }
}

/// What labels must keep to.
struct Rules {
    classes: usize,
    /// Whether every class would be in range if they counted from 1.
    from_one: bool,
}

impl Rules {
    fn examine(
        &self,
        entry: Entry,
        verdicts: &Verdicts,
    ) -> (Sample, Option<Verdict>, Vec<Problem>) {
        let Entry { image, id, file, unit, mut labels, absent, mut problems } = entry;
        let verdict = (!absent).then(|| verdicts.examine(&image)).and_then(|verdict| {
            verdict.map_err(|error| problems.push(Problem::error(&image, None, error))).ok()
        });
        let (width, height) = verdict.map_or((0, 0), |verdict| (verdict.width, verdict.height));
        if labels.len() > MAX_BOXES {
            let message = format!("an image has {} boxes; the limit is {MAX_BOXES}", labels.len());
            problems.push(Problem::error(&file, labels[MAX_BOXES].line, message));
            labels.clear();
        }
        let frame = match unit {
            Unit::Fractions => Some([1.0; 2]),
            Unit::Pixels(stated) => verdict.map(|_| {
                let (frame, doubt) = frame(stated, [width, height].map(f64::from), &image);
                problems.extend(doubt.map(|message| Problem::warning(&file, None, message)));
                frame
            }),
        };
        let (mut objects, mut seen) = (Vec::with_capacity(labels.len()), HashSet::new());
        for (label, frame) in labels.iter().zip(frame.into_iter().cycle()) {
            let name = label.id.map(|id| format!("annotation {id}: ")).unwrap_or_default();
            let mut repair = |repair, message: &str| {
                problems.push(
                    Problem::warning(&file, label.line, name.clone() + message).repaired(repair),
                );
            };
            match self.bounds(label, frame) {
                Err(message) => problems.push(Problem::error(&file, label.line, name + &message)),
                Ok(None) => repair(Repair::NoArea, "the box has no area; it is dropped"),
                Ok(Some(_)) if !seen.insert((label.class, label.bounds.map(f64::to_bits))) => {
                    repair(Repair::Duplicate, "the box is a duplicate; it is dropped");
                }
                Ok(Some((bounds, clipped))) => {
                    if clipped {
                        repair(Repair::Overhang, "the box overhangs the edge; it is clipped");
                    }
                    let Label { class, difficult, crowd, .. } = *label;
                    objects.push(Object { class, bounds, difficult, crowd });
                }
            }
        }
        (Sample { image, width, height, id, objects }, verdict, problems)
    }

    /// The label's box inside the image and whether it was clipped, or `None` if it has no area.
    fn bounds(
        &self,
        label: &Label,
        [width, height]: [f64; 2],
    ) -> Result<Option<(Bounds, bool)>, String> {
        /// Numbers rounded to four decimals can put an edge this far out.
        const ROUNDING: f32 = 1e-4;
        if label.class >= self.classes {
            let hint = if self.from_one { "; the labels seem to count from 1, not 0" } else { "" };
            let (class, last) = (label.class, self.classes - 1);
            return Err(format!("class {class} is out of range; expected 0 to {last}{hint}"));
        }
        let [x, y, w, h] = label.bounds;
        let [x, y, w, h] = [x / width, y / height, w / width, h / height].map(|value| value as f32);
        if w < 0.0 || h < 0.0 {
            return Err("the box has a negative width or height".into());
        }
        if w * h == 0.0 {
            return Ok(None);
        }
        if ![x, y].iter().all(|centre| (0.0..=1.0).contains(centre)) {
            return Err("the box's centre is outside the image".into());
        }
        let bounds = Bounds { x, y, w, h };
        let inside = |edge: &f32| (-ROUNDING..=1.0 + ROUNDING).contains(edge);
        Ok(Some(match bounds.corners().iter().all(inside) {
            true => (bounds, false),
            false => {
                (Bounds::from_corners(bounds.corners().map(|edge| edge.clamp(0.0, 1.0))), true)
            }
        }))
    }
}

/// The size that an image's pixel coordinates refer to, and a warning if that is in doubt.
fn frame(stated: Option<[f64; 2]>, real: [f64; 2], image: &Path) -> ([f64; 2], Option<String>) {
    let Some(stated @ [w, h]) = stated.filter(|stated| *stated != real) else {
        return (real, None);
    };
    let [width, height] = real;
    let (frame, outcome) = if (w * height / (h * width) - 1.0).abs() < 0.01 {
        (stated, "it is taken as resized, and the boxes with it")
    } else if stated == [height, width] {
        (real, "the boxes are taken as drawn on the image after its EXIF rotation")
    } else {
        (real, "the boxes are taken as in the image's own pixels")
    };
    let image = image.display();
    (frame, Some(format!("states {w}×{h}, but {image} is {width}×{height}; {outcome}")))
}
