//! Batch norm in training, fused with the activation and a 2x2 max pool that follow it.
//!
//! `kernels/batchnorm/formulas.cl` defines the statistics and coefficients.

mod parallel;
mod serial;
mod walk;

use std::fmt::Display;

use anyhow::Result;
pub use parallel::{bias_gradient, moments};

use super::{Arg, Partials, Plan, Slice, Target, Tensor, Tiling, Variant};
use crate::args;
use crate::config::{Activation, LayerKernels};

/// Statistics of disjoint parts of a tensor's pixels, from a convolution's epilogue.
///
/// A part is `[3][padded channels]`: the count, the mean, and the sum of squared deviations from
/// that mean. A part with a count of zero has zeros throughout, and is not the first.
pub type Moments = Partials;

/// The backward sums of `formulas.cl`. A part is `[2][padded channels]`.
pub type Sums = Partials;

/// One batch-norm layer. Each slice holds an `f32` per padded channel, and is aligned to 8.
#[derive(Clone, Copy, Debug)]
pub struct BatchNorm {
    /// The convolution's output, which is dense. `backward` overwrites it with its δ.
    pub z: Tensor,
    pub scales: Slice,
    pub biases: Slice,
    /// These four lie in the gradient arena: overwritten, or added to if the clock says so.
    pub scale_gradient: Slice,
    pub bias_gradient: Slice,
    pub mean_sum: Slice,
    pub variance_sum: Slice,
    /// Which of the clock's rolling weights applies.
    pub fresh: bool,
    pub activation: Activation,
    /// Whether `y` is also max-pooled, 2x2 with stride 2. Then `z` has an even height and width.
    pub pool: bool,
    /// Never with `pool`: what is then added to `y`, and the sum's activation, which keeps zero.
    pub shortcut: Option<(Tensor, Activation)>,
}

/// What the forward pass leaves for the backward pass.
#[derive(Clone, Debug)]
pub struct Saved {
    /// `f32` as `[4][padded channels]`: mean, gain, bias and 1 / deviation.
    pub statistics: Slice,
    /// The `z` behind each value of `y`, which `serial` does not keep.
    winners: Option<Tensor>,
    /// For the backward sums, and for the pass that writes δ.
    tilings: [Tiling; 2],
}

/// What the kernel that writes a batch norm's whole δ needs to take its backward sums as well.
#[derive(Clone, Copy, Debug)]
pub struct Upstream {
    /// The `z` behind each value of `y`.
    pub z: Tensor,
    /// As in [`Saved`].
    pub statistics: Slice,
    pub activation: Activation,
}

/// What a choice of kernel depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub pixels: usize,
    pub channels: usize,
    /// Whether the convolution gives [`Moments`].
    pub moments: bool,
}

impl Display for Problem {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let moments = if self.moments { " with the convolution's sums" } else { "" };
        write!(f, "{} channels of {} values{moments}", self.channels, self.pixels)
    }
}

/// Adds the forward pass that writes the tensor given.
pub type Planner = fn(&mut Plan, &BatchNorm, Option<Moments>, Tensor, &Tiling) -> Saved;

/// In the order that `auto` tries them.
pub static VARIANTS: &[Variant<Problem, Planner>] =
    &[parallel::FUSED, parallel::WELFORD, parallel::FAST, serial::VARIANT];

fn problem(z: Tensor, moments: bool) -> Problem {
    Problem { pixels: z.pixels(), channels: z.channels, moments }
}

/// Whether the variant for `z` would use [`Moments`] from the convolution.
pub fn wants_moments(plan: &Plan, z: Tensor) -> bool {
    let picked =
        plan.target.pick("batchnorm", VARIANTS, plan.names("batchnorm"), &problem(z, true));
    picked.is_ok_and(|(variant, _)| variant.name == parallel::FUSED.name)
}

/// Whether a layer's settings allow a convolution to do batch norm's work.
pub fn may_fuse(target: &Target, layer: &LayerKernels) -> bool {
    let name = target.names("batchnorm", layer).into_iter().flatten().next();
    name.is_none_or(|name| name == parallel::FUSED.name)
}

impl BatchNorm {
    /// `y = pool(activation(normalised z))`, or with the shortcut. Later layers may overwrite `y`.
    pub fn forward(&self, plan: &mut Plan, moments: Option<Moments>, y: Tensor) -> Result<Saved> {
        let (names, problem) = (plan.names("batchnorm"), problem(self.z, moments.is_some()));
        let (variant, tiling) =
            plan.choose("batchnorm", VARIANTS, names, &problem, (*self, problem.moments))?;
        Ok((variant.plan)(plan, self, moments, y, &tiling))
    }

    pub fn upstream(&self, &Saved { statistics, winners, .. }: &Saved) -> Option<Upstream> {
        Some(Upstream { z: winners?, statistics, activation: self.activation })
    }

    /// `sums` are there if the writer of `dy` took them.
    pub fn backward(&self, plan: &mut Plan, saved: &Saved, dy: Tensor, sums: Option<Sums>) {
        let Some(upstream) = self.upstream(saved) else {
            return serial::backward(plan, self, saved.statistics, dy);
        };
        let sums = sums.unwrap_or_else(|| upstream.sums(plan, dy, Some(&saved.tilings[0])));
        self.write_delta(plan, saved.statistics, sums, dy, Some(&saved.tilings[1]));
    }

    /// The `FORWARD_ARRAYS` of `formulas.cl`.
    pub(super) fn forward_arrays(&self, statistics: Slice) -> Vec<Arg> {
        let Self { scales, biases, mean_sum, variance_sum, fresh, .. } = *self;
        let count = self.z.pixels() as f32;
        args![scales, biases, mean_sum, variance_sum, statistics, fresh, count, Arg::Clock]
    }

    /// The `BACKWARD_ARRAYS` of `formulas.cl`.
    pub(super) fn backward_arrays(&self, statistics: Slice, coefficients: Slice) -> Vec<Arg> {
        let count = self.z.pixels() as f32;
        args![statistics, self.scale_gradient, self.bias_gradient, coefficients, count, Arg::Clock]
    }
}
