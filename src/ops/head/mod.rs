//! The heads: their losses, and their boxes in inference.

mod decode;
mod region;
mod softmax;
mod yolo;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
pub use decode::{Boxes, Candidates, decode};

use super::{Arg, Launch, Plan, Slice, Tensor, Truths, reduce};
use crate::args;
use crate::config::{LayerKind, Network, Node};
use crate::opencl::{Grid, Source};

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
    let kind = |head: &Head| &network.nodes[head.layer].layer.kind;
    let cells: Vec<_> = heads.iter().map(|head| Cells::new(plan, kind(head), head.x)).collect();
    let cost_stride = cells.iter().map(Cells::groups).sum();
    let table = plan.floats(LOSS_PARTS.len() * cost_stride);
    let (outer_layer, mut first) = (plan.layer, 0);
    for (head, cells) in heads.iter().zip(cells) {
        let (costs, weight) = (table.part(first, cells.groups()), 1.0 / heads.len() as f32);
        let loss = Loss { head: *head, cells, truths, costs, cost_stride, weight };
        plan.layer = Some(head.layer);
        match kind(head) {
            LayerKind::Region(options) => region::loss(plan, options, &loss),
            LayerKind::Yolo(options) => yolo::loss(plan, options, network.input, &loss),
            LayerKind::Softmax(options) => softmax::loss(plan, options, &loss),
            other => unreachable!("{} is no head", other.name()),
        }
        first += costs.len;
    }
    plan.layer = outer_layer;
    plan.aside(|plan| reduce::sum(plan, table, loss))
}

/// A head's activated values, for a layer that reads the head.
pub fn activate(plan: &mut Plan, head: &Node, x: Tensor, y: Tensor) {
    let cells = Cells::new(plan, &head.layer.kind, x);
    match &head.layer.kind {
        LayerKind::Region(options) => region::activate(plan, options, cells, x, y),
        LayerKind::Yolo(options) => yolo::activate(plan, options, cells, x, y),
        LayerKind::Softmax(options) => softmax::activate(plan, options, x, y),
        other => unreachable!("{} is no head", other.name()),
    }
}

/// A head's input, and how work-groups share it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Cells {
    pixels: u32,
    height: u32,
    width: u32,
    padded: u32,
    anchors: u32,
    classes: u32,
    /// Consecutive pixels that one group takes.
    run: u32,
}

impl Cells {
    fn new(plan: &Plan, head: &LayerKind, x: Tensor) -> Self {
        let slots = plan.target.team_size().max(64);
        let (anchors, classes, run) = match head.anchors_per_cell() {
            Some(anchors) => (anchors, x.channels / anchors - 5, (slots / anchors).max(1)),
            None => (1, x.channels, 1),
        };
        let sizes = [x.pixels(), x.height, x.width, x.padded, anchors, classes, run];
        bytemuck::cast(sizes.map(|size| size as u32))
    }

    fn groups(&self) -> usize {
        self.pixels.div_ceil(self.run) as usize
    }
}

/// One head's part in [`losses`].
struct Loss {
    head: Head,
    cells: Cells,
    truths: Truths,
    /// This head's columns in the first row of the table of costs; see `head.cl`.
    costs: Slice,
    cost_stride: usize,
    weight: f32,
}

impl Loss {
    /// Launches a kernel that takes `LOSS_ARGUMENTS` and then `own`.
    fn launch(&self, plan: &mut Plan, source: Source, kernel: &'static str, own: Vec<Arg>) {
        let (Head { x, dx, .. }, Truths { boxes, counts, max_boxes }) = (self.head, self.truths);
        let mut args =
            args![x, dx, boxes, counts, max_boxes, self.costs, self.cost_stride, self.weight];
        args.extend(own);
        // Few class scores are read.
        launch(plan, source, kernel, self.cells.groups(), args).bytes = plan.bytes_of(dx);
    }
}

fn launch<'a>(
    plan: &'a mut Plan,
    source: Source,
    kernel: &'static str,
    groups: usize,
    args: Vec<Arg>,
) -> &'a mut Launch {
    let items = plan.target.team_size();
    plan.launch(&source.define("GROUP_SIZE", items), kernel, Grid::linear(groups, items), args)
}
