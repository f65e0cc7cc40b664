//! Convolutions that are bound by memory, and so do the batch norm around them while they load.
//!
//! The forward pass may take the previous layer's `z` and normalise it, so that layer's output is
//! never stored. One backward pass takes δ through the layer's own batch norm, gives both
//! gradients, and adds up the previous layer's backward sums. A chain of such layers passes over
//! each tensor six times, rather than thirteen.

use std::fmt::Display;

use anyhow::Result;

use super::{ConvShape, Direction, depthwise, thin};
use crate::args;
use crate::config::{Activation, LayerKernels};
use crate::opencl::Source;
use crate::ops::batchnorm::{self, Moments, Sums};
use crate::ops::{Arg, Plan, Slice, Target, Tensor, Tiling, Variant};

/// A batch norm whose statistics are known, and the activation after it.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub statistics: Slice,
    pub activation: Activation,
}

#[derive(Clone, Copy, Debug)]
pub struct Fused {
    pub shape: ConvShape,
    pub x: Tensor,
    /// What is still to be applied to `x`. Its activation of zero is zero, as padding needs.
    pub x_norm: Option<Norm>,
    pub weights: Slice,
    pub z: Tensor,
}

/// What a backward pass reads and writes besides.
#[derive(Clone, Copy, Debug)]
pub struct Deltas {
    /// The δ of `norm`'s output.
    pub dy: Tensor,
    pub norm: Norm,
    /// As [`batchnorm::BatchNorm::coefficients`] gives them.
    pub coefficients: Slice,
    /// With [`Fused::x_norm`], the δ before its activation, which is never added to.
    pub dx: Tensor,
    pub accumulate: bool,
    /// As for [`super::Pass::WeightGradient`].
    pub gradient: Slice,
}

/// What a choice of kernel depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub shape: ConvShape,
    /// The activation of [`Fused::x_norm`].
    pub before: Option<Activation>,
    /// In a backward pass, that of [`Deltas::norm`].
    pub after: Option<Activation>,
}

impl Display for Problem {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "fused {} {}", self.after.map_or("forward", |_| "backward"), self.shape)?;
        let mut sides = [("from", self.before), ("into", self.after)].into_iter();
        sides.try_for_each(|(side, it)| it.map_or(Ok(()), |it| write!(f, " {side} {}", it.name())))
    }
}

pub struct Planner {
    pub(super) forward: fn(&mut Plan, &Fused, &Tiling) -> Moments,
    pub(super) backward: fn(&mut Plan, &Fused, &Deltas, &Tiling) -> Option<Sums>,
}

/// Each stands in for the plain convolutions of its family. No two take the same shape.
pub static VARIANTS: &[Variant<Problem, Planner>] = &[depthwise::FUSED, thin::VARIANT];

impl Fused {
    /// Whether a layer's settings call for a variant that can do this shape.
    pub fn suits(target: &Target, layer: &LayerKernels, shape: ConvShape) -> bool {
        let plain = super::Problem { direction: Direction::Forward, shape, light: false };
        let most = Some(Activation::Leaky);
        let problem = Problem { shape, before: most, after: most };
        let suits = |variant: &Variant<_, _>| {
            variant.is_usable(target, &problem)
                && (variant.preferred)(target, &problem)
                && (target.pick("conv", super::VARIANTS, target.names("conv", layer), &plain))
                    .is_ok_and(|(plain, _)| plain.family() == variant.family())
        };
        batchnorm::may_fuse(target, layer) && VARIANTS.iter().any(suits)
    }

    fn choose(&self, plan: &mut Plan, after: Option<Activation>) -> Result<(&Planner, Tiling)> {
        let before = self.x_norm.map(|norm| norm.activation);
        let problem = Problem { shape: self.shape, before, after };
        let (variant, tiling) = plan.choose("conv", VARIANTS, [None, None], &problem, problem)?;
        Ok((&variant.plan, tiling))
    }

    /// Writes `z`.
    pub fn forward(&self, plan: &mut Plan) -> Result<Moments> {
        let (planner, tiling) = self.choose(plan, None)?;
        Ok((planner.forward)(plan, self, &tiling))
    }

    /// Writes both gradients, and gives the backward sums of [`Self::x_norm`].
    pub fn backward(&self, plan: &mut Plan, deltas: &Deltas) -> Result<Option<Sums>> {
        let (planner, tiling) = self.choose(plan, Some(deltas.norm.activation))?;
        Ok((planner.backward)(plan, self, deltas, &tiling))
    }

    /// `source` with the defines of `fused.cl`.
    pub(super) fn define(&self, source: Source, activation: Activation) -> Source {
        let before = self.x_norm.map(|norm| norm.activation);
        (source.activation(activation).flag("X_NORM", before.is_some()))
            .define("X_ACTIVATION", before.unwrap_or_default().prefix())
    }

    /// Stands in for an argument that a kernel does not use.
    pub(super) fn unused(&self) -> Slice {
        self.weights.part(0, 0)
    }

    /// The arguments that every kernel starts with.
    pub(super) fn args(&self) -> Vec<Arg> {
        args![self.x, self.x_norm.map_or(self.unused(), |norm| norm.statistics), self.weights]
    }

    /// Those of a backward kernel but its last, and the sums that it writes in `parts` parts.
    pub(super) fn backward_args(
        &self,
        plan: &mut Plan,
        &Deltas { dy, norm, coefficients, dx, accumulate, .. }: &Deltas,
        partials: Slice,
        parts: usize,
    ) -> (Vec<Arg>, Option<Sums>) {
        let sums = self.x_norm.map(|_| Sums::new(plan, parts, 2 * self.x.padded));
        let x_sums = sums.map_or(self.unused(), |sums| sums.values);
        let rest =
            args![self.z, dy, norm.statistics, coefficients, dx, accumulate, partials, x_sums];
        ([self.args(), rest].concat(), sums)
    }
}
