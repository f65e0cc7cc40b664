//! The loss and the backward pass.

use std::collections::HashSet;

use anyhow::{Context, Result};

use super::forward::{After, Forward, Trace, enter, resample};
use super::wiring::{Home, Tensors, Wiring};
use crate::config::{Activation, LayerKind};
use crate::ops::batchnorm::{Saved, Upstream};
use crate::ops::conv::fused::{self, Fused, Norm, Sums};
use crate::ops::conv::{Conv, Pass};
use crate::ops::dropout::Dropout;
use crate::ops::head::{self, Head, LOSS_PARTS};
use crate::ops::{
    BufferId, Phase, Plan, Slice, Tensor, Truths, activation, batchnorm, channels, pool, shortcut,
};

/// The size from which a first layer's output is computed twice, rather than kept between passes.
const RECOMPUTED_BYTES: u64 = 64 << 20;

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
    let deltas = Deltas {
        wiring,
        tensors: Tensors::new(wiring, truths.counts.len),
        written: HashSet::new(),
    };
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

/// The δ of each layer's output. The first pass to reach a channel overwrites it, and others add.
struct Deltas<'a> {
    wiring: &'a Wiring<'a>,
    tensors: Tensors,
    /// Blocks of 8 channels, by their buffer and offset.
    written: HashSet<(BufferId, usize)>,
}

impl Deltas<'_> {
    /// Marks a layer's δ as written. If any of it was already, zeroes the rest and returns true.
    fn claim(&mut self, plan: &mut Plan, layer: usize) -> (Tensor, bool) {
        let delta = self.tensors.get(plan, self.wiring, layer);
        let blocks = (0..delta.channels).step_by(8);
        let new: Vec<_> = blocks
            .map(|first| (first, self.written.insert((delta.buffer, delta.offset + first))))
            .collect();
        if new.iter().all(|(_, new)| *new) {
            return (delta, false);
        }
        for run in new.chunk_by(|a, b| a.1 == b.1).filter(|run| run[0].1) {
            let first = run[0].0;
            channels::zero(plan, delta.view(first, (8 * run.len()).min(delta.channels - first)));
        }
        (delta, true)
    }

    /// A layer's complete δ, unless no head depends on the layer.
    fn read(&mut self, plan: &mut Plan, layer: usize) -> Option<Tensor> {
        let delta = self.tensors.get(plan, self.wiring, layer);
        let written = |first| self.written.contains(&(delta.buffer, delta.offset + first));
        (0..delta.channels).step_by(8).any(written).then(|| self.claim(plan, layer).0)
    }

    /// Adds `count` channels of `from` to a layer's δ, from its channel `first` on.
    fn add(
        &mut self,
        plan: &mut Plan,
        from: (Tensor, usize),
        layer: usize,
        first: usize,
        count: usize,
    ) {
        let (delta, accumulate) = self.claim(plan, layer);
        let partial = count < delta.channels;
        if partial && !accumulate {
            channels::zero(plan, delta);
        }
        channels::copy(plan, from, (delta, first), count, accumulate || partial);
    }

    /// Makes `delta` itself a layer's δ, if nothing has been written there and the shapes agree.
    fn adopt(&mut self, layer: usize, delta: Tensor) -> bool {
        let fits = self.wiring.network.nodes[layer].output == delta.shape();
        let unused = |&owner: &usize| {
            let written =
                |own: Tensor| self.written.iter().any(|(buffer, _)| *buffer == own.buffer);
            fits && !self.tensors.own[owner].is_some_and(written)
        };
        let Some(owner) = self.wiring.owner(layer).filter(unused) else { return false };
        self.tensors.own[owner] = Some(delta);
        self.written.extend(
            (0..delta.channels).step_by(8).map(|first| (delta.buffer, delta.offset + first)),
        );
        true
    }
}

struct Backward<'a> {
    forward: &'a Forward<'a>,
    gradients: Slice,
    /// Whether a layer or anything that feeds it learns.
    wanted: Vec<bool>,
    deltas: Deltas<'a>,
    /// The backward sums that a convolution took for the batch norm before it.
    sums: Option<Sums>,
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
        let mut dy = delta.view(first, node.output.channels);
        let source = node.sources.first().copied().filter(|&source| self.wanted[source]);
        match trace {
            Trace::Fused => return Ok(()),
            Trace::Conv { conv, after } => return self.conv(plan, layer, *conv, after, dy, source),
            Trace::FusedConv { conv, after } => {
                return self.fused_conv(plan, layer, conv, after, dy, source);
            }
            Trace::Stem(planned) => {
                planned.backward(plan, dy, self.gradients_of(layer)?.1);
                return Ok(());
            }
            &Trace::Activation(activation, z) => {
                let dz = plan.tensor(z.batch, z.shape());
                activation::backward(plan, activation, z, dy, dz);
                dy = dz;
            }
            Trace::Pool(_) | Trace::Ahead(..) | Trace::Nothing => {}
        }
        match (&node.layer.kind, source) {
            (LayerKind::Route { .. }, _) => {
                for part in wiring.copies[layer].iter().filter(|part| self.wanted[part.source]) {
                    self.deltas.add(plan, (dy, part.to), part.source, part.from, part.count);
                }
            }
            (LayerKind::Shortcut { .. }, _) => {
                self.shortcut(plan, node.sources[0], node.sources[1], dy)
            }
            (&LayerKind::MaxPool(window), _) => {
                let Trace::Pool(parts) = trace else { return Ok(()) };
                for &(part, winners) in parts.iter().filter(|(part, _)| self.wanted[part.source]) {
                    let (dx, accumulate) = self.deltas.claim(plan, part.source);
                    pool::backward(
                        plan,
                        window,
                        winners,
                        dy.view(part.to, part.count),
                        dx,
                        accumulate,
                    );
                }
            }
            (_, None) => {}
            (&LayerKind::Dropout { probability }, Some(source)) => {
                Dropout { layer, probability }.apply(plan, dy, None, dy);
                if self.deltas.tensors.get(plan, wiring, source) != dy {
                    self.deltas.add(plan, (dy, 0), source, 0, dy.channels);
                }
            }
            (_, Some(source)) => {
                let (dx, accumulate) = self.deltas.claim(plan, source);
                match resample(node) {
                    Some(op) => op.backward(plan, dy, dx, accumulate),
                    // A head hands on its readers' δ as it is.
                    None => channels::copy(plan, (dy, 0), (dx, 0), dy.channels, accumulate),
                }
            }
        }
        Ok(())
    }

    /// Both terms have the δ `dy`, so one of them can take over its memory. The other can share it
    /// if it is a batch norm, which reads its δ before any later pass adds to it.
    fn shortcut(&mut self, plan: &mut Plan, previous: usize, from: usize, dy: Tensor) {
        let only_reads = self.forward.wiring.readers[previous] == 1
            && matches!(
                self.forward.traces[previous],
                Trace::Conv { after: After::BatchNorm(..), .. }
                    | Trace::FusedConv { conv: Fused { x_norm: Some(_), .. }, .. }
            );
        let taken = self.wanted[from] && previous != from && self.deltas.adopt(from, dy);
        let dropout = self.forward.wiring.dropout_into_shortcut(previous);
        let shared = self.wanted[previous]
            && previous != from
            && dropout.is_none()
            && (only_reads || !taken)
            && self.deltas.adopt(previous, dy);
        for (term, done) in [(previous, shared), (from, taken)] {
            if self.wanted[term] && !done {
                let (dx, accumulate) = self.deltas.claim(plan, term);
                match dropout.filter(|_| term == previous) {
                    Some(dropout) => dropout.apply(plan, dy, accumulate.then_some(dx), dx),
                    None => shortcut::backward(plan, dy, dx, accumulate),
                }
            }
        }
    }

    /// The batch norm whose output, pooled or not, is all of `source` and has no other reader.
    fn upstream(&self, plan: &Plan, source: usize) -> Option<Upstream> {
        let Forward { wiring, traces, .. } = self.forward;
        let pooled = source.checked_sub(1).filter(|&layer| traces[layer].pools());
        let layer = pooled.unwrap_or(source);
        match &traces[layer] {
            Trace::Conv { after: After::BatchNorm(norm, saved), .. }
            | Trace::FusedConv { after: After::BatchNorm(norm, saved), .. }
                if wiring.readers[source] == 1
                    && wiring.only_pool(layer) == pooled.map(|_| (source, 0))
                    && batchnorm::may_fuse(
                        &plan.target,
                        &wiring.network.nodes[layer].layer.kernels,
                    ) =>
            {
                norm.upstream(saved)
            }
            _ => None,
        }
    }

    /// The values that `layer` read from `x`. A first layer of stride 2 gives its output again
    /// about as fast as a copy would, and that is the largest tensor of its network.
    fn input(&self, plan: &mut Plan, layer: usize, x: Tensor) -> Tensor {
        let Forward { wiring, traces, .. } = self.forward;
        match &traces[0] {
            Trace::Stem(first)
                if (layer, wiring.readers[0], wiring.homes[0]) == (1, 1, Home::Own)
                    && (first.stem.shape.stride, first.stem.shape.output()) == (2, x.shape())
                    && plan.bytes_of(x) >= RECOMPUTED_BYTES =>
            {
                first.recompute(plan)
            }
            _ => x,
        }
    }

    /// Of a layer's biases and of its weights.
    fn gradients_of(&self, layer: usize) -> Result<(Slice, Slice)> {
        let ranges = self.forward.layout.layers[layer].as_ref().context("no weights")?.ranges();
        let [biases, .., weights] =
            ranges.map(|range| self.gradients.part(range.start, range.len()));
        Ok((biases, weights))
    }

    fn fused_conv(
        &mut self,
        plan: &mut Plan,
        layer: usize,
        conv: &Fused,
        after: &After,
        dy: Tensor,
        source: Option<usize>,
    ) -> Result<()> {
        let (own, statistics, activation, sums) = match *after {
            After::Deferred(own, statistics) => {
                (own, statistics, Activation::Linear, self.sums.take().context("no sums")?)
            }
            After::BatchNorm(own, Saved { statistics, .. }) => (
                own,
                statistics,
                own.activation,
                self.sums.take().unwrap_or_else(|| {
                    Upstream { z: own.z, statistics, activation: own.activation }
                        .sums(plan, dy, None)
                }),
            ),
            After::Bias(_) => unreachable!("only layers with batch norm are fused"),
        };
        let coefficients = own.coefficients(plan, statistics, sums);
        let (dx, accumulate) = match source {
            Some(source) => self.deltas.claim(plan, source),
            None => (plan.tensor(conv.x.batch, conv.x.shape()), false),
        };
        let (norm, gradient) = (Norm { statistics, activation }, self.gradients_of(layer)?.1);
        let deltas = fused::Deltas { dy, norm, coefficients, dx, accumulate, gradient };
        self.sums = conv.backward(plan, &deltas)?;
        Ok(())
    }

    fn conv(
        &mut self,
        plan: &mut Plan,
        layer: usize,
        conv: Conv,
        after: &After,
        dy: Tensor,
        source: Option<usize>,
    ) -> Result<()> {
        let (bias_gradient, gradient) = self.gradients_of(layer)?;
        let dz = match *after {
            After::BatchNorm(ref norm, ref saved) => {
                norm.backward(plan, saved, dy, self.sums.take())?;
                norm.z
            }
            After::Deferred(ref norm, statistics) => {
                norm.backward_from(plan, statistics, self.sums.take().context("no sums")?, dy);
                norm.z
            }
            After::Bias(activation) => {
                let bias = |plan: &mut Plan| {
                    batchnorm::bias_gradient(plan, activation, conv.y, dy, bias_gradient)
                };
                if activation == Activation::Linear { plan.aside(bias) } else { bias(plan) }
            }
        };
        // Nothing waits for a weight gradient, so it can fill the gaps that others leave.
        let gradients = |plan: &mut Plan| {
            let x = self.input(plan, layer, conv.x);
            Conv { x, y: dz, pass: Pass::WeightGradient { gradient }, ..conv }.plan(plan)
        };
        if source.is_some() { plan.aside(gradients) } else { gradients(plan) }?;
        let Some(source) = source else { return Ok(()) };
        let (dx, accumulate) = self.deltas.claim(plan, source);
        let connected =
            matches!(self.forward.wiring.network.nodes[layer].layer.kind, LayerKind::Connected(_));
        let detour =
            (connected && dx.stride != dx.padded).then(|| plan.tensor(dx.batch, dx.shape()));
        let x = if connected { detour.unwrap_or(dx).flattened() } else { dx };
        let upstream = self.upstream(plan, source).filter(|_| !connected && !accumulate);
        let pass = Pass::InputGradient { accumulate: accumulate && detour.is_none(), upstream };
        let sums = Conv { x, y: dz, pass, ..conv }.plan(plan)?;
        self.sums = sums.map(|sums| (sums.values, sums.parts));
        if let Some(dense) = detour {
            channels::copy(plan, (dense, 0), (dx, 0), dx.channels, accumulate);
        }
        Ok(())
    }
}
