//! Each type of layer's forward and backward pass, one file for each, and the table of them.

mod conv;
mod dropout;
mod head;
mod pool;
mod resample;
mod route;
mod shortcut;

use anyhow::Result;
pub(super) use conv::After;

use super::backward::Backward;
use super::forward::{Forward, Trace};
use crate::config::{LayerKind, Network};
use crate::ops::dropout::Dropout;
use crate::ops::resample::Resample;
use crate::ops::{Plan, Tensor};

/// `at` is the index of the layer.
pub(super) trait Passes {
    /// Writes the layer's output. `x` is that of its first source, or the images.
    fn forward(&self, pass: &mut Forward, plan: &mut Plan, at: usize, x: Tensor) -> Result<Trace>;

    /// Hands `dy`, the δ of the layer's output, on to those of its sources that want one.
    fn backward(&self, pass: &mut Backward, plan: &mut Plan, at: usize, dy: Tensor) -> Result<()>;
}

pub(super) fn of(network: &Network, layer: usize) -> Box<dyn Passes> {
    match network.nodes[layer].layer.kind {
        LayerKind::Conv(ref conv) => Box::new(conv::Weighted(conv.activation)),
        LayerKind::Connected(ref connected) => Box::new(conv::Weighted(connected.activation)),
        LayerKind::MaxPool(window) => Box::new(window),
        LayerKind::AvgPool => Box::new(Resample::AvgPool),
        LayerKind::Upsample { stride, scale } => Box::new(Resample::Upsample { stride, scale }),
        LayerKind::Reorg { stride } => Box::new(Resample::Reorg { stride }),
        LayerKind::Dropout { probability } => Box::new(Dropout { layer, probability }),
        LayerKind::Route { .. } => Box::new(route::Route),
        LayerKind::Shortcut { activation, .. } => Box::new(shortcut::Shortcut(activation)),
        LayerKind::Softmax(_) | LayerKind::Region(_) | LayerKind::Yolo(_) => Box::new(head::Head),
    }
}
