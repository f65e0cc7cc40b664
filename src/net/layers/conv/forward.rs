//! Decides what to fuse into a convolution, and plans its forward pass.

use anyhow::{Context, Result};

use super::After;
use crate::config::{Activation, LayerKind};
use crate::net::forward::{Forward, Trace, Training};
use crate::net::layout::conv_shape;
use crate::ops::batchnorm::{self, BatchNorm, Moments};
use crate::ops::conv::fused::Fused;
use crate::ops::conv::{Conv, Pass, Then};
use crate::ops::stem::Stem;
use crate::ops::{Plan, Slice, Tensor, activation};

impl Forward<'_> {
    pub fn conv(
        &mut self,
        plan: &mut Plan,
        layer: usize,
        x: Tensor,
        activation: Activation,
    ) -> Result<Trace> {
        let shape = conv_shape(&self.wiring.network.nodes[layer], x.batch).context("no weights")?;
        let ranges = self.layout.layers[layer].as_ref().context("no weights")?.ranges();
        let cut = |arena: Slice| ranges.clone().map(|range| arena.part(range.start, range.len()));
        let ([biases, scales, ..], [.., weights]) =
            (cut(self.views.values), cut(self.views.stored));
        let (y, pool) = (self.output(plan, layer), self.wiring.only_pool(layer).is_some());
        let norm = self.training.filter(|_| scales.len > 0).map(|Training { gradients, fresh }| {
            let [bias_gradient, scale_gradient, mean_sum, variance_sum, _] = cut(gradients);
            BatchNorm {
                z: plan.tensor(x.batch, y.shape()),
                scales,
                biases,
                scale_gradient,
                bias_gradient,
                mean_sum,
                variance_sum,
                fresh: fresh[layer],
                activation,
                pool,
                shortcut: None,
            }
        });
        let stem = Stem { shape, x, weights, activation, pool, biases, norm };
        if norm.is_some() == self.training.is_some() && stem.problem().is_wanted(plan) {
            let y = self.pooled_output(plan, layer);
            return Ok(Trace::Stem(stem.forward(plan, y)?));
        }
        if let Some(norm) = norm.filter(|_| self.fuses(plan, layer, x.batch)) {
            let deferred = self.traces.last().and_then(Trace::deferred);
            let (x, x_norm) = deferred.map_or((x, None), |(z, norm)| (z, Some(norm)));
            let conv = Fused { shape, x, x_norm, weights, z: norm.z };
            let moments = conv.forward(plan)?;
            let after = self.normalise(plan, layer, norm, Some(moments))?;
            return Ok(Trace::FusedConv(conv, after));
        }
        let pass = Pass::Forward { bias: Some(biases), activation, moments: false };
        let mut conv = Conv { shape, x, y, weights, pass };
        if self.training.is_none() {
            let (then, trace) = self.then(plan, layer).unzip();
            conv.infer(plan, then, self.light)?;
            return Ok(trace.unwrap_or(Trace::Nothing));
        }
        if norm.is_none() && activation.keeps_slope() {
            let stem = Stem { pool: false, ..stem };
            if stem.problem().is_wanted(plan) {
                stem.forward(plan, y)?;
            } else {
                conv.plan(plan)?;
            }
            return Ok(Trace::Conv(conv, After::Bias(activation)));
        }

        // The backward pass needs the values from before the activation.
        let z = norm.map_or_else(|| plan.tensor(x.batch, y.shape()), |norm| norm.z);
        let bias = norm.is_none().then_some(biases);
        let moments = norm.is_some() && batchnorm::wants_moments(plan, z);
        (conv.y, conv.pass) = (z, Pass::Forward { bias, activation: Activation::Linear, moments });
        let moments = conv.plan(plan)?;
        let Some(norm) = norm else {
            activation::forward(plan, activation, z, y);
            return Ok(Trace::Conv(conv, After::Bias(activation)));
        };
        Ok(Trace::Conv(conv, self.normalise(plan, layer, norm, moments)?))
    }

    /// What the convolution at `layer` can do for a later layer in inference.
    fn then(&mut self, plan: &mut Plan, layer: usize) -> Option<(Then, Trace)> {
        let (nodes, keep) = (&self.wiring.network.nodes, self.wiring.readers[layer] > 1);
        if let Some((host, first)) = self.wiring.pool_of(layer) {
            let to = self.output(plan, host).view(first, nodes[layer].output.channels);
            return Some((Then::Pool { to, keep }, Trace::Ahead(host, first)));
        }
        let next = nodes.get(layer + 1).filter(|_| !keep)?;
        let to = self.output(plan, layer + 1);
        let then = match next.layer.kind {
            LayerKind::Upsample { stride: stride @ ..=4, scale: 1.0 } => {
                Then::Upsample { to, stride }
            }
            _ => match self.wiring.only_shortcut(layer)? {
                (from, Activation::Linear) => Then::Add { from: self.output(plan, from), to },
                _ => return None,
            },
        };
        Some((then, Trace::Ahead(layer + 1, 0)))
    }

    /// Whether, in training, `layer` is a [`Fused`] convolution.
    fn fuses(&self, plan: &Plan, layer: usize, batch: usize) -> bool {
        let Some(node) = self.wiring.network.nodes.get(layer) else { return false };
        matches!(&node.layer.kind, LayerKind::Conv(conv) if conv.batch_norm)
            && self.wiring.only_pool(layer).is_none()
            && conv_shape(node, batch)
                .is_some_and(|shape| Fused::suits(&plan.target, &node.layer.kernels, shape))
    }

    /// Applies a layer's batch norm, or leaves that to its only reader.
    fn normalise(
        &mut self,
        plan: &mut Plan,
        layer: usize,
        norm: BatchNorm,
        moments: Option<Moments>,
    ) -> Result<After> {
        if self.wiring.readers[layer] == 1
            && norm.activation.keeps_zero()
            && batchnorm::may_fuse(&plan.target, &plan.layer_kernels)
            && self.fuses(plan, layer + 1, norm.z.batch)
        {
            let moments = moments.unwrap_or_else(|| batchnorm::moments(plan, norm.z, None));
            return Ok(After::Deferred(norm, norm.statistics(plan, moments)));
        }
        let shortcut = self.wiring.only_shortcut(layer).filter(|(_, after)| after.keeps_slope());
        let shortcut = shortcut.map(|(from, after)| (self.output(plan, from), after));
        let y = match shortcut {
            Some(_) => self.output(plan, layer + 1),
            None => self.pooled_output(plan, layer),
        };
        let norm = BatchNorm { shortcut, ..norm };
        Ok(After::BatchNorm(norm, norm.forward(plan, moments, y)?))
    }

    /// Where a layer writes if it pools whenever it can.
    fn pooled_output(&mut self, plan: &mut Plan, layer: usize) -> Tensor {
        let (host, first) = self.wiring.only_pool(layer).unwrap_or((layer, 0));
        self.output(plan, host).view(first, self.wiring.network.nodes[layer].output.channels)
    }
}
