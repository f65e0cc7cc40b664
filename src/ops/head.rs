//! The heads' losses.
#![allow(unused_variables)]

use anyhow::Result;

use super::{Plan, Slice, Tensor, Truths};
use crate::config::{Network, Node};

/// The names of the values that [`losses`] writes. The others add up to the first.
pub const LOSS_PARTS: [&str; 4] = ["loss", "box", "object", "class"];

#[derive(Clone, Copy, Debug)]
pub struct Head {
    pub layer: usize,
    pub x: Tensor,
    /// Overwritten with the δ of `x`.
    pub dx: Tensor,
}

/// Assigns targets, and writes each head's δ and the mean of the heads' costs. `loss` is
/// [`LOSS_PARTS`], not divided by the batch: overwritten, or added to if the clock says so.
pub fn losses(
    plan: &mut Plan,
    network: &Network,
    heads: &[Head],
    truths: Truths,
    loss: Slice,
) -> Result<()> {
    todo!()
}

/// A head's activated values, for a layer that reads the head.
pub fn activate(plan: &mut Plan, head: &Node, x: Tensor, y: Tensor) {
    todo!()
}
