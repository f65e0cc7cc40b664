//! The YOLOv2 head.

use bytemuck::{Pod, Zeroable};

use super::{Cells, Loss, launch};
use crate::config::Region;
use crate::opencl::Source;
use crate::ops::{Arg, Plan, Tensor};
use crate::{args, kernel};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Options {
    flags: [u32; 3],
    thresh: f32,
    scales: [f32; 4],
}

fn options(head: &Region) -> Arg {
    Arg::value(Options {
        flags: [head.softmax, head.bias_match, head.rescore].map(u32::from),
        thresh: head.thresh,
        scales: [head.object_scale, head.noobject_scale, head.class_scale, head.coord_scale],
    })
}

fn source() -> Source {
    kernel!("head/head.cl", "head/boxes.cl", "head/candidates.cl", "head/region.cl")
}

pub fn loss(plan: &mut Plan, head: &Region, loss: &Loss) {
    let args =
        args![plan.constant(&head.anchors), options(head), Arg::value(loss.cells), Arg::Clock];
    loss.launch(plan, source(), "region_loss", args);
}

pub fn activate(plan: &mut Plan, head: &Region, cells: Cells, x: Tensor, y: Tensor) {
    let args = args![x, y, options(head), Arg::value(cells)];
    launch(plan, source(), "region_activate", cells.groups(), args);
}

/// `args` are the `DECODE_ARGUMENTS`.
pub fn decode(plan: &mut Plan, head: &Region, cells: Cells, mut args: Vec<Arg>) {
    args.extend(args![plan.constant(&head.anchors), options(head), Arg::value(cells)]);
    launch(plan, source(), "region_decode", cells.groups(), args);
}
