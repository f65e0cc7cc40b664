//! A shortcut, unless the layer before has done it.

use super::{After, Backward, Forward, Trace};
use crate::config::Activation;
use crate::ops::conv::fused::Fused;
use crate::ops::{Plan, Tensor, activation, shortcut};

pub fn forward(
    pass: &mut Forward,
    plan: &mut Plan,
    at: usize,
    x: Tensor,
    activation: Activation,
) -> Trace {
    let y = pass.output(plan, at);
    if pass.is_written(at) {
        return Trace::Nothing;
    }
    let from = pass.output(plan, pass.wiring.network.nodes[at].sources[1]);
    let sum = if activation.keeps_slope() { y } else { plan.tensor(y.batch, y.shape()) };
    let added = pass.traces[at - 1].adds().is_some();
    match pass.training.and(pass.wiring.dropout_into_shortcut(at - 1)) {
        Some(dropout) => dropout.apply(plan, x, Some(from), sum),
        None if added => {}
        None => shortcut::forward(plan, x, from, sum),
    }
    if activation == Activation::Linear {
        return Trace::Nothing;
    }
    if !added {
        activation::forward(plan, activation, sum, y);
    }
    Trace::Kept(vec![sum])
}

pub fn backward(
    pass: &mut Backward,
    plan: &mut Plan,
    at: usize,
    dy: Tensor,
    activation: Activation,
) {
    let sources = &pass.forward.wiring.network.nodes[at].sources;
    let (previous, from, mut dy) = (sources[0], sources[1], dy);
    if let Trace::Kept(kept) = &pass.forward.traces[at]
        && let [z] = kept[..]
    {
        let dz = plan.tensor(z.batch, z.shape());
        match pass.forward.traces[previous].adds().filter(|_| pass.wanted[previous]) {
            Some((norm, saved)) => pass.sums = norm.shortcut_backward(plan, saved, [z, dy, dz]),
            None => activation::backward(plan, activation, z, dy, dz),
        }
        dy = dz;
    }
    // Both terms have the δ `dy`, so one of them can take over its memory. The other can share it
    // if it is a batch norm, which reads its δ before any later pass adds to it.
    let only_reads = pass.forward.wiring.readers[previous] == 1
        && matches!(
            pass.forward.traces[previous],
            Trace::Conv(_, After::BatchNorm(..))
                | Trace::FusedConv(Fused { x_norm: Some(_), .. }, _)
        );
    // Adding to a term that lies within the other would change `dy` while it is being read.
    let apart = pass.forward.wiring.host(previous) != pass.forward.wiring.host(from);
    let taken = pass.wanted[from] && apart && pass.deltas.adopt(from, dy);
    let dropout = pass.forward.wiring.dropout_into_shortcut(previous);
    let shared = pass.wanted[previous]
        && apart
        && dropout.is_none()
        && (only_reads || !taken)
        && pass.deltas.adopt(previous, dy);
    for (term, done) in [(previous, shared), (from, taken)] {
        if pass.wanted[term] && !done {
            let (dx, accumulate) = pass.deltas.claim(plan, term);
            match dropout.filter(|_| term == previous) {
                Some(dropout) => dropout.apply(plan, dy, accumulate.then_some(dx), dx),
                None => shortcut::backward(plan, dy, dx, accumulate),
            }
        }
    }
}
