//! `trainer eval`: scores a model on labelled images.

use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::model::{ModelArgs, Opened, log_rate};
use super::{Options, print};
use crate::data::{self, Request, Task};
use crate::eval::{CocoExport, Evaluation, Rules, Validator};
use crate::format::write_atomically;
use crate::report::{self, pictures};
use crate::{progress, threads};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub options: Options,
    /// The data set [default: the one that the model's config names]
    #[arg(long)]
    pub data: Option<PathBuf>,
    /// The split to score, or `all` [default: the validation split]
    #[arg(long, value_name = "NAME")]
    pub split: Option<String>,
    #[command(flatten)]
    pub rules: Rules,
    /// Write the detections to this file as COCO results
    #[arg(long, value_name = "FILE")]
    pub coco: Option<PathBuf>,
    /// Write curves, a confusion matrix and the worst images into this folder
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let evaluation = evaluate(&args)?;
    if args.options.json {
        return print(serde_json::to_string(&evaluation)?);
    }
    print(report::scores(&evaluation))?;
    print(format_args!("{} on {} images", evaluation.summary(), evaluation.images.len()))
}

/// Scores the model, and writes the files asked for.
pub fn evaluate(args: &Args) -> Result<Evaluation> {
    let mut model = args.model.load(&args.options.overrides)?;
    let (task, source) = (Task::of(&model.config), &mut model.config.data);
    source.path = args.data.clone().or(source.path.take());
    source.valid_split = args.split.clone().or(source.valid_split.take());
    ensure!(source.path.is_some(), "the model's config names no data set; add --data DATA");
    if let Some(file) = &args.coco {
        ensure!(task == Task::Detect, "--coco is for detectors, and this model is a classifier");
        CocoExport::may_write(file)?;
    }
    args.out.as_deref().map_or(Ok(()), report::create_folder)?;
    let request = Request { task: Some(task), train: false };
    let load = || data::load(&model.config.data, request);
    let (dataset, opened) = threads::beside(load, || Opened::new(&model, &args.options));
    let (mut dataset, Opened { target, weights, .. }) = (dataset?, opened?);
    // A checkpoint's classes may really be digits, but a `.weights` file's are then just unknown.
    let are_digits = || dataset.classes.iter().sorted().eq(model.names.iter().sorted());
    let is_named = model.is_named() || args.model.weights.is_none() && are_digits();
    if is_named || dataset.classes.len() != model.names.len() {
        dataset.align_classes(&model.names)?;
    }

    let started = Instant::now();
    let mut validator = Validator::new(&target, &model.config, &dataset, args.rules, false)?;
    let bar = progress::bar("scoring", dataset.valid.len());
    let mut score = |writer: Option<&mut (dyn Write + Send)>| {
        let mut export = writer.map(|writer| CocoExport::new(&dataset, writer)).transpose()?;
        let evaluation = validator.run(&weights, |index, detections| {
            bar.inc(1);
            export.as_mut().map_or(Ok(()), |export| export.add(index, detections))
        })?;
        export.map_or(Ok(()), CocoExport::finish).map(|()| evaluation)
    };
    let evaluation = match &args.coco {
        Some(file) => write_atomically(file, |writer| score(Some(writer)))?,
        None => score(None)?,
    };
    log_rate(dataset.valid.len(), started);
    if let Some(folder) = &args.out {
        pictures::validation(folder, &dataset, &evaluation)?;
    }
    Ok(evaluation)
}
