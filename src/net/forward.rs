//! The forward pass, for inference and for training.

use anyhow::{Context, Result};

use super::layers::{self, After};
use super::layout::{Layout, conv_shape, padded_channels};
use super::parameters::{Arena, Parameters, Views};
use super::wiring::{Part, Tensors, Wiring};
use crate::config::{LayerKernels, LayerKind, Network, Node};
use crate::ops::batchnorm::{BatchNorm, Saved};
use crate::ops::conv::fused::{Fused, Norm};
use crate::ops::conv::{Conv, is_light};
use crate::ops::{Batch, Plan, Slice, Target, Tensor, channels, stem};

/// A network planned for inference, up to its heads' inputs.
pub struct Inference {
    pub plan: Plan,
    pub batch: Batch,
    /// With batch norm folded into them, and all zero at first.
    pub parameters: Parameters,
    /// Each head's layer and input.
    pub heads: Vec<(usize, Tensor)>,
}

impl Inference {
    pub fn new(target: &Target, network: &Network, images: usize) -> Result<Self> {
        let (mut plan, batch) = (Plan::new(target), Batch::new(target, images, network.input, 1)?);
        let parameters = Parameters::new(target, network, true, &[Arena::Values])?;
        let images = batch.images(&mut plan, network.input);
        let heads = Forward::plan(&mut plan, network, &parameters, images, None)?.heads;
        Ok(Self { plan, batch, parameters, heads })
    }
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
    Conv(Conv, After),
    /// A convolution that also does the work of the batch norms around it.
    FusedConv(Fused, After),
    Stem(stem::Planned),
    /// In inference, a convolution that has written the output of this layer, from this channel on.
    Ahead(usize, usize),
    /// The parts of a max pool that their sources did not pool, each with its winners.
    Pool(Vec<(Part, Slice)>),
    /// Tensors that the layer's backward pass reads.
    Kept(Vec<Tensor>),
}

impl Trace {
    pub fn after(&self) -> Option<&After> {
        match self {
            Self::Conv(_, after) | Self::FusedConv(_, after) => Some(after),
            _ => None,
        }
    }

    /// The batch norm that has written the layer's output.
    pub fn norm(&self) -> Option<(&BatchNorm, &Saved)> {
        let After::BatchNorm(norm, saved) = self.after()? else { return None };
        Some((norm, saved))
    }

    /// Whether the layer writes its output pooled, to the place that [`Wiring::only_pool`] gives.
    pub fn pools(&self) -> bool {
        self.norm().is_some_and(|(norm, _)| norm.pool)
            || matches!(self, Self::Stem(it) if it.stem.pool)
    }

    /// The layer's batch norm, if that has done the shortcut after it, with its activation.
    pub fn adds(&self) -> Option<(&BatchNorm, &Saved)> {
        self.norm().filter(|(norm, _)| norm.shortcut.is_some())
    }

    pub fn has_written(&self, layer: usize, first: usize) -> bool {
        matches!(*self, Self::Ahead(host, from) if (host, from) == (layer, first))
    }

    /// The tensor that stands for the layer's output, if a batch norm is still to be applied to it.
    pub fn deferred(&self) -> Option<(Tensor, Norm)> {
        let &After::Deferred(norm, statistics) = self.after()? else { return None };
        Some((norm.z, Norm { statistics, activation: norm.activation }))
    }
}

pub(super) struct Forward<'a> {
    pub wiring: Wiring<'a>,
    pub layout: &'a Layout,
    pub heads: Vec<(usize, Tensor)>,
    pub traces: Vec<Trace>,
    pub views: Views,
    pub training: Option<Training<'a>>,
    /// Whether this is an inference that [`is_light`].
    pub light: bool,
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

pub(super) fn dense_copy(plan: &mut Plan, x: Tensor) -> Tensor {
    let copy = plan.tensor(x.batch, x.shape());
    channels::copy(plan, (x, 0), (copy, 0), x.channels, false);
    copy
}

impl<'a> Forward<'a> {
    pub fn plan(
        plan: &mut Plan,
        network: &'a Network,
        parameters: &'a Parameters,
        images: Tensor,
        training: Option<Training<'a>>,
    ) -> Result<Self> {
        let (wiring, layout, views) =
            (Wiring::new(network), &parameters.layout, parameters.views(plan)?);
        let outputs = Tensors::new(&wiring, images.batch);
        let shapes = network.nodes.iter().filter_map(|node| conv_shape(node, images.batch));
        let light = training.is_none() && is_light(&plan.target, shapes);
        let (heads, traces) = Default::default();
        let mut pass = Self { wiring, layout, heads, traces, views, training, light, outputs };
        for (layer, node) in network.nodes.iter().enumerate() {
            enter(plan, network, layer);
            let x = match node.sources.first() {
                Some(&source) => pass.output(plan, source),
                None if images.padded == padded_channels(node) => images,
                None => dense_copy(plan, images),
            };
            let trace = layers::forward(&mut pass, plan, layer, x);
            pass.traces.push(trace.with_context(|| format!("layer {layer}"))?);
        }
        (plan.layer, plan.layer_kernels) = Default::default();
        Ok(pass)
    }

    pub fn output(&mut self, plan: &mut Plan, layer: usize) -> Tensor {
        self.outputs.get(plan, &self.wiring, layer)
    }

    /// Whether the convolution before has written this layer's output already.
    pub fn is_written(&self, layer: usize) -> bool {
        self.traces.last().is_some_and(|trace| trace.has_written(layer, 0))
    }
}
