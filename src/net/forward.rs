//! The forward pass, for inference and for training.

use anyhow::{Context, Result};

use super::layout::{Layout, conv_shape, padded_channels};
use super::parameters::{Parameters, Views};
use super::wiring::{Home, Part, Tensors, Wiring};
use crate::config::{Activation, LayerKernels, LayerKind, Network, Node};
use crate::ops::batchnorm::{self, BatchNorm, Moments, Saved};
use crate::ops::conv::fused::{Fused, Norm};
use crate::ops::conv::{Conv, Pass, Then, is_light};
use crate::ops::dropout::Dropout;
use crate::ops::resample::Resample;
use crate::ops::stem::{self, Stem};
use crate::ops::{Plan, Slice, Target, Tensor, activation, channels, head, pool, shortcut};

/// Adds the forward pass to `plan`, and returns each head's layer and input.
/// `parameters` are [`Parameters::for_inference`].
pub fn infer(
    plan: &mut Plan,
    network: &Network,
    parameters: &Parameters,
    images: Tensor,
) -> Result<Vec<(usize, Tensor)>> {
    let views = parameters.views(plan)?;
    Ok(Forward::plan(plan, network, &parameters.layout, views, images, None)?.heads)
}

/// The plan of [`infer`] for `size` images, made without allocating. It cannot be bound.
pub fn sketch_inference(target: &Target, network: &Network, size: usize) -> Result<Plan> {
    let (mut plan, layout) = (Plan::new(target), Layout::new(network, true));
    let (values, stored) =
        (plan.floats(layout.len), plan.scratch(layout.len, target.precision.bytes()));
    let padded = crate::ops::padded_input(network.input.channels);
    let images = Tensor { stride: padded, padded, ..plan.tensor(size, network.input) };
    Forward::plan(&mut plan, network, &layout, Views { values, stored }, images, None)?;
    Ok(plan)
}

/// What only training needs.
#[derive(Clone, Copy)]
pub(super) struct Training<'a> {
    pub gradients: Slice,
    pub fresh: &'a [bool],
}

/// What a layer leaves for the backward pass.
pub(super) enum Trace {
    Nothing,
    /// A dropout that the shortcut after it applies.
    Fused,
    Conv {
        conv: Conv,
        after: After,
    },
    /// A convolution that also does the work of the batch norms around it.
    FusedConv {
        conv: Fused,
        after: After,
    },
    Stem(stem::Planned),
    /// In inference, a convolution that has written the output of this layer, from this channel on.
    Ahead(usize, usize),
    /// The parts of a max pool that their sources did not pool, each with its winners.
    Pool(Vec<(Part, Slice)>),
    /// The input of the layer's activation, or values with the same slopes.
    Activation(Activation, Tensor),
}

/// What follows a convolution.
pub(super) enum After {
    Bias(Activation),
    BatchNorm(BatchNorm, Saved),
    /// A batch norm with its statistics, which the next layer applies as it loads `z`.
    Deferred(BatchNorm, Slice),
}

impl Trace {
    /// Whether the layer writes its output pooled, to the place that [`Wiring::only_pool`] gives.
    pub fn pools(&self) -> bool {
        match self {
            Self::Conv { after: After::BatchNorm(norm, _), .. } => norm.pool,
            Self::Stem(planned) => planned.stem.pool,
            _ => false,
        }
    }

    /// Whether the layer has done the shortcut after it, with its activation.
    fn adds(&self) -> bool {
        matches!(self, Self::Conv { after: After::BatchNorm(norm, _), .. }
            | Self::FusedConv { after: After::BatchNorm(norm, _), .. } if norm.shortcut.is_some())
    }

    fn has_written(&self, layer: usize, first: usize) -> bool {
        matches!(*self, Self::Ahead(host, from) if (host, from) == (layer, first))
    }

    /// The tensor that stands for the layer's output, if a batch norm is still to be applied to it.
    fn deferred(&self) -> Option<(Tensor, Norm)> {
        match *self {
            Self::Conv { after: After::Deferred(norm, statistics), .. }
            | Self::FusedConv { after: After::Deferred(norm, statistics), .. } => {
                Some((norm.z, Norm { statistics, activation: norm.activation }))
            }
            _ => None,
        }
    }
}

pub(super) struct Forward<'a> {
    pub wiring: Wiring<'a>,
    pub layout: &'a Layout,
    pub heads: Vec<(usize, Tensor)>,
    pub traces: Vec<Trace>,
    views: Views,
    training: Option<Training<'a>>,
    outputs: Tensors,
}

/// Makes `plan` attribute launches to a layer, and use that layer's kernel settings.
pub(super) fn enter(plan: &mut Plan, network: &Network, layer: usize) {
    (plan.layer, plan.layer_kernels) = (Some(layer), kernels(&plan.target, &network.nodes[layer]));
}

/// A layer's kernel settings. A connected layer is a convolution with a key of its own.
fn kernels(target: &Target, node: &Node) -> LayerKernels {
    let own = &node.layer.kernels;
    let named = own.connected.as_ref().or(target.kernels.layers.connected.as_ref());
    let named = named.filter(|_| matches!(node.layer.kind, LayerKind::Connected(_)));
    LayerKernels { conv: named.or(own.conv.as_ref()).cloned(), ..own.clone() }
}

pub(super) fn resample(node: &Node) -> Option<Resample> {
    match node.layer.kind {
        LayerKind::AvgPool => Some(Resample::AvgPool),
        LayerKind::Upsample { stride, scale } => Some(Resample::Upsample { stride, scale }),
        LayerKind::Reorg { stride } => Some(Resample::Reorg { stride }),
        _ => None,
    }
}

fn dense_copy(plan: &mut Plan, x: Tensor) -> Tensor {
    let copy = plan.tensor(x.batch, x.shape());
    channels::copy(plan, (x, 0), (copy, 0), x.channels, false);
    copy
}

impl<'a> Forward<'a> {
    pub fn plan(
        plan: &mut Plan,
        network: &'a Network,
        layout: &'a Layout,
        views: Views,
        images: Tensor,
        training: Option<Training<'a>>,
    ) -> Result<Self> {
        let wiring = Wiring::new(network);
        let outputs = Tensors::new(&wiring, images.batch);
        let mut pass = Self {
            wiring,
            layout,
            heads: Vec::new(),
            traces: Vec::new(),
            views,
            training,
            outputs,
        };
        for (layer, node) in network.nodes.iter().enumerate() {
            enter(plan, network, layer);
            let x = match node.sources.first() {
                Some(&source) => pass.output(plan, source),
                None if images.padded == padded_channels(node) => images,
                None => dense_copy(plan, images),
            };
            let trace = pass.layer(plan, layer, x).with_context(|| format!("layer {layer}"))?;
            pass.traces.push(trace);
        }
        (plan.layer, plan.layer_kernels) = Default::default();
        Ok(pass)
    }

    fn output(&mut self, plan: &mut Plan, layer: usize) -> Tensor {
        self.outputs.get(plan, &self.wiring, layer)
    }

    /// Where a layer writes if it pools whenever it can.
    fn pooled_output(&mut self, plan: &mut Plan, layer: usize) -> Tensor {
        let (host, first) = self.wiring.only_pool(layer).unwrap_or((layer, 0));
        self.output(plan, host).view(first, self.wiring.network.nodes[layer].output.channels)
    }

    fn layer(&mut self, plan: &mut Plan, layer: usize, x: Tensor) -> Result<Trace> {
        let (node, y) = (&self.wiring.network.nodes[layer], self.output(plan, layer));
        match node.layer.kind {
            LayerKind::Conv(ref conv) => return self.conv(plan, layer, x, conv.activation),
            LayerKind::Connected(ref connected) => {
                let dense = if x.stride == x.padded { x } else { dense_copy(plan, x) };
                return self.conv(plan, layer, dense.flattened(), connected.activation);
            }
            LayerKind::MaxPool(window) if node.sources.is_empty() => {
                pool::forward(plan, window, x, y, false);
            }
            LayerKind::MaxPool(window) => {
                let mut done = Vec::new();
                for part in self.wiring.pooled_parts(layer) {
                    let trace = &self.traces[part.source];
                    if !trace.pools() && !trace.has_written(layer, part.to) {
                        let (x, y) = (self.output(plan, part.source), y.view(part.to, part.count));
                        let winners = pool::forward(plan, window, x, y, self.training.is_some());
                        done.extend(winners.map(|winners| (part, winners)));
                    }
                }
                return Ok(Trace::Pool(done));
            }
            _ if self.traces.last().is_some_and(|trace| trace.has_written(layer, 0)) => {}
            LayerKind::Shortcut { activation, .. } => {
                let from = self.output(plan, node.sources[1]);
                let sum =
                    if activation.keeps_slope() { y } else { plan.tensor(y.batch, y.shape()) };
                let added = self.traces[layer - 1].adds();
                match self.training.and(self.wiring.dropout_into_shortcut(layer - 1)) {
                    Some(dropout) => dropout.apply(plan, x, Some(from), sum),
                    None if added => {}
                    None => shortcut::forward(plan, x, from, sum),
                }
                if activation != Activation::Linear {
                    if !added {
                        activation::forward(plan, activation, sum, y);
                    }
                    return Ok(Trace::Activation(activation, sum));
                }
            }
            LayerKind::Route { .. } => {
                for part in self.wiring.copies[layer].clone() {
                    let source = self.output(plan, part.source);
                    channels::copy(plan, (source, part.from), (y, part.to), part.count, false);
                }
            }
            LayerKind::Dropout { .. } if self.wiring.dropout_into_shortcut(layer).is_some() => {
                return Ok(Trace::Fused);
            }
            LayerKind::Dropout { probability } => {
                if self.training.is_some() {
                    Dropout { layer, probability }.apply(plan, x, None, y);
                } else if x != y {
                    channels::copy(plan, (x, 0), (y, 0), x.channels, false);
                }
            }
            LayerKind::AvgPool | LayerKind::Upsample { .. } | LayerKind::Reorg { .. } => {
                resample(node).into_iter().for_each(|op| op.forward(plan, x, y));
            }
            LayerKind::Softmax(_) | LayerKind::Region(_) | LayerKind::Yolo(_) => {
                self.heads.push((layer, x));
                if self.wiring.readers[layer] > 0 || self.wiring.homes[layer] != Home::Own {
                    head::activate(plan, node, x, y);
                }
            }
        }
        Ok(Trace::Nothing)
    }

    fn conv(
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
            return Ok(Trace::FusedConv { conv, after });
        }
        let pass = Pass::Forward { bias: Some(biases), activation, moments: false };
        let mut conv = Conv { shape, x, y, weights, pass };
        if self.training.is_none() {
            let (then, trace) = self.then(plan, layer).unzip();
            let shapes =
                self.wiring.network.nodes.iter().filter_map(|node| conv_shape(node, x.batch));
            conv.infer(plan, then, is_light(shapes))?;
            return Ok(trace.unwrap_or(Trace::Nothing));
        }
        if norm.is_none() && activation.keeps_slope() {
            let stem = Stem { pool: false, ..stem };
            if stem.problem().is_wanted(plan) {
                stem.forward(plan, y)?;
            } else {
                conv.plan(plan)?;
            }
            return Ok(Trace::Conv { conv, after: After::Bias(activation) });
        }

        // The backward pass needs the values from before the activation.
        let z = norm.map_or_else(|| plan.tensor(x.batch, y.shape()), |norm| norm.z);
        let bias = norm.is_none().then_some(biases);
        let moments = norm.is_some() && batchnorm::wants_moments(plan, z);
        (conv.y, conv.pass) = (z, Pass::Forward { bias, activation: Activation::Linear, moments });
        let moments = conv.plan(plan)?;
        let Some(norm) = norm else {
            activation::forward(plan, activation, z, y);
            return Ok(Trace::Conv { conv, after: After::Bias(activation) });
        };
        Ok(Trace::Conv { conv, after: self.normalise(plan, layer, norm, moments)? })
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
            let moments = moments.unwrap_or_else(|| batchnorm::moments(plan, norm.z));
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
}
