//! A convolution or a connected layer, with its batch norm and whatever is fused into the two.

mod backward;
mod forward;

use anyhow::Result;

use super::{Backward, Forward, Trace};
use crate::config::Activation;
use crate::net::forward::dense_copy;
use crate::ops::batchnorm::{BatchNorm, Saved};
use crate::ops::{Plan, Slice, Tensor};

/// What follows a convolution.
pub enum After {
    Bias(Activation),
    BatchNorm(BatchNorm, Saved),
    /// A batch norm with its statistics, which the next layer applies as it loads `z`.
    Deferred(BatchNorm, Slice),
}

/// A connected layer is a convolution over its flattened input.
pub fn connected(
    pass: &mut Forward,
    plan: &mut Plan,
    at: usize,
    x: Tensor,
    activation: Activation,
) -> Result<Trace> {
    let dense = if x.stride == x.padded { x } else { dense_copy(plan, x) };
    pass.conv(plan, at, dense.flattened(), activation)
}

pub fn backward(pass: &mut Backward, plan: &mut Plan, at: usize, dy: Tensor) -> Result<()> {
    match &pass.forward.traces[at] {
        Trace::Conv(conv, after) => pass.conv(plan, at, *conv, after, dy),
        Trace::FusedConv(conv, after) => pass.fused_conv(plan, at, conv, after, dy),
        Trace::Stem(planned) => {
            planned.backward(plan, dy, pass.gradients_of(at)?.1);
            Ok(())
        }
        _ => unreachable!("a convolution leaves its trace"),
    }
}
