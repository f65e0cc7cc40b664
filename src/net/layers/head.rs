//! A head, as other layers see it. The losses of all heads are planned together.

use anyhow::Result;

use super::{Backward, Forward, Passes, Trace};
use crate::net::wiring::Home;
use crate::ops::{Plan, Tensor, channels, head};

pub struct Head;

impl Passes for Head {
    fn forward(&self, pass: &mut Forward, plan: &mut Plan, at: usize, x: Tensor) -> Result<Trace> {
        pass.heads.push((at, x));
        let y = pass.output(plan, at);
        if pass.wiring.readers[at] > 0 || pass.wiring.homes[at] != Home::Own {
            head::activate(plan, &pass.wiring.network.nodes[at], x, y);
        }
        Ok(Trace::Nothing)
    }

    fn backward(&self, pass: &mut Backward, plan: &mut Plan, at: usize, dy: Tensor) -> Result<()> {
        // A head hands on its readers' δ as it is.
        if let Some(source) = pass.source(at) {
            let (dx, accumulate) = pass.deltas.claim(plan, source);
            channels::copy(plan, (dy, 0), (dx, 0), dy.channels, accumulate);
        }
        Ok(())
    }
}
