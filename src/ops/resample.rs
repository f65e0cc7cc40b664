//! Layers that only move or average pixels.
#![allow(unused_variables)]

use super::{Plan, Tensor};

#[derive(Clone, Copy, Debug)]
pub enum Resample {
    AvgPool,
    Upsample { stride: usize, scale: f32 },
    Reorg { stride: usize },
}

impl Resample {
    pub fn forward(self, plan: &mut Plan, x: Tensor, y: Tensor) {
        todo!()
    }

    pub fn backward(self, plan: &mut Plan, dy: Tensor, dx: Tensor, accumulate: bool) {
        todo!()
    }
}
