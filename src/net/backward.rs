//! The loss and the backward pass.

use anyhow::{Context, Result};

use super::deltas::Deltas;
use super::forward::{Forward, Trace, enter};
use super::layers;
use crate::ops::batchnorm::Sums;
use crate::ops::head::{self, Head, LOSS_PARTS};
use crate::ops::{Phase, Plan, Slice, Truths, channels};

/// Adds the heads' losses and the gradients of all but the first `frozen` layers.
pub(super) fn plan(
    plan: &mut Plan,
    forward: &Forward,
    truths: Truths,
    gradients: Slice,
    frozen: usize,
) -> Result<Vec<Head>> {
    let (wiring, network) = (&forward.wiring, forward.wiring.network);
    let mut wanted: Vec<bool> = Vec::new();
    for (layer, node) in network.nodes.iter().enumerate() {
        let learns = node.filters().is_some() || node.sources.iter().any(|&source| wanted[source]);
        wanted.push(learns && layer >= frozen);
    }
    let deltas = Deltas::new(wiring, truths.counts.len);
    let mut pass = Backward { forward, gradients, wanted, deltas, sums: None };

    let heads = plan.postponing(gradients, |plan| {
        plan.phase = Phase::Loss;
        let heads = pass.losses(plan, truths)?;
        plan.phase = Phase::Backward;
        for layer in (0..network.nodes.len()).rev() {
            enter(plan, network, layer);
            if pass.wanted[layer] {
                pass.layer(plan, layer).with_context(|| format!("layer {layer}"))?;
            }
        }
        anyhow::Ok(heads)
    })?;
    (plan.layer, plan.layer_kernels) = Default::default();
    Ok(heads)
}

pub(super) struct Backward<'a> {
    pub forward: &'a Forward<'a>,
    pub gradients: Slice,
    /// Whether a layer or anything that feeds it learns.
    pub wanted: Vec<bool>,
    pub deltas: Deltas<'a>,
    /// The backward sums that a layer took for the batch norm before it.
    pub sums: Option<Sums>,
}

impl Backward<'_> {
    fn losses(&mut self, plan: &mut Plan, truths: Truths) -> Result<Vec<Head>> {
        let network = self.forward.wiring.network;
        let (mut heads, mut detours) = (Vec::new(), Vec::new());
        for &(layer, x) in &self.forward.heads {
            let source = network.nodes[layer].sources.first().copied();
            let dx = match source.map(|source| self.deltas.claim(plan, source)) {
                Some((delta, false)) => delta,
                claimed => {
                    let own = plan.tensor(x.batch, x.shape());
                    detours.extend(claimed.map(|(delta, _)| (own, delta)));
                    own
                }
            };
            heads.push(Head { layer, x, dx });
        }
        head::losses(plan, network, &heads, truths, self.gradients.part(0, LOSS_PARTS.len()))?;
        for (own, delta) in detours {
            channels::copy(plan, (own, 0), (delta, 0), own.channels, true);
        }
        Ok(heads)
    }

    fn layer(&mut self, plan: &mut Plan, layer: usize) -> Result<()> {
        let (wiring, trace) = (&self.forward.wiring, &self.forward.traces[layer]);
        let node = &wiring.network.nodes[layer];
        let dropped = matches!(self.forward.traces.get(layer + 1), Some(Trace::Fused));
        let pooled = wiring.only_pool(layer).filter(|_| trace.pools());
        let (host, first) = pooled.unwrap_or((layer + usize::from(dropped), 0));
        let Some(delta) = self.deltas.read(plan, host) else { return Ok(()) };
        layers::backward(self, plan, layer, delta.view(first, node.output.channels))
    }

    /// The layer's first source, if that wants a δ.
    pub fn source(&self, layer: usize) -> Option<usize> {
        let first = self.forward.wiring.network.nodes[layer].sources.first();
        first.copied().filter(|&source| self.wanted[source])
    }
}
