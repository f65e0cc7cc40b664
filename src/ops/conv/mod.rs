//! Convolution in its three passes, and the table of its variants.

mod depthwise;
pub mod fused;
mod gather;
mod grouped;
pub(super) mod mma;
pub(super) mod multiplier;
mod naive;
mod neuron;
mod shape;
mod simd;
#[cfg(test)]
mod tests;
mod thin;
mod tiled;
mod wgmma;
mod winograd;

use anyhow::Result;
pub use shape::{ConvShape, Direction, Problem};
pub(super) use wgmma::chain::Chain;

use super::batchnorm::{Moments, Upstream};
use super::resample::Resample;
use super::{Partials, Plan, Slice, Target, Tensor, Tiling, Variant, pool, shortcut, sum_parts};
use crate::config::{Activation, Kernels, MaxPool};

/// One pass of one convolution.
#[derive(Clone, Copy, Debug)]
pub struct Conv {
    pub shape: ConvShape,
    /// The input, or in [`Pass::InputGradient`] the δ to write for it.
    pub x: Tensor,
    /// The output to write, or in the backward passes its δ.
    pub y: Tensor,
    /// In the plan's precision, laid out as [`ConvShape::weight_place`] says, padded with zeros.
    pub weights: Slice,
    pub pass: Pass,
}

#[derive(Clone, Copy, Debug)]
pub enum Pass {
    /// `y = activation(x * weights + bias)`. `bias` holds `f32` values for the padded filters too.
    /// With `moments`, there is no bias or activation, and a variant that can returns [`Moments`].
    Forward { bias: Option<Slice>, activation: Activation, moments: bool },
    /// With `upstream` nothing is added to, and a variant that can returns that batch norm's
    /// backward sums in place of moments.
    InputGradient { accumulate: bool, upstream: Option<Upstream> },
    /// Overwrites all of `gradient` (`f32`, laid out as the weights), or adds if the clock says so.
    WeightGradient { gradient: Slice },
}

/// What happens to a product on its way to memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue {
    bias: Option<Slice>,
    activation: Activation,
    accumulate: bool,
    moments: bool,
}

/// A layer that only picks, copies or adds to a convolution's output, and can share its launch.
#[derive(Clone, Copy, Debug)]
pub enum Then {
    /// A 2x2 max pool of even sides. Unless `keep`, the convolution's own output may go unwritten.
    Pool { to: Tensor, keep: bool },
    /// The convolution's own output may go unwritten.
    Upsample { to: Tensor, stride: usize },
    /// A shortcut from a tensor of the same shape. The convolution's own output may go unwritten.
    Add { from: Tensor, to: Tensor },
}

impl Then {
    /// As a launch of its own.
    pub fn plan(self, plan: &mut Plan, from: Tensor) {
        match self {
            Self::Pool { to, .. } => {
                pool::forward(plan, MaxPool { size: 2, stride: 2, padding: 0 }, from, to, false);
            }
            Self::Upsample { to, stride } => {
                Resample::Upsample { stride, scale: 1.0 }.forward(plan, from, to);
            }
            Self::Add { from: other, to } => shortcut::forward(plan, from, other, to),
        }
    }
}

pub type Planner = fn(&mut Plan, &Conv, &Tiling) -> Option<Moments>;

/// In the order that `auto` tries them.
pub static VARIANTS: &[Variant<Problem, Planner>] = &[
    depthwise::VARIANT,
    wgmma::grouped::VARIANT,
    grouped::VARIANT,
    neuron::VARIANT,
    wgmma::chain::VARIANT,
    wgmma::VARIANT,
    mma::VARIANT,
    simd::CACHED_WINOGRAD,
    simd::WINOGRAD,
    simd::DIRECT,
    tiled::WINOGRAD,
    tiled::DIRECT,
    naive::VARIANT,
];

/// Whether `precision = "auto"` may be bf16 with the convolution variant that `kernels` names.
pub(super) fn suits_bf16(kernels: &Kernels) -> bool {
    kernels.layers.conv.as_deref().is_none_or(|name| name.starts_with("tensor"))
}

/// Whether an inference with these convolutions is [`Problem::light`], where that matters.
pub fn is_light(target: &Target, shapes: impl Iterator<Item = ConvShape>) -> bool {
    /// An H200 does about this much in the time of a launch.
    const MEAN_FLOPS: i64 = 600_000_000;
    (wgmma::chain::VARIANT.runs_on)(target).is_ok()
        && shapes.map(|shape| shape.flops() as i64 - MEAN_FLOPS).sum::<i64>() < 0
}

/// Lets `launch` write a weight gradient in `parts` parts: one straight into `gradient`, or more
/// into scratch memory that is then added up.
fn in_parts(plan: &mut Plan, parts: usize, gradient: Slice, launch: impl FnOnce(&mut Plan, Slice)) {
    if parts == 1 {
        return launch(plan, gradient);
    }
    let partials = Partials::new(plan, parts, gradient.len);
    plan.adding(false, |plan| launch(plan, partials.values));
    sum_parts(plan, partials, gradient);
}

impl Conv {
    fn is_forward(&self) -> bool {
        matches!(self.pass, Pass::Forward { .. })
    }

    /// A forward pass or an input gradient, as the tensors that it reads and writes.
    fn product(&self) -> (Tensor, Tensor, Epilogue) {
        match self.pass {
            Pass::Forward { bias, activation, moments } => {
                (self.x, self.y, Epilogue { bias, activation, moments, accumulate: false })
            }
            Pass::InputGradient { accumulate, .. } => {
                (self.y, self.x, Epilogue { accumulate, ..Epilogue::default() })
            }
            Pass::WeightGradient { .. } => unreachable!("a weight gradient is no such product"),
        }
    }

    fn problem(&self) -> Problem {
        let direction = match self.pass {
            Pass::Forward { .. } => Direction::Forward,
            Pass::InputGradient { .. } => Direction::InputGradient,
            Pass::WeightGradient { .. } => Direction::WeightGradient,
        };
        Problem { direction, shape: self.shape, light: false }
    }

    /// Adds the launches of the variant that the settings call for.
    pub fn plan(&self, plan: &mut Plan) -> Result<Option<Moments>> {
        let (variant, tiling) = self.choose(plan, false)?;
        Ok((variant.plan)(plan, self, &tiling))
    }

    /// [`Self::plan`] for the forward pass of an inference, and perhaps the layer after it.
    pub fn infer(&self, plan: &mut Plan, then: Option<Then>, light: bool) -> Result<()> {
        let (variant, tiling) = self.choose(plan, light)?;
        match then {
            _ if variant.name == wgmma::chain::VARIANT.name => wgmma::chain::link(plan, self, then),
            Some(Then::Pool { .. } | Then::Upsample { .. })
                if variant.name == wgmma::VARIANT.name =>
            {
                wgmma::plan_then(plan, self, &tiling, then);
            }
            _ => {
                (variant.plan)(plan, self, &tiling);
                then.into_iter().for_each(|then| then.plan(plan, self.y));
            }
        }
        Ok(())
    }

    fn choose(&self, plan: &mut Plan, light: bool) -> Result<(&Variant<Problem, Planner>, Tiling)> {
        let problem = Problem { light, ..self.problem() };
        plan.choose("conv", VARIANTS, plan.names("conv"), &problem, (problem, self.pass))
    }
}
