//! Max pooling.
#![allow(unused_variables)]

use super::{Plan, Slice, Tensor};
use crate::config::MaxPool;

/// In `training`, returns a record of the winners for [`backward`].
pub fn forward(
    plan: &mut Plan,
    pool: MaxPool,
    x: Tensor,
    y: Tensor,
    training: bool,
) -> Option<Slice> {
    todo!()
}

pub fn backward(
    plan: &mut Plan,
    pool: MaxPool,
    winners: Slice,
    dy: Tensor,
    dx: Tensor,
    accumulate: bool,
) {
    todo!()
}
