//! Dropout, which works in place where the wiring allows.

use anyhow::Result;

use super::{Backward, Forward, Passes, Trace};
use crate::ops::dropout::Dropout;
use crate::ops::{Plan, Tensor, channels};

impl Passes for Dropout {
    fn forward(&self, pass: &mut Forward, plan: &mut Plan, at: usize, x: Tensor) -> Result<Trace> {
        let y = pass.output(plan, at);
        if pass.wiring.dropout_into_shortcut(at).is_some() {
            return Ok(Trace::Fused);
        }
        if pass.training.is_some() {
            self.apply(plan, x, None, y);
        } else if x != y {
            channels::copy(plan, (x, 0), (y, 0), x.channels, false);
        }
        Ok(Trace::Nothing)
    }

    fn backward(&self, pass: &mut Backward, plan: &mut Plan, at: usize, dy: Tensor) -> Result<()> {
        let is_fused = matches!(pass.forward.traces[at], Trace::Fused);
        if let Some(source) = pass.source(at).filter(|_| !is_fused) {
            self.apply(plan, dy, None, dy);
            if pass.deltas.of(plan, source) != dy {
                pass.deltas.add(plan, (dy, 0), source, 0, dy.channels);
            }
        }
        Ok(())
    }
}
