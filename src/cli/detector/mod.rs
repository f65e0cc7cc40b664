//! `trainer detector`: Darknet's command line, translated to our commands.

mod results;

use std::ffi::OsString;
use std::fs;
use std::num::NonZeroU16;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use itertools::Itertools;

use super::model::ModelArgs;
use super::{Options, eval, print, train};
use crate::config::{Config, Data, Net};
use crate::data::{self, DataFile, Task};
use crate::eval::measures;
use crate::eval::rules::{Rules, fraction, points};
use crate::format::darknet::WeightsFile;
use crate::report;
use crate::train::Request;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// ACTION X.data [X.cfg] [X.weights] and flags; `trainer detector -h` lists them
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    words: Vec<OsString>,
}

#[derive(ValueEnum, Clone, Copy, PartialEq)]
#[value(rename_all = "snake_case")]
enum Action {
    /// Train, writing CFG_last, _best and _final.weights under the .data's `backup`
    Train,
    /// Score the `valid` list
    Map,
    /// Detect in IMAGE, or in the images named on standard input
    Test,
    /// Write the detections in the `valid` list under the .data's `results`
    Valid,
    /// Fit anchors to the `train` list, and write anchors.txt
    CalcAnchors,
}

/// Darknet's detector commands. Each flag may have one dash, as there, or two.
#[derive(Parser)]
#[command(name = "trainer detector", no_binary_name = true, rename_all = "snake_case")]
struct Darknet {
    action: Action,
    /// The .data file
    data: PathBuf,
    /// The network
    #[arg(required_if_eq_any = ["train", "map", "test", "valid"].map(|a| ("action", a)))]
    cfg: Option<PathBuf>,
    /// Its weights; training starts from random ones without them
    #[arg(required_if_eq_any = ["map", "test", "valid"].map(|a| ("action", a)))]
    weights: Option<PathBuf>,
    /// test: an image, or a folder of them
    image: Option<PathBuf>,
    /// train: score the `valid` list as training goes, and keep the best weights
    #[arg(long)]
    map: bool,
    /// train: start at step 0, however far the weights have been trained
    #[arg(long)]
    clear: bool,
    /// Accepted for Darknet's sake: no window is ever opened
    #[arg(long, alias = "show")]
    dont_show: bool,
    /// Accepted for Darknet's sake: no chart is served, and the run folder has loss.svg
    #[arg(long = "mjpeg_port", value_name = "PORT")]
    _mjpeg_port: Option<u16>,
    /// map, test: the score over which a detection counts
    #[arg(long, default_value_t = Rules::DARKNET.confidence, value_parser = fraction)]
    thresh: f32,
    /// map: the IoU over which a detection hits
    #[arg(long, default_value_t = Rules::DARKNET.iou, value_parser = fraction)]
    iou_thresh: f32,
    /// map: average precision at this many recalls; 0 takes the area
    #[arg(long, default_value_t = 0, value_parser = points)]
    points: usize,
    /// test: print each box in pixels
    #[arg(long)]
    ext_output: bool,
    /// test: a JSON file to write. valid: the start of the result files' names
    #[arg(long)]
    out: Option<PathBuf>,
    /// Letterbox the images, as letter_box=1 does
    #[arg(long)]
    letter_box: bool,
    /// The GPU to use, counting GPUs only
    #[arg(long, value_name = "N", conflicts_with_all = ["gpus", "device"])]
    i: Option<usize>,
    /// The GPUs to train on, such as 0,1
    #[arg(long, value_name = "N,N", value_delimiter = ',', conflicts_with = "device")]
    gpus: Vec<usize>,
    /// calc_anchors: how many anchors to fit
    #[arg(long, default_value_t = 5)]
    num_of_clusters: usize,
    /// calc_anchors: the input's width [default: the .cfg's]
    #[arg(long, requires = "height")]
    width: Option<NonZeroU16>,
    /// calc_anchors: the input's height
    #[arg(long, requires = "width")]
    height: Option<NonZeroU16>,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: Args) -> Result<()> {
    let is_long = |name: &&str| *name != "h" && name.starts_with(char::is_alphabetic);
    let with_two_dashes = |word: OsString| {
        let name = word.to_str().and_then(|word| word.strip_prefix('-')).filter(is_long);
        name.map(|name| format!("--{name}").into()).unwrap_or(word)
    };
    let mut darknet = Darknet::parse_from(args.words.into_iter().map(with_two_dashes));
    darknet.translate_options()?;
    let data = DataFile::read(&darknet.data)?;
    match darknet.action {
        Action::Train => darknet.train(&data),
        Action::Map => darknet.map(&data),
        Action::Test => darknet.test(&data),
        Action::Valid => darknet.valid(&data),
        Action::CalcAnchors => darknet.calc_anchors(),
    }
}

impl Darknet {
    fn translate_options(&mut self) -> Result<()> {
        if self.letter_box {
            self.options.overrides.set.insert(0, "net.letterbox=true".into());
        }
        let wanted: Vec<usize> = self.i.iter().chain(&self.gpus).copied().collect();
        if wanted.is_empty() {
            return Ok(());
        }
        // Darknet numbers only GPUs. A machine without any has its other devices numbered instead.
        let devices = crate::opencl::devices()?;
        let has_gpu = devices.iter().any(|device| device.is_gpu());
        let places = Vec::from_iter(devices.iter().positions(|one| one.is_gpu() == has_gpu));
        let place = |gpu: usize| {
            let place = places.get(gpu).map(usize::to_string);
            place.with_context(|| format!("there is no GPU {gpu}; `trainer devices` lists them"))
        };
        self.options.device = wanted.into_iter().map(place).collect::<Result<Vec<_>>>()?.join(",");
        Ok(())
    }

    fn model(&self, data: &DataFile) -> ModelArgs {
        let path = self.cfg.clone().unwrap_or_default();
        ModelArgs { path, weights: self.weights.clone(), names: data.path("names") }
    }

    fn train(self, data: &DataFile) -> Result<()> {
        let seen = match self.weights.as_ref().filter(|_| !self.clear) {
            Some(weights) => WeightsFile::open(weights)?.seen,
            None => 0,
        };
        let folder = data.output("backup");
        fs::create_dir_all(&folder)
            .and_then(|()| tempfile::tempfile_in(&folder))
            .with_context(|| format!("cannot write to the backup folder {}", folder.display()))?;
        let backup = self.cfg.as_ref().and_then(|cfg| Some(folder.join(cfg.file_stem()?)));
        let mut options = self.options;
        if !self.map {
            options.overrides.set.insert(0, "train.eval_every=0".into());
        }
        let (weights, resume) = if seen == 0 { (self.weights, None) } else { (None, self.weights) };
        let (config, data) = (self.cfg, Some(self.data));
        let request = Request { config, data, weights, resume, backup, ..Request::default() };
        train::run(train::Args { request, options })
    }

    fn map(self, data: &DataFile) -> Result<()> {
        let Self { thresh: confidence, iou_thresh: iou, points, .. } = self;
        let rules = Rules { confidence, iou, points, ..Rules::DARKNET };
        let (model, data, options) = (self.model(data), Some(self.data), self.options);
        let args = eval::Args { model, options, data, split: None, rules, coco: None, out: None };
        if args.options.json {
            return eval::run(args);
        }
        let evaluation = eval::evaluate(&args)?;
        let at = measures(evaluation.task).iter().position(|&(key, _)| key == "darknet");
        let mean = evaluation.values[at.context("not a detector")?];
        print(report::scores(&evaluation))?;
        // Worded as Darknet words it, for the scripts that look for this line.
        let percent = 100.0 * mean;
        print(format_args!(" mean average precision (mAP@{iou:.2}) = {mean:.6}, or {percent:.2} %"))
    }

    fn calc_anchors(self) -> Result<()> {
        let net = match self.width.zip(self.height) {
            Some((width, height)) => {
                let [width, height] = [width, height].map(|side| side.get().into());
                Net { width, height, channels: 3, letterbox: self.letter_box }
            }
            None => Config::load(self.cfg.as_ref().context("give -width and -height")?, &[])?.net,
        };
        let source = Data { path: Some(self.data), ..Data::default() };
        let dataset = data::load(&source, data::Request { task: Some(Task::Detect), train: true })?;
        let fit = data::anchors::fit(&dataset.train, &net, self.num_of_clusters, 1)?;
        let whole = |side: f32| side.round().max(1.0);
        let pairs = fit.sizes.iter().map(|&[w, h]| format!("{},{}", whole(w), whole(h))).join(", ");
        report::write("anchors.txt".as_ref(), format!("{pairs}\n"))?;
        let iou = fit.mean_iou;
        log::info!("mean IoU {iou:.3}; in input pixels, for [yolo]; saved to anchors.txt");
        print(format_args!("anchors = {pairs}"))
    }
}
