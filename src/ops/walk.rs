//! Launches that visit every vector of a tensor; see `walk.cl`.

use super::{Arg, Launch, Plan, Tensor};
use crate::opencl::{Grid, Source};
use crate::{fields, kernel};

/// The `Divisor` of `common.cl`: a number that kernels divide by with one multiplication.
pub fn divisor(value: usize) -> Arg {
    let shift = value.next_power_of_two().ilog2();
    fields![value, (1u64 << (31 + shift)).div_ceil(value as u64) as u32, shift]
}

/// The layers that move values about share one program, as each program costs start-up time.
pub(super) fn program() -> Source {
    kernel!("walk.cl", "channels.cl", "dropout.cl", "resample.cl", "shortcut.cl", "pool.cl")
        .define("WINNER", "uchar")
}

/// A tensor's `Extent`.
pub fn extent(tensor: Tensor) -> Arg {
    fields![tensor.height, tensor.width]
}

impl Plan {
    /// Launches a kernel whose last argument, after `args`, is the `Walk` over `tensor`.
    pub fn walk(
        &mut self,
        source: &Source,
        kernel: &'static str,
        tensor: Tensor,
        mut args: Vec<Arg>,
    ) -> &mut Launch {
        assert!(tensor.padded.is_multiple_of(8), "{kernel} needs whole vectors");
        let vectors = tensor.padded / 8;
        let sides = [vectors, tensor.width, tensor.height].map(divisor);
        args.push(fields![Arg::joined(sides), tensor.batch]);
        let grid = if self.target.is_cpu() {
            Grid::linear(tensor.batch * tensor.height, 1)
        } else {
            self.items(tensor.pixels() * vectors)
        };
        self.launch(source, kernel, grid, args)
    }

    /// The size of one pass over `tensor`.
    pub fn bytes_of(&self, tensor: Tensor) -> u64 {
        (tensor.pixels() * tensor.padded * self.target.precision.bytes()) as u64
    }
}
