//! Copies between tensors that have the same pixels.

use super::walk::program;
use super::{Plan, Tensor, padded};
use crate::args;

/// Copies or adds `count` channels, starting in each tensor at the channel given with it. If they
/// end at the last channel of `to`, a copy also zeroes its padding. `from` may be an image.
pub fn copy(
    plan: &mut Plan,
    (from, from_first): (Tensor, usize),
    (to, to_first): (Tensor, usize),
    count: usize,
    accumulate: bool,
) {
    let (first, end) = (to_first % 8, to_first % 8 + count);
    let zeros_end = if to_first + count == to.channels { padded(end) } else { end };
    let changed = Tensor { offset: to.offset + to_first - first, padded: padded(end), ..to };
    let aligned = first == 0 && from_first.is_multiple_of(8) && from.stride.is_multiple_of(8);
    let shift = from_first as i32 - first as i32;
    let args = args![from, changed, first, end, zeros_end, shift, aligned, accumulate];
    let bytes = plan.bytes_of(changed) * (2 + u64::from(accumulate));
    plan.walk(&program(), "copy_channels", changed, args).bytes = bytes;
}

/// Sets a tensor and its padding to zero.
pub fn zero(plan: &mut Plan, tensor: Tensor) {
    plan.walk(&program(), "zero_channels", tensor, args![tensor]);
}
