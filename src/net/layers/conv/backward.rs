//! The backward pass of a convolution, with the batch norms around it.

use anyhow::{Context, Result};

use super::After;
use crate::config::{Activation, LayerKind};
use crate::net::backward::Backward;
use crate::net::forward::{Forward, Trace};
use crate::net::wiring::Home;
use crate::ops::batchnorm::{self, BatchNorm, Saved, Upstream};
use crate::ops::conv::fused::{self, Fused, Norm};
use crate::ops::conv::{Conv, Pass};
use crate::ops::{Plan, Slice, Tensor, channels};

/// The size from which a first layer's output is computed twice, rather than kept between passes.
const RECOMPUTED_BYTES: u64 = 64 << 20;

impl Backward<'_> {
    /// The batch norm whose output, pooled or not, is all of `source` and has no other reader.
    fn upstream(&self, plan: &Plan, source: usize) -> Option<Upstream> {
        let Forward { wiring, traces, .. } = self.forward;
        let pooled = source.checked_sub(1).filter(|&layer| traces[layer].pools());
        let layer = pooled.unwrap_or(source);
        let (norm, saved) = traces[layer].norm()?;
        let is_whole =
            wiring.readers[source] == 1 && wiring.only_pool(layer) == pooled.map(|_| (source, 0));
        let settings = &wiring.network.nodes[layer].layer.kernels;
        norm.upstream(saved).filter(|_| is_whole && batchnorm::may_fuse(&plan.target, settings))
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
    pub(super) fn gradients_of(&self, layer: usize) -> Result<(Slice, Slice)> {
        let ranges = self.forward.layout.layers[layer].as_ref().context("no weights")?.ranges();
        let [biases, .., weights] =
            ranges.map(|range| self.gradients.part(range.start, range.len()));
        Ok((biases, weights))
    }

    pub(super) fn fused_conv(
        &mut self,
        plan: &mut Plan,
        layer: usize,
        conv: &Fused,
        after: &After,
        dy: Tensor,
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
        let (dx, accumulate) = match self.source(layer) {
            Some(source) => self.deltas.claim(plan, source),
            None => (plan.tensor(conv.x.batch, conv.x.shape()), false),
        };
        let (norm, gradient) = (Norm { statistics, activation }, self.gradients_of(layer)?.1);
        let deltas = fused::Deltas { dy, norm, coefficients, dx, accumulate, gradient };
        self.sums = conv.backward(plan, &deltas)?;
        Ok(())
    }

    pub(super) fn conv(
        &mut self,
        plan: &mut Plan,
        layer: usize,
        conv: Conv,
        after: &After,
        dy: Tensor,
    ) -> Result<()> {
        let (bias_gradient, gradient) = self.gradients_of(layer)?;
        let dz = match *after {
            After::BatchNorm(ref norm, ref saved) => {
                norm.backward(plan, saved, dy, self.sums.take());
                norm.z
            }
            // The next layer has taken `dy` through the activation already.
            After::Deferred(norm, statistics) => {
                let linear = BatchNorm { activation: Activation::Linear, ..norm };
                linear.write_delta(
                    plan,
                    statistics,
                    self.sums.take().context("no sums")?,
                    dy,
                    None,
                );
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
        let source = self.source(layer);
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
        self.sums = Conv { x, y: dz, pass, ..conv }.plan(plan)?;
        if let Some(dense) = detour {
            channels::copy(plan, (dense, 0), (dx, 0), dx.channels, accumulate);
        }
        Ok(())
    }
}
