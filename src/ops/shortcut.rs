//! The sum of two layers, which may differ in channels and size.
#![allow(unused_variables)]

use super::{Plan, Tensor};

/// `y = x + from`, shaped like `x`.
pub fn forward(plan: &mut Plan, x: Tensor, from: Tensor, y: Tensor) {
    todo!()
}

/// The δ of either term.
pub fn backward(plan: &mut Plan, dy: Tensor, dx: Tensor, accumulate: bool) {
    todo!()
}
