//! Data sets: readers, checks, decoding and sampling. Knows nothing of OpenCL.

mod align;
pub mod anchors;
mod check;
mod decode;
pub mod draw;
mod files;
mod form;
mod problem;
mod read;
mod rules;
mod splits;
mod symmetry;
#[cfg(test)]
mod tests;
mod toy;
mod verdicts;
mod view;

use std::path::PathBuf;

use crate::config::Config;

pub use check::{Report, SKIP_HINT, check, load};
pub use decode::{Encoded, decode};
pub use files::{DRAWN, RESULTS, find_images, first_bytes, is_drawn, plain, read_names, relative};
pub use form::Form;
pub use problem::{Level, Problem, Repair};
pub use read::{DataFile, is_numbered, numbered, read_list};
pub use symmetry::harmless_flips;
pub use view::{Fit, View};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Detect,
    Classify,
}

impl Task {
    pub fn of(config: &Config) -> Self {
        if config.is_classifier() { Self::Classify } else { Self::Detect }
    }
}

/// What a command wants of a data set.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// `None` takes whichever the data suits.
    pub task: Option<Task>,
    /// Whether the training split is wanted as well as the validation split.
    pub train: bool,
}

/// A box as its centre and size, in fractions of the image.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Bounds {
    pub x: f32,
    pub y: f32,
    pub w: f32,
    pub h: f32,
}

impl Bounds {
    /// The whole image.
    pub const WHOLE: Self = Self { x: 0.5, y: 0.5, w: 1.0, h: 1.0 };

    /// From the left, top, right and bottom edges.
    pub fn from_corners([left, top, right, bottom]: [f32; 4]) -> Self {
        Self { x: (left + right) / 2.0, y: (top + bottom) / 2.0, w: right - left, h: bottom - top }
    }

    /// Takes a box in fractions of `frame` to the units that `frame` is in.
    #[must_use]
    pub fn placed_in(self, frame: Self) -> Self {
        let [left, top, ..] = frame.corners();
        let Self { x, y, w, h } = self;
        Self { x: left + x * frame.w, y: top + y * frame.h, w: w * frame.w, h: h * frame.h }
    }

    /// The inverse of [`Self::placed_in`].
    #[must_use]
    pub fn relative_to(self, frame: Self) -> Self {
        let [left, top, ..] = frame.corners();
        let Self { x, y, w, h } = self;
        Self { x: (x - left) / frame.w, y: (y - top) / frame.h, w: w / frame.w, h: h / frame.h }
    }

    /// The part that is in the image.
    #[must_use]
    pub fn clipped(self) -> Self {
        Self::from_corners(self.corners().map(|edge| edge.clamp(0.0, 1.0)))
    }

    /// The left, top, right and bottom edges.
    pub fn corners(self) -> [f32; 4] {
        let Self { x, y, w, h } = self;
        [x - w / 2.0, y - h / 2.0, x + w / 2.0, y + h / 2.0]
    }
}

/// A labelled object. A classifier's image has one, which covers it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Object {
    pub class: usize,
    pub bounds: Bounds,
    /// Pascal VOC's flag.
    pub difficult: bool,
    /// COCO's `iscrowd`.
    pub crowd: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    pub image: PathBuf,
    /// In pixels, after EXIF rotation.
    pub width: u32,
    pub height: u32,
    /// The image's id in a COCO file.
    pub id: Option<u64>,
    pub objects: Vec<Object>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Dataset {
    pub classes: Vec<String>,
    /// Each class's id in a COCO file.
    pub category_ids: Option<Vec<u64>>,
    pub train: Vec<Sample>,
    pub valid: Vec<Sample>,
}
