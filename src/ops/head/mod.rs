//! The heads: their losses, and their boxes in inference.

mod decode;
mod kinds;

use anyhow::Result;
pub use decode::{Boxes, Candidates, decode};
use kinds::Kernels;

use super::{Arg, Plan, Slice, Tensor, Truths, reduce};
use crate::args;
use crate::config::{IouLoss, LayerKind, Network};

/// The names of the values that [`losses`] writes. The others add up to the first.
pub const LOSS_PARTS: [&str; 4] = ["loss", "box", "object", "class"];

#[derive(Clone, Copy, Debug)]
pub struct Head {
    pub layer: usize,
    pub x: Tensor,
    /// Overwritten with the δ of `x`.
    pub dx: Tensor,
}

/// Assigns targets, and writes each head's δ and the mean of the heads' costs. `loss` is
/// [`LOSS_PARTS`], not divided by the batch: overwritten, or added to if the clock says so.
pub fn losses(
    plan: &mut Plan,
    network: &Network,
    heads: &[Head],
    truths: Truths,
    loss: Slice,
) -> Result<()> {
    let of = |&Head { layer, x, .. }: &Head| Kernels::new(plan, network, layer, x);
    let all: Vec<_> = heads.iter().map(of).collect();
    // Each group has a column of the table; see `head.cl`.
    let stride = all.iter().map(|kernels| kernels.groups).sum::<usize>();
    let (table, weight) = (plan.floats(LOSS_PARTS.len() * stride), 1.0 / heads.len() as f32);
    let (Truths { boxes, counts, max_boxes }, outer_layer, mut first) = (truths, plan.layer, 0);
    for (&Head { layer, x, dx }, kernels) in heads.iter().zip(all) {
        plan.layer = Some(layer);
        let (costs, positives) = (table.part(first, kernels.groups), plan.floats(kernels.groups));
        let args =
            args![x, dx, boxes, counts, max_boxes, costs, stride, weight, positives, Arg::Clock];
        // Few class scores are read.
        kernels.launch(plan, kernels.loss, costs.len, args).bytes = plan.bytes_of(dx);
        if matches!(&network.nodes[layer].layer.kind, LayerKind::Yolo(it) if it.iou_loss != IouLoss::Mse)
        {
            let args = args![costs, stride, positives, positives.len];
            plan.aside(|plan| _ = kernels.launch(plan, "yolo_mean_box_cost", 1, args));
        }
        first += costs.len;
    }
    plan.layer = outer_layer;
    plan.aside(|plan| reduce::sum(plan, table, loss))
}

/// The activated values of the head at `layer`, for a layer that reads it.
pub fn activate(plan: &mut Plan, network: &Network, layer: usize, x: Tensor, y: Tensor) {
    let kernels = Kernels::new(plan, network, layer, x);
    kernels.launch(plan, kernels.activate, kernels.groups, args![x, y]);
}
