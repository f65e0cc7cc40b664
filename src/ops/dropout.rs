//! Dropout in training.

use super::walk::program;
use super::{Arg, Plan, Tensor};
use crate::args;

/// The mask depends on the layer, the clock's seed and step, and the place in the whole batch.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    pub layer: usize,
    pub probability: f32,
}

impl Dropout {
    /// Masks and scales `x` into `y`, which may be the same tensor, and adds `term`. `x` is the
    /// activations on the way forward, and their δ on the way back.
    pub fn apply(self, plan: &mut Plan, x: Tensor, term: Option<Tensor>, y: Tensor) {
        let threshold = (f64::from(self.probability) * 2f64.powi(32)) as u32;
        let (scale, adds) = (1.0 / (1.0 - self.probability), term.is_some());
        let args = args![x, term.unwrap_or(x), adds, y, threshold, scale, self.layer, Arg::Clock];
        let bytes = plan.bytes_of(y) * (2 + u64::from(adds));
        plan.walk(&program(), "dropout", y, args).bytes = bytes;
    }
}
