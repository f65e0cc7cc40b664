//! `detector test` and `detector valid`, whose output has Darknet's layout.

use std::collections::HashSet;
use std::fmt::Write;
use std::io::{BufRead, IsTerminal, stdin};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use encoding_rs::UTF_8;
use itertools::Itertools;
use serde_json::json;

use super::Darknet;
use crate::cli::model::Opened;
use crate::cli::{print, print_and_go_on};
use crate::data::{self, Bounds, DataFile, Dataset, Sample, Task};
use crate::eval::{CocoExport, Detection, Filter, Prediction, Rules};
use crate::format::write_atomically;
use crate::progress;
use crate::report::{self, pictures, printable};

/// The score over which `valid` writes a detection.
const VALID_THRESHOLD: f32 = 0.001;
const PICTURE: &str = "predictions.jpg";

fn boxes_over(threshold: f32) -> Filter {
    Filter::Boxes { threshold, nms: Rules::DARKNET.nms }
}

/// A box's left, top, right and bottom edges in pixels.
fn pixels(bounds: Bounds, image: &Prediction) -> [f32; 4] {
    let (corners, sides) = (bounds.corners(), [image.width as f32, image.height as f32]);
    std::array::from_fn(|edge| corners[edge] * sides[edge % 2])
}

impl Darknet {
    pub(super) fn test(&self, data: &DataFile) -> Result<()> {
        if let Some(out) = &self.out {
            let old = crate::config::read_text(out, 1024).ok();
            let is_ours = |old: String| old.contains("\"frame_id\"") || old.trim().len() < 4;
            let (is_free, out) = (old.is_none_or(is_ours), out.display());
            ensure!(is_free, "{out} would be overwritten, and holds no earlier results");
        }
        let model = self.model(data).load_for(Task::Detect, &self.options)?;
        let (opened, names) = (Opened::new(&model, &self.options)?, &model.names);
        let (filter, mut frames) = (boxes_over(self.thresh), Vec::new());
        let mut run = |images: &[PathBuf]| {
            let mut last = None;
            let named = |index: usize, found| Ok((&images[index], found));
            let outcome = opened.each_image(images, filter, named, |(image, found)| {
                let print = if self.out.is_some() { print_and_go_on } else { print };
                print(self.describe(image, &found, names))?;
                if self.out.is_some() {
                    frames.push(frame(frames.len() + 1, image, &found, names));
                }
                last = Some((image.to_owned(), found));
                Ok(())
            });
            if let Some((image, found)) = last.filter(|last| last.0 != Path::new(PICTURE)) {
                pictures::annotated(&image, &found.detections, names, PICTURE.as_ref())?;
            }
            outcome
        };
        let path = |line: Vec<u8>| PathBuf::from(UTF_8.decode(&line).0.trim());
        let mut typed = stdin().lock().split(b'\n').map_ok(path).filter_ok(|path| path != "");
        let outcome = match &self.image {
            Some(image) => run(&data::find_images(std::slice::from_ref(image))?),
            None if stdin().is_terminal() => {
                log::info!("Enter image paths, one a line:");
                typed.try_for_each(|image| run(&[image?]))
            }
            None => {
                let images: Vec<_> = typed.try_collect()?;
                ensure!(!images.is_empty(), "name an image, or list some on standard input");
                run(&images)
            }
        };
        if let Some(out) = &self.out {
            write_atomically(out, |file| Ok(serde_json::to_writer_pretty(file, &frames)?))?;
        }
        outcome
    }

    /// The image's name, then its detections from left to right.
    fn describe(&self, image: &Path, found: &Prediction, names: &[String]) -> String {
        let mut text = format!("{}: Predicted", printable(&image.to_string_lossy()));
        let mut detections = found.detections.clone();
        detections.sort_by(|a, b| a.bounds.corners()[0].total_cmp(&b.bounds.corners()[0]));
        for Detection { class, score, bounds } in detections {
            _ = write!(text, "\n{}: {:.0}%", printable(&names[class]), 100.0 * score);
            if self.ext_output {
                let [left, top, right, bottom] = pixels(bounds, found);
                let (w, h) = (right - left, bottom - top);
                _ = write!(
                    text,
                    "\t(left_x: {left:4.0}   top_y: {top:4.0}   width: {w:4.0}   height: {h:4.0})"
                );
            }
        }
        text
    }

    /// Writes COCO results under `eval = coco`, and else Pascal VOC's file for each class.
    pub(super) fn valid(&self, data: &DataFile) -> Result<()> {
        let folder = data.output("results");
        report::create_folder(&folder)?;
        let file = |default: &str, ending: &str| {
            let mut path = folder.join(self.out.as_deref().unwrap_or(Path::new(default)));
            path.as_mut_os_string().push(ending);
            path
        };
        let list = data.existing("valid")?;
        let coco = (data.get("eval") == Some("coco")).then(|| file("coco_results", ".json"));
        coco.as_deref().map_or(Ok(()), CocoExport::may_write)?;
        let images = data::read_list(&list)?;
        let model = self.model(data).load_for(Task::Detect, &self.options)?;
        let (opened, names) = (Opened::new(&model, &self.options)?, &model.names);
        let (bar, mut all) = (progress::bar("images", images.len()), Vec::new());
        let named = |index: usize, found| Ok((images[index].clone(), found));
        let outcome = opened.each_image(&images, boxes_over(VALID_THRESHOLD), named, |result| {
            bar.inc(1);
            all.push(result);
            Ok(())
        });
        if let Some(path) = coco {
            write_coco(&path, &all, names.len())?;
            return outcome.and(print(path.display()));
        }
        let mut taken = HashSet::new();
        for (class, (name, text)) in names.iter().zip(voc_results(&all, names.len())).enumerate() {
            let mut name = format!("{name:.50}")
                .replace(|c: char| !c.is_alphanumeric() && !" -".contains(c), "_");
            if !taken.insert(name.to_lowercase()) {
                name = format!("{name}.{class}");
            }
            let path = file("comp4_det_test_", &format!("{name}.txt"));
            write_atomically(&path, |file| Ok(file.write_all(text.as_bytes())?))?;
            print_and_go_on(path.display())?;
        }
        outcome
    }
}

/// Each class's lines, with the edges counted from 1 and clipped.
fn voc_results(all: &[(PathBuf, Prediction)], classes: usize) -> Vec<String> {
    let mut texts = vec![String::new(); classes];
    for (image, found) in all {
        let id = image.file_stem().unwrap_or_default().display();
        for &Detection { class, score, bounds } in &found.detections {
            let [left, top, right, bottom] = pixels(bounds, found).map(|edge| edge + 1.0);
            let (left, top) = (left.max(1.0), top.max(1.0));
            let (right, bottom) = (right.min(found.width as f32), bottom.min(found.height as f32));
            _ = writeln!(texts[class], "{id} {score:.6} {left:.6} {top:.6} {right:.6} {bottom:.6}");
        }
    }
    texts
}

/// As in Darknet, 80 classes are COCO's, and the name of a COCO image ends in its id.
fn write_coco(path: &Path, all: &[(PathBuf, Prediction)], classes: usize) -> Result<()> {
    const UNUSED_IDS: [u64; 10] = [12, 26, 29, 30, 45, 66, 68, 69, 71, 83];
    let ids: Vec<_> = (1..=90).filter(|id| !UNUSED_IDS.contains(id)).collect();
    let sample = |(image, found): &(PathBuf, Prediction)| {
        let name = image.file_stem().and_then(|stem| stem.to_str()?.strip_prefix("COCO_"));
        let id = name.and_then(|name| name.rsplit('_').next()?.parse().ok());
        let Prediction { width, height, .. } = *found;
        Sample { image: image.clone(), width, height, id, objects: vec![] }
    };
    let (valid, category_ids) = (all.iter().map(sample).collect(), (classes == 80).then_some(ids));
    let dataset = Dataset { valid, category_ids, ..Dataset::default() };
    write_atomically(path, |file| {
        let mut export = CocoExport::new(&dataset, file)?;
        all.iter().zip(0..).try_for_each(|((_, found), at)| export.add(at, &found.detections))?;
        export.finish()
    })
}

fn frame(id: usize, image: &Path, found: &Prediction, names: &[String]) -> serde_json::Value {
    let object = |&Detection { class, score, bounds: Bounds { x, y, w, h } }: &Detection| {
        let place = json!({"center_x": x, "center_y": y, "width": w, "height": h});
        json!({"class_id": class, "name": names[class], "relative_coordinates": place, "confidence": score})
    };
    let objects: Vec<_> = found.detections.iter().map(object).collect();
    json!({"frame_id": id, "filename": image.to_string_lossy(), "objects": objects})
}
