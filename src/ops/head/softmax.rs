//! A classifier's head.

use bytemuck::{Pod, Zeroable};

use super::{Loss, launch};
use crate::config::Softmax;
use crate::opencl::Source;
use crate::ops::{Arg, Plan, Slice, Tensor};
use crate::{args, kernel};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Options {
    sizes: [u32; 3],
    sharpness: f32,
    label_smoothing: f32,
}

fn options(head: &Softmax, x: Tensor) -> Arg {
    Arg::value(Options {
        sizes: [x.channels, x.padded, x.channels / head.groups].map(|size| size as u32),
        sharpness: 1.0 / head.temperature,
        label_smoothing: head.label_smoothing,
    })
}

fn source() -> Source {
    kernel!("head/head.cl", "head/softmax.cl")
}

pub fn loss(plan: &mut Plan, head: &Softmax, loss: &Loss) {
    loss.launch(plan, source(), "softmax_loss", args![options(head, loss.head.x)]);
}

pub fn activate(plan: &mut Plan, head: &Softmax, x: Tensor, y: Tensor) {
    launch(plan, source(), "softmax_activate", x.batch, args![x, y, options(head, x)]);
}

pub fn decode(plan: &mut Plan, head: &Softmax, x: Tensor, records: Slice, count: Slice) {
    launch(plan, source(), "softmax_decode", x.batch, args![x, records, count, options(head, x)]);
}
