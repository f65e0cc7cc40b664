//! An activation on its own.
#![allow(unused_variables)]

use super::{Plan, Tensor};
use crate::config::Activation;

/// `y = activation(z)`
pub fn forward(plan: &mut Plan, activation: Activation, z: Tensor, y: Tensor) {
    todo!()
}

/// Overwrites `z` with its δ.
pub fn backward(plan: &mut Plan, activation: Activation, z: Tensor, dy: Tensor) {
    todo!()
}
