//! `trainer init`

use std::fmt::Write as _;
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use toml::Value;

use super::{Overrides, print};
use crate::config::{self, Config, LayerKind, Net};
use crate::data::{self, Dataset, Request, Sample, anchors};
use crate::format::write_atomically;

const TINY: &str = include_str!("../../cfg/tiny.toml");
const DETECTOR: &str = include_str!("init/detector.toml");
const CLASSIFIER: &str = include_str!("init/classifier.toml");

#[derive(clap::Args)]
pub struct Args {
    /// The data set; without one, writes the config for the toy set
    data: Option<PathBuf>,
    /// The config to write [default: cfg/<name of the data>.toml]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
}

pub fn run(Args { data, out, overrides }: Args) -> Result<()> {
    let name = data.as_deref().map_or(Ok("tiny".into()), name_of)?;
    let is_named = out.is_some();
    let out = out.unwrap_or_else(|| Path::new("cfg").join(format!("{name}.toml")));
    ensure!(
        !config::has_extension(&out, "cfg"),
        "{}: the config is TOML; name it .toml",
        out.display()
    );
    let folder = out.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    let mut draft = Draft { text: TINY.into(), file: &out, overrides: &overrides.set };
    match &data {
        Some(data) => draft.describe(data)?,
        None if folder.ends_with("cfg") => {}
        None => draft.set("data.path", "data/shapes"),
    }
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    if let Some(data) = &data {
        draft.set("data.path", relative(data, folder)?);
    }
    let text = draft.finish()?;
    let is_taken =
        |file: &Path| file.exists() && fs::read(file).ok().as_deref() != Some(text.as_bytes());
    let (mut file, mut number) = (out.clone(), 1);
    while is_taken(&file) {
        ensure!(!is_named, "{} exists; delete it, or name another file", out.display());
        number += 1;
        file.set_file_name(format!("{name}-{number}.toml"));
    }
    if !file.exists() {
        write_atomically(&file, |file| Ok(file.write_all(text.as_bytes())?))?;
    }
    let path = super::train::quoted(&file.display().to_string());
    print(format_args!("{path} is ready. Next: trainer train {path}"))
}

/// What to call a data set: its folder's name, unless it is a file with a name of its own.
fn name_of(data: &Path) -> Result<String> {
    let full = dunce::canonicalize(data).or_else(|_| std::path::absolute(data))?;
    let generic = ["data", "dataset", "obj", "annotations", "train", "instances", "_annotations"];
    let names = full.ancestors().filter_map(|path| Some(path.file_stem()?.to_string_lossy()));
    let is_generic = |name: &str| {
        generic.iter().any(|g| {
            name == *g || name.starts_with(&format!("{g}_")) || name.starts_with(&format!("{g}."))
        })
    };
    Ok(names.take(3).find(|name| !is_generic(name)).unwrap_or("data".into()).into_owned())
}

/// The way from `folder` to `path`, unless they have only the root in common.
fn relative(path: &Path, folder: &Path) -> Result<String> {
    let (path, folder) = (dunce::canonicalize(path)?, dunce::canonicalize(folder)?);
    let common = path.components().zip(folder.components()).take_while(|(a, b)| a == b).count();
    let up = folder.components().skip(common).map(|_| Component::ParentDir);
    let way = match path.components().take(common).any(|part| matches!(part, Component::Normal(_)))
    {
        true => up.chain(path.components().skip(common)).collect(),
        false => path.clone(),
    };
    let text = way.to_str().with_context(|| format!("{} is not valid Unicode", path.display()))?;
    Ok(if text.is_empty() { ".".into() } else { text.replace(std::path::MAIN_SEPARATOR, "/") })
}

/// A config's text, whose comments survive changes to its keys.
struct Draft<'a> {
    text: String,
    file: &'a Path,
    overrides: &'a [String],
}

impl Draft<'_> {
    fn set(&mut self, key: &str, value: impl Into<Value>) {
        let (section, key) = key.split_once('.').unwrap_or(("", key));
        let (header, start) = (format!("[{section}]"), format!("{key} = "));
        let mut lines: Vec<_> = self.text.lines().map(String::from).collect();
        let first = lines.iter().position(|line| *line == header).unwrap_or_else(|| {
            lines.extend([String::new(), header]);
            lines.len() - 1
        });
        let body = lines[first + 1..].iter().take_while(|line| !line.is_empty()).count();
        let line = format!("{start}{}", value.into());
        match lines[first..=first + body].iter_mut().find(|line| line.starts_with(&start)) {
            Some(old) => *old = line + old.find(" # ").map_or("", |at| &old[at..]),
            None => lines.insert(first + body + 1, line),
        }
        self.text = lines.join("\n") + "\n";
    }

    /// The config, with the user's settings over ours.
    fn config(&self) -> Result<Config> {
        Config::parse(&self.text, self.file, self.overrides)
    }

    /// Writes the user's settings in, and makes sure that the text is a config.
    fn finish(mut self) -> Result<String> {
        for (key, value) in self.config()?.source.overrides() {
            ensure!(!key.starts_with("layers."), "`init` cannot set `{key}`; give it to `train`");
            self.set(key, value.clone());
        }
        Config::parse(&self.text, self.file, &[])?;
        Ok(self.text)
    }

    /// Becomes the recipe for the data at `path`.
    fn describe(&mut self, path: &Path) -> Result<()> {
        self.text = DETECTOR.into();
        let data = config::Data { path: Some(path.into()), ..self.config()?.data };
        let report = data::check(&data, Request { task: None, train: true })?;
        let (format, classifies) = (report.format, report.classifies);
        let Dataset { classes, train, valid, .. } = report.accept()?;
        self.text = if classifies { CLASSIFIER } else { DETECTOR }.into();

        let [width, height] = input_size(&train, classifies);
        self.set("net.width", width as i64);
        self.set("net.height", height as i64);
        let [across, down] = data::harmless_flips(&train);
        self.set("augment.flip", across);
        self.set("augment.flip_vertical", down);
        let config = self.config()?;
        let steps = steps(train.len(), config.train.batch, classifies);
        self.set("train.steps", steps as i64);
        self.set("train.warmup", (self.config()?.train.steps / 20).min(1000) as i64);
        let count = config.layers.iter().find_map(|layer| match &layer.kind {
            LayerKind::Yolo(yolo) => Some(yolo.anchors.len()),
            kind => kind.anchors_per_cell(),
        });
        if let Some(count) = count {
            let fitted = anchors::fit(&train, &config.net, count, config.train.seed)?;
            log::info!("fitted {count} anchors, with a mean IoU of {:.2}", fitted.mean_iou);
            let whole = |size: &[f32; 2]| size.map(|side| side.round().max(1.0) as i64).to_vec();
            self.set("net.anchors", fitted.sizes.iter().map(whole).collect::<Vec<_>>());
        } else {
            let side = config.net.width.min(config.net.height) as i64;
            self.set("augment.min_crop", side);
            self.set("augment.max_crop", side * 5 / 4);
        }

        const SHOWN: usize = 12;
        let mut names =
            classes[..classes.len().min(SHOWN)].join(", ").replace(char::is_control, " ");
        names += if classes.len() > SHOWN { ", …" } else { "" };
        let mut header = format!(
            "# {} images to train on and {} to validate ({format}).\n",
            train.len(),
            valid.len()
        );
        writeln!(header, "# Classes ({}), which are read from the data: {names}\n", classes.len())?;
        self.text.insert_str(0, &header);
        Ok(())
    }
}

/// The value that `share` of `values` are below.
fn quantile(values: impl Iterator<Item = f32>, share: f32) -> f32 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f32::total_cmp);
    values.get((values.len() as f32 * share) as usize).copied().unwrap_or(1.0)
}

/// An input in the typical image's proportions and no larger than it, raised for small objects.
fn input_size(samples: &[Sample], classifies: bool) -> [usize; 2] {
    /// The side of a square of the input's area.
    const USUAL: f32 = 480.0;
    const LARGEST: f32 = 832.0;
    const CLASSIFYING: f32 = 128.0;
    /// Nine boxes in ten should have at least so many pixels a side.
    const SMALL_BOX: f32 = 12.0;
    const STRIDE: f32 = 32.0;
    let median = |of: fn(f32, f32) -> f32| {
        quantile(samples.iter().map(|s| of(s.width as f32, s.height as f32)), 0.5)
    };
    let (own, aspect) = (median(|w, h| (w * h).sqrt()), median(|w, h| w / h).clamp(0.25, 4.0));
    let unit = Net { width: 1, height: 1, ..Net::default() };
    let small =
        quantile(anchors::box_sizes(samples, &unit).iter().map(|[w, h]| (w * h).sqrt()), 0.1);
    let (side, stretch) = match classifies {
        true => (CLASSIFYING, 1.0),
        false => ((SMALL_BOX / small).clamp(USUAL, LARGEST), aspect.sqrt()),
    };
    [stretch, 1.0 / stretch]
        .map(|factor| ((side.min(own) * factor / STRIDE).round().max(2.0) * STRIDE) as usize)
}

/// Larger sets get more steps and fewer epochs.
fn steps(images: usize, batch: usize, classifies: bool) -> usize {
    let (images, scale) = (images as f64, if classifies { 2_000.0 } else { 2_400.0 });
    let seen = (scale * images.sqrt()).max(60.0 * images);
    ((seen / batch as f64) as usize).next_multiple_of(100)
}
