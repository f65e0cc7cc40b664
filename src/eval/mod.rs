//! Inference, and scoring its results against labels.
//!
//! A [`Predictor`] turns images into [`Detection`]s. A [`Validator`] judges each image's against
//! its labels (`matching`), and adds the verdicts up into an [`Evaluation`].

mod coco;
mod curve;
mod evaluation;
mod matching;
mod nms;
mod predictor;
pub mod rules;
#[cfg(test)]
mod tests;
mod validator;

pub use coco::CocoExport;
pub use curve::Curve;
pub use evaluation::{Evaluation, measures};
pub use predictor::{Filter, Prediction, Predictor};
pub use rules::Rules;
pub use validator::Validator;

use crate::data::Bounds;

/// A scored class and where it is. A classifier's covers the whole image.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Detection {
    pub class: usize,
    pub score: f32,
    /// Not clipped to the image.
    pub bounds: Bounds,
}
