//! A route, which copies only the parts that are not in place already.

use anyhow::Result;

use super::{Backward, Forward, Passes, Trace};
use crate::ops::{Plan, Tensor, channels};

pub struct Route;

impl Passes for Route {
    fn forward(&self, pass: &mut Forward, plan: &mut Plan, at: usize, _: Tensor) -> Result<Trace> {
        let y = pass.output(plan, at);
        for part in pass.wiring.copies[at].clone() {
            let source = pass.output(plan, part.source);
            channels::copy(plan, (source, part.from), (y, part.to), part.count, false);
        }
        Ok(Trace::Nothing)
    }

    fn backward(&self, pass: &mut Backward, plan: &mut Plan, at: usize, dy: Tensor) -> Result<()> {
        for part in pass.forward.wiring.copies[at].iter().filter(|part| pass.wanted[part.source]) {
            pass.deltas.add(plan, (dy, part.to), part.source, part.from, part.count);
        }
        Ok(())
    }
}
