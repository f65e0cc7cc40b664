//! The run folder's pictures of data and results.

mod canvas;
mod charts;

use std::cmp::Reverse;
use std::path::Path;

use anyhow::Result;
use canvas::Canvas;
use rayon::prelude::*;

use super::write;
use crate::data::{self, Bounds, Dataset, Task};
use crate::eval::{Detection, Evaluation};
use crate::feed::Fed;
use crate::ops::Truth;

/// The most images on a sheet.
pub const TILES: usize = 16;
/// The files that this module writes.
pub const NAMES: &[&str] =
    &["batch.jpg", "detections.jpg", "worst.jpg", "precision_recall.svg", "confusion.svg"];

/// Writes `detections.jpg`, `worst.jpg`, `confusion.svg` and, for a detector,
/// `precision_recall.svg`. `evaluation` is of the data set's validation images.
pub fn validation(folder: &Path, dataset: &Dataset, evaluation: &Evaluation) -> Result<()> {
    let tile = |index: usize, with_labels: bool| -> Result<Canvas> {
        let (sample, (detections, mistakes)) = (&dataset.valid[index], &evaluation.images[index]);
        let mut tile = Canvas::tile(data::decode(&sample.image)?);
        if with_labels {
            sample.objects.iter().for_each(|object| tile.outline(object.bounds, [255; 3], 1));
        }
        tile.detections(detections, &dataset.classes);
        if with_labels {
            let verdict = match (evaluation.task, sample.objects.first()) {
                (Task::Classify, Some(truth)) => dataset.classes[truth.class].clone(),
                _ => format!("{mistakes} wrong"),
            };
            let file = sample.image.file_name().unwrap_or_default().display();
            let bottom_left = Bounds { x: 0.0, y: 1.0, w: 0.0, h: 0.0 };
            tile.label(bottom_left, &format!("{verdict}: {file}"), [0; 3]);
        }
        Ok(tile)
    };
    let sheet = |name: &str, images: Vec<usize>, with_labels: bool| {
        let tiles = images.into_par_iter().take(TILES).map(|index| tile(index, with_labels));
        Canvas::sheet(&tiles.collect::<Result<Vec<_>>>()?).save(&folder.join(name))
    };
    let count = evaluation.images.len();
    let spread = (0..count).step_by((count / TILES).max(1)).collect();
    // Among equals, a confident mistake is the worse one, and so is a doubtful success.
    let mut worst: Vec<_> = (0..count).collect();
    worst.sort_by_key(|&index| {
        let (detections, mistakes) = &evaluation.images[index];
        let score = detections.last().map_or(0, |found| found.score.to_bits());
        Reverse((*mistakes, if *mistakes > 0 { score } else { !score }))
    });
    let (first, second) =
        rayon::join(|| sheet("detections.jpg", spread, false), || sheet("worst.jpg", worst, true));
    first.and(second)?;

    if evaluation.task == Task::Detect {
        write(&folder.join("precision_recall.svg"), charts::precision_recall(evaluation)?)?;
    }
    write(&folder.join("confusion.svg"), charts::confusion(evaluation)?)
}

/// Writes the file `image` with its detections to `path`.
pub fn annotated(image: &Path, found: &[Detection], names: &[String], path: &Path) -> Result<()> {
    let mut canvas = Canvas::new(data::decode(image)?);
    canvas.detections(found, names);
    canvas.save(path)
}

/// Writes `batch.jpg`: what the network is fed, with its labels.
pub fn batch(folder: &Path, images: Vec<Fed>, names: &[String]) -> Result<()> {
    let tile = |(image, truths): Fed| {
        let as_box = |Truth { x, y, w, h, class }| Detection {
            class: class as usize,
            score: 1.0,
            bounds: Bounds { x, y, w, h },
        };
        let (mut tile, boxes) = (Canvas::tile(image), truths.into_iter().map(as_box));
        tile.boxes(&boxes.collect::<Vec<_>>(), |truth| names[truth.class].clone());
        tile
    };
    let tiles: Vec<_> = images.into_par_iter().map(tile).collect();
    Canvas::sheet(&tiles).save(&folder.join("batch.jpg"))
}
