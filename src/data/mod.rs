//! Data sets: readers, checks, decoding and sampling. Knows nothing of OpenCL.

use std::path::PathBuf;

/// A box as its centre and size, in fractions of the image.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Bounds {
    pub x: f32,
    pub y: f32,
    pub w: f32,
    pub h: f32,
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
