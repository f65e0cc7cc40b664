//! Convolution in its three passes, and the table of its variants.

mod depthwise;
pub mod fused;
pub(super) mod gather;
mod grouped;
pub(super) mod mma;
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

use super::batchnorm::{Moments, Upstream};
use super::{Plan, Slice, Tensor, Tiling, Variant, sum_parts};
use crate::config::{Activation, Kernels};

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

pub type Planner = fn(&mut Plan, &Conv, &Tiling) -> Option<Moments>;

/// In the order that `auto` tries them.
pub static VARIANTS: &[Variant<Problem, Planner>] = &[
    depthwise::VARIANT,
    grouped::VARIANT,
    neuron::VARIANT,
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

impl Conv {
    pub fn problem(&self) -> Problem {
        let direction = match self.pass {
            Pass::Forward { .. } => Direction::Forward,
            Pass::InputGradient { .. } => Direction::InputGradient,
            Pass::WeightGradient { .. } => Direction::WeightGradient,
        };
        Problem { direction, shape: self.shape }
    }

    /// Adds the launches of the variant that the settings call for.
    pub fn plan(&self, plan: &mut Plan) -> Result<Option<Moments>> {
        let (layer, section) =
            (plan.layer_kernels.conv.clone(), plan.target.kernels.layers.conv.clone());
        let names = (layer.as_deref(), section.as_deref());
        let (variant, tiling) = plan.choose("conv", VARIANTS, names, &self.problem())?;
        Ok((variant.plan)(plan, self, &tiling))
    }
}
