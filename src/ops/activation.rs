//! An activation on its own.

use super::{Plan, Tensor};
use crate::config::Activation;
use crate::opencl::Source;
use crate::{args, kernel};

fn source(activation: Activation) -> Source {
    kernel!("walk.cl", "activation.cl").activation(activation)
}

/// `y = activation(z)`
pub fn forward(plan: &mut Plan, activation: Activation, z: Tensor, y: Tensor) {
    plan.walk(&source(activation), "activation_forward", z, args![z, y, z.channels]);
}

/// Writes the δ of `z`, for which `y` can stand if the activation [`Activation::keeps_slope`].
pub fn backward(plan: &mut Plan, activation: Activation, z: Tensor, dy: Tensor, dz: Tensor) {
    plan.walk(&source(activation), "activation_backward", z, args![z, dy, dz]);
}
