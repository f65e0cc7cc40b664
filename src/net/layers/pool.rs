//! A max pool, of the parts that their sources have not pooled themselves.

use super::{Backward, Forward, Trace};
use crate::config::MaxPool;
use crate::ops::{Plan, Tensor, pool};

pub fn forward(
    pass: &mut Forward,
    plan: &mut Plan,
    at: usize,
    x: Tensor,
    window: MaxPool,
) -> Trace {
    let (y, mut done) = (pass.output(plan, at), Vec::new());
    if pass.wiring.network.nodes[at].sources.is_empty() {
        pool::forward(plan, window, x, y, false);
    }
    for part in pass.wiring.pooled_parts(at) {
        let trace = &pass.traces[part.source];
        if !trace.pools() && !trace.has_written(at, part.to) {
            let (x, y) = (pass.output(plan, part.source), y.view(part.to, part.count));
            let winners = pool::forward(plan, window, x, y, pass.training.is_some());
            done.extend(winners.map(|winners| (part, winners)));
        }
    }
    Trace::Pool(done)
}

pub fn backward(pass: &mut Backward, plan: &mut Plan, at: usize, dy: Tensor, window: MaxPool) {
    let Trace::Pool(parts) = &pass.forward.traces[at] else { return };
    for &(part, winners) in parts.iter().filter(|(part, _)| pass.wanted[part.source]) {
        let (dx, accumulate) = pass.deltas.claim(plan, part.source);
        pool::backward(plan, window, winners, dy.view(part.to, part.count), dx, accumulate);
    }
}
