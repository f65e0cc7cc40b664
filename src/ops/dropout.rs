//! Dropout in training.

use super::walk::program;
use super::{Arg, Plan, Tensor};
use crate::args;

/// Masks and scales `values` in place: the activations on the way forward, their δ on the way back.
/// The mask depends on `plan.layer`, the clock's seed and step, and the place in the whole batch.
pub fn apply(plan: &mut Plan, probability: f32, values: Tensor) {
    let threshold = (f64::from(probability) * 2f64.powi(32)) as u32;
    let (scale, layer) = (1.0 / (1.0 - probability), plan.layer.unwrap_or(0));
    let args = args![values, threshold, scale, layer, Arg::Clock];
    plan.walk(&program(), "dropout", values, args).bytes *= 2;
}
