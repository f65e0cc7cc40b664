//! `trainer detect` and its twin for classifiers, `trainer classify`.

mod folder;

use std::fmt::Write as _;
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::Serialize;

use self::folder::{Folder, Output};
use super::model::{ModelArgs, Opened};
use super::{Options, print, print_and_go_on};
use crate::data::{self, Bounds, Task};
use crate::eval::{Detection, Filter, Prediction, Rules, rules::fraction};
use crate::report::printable;
use crate::{progress, threads};

/// A model, and what to run it on.
#[derive(clap::Args)]
struct Subject {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    options: Options,
    /// Images, or folders of them
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub struct Detect {
    #[command(flatten)]
    subject: Subject,
    /// Keep the detections that score over this
    #[arg(long, default_value_t = Rules::DARKNET.confidence, value_parser = fraction)]
    threshold: f32,
    /// Suppress a box that overlaps a better one of its class by more than this
    #[arg(long, default_value_t = Rules::DARKNET.nms, value_parser = fraction)]
    nms: f32,
    /// Write pictures, YOLO label files and results.jsonl into this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The files to write for each image
    #[arg(long, value_delimiter = ',', default_value = "pictures,labels", requires = "out")]
    save: Vec<Output>,
}

#[derive(clap::Args)]
pub struct Classify {
    #[command(flatten)]
    subject: Subject,
    /// How many guesses to give for each image
    #[arg(long, default_value = "5")]
    top: NonZeroUsize,
    /// Write labelled pictures and results.jsonl into this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn detect(Detect { subject, threshold, nms, out, save }: Detect) -> Result<()> {
    subject.run(Task::Detect, Filter::Boxes { threshold, nms }, out, &save)
}

pub fn classify(Classify { subject, top, out }: Classify) -> Result<()> {
    subject.run(Task::Classify, Filter::Top(top.get()), out, &[Output::Pictures])
}

impl Subject {
    /// Reports each image in order.
    fn run(self, task: Task, filter: Filter, out: Option<PathBuf>, save: &[Output]) -> Result<()> {
        let (model, as_json) = (self.model.load_for(task, &self.options)?, self.options.json);
        let find = || data::find_images(&self.inputs);
        let (paths, opened) = threads::beside(find, || Opened::new(&model, &self.options));
        let (paths, opened, names) = (paths?, opened?, &model.names);
        let folder = out.as_ref().map(|out| Folder::create(out, &paths, save)).transpose()?;
        let mut results = folder.as_ref().map(Folder::results).transpose()?;

        let work = |index: usize, found: Prediction| {
            let image = paths[index].to_string_lossy();
            let line = Line::new(task, &image, &found, names);
            let wants_json = as_json || folder.is_some();
            let json = if wants_json { serde_json::to_string(&line)? } else { String::new() };
            if let Some(folder) = &folder {
                let shown = if task == Task::Classify { 1 } else { usize::MAX };
                let shown = found.detections.get(..shown).unwrap_or(&found.detections);
                folder.save(index, shown, names)?;
            }
            Ok(((!as_json).then(|| line.text()), json))
        };
        let bar = progress::bar("images", paths.len());
        // Lines on a terminal show progress by themselves.
        if console::Term::stdout().is_term() {
            bar.finish_and_clear();
        }
        let outcome = opened.each_image(&paths, filter, work, |(text, json)| {
            bar.inc(1);
            results.as_mut().map_or(Ok(()), |file| writeln!(file, "{json}"))?;
            let print = if results.is_some() { print_and_go_on } else { print };
            print(text.unwrap_or(json))
        });
        if let Some((mut results, folder)) = results.zip(out.as_ref()) {
            results.flush().with_context(|| format!("cannot write to {}", folder.display()))?;
            log::info!("results are in {}", folder.display());
        }
        outcome
    }
}

/// An image's result.
#[derive(Serialize)]
#[serde(untagged)]
enum Line<'a> {
    Boxes { image: &'a str, width: u32, height: u32, detections: Vec<Found<'a>> },
    Guesses { image: &'a str, top: Vec<Guess<'a>> },
}

#[derive(Serialize)]
struct Guess<'a> {
    class: usize,
    name: &'a str,
    score: f32,
}

#[derive(Serialize)]
struct Found<'a> {
    #[serde(flatten)]
    guess: Guess<'a>,
    #[serde(flatten)]
    bounds: Bounds,
}

impl<'a> Line<'a> {
    fn new(task: Task, image: &'a str, prediction: &Prediction, names: &'a [String]) -> Self {
        let Prediction { width, height, ref detections } = *prediction;
        let guess = |Detection { class, score, .. }| Guess { class, name: &names[class], score };
        let found = |one: Detection| Found { guess: guess(one), bounds: one.bounds };
        let all = detections.iter().copied();
        match task {
            Task::Detect => {
                Self::Boxes { image, width, height, detections: all.map(found).collect() }
            }
            Task::Classify => Self::Guesses { image, top: all.map(guess).collect() },
        }
    }

    /// A line for the image, and one for each box in pixels.
    fn text(&self) -> String {
        match *self {
            Self::Guesses { image, ref top } => {
                let top = top.iter().map(|one| format!("{} {:.3}", one.name, one.score)).join(", ");
                printable(&format!("{image}: {top}"))
            }
            Self::Boxes { image, width, height, ref detections } => {
                let mut text = format!("{}: {} found", printable(image), detections.len());
                let (width, height) = (width as f32, height as f32);
                for &Found { guess: Guess { name, score, .. }, bounds } in detections {
                    let [left, top, ..] = bounds.corners();
                    let sides = [left * width, top * height, bounds.w * width, bounds.h * height];
                    let [left, top, w, h] = sides.map(|side| side.round() as i64);
                    _ = write!(text, "\n  {:16} {score:.3}", printable(name));
                    _ = write!(text, "  left {left:4}  top {top:4}  width {w:4}  height {h:4}");
                }
                text
            }
        }
    }
}
