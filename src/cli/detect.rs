//! `trainer detect`: finds objects in images.

use std::borrow::Cow;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::Serialize;

use super::predict::{Job, Output, Subject, fraction};
use crate::data::Bounds;
use crate::eval::{Detection, Filter, Prediction, Rules};
use crate::report::printable;

#[derive(clap::Args, Clone, Debug)]
pub struct Args {
    #[command(flatten)]
    pub subject: Subject,
    /// Keep the detections that score over this
    #[arg(long, default_value_t = Rules::default().confidence, value_parser = fraction)]
    pub threshold: f32,
    /// Suppress a box that overlaps a better one of its class by more than this
    #[arg(long, default_value_t = Rules::default().nms, value_parser = fraction)]
    pub nms: f32,
    /// Write pictures, YOLO label files and results.jsonl into this folder
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// The files to write for each image
    #[arg(long, value_delimiter = ',', default_value = "pictures,labels", requires = "out")]
    pub save: Vec<Output>,
}

#[derive(Serialize)]
struct Line<'a> {
    image: Cow<'a, str>,
    width: u32,
    height: u32,
    detections: Vec<Entry<'a>>,
}

#[derive(Serialize)]
struct Entry<'a> {
    class: usize,
    name: &'a str,
    score: f32,
    x: f32,
    y: f32,
    w: f32,
    h: f32,
}

pub fn run(args: Args) -> Result<()> {
    let model = args.subject.model.load()?;
    ensure!(!model.config.is_classifier(), "this model is a classifier; use `trainer classify`");
    let json = |image: &Path, &Prediction { width, height, ref detections }: &Prediction| {
        let entry = |&Detection { class, score, bounds: Bounds { x, y, w, h } }| Entry {
            class,
            name: &model.names[class],
            score,
            x,
            y,
            w,
            h,
        };
        let (image, detections) = (image.to_string_lossy(), detections.iter().map(entry).collect());
        Ok(serde_json::to_string(&Line { image, width, height, detections })?)
    };
    let job = Job {
        subject: &args.subject,
        model: &model,
        filter: Filter::Boxes { threshold: args.threshold, nms: args.nms },
        out: args.out.as_deref(),
        save: &args.save,
        json: &json,
        text: &|image, prediction| text(image, prediction, &model.names),
    };
    job.run()
}

/// A line for the image, and one for each box in pixels.
fn text(image: &Path, prediction: &Prediction, names: &[String]) -> String {
    let (width, height) = (prediction.width as f32, prediction.height as f32);
    let (image, count) = (printable(&image.to_string_lossy()), prediction.detections.len());
    let mut text = format!("{image}: {count} found");
    for &Detection { class, score, bounds } in &prediction.detections {
        let ([left, top, ..], name) = (bounds.corners(), printable(&names[class]));
        let sides = [left * width, top * height, bounds.w * width, bounds.h * height];
        let [left, top, w, h] = sides.map(|side| side.round() as i64);
        _ = write!(
            text,
            "\n  {name:16} {score:.3}  left {left:4}  top {top:4}  width {w:4}  height {h:4}"
        );
    }
    text
}
