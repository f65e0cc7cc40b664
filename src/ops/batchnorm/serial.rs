//! The definition of batch norm.

use super::{BatchNorm, Moments, Planner, Problem, Saved};
use crate::opencl::Source;
use crate::ops::walk::divisor;
use crate::ops::{Arg, Plan, Slice, Tensor, Tiling, Variant, activation, shortcut};
use crate::{args, fields, kernel};

pub const VARIANT: Variant<Problem, Planner> = Variant {
    name: "serial",
    runs_on: |_| Ok(()),
    tilings: |_, _| vec![Tiling::default()],
    preferred: |_, _| true,
    plan: forward,
};

/// The program, and the `Layout` that its kernels take.
fn program(norm: &BatchNorm, y: Tensor) -> (Source, Arg) {
    let source = kernel!("batchnorm/formulas.cl", "batchnorm/serial.cl").define("WIDTH", 1);
    let layout = fields![y.pixels(), y.channels, y.padded, norm.pool, divisor(y.width)];
    (source.activation(norm.activation), layout)
}

fn forward(plan: &mut Plan, norm: &BatchNorm, _: Option<Moments>, y: Tensor, _: &Tiling) -> Saved {
    let ((source, layout), z) = (program(norm, y), norm.z);
    let statistics = plan.floats(4 * z.padded);
    let args = [args![z], norm.forward_arrays(statistics), args![layout.clone()]].concat();
    plan.launch(&source, "serial_statistics", plan.items(z.padded), args).bytes *= 2;
    let grid = plan.items(y.pixels() * y.padded);
    plan.launch(&source, "serial_forward", grid, args![z, y, statistics, layout]);
    if let Some((other, after)) = norm.shortcut {
        shortcut::forward(plan, y, other, y);
        activation::forward(plan, after, y, y);
    }
    Saved { statistics, winners: None, tilings: Default::default() }
}

pub fn backward(plan: &mut Plan, norm: &BatchNorm, statistics: Slice, dy: Tensor) {
    let ((source, layout), z) = (program(norm, dy), norm.z);
    let coefficients = plan.floats(2 * z.padded);
    let arrays = norm.backward_arrays(statistics, coefficients);
    let args = [args![z, dy], arrays, args![layout.clone()]].concat();
    plan.launch(&source, "serial_coefficients", plan.items(z.padded), args);
    let (grid, written) = (plan.items(dy.pixels() * dy.padded), plan.bytes_of(z));
    let args = args![z, dy, statistics, coefficients, layout];
    plan.launch(&source, "serial_backward", grid, args).bytes += written;
}
