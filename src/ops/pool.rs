//! Max pooling.

use super::walk::{divisor, extent, program};
use super::{Arg, Plan, Slice, Tensor};
use crate::config::{MaxPool, Shape};
use crate::opencl::Source;
use crate::{args, fields};

/// One launch: a window as rows and columns, and the shape that it gives.
struct Pass {
    window: Arg,
    output: Shape,
}

/// A large window is pooled along the rows and then down the columns. That finds the same first
/// maximum in `2 * size` reads instead of `size * size`.
fn passes(pool: MaxPool, input: Shape, output: Shape) -> Vec<Pass> {
    let axis = |size: usize, stride, offset: usize| fields![divisor(stride), size, offset];
    let (full, flat) = (|| axis(pool.size, pool.stride, pool.padding / 2), || axis(1, 1, 0));
    if pool.size <= 3 {
        return vec![Pass { window: fields![full(), full()], output }];
    }
    vec![
        Pass { window: fields![flat(), full()], output: Shape { height: input.height, ..output } },
        Pass { window: fields![full(), flat()], output },
    ]
}

/// The program, and the size in bytes of a winner's number.
fn source(pool: MaxPool) -> (Source, usize) {
    if pool.size <= 256 { (program(), 1) } else { (program().define("WINNER", "uint"), 4) }
}

impl Pass {
    /// The number of winners, given any tensor of the layer.
    fn winners(&self, tensor: Tensor) -> usize {
        tensor.batch * self.output.height * self.output.width * tensor.padded
    }
}

/// In `training`, returns a record of the winners for [`backward`].
pub fn forward(
    plan: &mut Plan,
    pool: MaxPool,
    x: Tensor,
    y: Tensor,
    training: bool,
) -> Option<Slice> {
    let (passes, (source, bytes)) = (passes(pool, x.shape(), y.shape()), source(pool));
    let count = passes.iter().map(|pass| pass.winners(y)).sum();
    let winners = training.then(|| plan.scratch(count, bytes));
    let (mut from, mut start) = (x, 0);
    for (index, pass) in passes.iter().enumerate() {
        let to = if index + 1 == passes.len() { y } else { plan.tensor(y.batch, pass.output) };
        let part = winners.map_or(to.span(0).part(0, 0), |all| all.part(start, pass.winners(y)));
        let args = args![from, to, part, training, pass.window.clone(), extent(from)];
        plan.walk(&source, "maxpool_forward", to, args);
        (from, start) = (to, start + part.len);
    }
    winners
}

pub fn backward(
    plan: &mut Plan,
    pool: MaxPool,
    winners: Slice,
    dy: Tensor,
    dx: Tensor,
    accumulate: bool,
) {
    let (passes, (source, _)) = (passes(pool, dx.shape(), dy.shape()), source(pool));
    let reread = if accumulate { plan.bytes_of(dx) } else { 0 };
    let halves = (dx.height, dx.width) == (2 * dy.height, 2 * dy.width);
    if (pool.size, pool.stride, pool.padding / 2) == (2, 2, 0) && halves {
        let args = args![dy, dx, winners, accumulate, extent(dx)];
        plan.walk(&source, "maxpool_backward_2x2", dy, args).bytes += reread;
        return;
    }
    let (mut from, mut end) = (dy, winners.len);
    for (index, pass) in passes.iter().enumerate().rev() {
        let to = if index == 0 { dx } else { plan.tensor(dy.batch, passes[index - 1].output) };
        let part = winners.part(end - pass.winners(dy), pass.winners(dy));
        let adds = accumulate && index == 0;
        let args = args![from, to, part, adds, pass.window.clone(), extent(from)];
        plan.walk(&source, "maxpool_backward", to, args).bytes += u64::from(adds) * reread;
        (from, end) = (to, end - part.len);
    }
}
