//! Dense `f32` convolution as matrix products, which a family of kernels then multiplies.

use super::gather::{Gather, Panels, Phase};
use super::{Conv, Direction, Epilogue, Pass, Problem, in_parts};
use crate::args;
use crate::ops::batchnorm::Moments;
use crate::ops::{Arg, Launch, Plan, Slice, Target, Tensor, Tiling};

/// The two tensors of a product, or of `planes` products of one shape.
#[derive(Clone, Copy, Debug)]
pub struct Operands {
    pub gather: Gather,
    pub from: Tensor,
    pub to: Tensor,
    pub planes: usize,
    /// Values from one plane to the next.
    pub from_plane: usize,
    pub to_plane: usize,
}

impl Operands {
    fn single(gather: Gather, from: Tensor, to: Tensor) -> Self {
        Self { gather, from, to, planes: 1, from_plane: 0, to_plane: 0 }
    }

    /// Gives the launch of these products the arithmetic and traffic of every plane.
    pub fn count(&self, launch: &mut Launch) {
        launch.flops = self.planes as u64 * self.gather.flops();
        let tensors = self.from.pixels() * self.from.padded + self.to.pixels() * self.to.padded;
        launch.bytes += ((self.planes - 1) * tensors * size_of::<f32>()) as u64;
    }
}

impl Epilogue {
    /// The kernel arguments, and the moments of `to` in `parts` parts if they are wanted.
    /// `unused` stands in for a slice that is absent.
    pub fn args(&self, plan: &mut Plan, to: Tensor, parts: usize, unused: Slice) -> Output {
        let Self { bias, accumulate, .. } = *self;
        let moments = self.moments.then(|| Moments::new(plan, parts, 3 * to.padded));
        let [biases, values] =
            [bias, moments.map(|it| it.values)].map(|slice| slice.unwrap_or(unused.part(0, 0)));
        (args![biases, bias.is_some(), accumulate, values, self.moments], moments)
    }
}

/// Some arguments of a kernel, and the moments that it then writes.
pub type Output = (Vec<Arg>, Option<Moments>);

/// Writes `to` as the gathered `from` times `packed`, which holds the panels of each plane.
pub struct Product {
    pub operands: Operands,
    pub packed: Slice,
    pub epilogue: Epilogue,
}

impl Product {
    /// The arguments that every product kernel starts with.
    pub fn args(&self, plan: &mut Plan, panels: Panels, parts: usize) -> Output {
        let Operands { gather, from, to, from_plane, to_plane, .. } = self.operands;
        let args = args![from, self.packed, to, gather, from_plane, panels.plane_step(), to_plane];
        let (rest, moments) = self.epilogue.args(plan, to, parts, self.packed);
        ([args, rest].concat(), moments)
    }
}

/// Writes `out[parts][planes][width][depth]` as `to`, transposed, times the gathered `from`,
/// or adds to it if the clock says so.
pub struct Correlation {
    pub operands: Operands,
    pub out: Slice,
    pub parts: usize,
}

impl Correlation {
    /// The arguments that every correlation kernel starts with.
    pub fn args(&self) -> Vec<Arg> {
        let Operands { gather, from, to, from_plane, to_plane, .. } = self.operands;
        args![from, to, self.out, gather, from_plane, to_plane, Arg::Clock]
    }
}

/// A family's matrix kernels.
pub trait Multiplier {
    fn new(target: &Target, tiling: &Tiling) -> Self;

    /// The layout that [`Self::multiply`] wants for its right matrix.
    fn panels(&self, gather: &Gather) -> Panels;

    fn multiply(&self, plan: &mut Plan, product: &Product) -> Option<Moments>;

    /// Into how many parts [`Self::correlate`] should split its sum over cells.
    fn parts(&self, gather: &Gather, planes: usize) -> usize;

    fn correlate(&self, plan: &mut Plan, correlation: &Correlation);
}

pub fn needs_f32(target: &Target) -> Result<(), &'static str> {
    if target.is_bf16() { Err("needs kernels.precision = \"f32\"") } else { Ok(()) }
}

/// Whether a [`Multiplier`] can do this problem. They write whole groups of 8 channels.
pub fn is_dense(Problem { direction, shape, .. }: &Problem) -> bool {
    shape.groups == 1 && (*direction != Direction::InputGradient || shape.padded_channels >= 8)
}

/// Plans a pass as implicit matrix products, with no copy of the gathered matrix.
pub fn direct<M: Multiplier>(plan: &mut Plan, conv: &Conv, tiling: &Tiling) -> Option<Moments> {
    let multiplier = M::new(&plan.target, tiling);
    if let Pass::WeightGradient { gradient } = conv.pass {
        let operands = Operands::single(Gather::forward(&conv.shape), conv.x, conv.y);
        let parts = multiplier.parts(&operands.gather, 1);
        in_parts(plan, parts, gradient, |plan, out| {
            multiplier.correlate(plan, &Correlation { operands, out, parts });
        });
        return None;
    }
    let ((from, to, epilogue), mut moments) = (conv.product(), None);
    for phase in Phase::all(&conv.problem()) {
        let packed = phase.pack(plan, conv, multiplier.panels(&phase.gather));
        let operands = Operands::single(phase.gather, from, to);
        moments = multiplier.multiply(plan, &Product { operands, packed, epilogue });
    }
    moments
}
