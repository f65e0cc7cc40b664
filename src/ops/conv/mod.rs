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
use super::resample::Resample;
use super::{Plan, Slice, Tensor, Tiling, Variant, pool, sum_parts};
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

/// A layer that only picks or copies a convolution's output, which can be written that way at once.
#[derive(Clone, Copy, Debug)]
pub enum Then {
    /// A 2x2 max pool of even sides. Unless `keep`, the convolution's own output may go unwritten.
    Pool { to: Tensor, keep: bool },
    /// The convolution's own output may go unwritten.
    Upsample { to: Tensor, stride: usize },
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
        }
    }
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
        let (variant, tiling) = self.choose(plan)?;
        Ok((variant.plan)(plan, self, &tiling))
    }

    /// [`Self::plan`] for a forward pass with a bias, and the layer after it.
    pub fn plan_then(&self, plan: &mut Plan, then: Then) -> Result<()> {
        let (variant, tiling) = self.choose(plan)?;
        if variant.name == wgmma::VARIANT.name {
            wgmma::plan_then(plan, self, &tiling, Some(then));
        } else {
            (variant.plan)(plan, self, &tiling);
            then.plan(plan, self.y);
        }
        Ok(())
    }

    fn choose(&self, plan: &mut Plan) -> Result<(&'static Variant<Problem, Planner>, Tiling)> {
        let (layer, section) =
            (plan.layer_kernels.conv.clone(), plan.target.kernels.layers.conv.clone());
        plan.choose(
            "conv",
            VARIANTS,
            (layer.as_deref(), section.as_deref()),
            &self.problem(),
            *self,
        )
    }
}
