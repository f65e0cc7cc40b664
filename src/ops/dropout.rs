//! Dropout in training.
#![allow(unused_variables)]

use super::{Plan, Tensor};

/// Masks and scales `values` in place: the activations on the way forward, their δ on the way back.
/// The mask depends on `plan.layer`, the clock's seed and step, and the place in the whole batch.
pub fn apply(plan: &mut Plan, probability: f32, values: Tensor) {
    todo!()
}
