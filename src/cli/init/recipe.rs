//! Fits the input size, the anchors, the flips and the schedule to a data set.

use std::path::Path;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::Draft;
use crate::config::{self, LayerKind, Net};
use crate::data::{self, Dataset, Request, Sample, anchors};

const DETECTOR: &str = include_str!("detector.toml");
const CLASSIFIER: &str = include_str!("classifier.toml");
const FEW_PIXELS: f32 = 6.0;

impl Draft<'_> {
    /// Becomes the recipe for the data at `path`.
    pub(super) fn describe(&mut self, path: &Path) -> Result<()> {
        self.text = DETECTOR.into();
        let data = config::Data { path: Some(path.into()), ..self.config()?.data };
        let report = data::check(&data, Request { task: None, train: true })?;
        let (format, classifies) = (report.format, report.classifies);
        let Dataset { classes, train, valid, .. } = report.accept()?;
        self.text = if classifies { CLASSIFIER } else { DETECTOR }.into();

        let [width, height] = input_size(&train, classifies);
        self.set("net.width", width as i64);
        self.set("net.height", height as i64);
        // Without boxes, nothing tells whether a flip turns one class into another.
        if !classifies {
            let [across, down] = data::harmless_flips(&train);
            self.set("augment.flip", across);
            self.set("augment.flip_vertical", down);
        }
        let mut config = self.config()?;
        let (at, kind) =
            (config.locate("net.preset"), if classifies { "classifier" } else { "detector" });
        ensure!(config.is_classifier() == classifies, "{at}: this data is for a {kind}");
        config.set_classes(classes.len())?;
        let steps = steps(train.len(), config.train.batch, classifies);
        self.set("train.steps", steps as i64);
        self.set("train.warmup", (self.config()?.train.steps / 20).min(1000) as i64);
        let count = config.layers.iter().find_map(|layer| match &layer.kind {
            LayerKind::Yolo(yolo) => Some(yolo.anchors.len()),
            kind => kind.anchors_per_cell(),
        });
        let Net { width, height, .. } = config.net;
        if let Some(count) = count {
            if box_side(&train, &config.net, 0.5) < FEW_PIXELS {
                log::warn!(
                    "most objects have under {FEW_PIXELS} pixels a side at {width}x{height}; raise \
                     net.width and net.height with --set, or cut the images into tiles"
                );
            }
            let fitted = anchors::fit(&train, &config.net, count, config.train.seed)?;
            log::info!("fitted {count} anchors, with a mean IoU of {:.2}", fitted.mean_iou);
            let whole = |size: &[f32; 2]| size.map(|side| side.round().max(1.0) as i64).to_vec();
            self.set("net.anchors", fitted.sizes.iter().map(whole).collect::<Vec<_>>());
        } else {
            // The short side at which such an image just fills the input.
            let aspect = common_aspect(&train);
            let side =
                ((width as f32 / aspect).max(height as f32) * aspect.min(1.0)).round() as i64;
            self.set("augment.min_crop", side);
            self.set("augment.max_crop", side * 5 / 4);
        }

        const SHOWN: usize = 12;
        let mut names =
            classes[..classes.len().min(SHOWN)].join(", ").replace(char::is_control, " ");
        names += if classes.len() > SHOWN { ", …" } else { "" };
        let (train, valid, classes) = (train.len(), valid.len(), classes.len());
        self.text = format!(
            "# {train} images to train on and {valid} to validate ({format}).\n\
             # Classes ({classes}), which are read from the data: {names}\n\n{}",
            self.text
        );
        Ok(())
    }
}

/// The value that `share` of `values` are below.
fn quantile(values: impl Iterator<Item = f32>, share: f32) -> f32 {
    let values = values.sorted_by(f32::total_cmp).collect_vec();
    values.get((values.len() as f32 * share) as usize).copied().unwrap_or(1.0)
}

/// The side in `net`'s input that `share` of the boxes are below, each taken as a square.
fn box_side(samples: &[Sample], net: &Net, share: f32) -> f32 {
    quantile(anchors::box_sizes(samples, net).iter().map(|[w, h]| (w * h).sqrt()), share)
}

/// The ratio of width to height that is nearest a square, among those of most images.
fn common_aspect(samples: &[Sample]) -> f32 {
    let aspects = samples.iter().map(|sample| sample.width as f32 / sample.height as f32);
    1f32.clamp(quantile(aspects.clone(), 0.1), quantile(aspects, 0.9))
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
    let small = box_side(samples, &Net { width: 1, height: 1, ..Net::default() }, 0.1);
    let round = |side: f32| (side / STRIDE).round().max(2.0) * STRIDE;
    let sides = if classifies {
        // What does not fit is cropped, so the long side follows the short one once that is rounded.
        let aspect = common_aspect(samples).clamp(1.0 / 16.0, 16.0);
        let short = round(CLASSIFYING.min(own) * aspect.min(1.0 / aspect).sqrt());
        [aspect, 1.0 / aspect].map(|ratio| short * ratio.max(1.0))
    } else {
        let side = (SMALL_BOX / small).clamp(USUAL, LARGEST).min(own);
        [aspect.sqrt(), 1.0 / aspect.sqrt()].map(|factor| side * factor)
    };
    sides.map(|side| round(side) as usize)
}

/// Larger sets get more steps and fewer epochs.
fn steps(images: usize, batch: usize, classifies: bool) -> usize {
    let (images, scale) = (images as f64, if classifies { 2_000.0 } else { 2_400.0 });
    let seen = (scale * images.sqrt()).max(60.0 * images);
    ((seen / batch as f64) as usize).next_multiple_of(100)
}
