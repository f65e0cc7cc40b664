//! Each kind of head, as its kernels and what they need to know of it.

use crate::config::{LayerKind, Network, Shape, Yolo};
use crate::opencl::{Grid, Source};
use crate::ops::{Arg, Launch, Plan, Tensor};
use crate::{args, fields, kernel};

/// The kernels of one head.
pub struct Kernels {
    source: Source,
    pub loss: &'static str,
    pub activate: &'static str,
    pub decode: &'static str,
    /// The `HEAD` arguments, which each of them takes last.
    head: Vec<Arg>,
    /// The work-groups that share the input.
    pub groups: usize,
}

impl Kernels {
    /// Of the head at `layer`, whose input is `x`.
    pub fn new(plan: &mut Plan, network: &Network, layer: usize, x: Tensor) -> Self {
        let (kind, items) = (&network.nodes[layer].layer.kind, plan.target.team_size());
        // `run` is the consecutive pixels that one group takes.
        let (anchors, classes, run) = match kind.anchors_per_cell() {
            Some(anchors) => (anchors, x.channels / anchors - 5, (items.max(64) / anchors).max(1)),
            None => (1, x.channels, 1),
        };
        let cells = fields![x.pixels(), x.height, x.width, x.padded, anchors, classes, run];
        let (source, [loss, activate, decode], head) = match kind {
            LayerKind::Softmax(head) => {
                let (span, sharpness) = (classes / head.groups, 1.0 / head.temperature);
                (
                    kernel!("head/head.cl", "head/softmax.cl"),
                    ["softmax_loss", "softmax_activate", "softmax_decode"],
                    args![fields![classes, x.padded, span, sharpness, head.label_smoothing]],
                )
            }
            LayerKind::Region(head) => {
                let rules = fields![head.softmax, head.bias_match, head.rescore, head.thresh];
                let scales = [head.object_scale, head.noobject_scale, head.class_scale];
                let options = fields![rules, Arg::value(scales), head.coord_scale];
                (
                    kernel!("head/head.cl", "head/boxes.cl", "head/region.cl"),
                    ["region_loss", "region_activate", "region_decode"],
                    args![plan.constant(&head.anchors), options, cells],
                )
            }
            LayerKind::Yolo(head) => (
                kernel!("head/head.cl", "head/boxes.cl", "head/iou.cl", "head/yolo.cl"),
                ["yolo_loss", "yolo_activate", "yolo_decode"],
                [yolo(plan, head, classes, network.input), vec![cells]].concat(),
            ),
            other => unreachable!("{} is no head", other.name()),
        };
        let (source, groups) = (source.define("GROUP_SIZE", items), x.pixels().div_ceil(run));
        Self { source, loss, activate, decode, head, groups }
    }

    pub fn launch<'a>(
        &self,
        plan: &'a mut Plan,
        kernel: &'static str,
        groups: usize,
        args: Vec<Arg>,
    ) -> &'a mut Launch {
        let grid = Grid::linear(groups, plan.target.team_size());
        plan.launch(&self.source, kernel, grid, [args, self.head.clone()].concat())
    }
}

/// All anchors in fractions of the input, the mask, the classes' weights, and the options.
fn yolo(plan: &mut Plan, head: &Yolo, classes: usize, input: Shape) -> Vec<Arg> {
    let relative = |[w, h]: &[f32; 2]| [w / input.width as f32, h / input.height as f32];
    let anchors = Vec::from_iter(head.anchors.iter().map(relative));
    let mask = Vec::from_iter(head.mask.iter().map(|&anchor| anchor as u32));
    // Rarer classes count more. Darknet applies `cls_normalizer` only together with that.
    let counts = head.counters_per_class.iter().map(|&count| count.max(1) as f32);
    let (weights, cls_normalizer) = match counts.clone().reduce(f32::max) {
        Some(most) => {
            (counts.map(|count| (most / count).min(head.max_delta)).collect(), head.cls_normalizer)
        }
        None => (vec![1.0; classes], 1.0),
    };
    let options = fields![
        fields![anchors.len(), head.iou_loss as u32],
        fields![head.new_coords, head.objectness_smooth, head.rescore, head.neighbours],
        fields![head.ignore_thresh, head.truth_thresh, head.iou_thresh],
        fields![head.iou_normalizer, head.obj_normalizer, cls_normalizer],
        fields![head.max_delta, head.scale_x_y, head.label_smoothing],
    ];
    args![plan.constant(&anchors), plan.constant(&mask), plan.constant(&weights), options]
}
