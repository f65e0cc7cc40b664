//! The sum of two layers, which may differ in channels and size.

use super::walk::{divisor, extent, program};
use super::{Plan, Tensor};
use crate::args;

/// `y = x + from`, shaped like `x`.
pub fn forward(plan: &mut Plan, x: Tensor, from: Tensor, y: Tensor) {
    add(plan, Some(x), from, y);
}

/// The δ of either term.
pub fn backward(plan: &mut Plan, dy: Tensor, dx: Tensor, accumulate: bool) {
    add(plan, accumulate.then_some(dx), dy, dx);
}

fn add(plan: &mut Plan, x: Option<Tensor>, from: Tensor, y: Tensor) {
    let (step, gap) = ((from.width / y.width).max(1), divisor((y.width / from.width).max(1)));
    let channels = from.channels.min(y.channels);
    let args = args![x.unwrap_or(y), x.is_some(), from, y, channels, step, gap, extent(from)];
    let unread = if x.is_some() { 0 } else { plan.bytes_of(y) };
    plan.walk(&program(), "shortcut", y, args).bytes -= unread;
}
