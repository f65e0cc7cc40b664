//! Copies between tensors that have the same pixels.
#![allow(unused_variables)]

use super::{Plan, Tensor};

/// Copies or adds `count` channels, starting in each tensor at the channel given with it. If they
/// end at the last channel of `to`, a copy also zeroes its padding. `from` may be an image.
pub fn copy(
    plan: &mut Plan,
    from: (Tensor, usize),
    to: (Tensor, usize),
    count: usize,
    accumulate: bool,
) {
    todo!()
}

/// Sets a tensor and its padding to zero.
pub fn zero(plan: &mut Plan, tensor: Tensor) {
    todo!()
}
