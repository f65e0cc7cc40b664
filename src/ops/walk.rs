//! Launches that visit every vector of a tensor; see `walk.cl`.

use bytemuck::{Pod, Zeroable};

use super::{Arg, Launch, Plan, Tensor};
use crate::kernel;
use crate::opencl::{Grid, Source};

/// A number that kernels divide by with one multiplication.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Divisor {
    value: u32,
    multiplier: u32,
    shift: u32,
}

impl Divisor {
    pub fn new(value: usize) -> Self {
        let shift = value.next_power_of_two().ilog2();
        let multiplier = (1u64 << (31 + shift)).div_ceil(value as u64) as u32;
        Self { value: value as u32, multiplier, shift }
    }
}

impl From<Divisor> for Arg {
    fn from(divisor: Divisor) -> Self {
        Self::value(divisor)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Walk {
    sides: [Divisor; 3],
    batch: u32,
}

/// The layers that move values about share one program, as each program costs start-up time.
pub(super) fn program() -> Source {
    kernel!("walk.cl", "channels.cl", "dropout.cl", "resample.cl", "shortcut.cl", "pool.cl")
        .define("WINNER", "uchar")
}

/// A tensor's `Extent`.
pub fn extent(tensor: Tensor) -> Arg {
    Arg::words([tensor.height, tensor.width])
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
        let sides = [vectors, tensor.width, tensor.height].map(Divisor::new);
        args.push(Arg::value(Walk { sides, batch: tensor.batch as u32 }));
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
