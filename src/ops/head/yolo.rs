//! The head of YOLOv3 and later.

use bytemuck::{Pod, Zeroable};

use super::{Cells, Loss, launch};
use crate::config::{IouLoss, Shape, Yolo};
use crate::opencl::Source;
use crate::ops::{Arg, Plan, Slice, Tensor};
use crate::{args, kernel};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Options {
    all_anchors: u32,
    iou_loss: u32,
    flags: [u32; 4],
    thresholds: [f32; 3],
    normalizers: [f32; 3],
    max_delta: f32,
    scale_x_y: f32,
    label_smoothing: f32,
}

fn options(head: &Yolo) -> Arg {
    // Darknet applies `cls_normalizer` only together with `counters_per_class`.
    let cls_normalizer = if head.counters_per_class.is_empty() { 1.0 } else { head.cls_normalizer };
    Arg::value(Options {
        all_anchors: head.anchors.len() as u32,
        iou_loss: head.iou_loss as u32,
        flags: [head.new_coords, head.objectness_smooth, head.rescore, head.neighbours]
            .map(u32::from),
        thresholds: [head.ignore_thresh, head.truth_thresh, head.iou_thresh],
        normalizers: [head.iou_normalizer, head.obj_normalizer, cls_normalizer],
        max_delta: head.max_delta,
        scale_x_y: head.scale_x_y,
        label_smoothing: head.label_smoothing,
    })
}

/// How much each class's positives count: rarer classes more.
fn class_weights(head: &Yolo, classes: usize) -> Vec<f32> {
    let counts = head.counters_per_class.iter().map(|&count| count.max(1) as f32);
    match counts.clone().reduce(f32::max) {
        Some(largest) => counts.map(|count| (largest / count).min(head.max_delta)).collect(),
        None => vec![1.0; classes],
    }
}

fn source() -> Source {
    kernel!("head/head.cl", "head/boxes.cl", "head/candidates.cl", "head/iou.cl", "head/yolo.cl")
}

/// All anchors in fractions of the input, and the mask.
fn anchors(plan: &mut Plan, head: &Yolo, input: Shape) -> (Slice, Slice) {
    let relative = |[w, h]: &[f32; 2]| [w / input.width as f32, h / input.height as f32];
    let anchors = plan.constant(&head.anchors.iter().map(relative).collect::<Vec<_>>());
    let mask = plan.constant(&head.mask.iter().map(|&anchor| anchor as u32).collect::<Vec<_>>());
    (anchors, mask)
}

pub fn loss(plan: &mut Plan, head: &Yolo, input: Shape, loss: &Loss) {
    let (anchors, mask) = anchors(plan, head, input);
    let weights = plan.constant(&class_weights(head, loss.cells.classes as usize));
    let positives = plan.floats(loss.cells.groups());
    let args = args![anchors, mask, weights, positives, options(head), Arg::value(loss.cells)];
    loss.launch(plan, source(), "yolo_loss", args);
    if head.iou_loss != IouLoss::Mse {
        let args = args![loss.costs, loss.cost_stride, positives, positives.len];
        plan.aside(|plan| _ = launch(plan, source(), "yolo_mean_box_cost", 1, args));
    }
}

pub fn activate(plan: &mut Plan, head: &Yolo, cells: Cells, x: Tensor, y: Tensor) {
    let args = args![x, y, options(head), Arg::value(cells)];
    launch(plan, source(), "yolo_activate", cells.groups(), args);
}

/// `args` are the `DECODE_ARGUMENTS`.
pub fn decode(plan: &mut Plan, head: &Yolo, input: Shape, cells: Cells, mut args: Vec<Arg>) {
    let (anchors, mask) = anchors(plan, head, input);
    args.extend(args![anchors, mask, options(head), Arg::value(cells)]);
    launch(plan, source(), "yolo_decode", cells.groups(), args);
}
