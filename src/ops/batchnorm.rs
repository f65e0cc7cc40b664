//! Batch norm in training, fused with the activation and a 2x2 max pool that follow it.
#![allow(unused_variables)]

use anyhow::Result;

use super::{Plan, Slice, Tensor};
use crate::config::Activation;

/// Statistics of disjoint parts of a tensor's pixels, from a convolution's epilogue.
#[derive(Clone, Copy, Debug)]
pub struct Moments {
    /// `f32` as `[parts][3][padded channels]`: the count, the mean, and the sum of squared
    /// deviations from that mean. A part with a count of zero has zeros throughout.
    pub values: Slice,
    pub parts: usize,
}

/// One batch-norm layer. Each slice holds an `f32` per padded channel.
#[derive(Clone, Copy, Debug)]
pub struct BatchNorm {
    /// The convolution's output, which is dense. `backward` overwrites it with its δ.
    pub z: Tensor,
    pub scales: Slice,
    pub biases: Slice,
    /// These four lie in the gradient arena: overwritten, or added to if the clock says so.
    pub scale_gradient: Slice,
    pub bias_gradient: Slice,
    pub mean_sum: Slice,
    pub variance_sum: Slice,
    /// Which of the clock's rolling weights applies.
    pub fresh: bool,
    pub activation: Activation,
    /// Whether `y` is also max-pooled, 2x2 with stride 2. Then `z` has an even height and width.
    pub pool: bool,
}

/// What the forward pass leaves for the backward pass.
#[derive(Clone, Copy, Debug)]
pub struct Saved {
    pub statistics: Slice,
}

/// Whether the variant for `z` would use [`Moments`] from the convolution.
pub fn wants_moments(plan: &Plan, z: Tensor) -> bool {
    false
}

impl BatchNorm {
    /// `y = pool(activation(normalised z))`. Later layers may overwrite `y`.
    pub fn forward(&self, plan: &mut Plan, moments: Option<Moments>, y: Tensor) -> Result<Saved> {
        todo!()
    }

    pub fn backward(&self, plan: &mut Plan, saved: &Saved, dy: Tensor) -> Result<()> {
        todo!()
    }
}

/// Sums each channel of `dz` into `gradient`: overwritten, or added to if the clock says so.
pub fn bias_gradient(plan: &mut Plan, dz: Tensor, gradient: Slice) {
    todo!()
}
