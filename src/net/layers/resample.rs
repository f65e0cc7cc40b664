//! Average pool, upsample and reorg.

use anyhow::Result;

use super::{Backward, Forward, Passes, Trace};
use crate::ops::resample::Resample;
use crate::ops::{Plan, Tensor};

impl Passes for Resample {
    fn forward(&self, pass: &mut Forward, plan: &mut Plan, at: usize, x: Tensor) -> Result<Trace> {
        let y = pass.output(plan, at);
        if !pass.is_written(at) {
            Resample::forward(*self, plan, x, y);
        }
        Ok(Trace::Nothing)
    }

    fn backward(&self, pass: &mut Backward, plan: &mut Plan, at: usize, dy: Tensor) -> Result<()> {
        if let Some(source) = pass.source(at) {
            let (dx, accumulate) = pass.deltas.claim(plan, source);
            Resample::backward(*self, plan, dy, dx, accumulate);
        }
        Ok(())
    }
}
