//! Detections as a COCO results file.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::Serialize;

use super::Detection;
use crate::data::{Dataset, Sample, first_bytes};

/// Writes the validation images' detections one image at a time, under the data set's own ids.
pub struct CocoExport<'a> {
    dataset: &'a Dataset,
    image_ids: Vec<ImageId>,
    writer: &'a mut (dyn Write + Send),
    is_empty: bool,
}

#[derive(Serialize)]
struct Entry<'a> {
    image_id: &'a ImageId,
    category_id: u64,
    /// Left, top, width and height in pixels.
    bbox: [f64; 4],
    score: f32,
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[serde(untagged)]
pub enum ImageId {
    Number(u64),
    Text(String),
}

/// A COCO file's ids; or else each file's stem, as a number if all are numbers; or else, where
/// stems repeat, each path.
pub fn image_ids(samples: &[Sample]) -> Vec<ImageId> {
    let stem = |sample: &Sample| Some(sample.image.file_stem()?.to_str()?.to_owned());
    let path = |sample: &Sample| ImageId::Text(sample.image.to_string_lossy().into());
    let distinct = |id: &dyn Fn(&Sample) -> Option<ImageId>| {
        let ids: Vec<_> = samples.iter().map(id).collect::<Option<_>>()?;
        ids.iter().all_unique().then_some(ids)
    };
    distinct(&|sample| sample.id.map(ImageId::Number))
        .or_else(|| distinct(&|sample| stem(sample)?.parse().ok().map(ImageId::Number)))
        .or_else(|| distinct(&|sample| stem(sample).map(ImageId::Text)))
        .unwrap_or_else(|| samples.iter().map(path).collect())
}

impl<'a> CocoExport<'a> {
    /// Refuses to replace any file but an earlier export, such as the data set's annotations.
    pub fn may_write(path: &Path) -> Result<()> {
        let start = first_bytes(path, 16).with_context(|| path.display().to_string())?;
        ensure!(
            start.is_empty() || start == b"[\n]\n" || start.starts_with(b"[\n{\"image_id\""),
            "{} would be overwritten, and it holds no earlier results",
            path.display()
        );
        Ok(())
    }

    pub fn new(dataset: &'a Dataset, writer: &'a mut (dyn Write + Send)) -> Result<Self> {
        writer.write_all(b"[")?;
        Ok(Self { dataset, image_ids: image_ids(&dataset.valid), writer, is_empty: true })
    }

    /// Adds the detections of the validation image at `index`.
    pub fn add(&mut self, index: usize, detections: &[Detection]) -> Result<()> {
        let sample = &self.dataset.valid[index];
        let (width, height) = (f64::from(sample.width), f64::from(sample.height));
        for &Detection { class, score, bounds } in detections {
            let [x, y, w, h] = [bounds.x, bounds.y, bounds.w, bounds.h].map(f64::from);
            let bbox = [(x - w / 2.0) * width, (y - h / 2.0) * height, w * width, h * height];
            let entry = Entry {
                image_id: &self.image_ids[index],
                category_id: self.dataset.category_ids.as_ref().map_or(class as u64, |i| i[class]),
                bbox: bbox.map(|pixels| (pixels * 1e6).round() / 1e6),
                score,
            };
            self.writer.write_all(if self.is_empty { b"\n" } else { b",\n" })?;
            serde_json::to_writer(&mut self.writer, &entry)?;
            self.is_empty = false;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        Ok(self.writer.write_all(b"\n]\n")?)
    }
}
