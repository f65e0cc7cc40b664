//! `trainer classify`: names what images show.

use std::borrow::Cow;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::Serialize;

use super::predict::{Job, Output, Subject};
use crate::eval::{Detection, Filter, Prediction};
use crate::report::printable;

#[derive(clap::Args, Clone, Debug)]
pub struct Args {
    #[command(flatten)]
    pub subject: Subject,
    /// How many guesses to give for each image
    #[arg(long, default_value = "5")]
    pub top: NonZeroUsize,
    /// Write labelled pictures and results.jsonl into this folder
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
}

#[derive(Serialize)]
struct Line<'a> {
    image: Cow<'a, str>,
    top: Vec<Guess<'a>>,
}

#[derive(Serialize)]
struct Guess<'a> {
    class: usize,
    name: &'a str,
    score: f32,
}

pub fn run(args: Args) -> Result<()> {
    let model = args.subject.model.load()?;
    ensure!(model.config.is_classifier(), "this model is a detector; use `trainer detect`");
    let guess = |&Detection { class, score, .. }: &Detection| Guess {
        class,
        name: &model.names[class],
        score,
    };
    let json = |image: &Path, prediction: &Prediction| {
        let top = prediction.detections.iter().map(guess).collect();
        Ok(serde_json::to_string(&Line { image: image.to_string_lossy(), top })?)
    };
    let text = |image: &Path, prediction: &Prediction| {
        let guesses = prediction.detections.iter().map(guess);
        let guesses: Vec<_> = guesses.map(|top| format!("{} {:.3}", top.name, top.score)).collect();
        printable(&format!("{}: {}", image.display(), guesses.join(", ")))
    };
    let job = Job {
        subject: &args.subject,
        model: &model,
        filter: Filter::Top(args.top.get()),
        out: args.out.as_deref(),
        save: &[Output::Pictures],
        json: &json,
        text: &text,
    };
    job.run()
}
