//! The first layer: a 3x3 convolution of the image, fused with everything up to a 2x2 pool.
//!
//! Its output `z` is the largest tensor of most networks, and costs less to compute than to read.
//! So it is never stored. Batch norm's statistics come from the image alone, and the backward pass
//! recomputes `z`; `kernels/stem/finish.cl` has the algebra.

mod lanes;
mod tensor;
#[cfg(test)]
mod tests;

use std::fmt::Display;

use anyhow::Result;

use super::batchnorm::{self, BatchNorm};
use super::conv::ConvShape;
use super::walk::divisor;
use super::{Arg, Partials, Plan, Slice, Target, Tensor, Tiling, Variant};
use crate::config::Activation;
use crate::opencl::{Grid, Source};
use crate::{args, fields};

/// Mirrors `kernels/stem/cells.cl`. Sums lie as `[rows][parts][RECORD]`.
const RECORD: usize = 40;

/// What a choice of kernel depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub shape: ConvShape,
    pub pool: bool,
    /// Whether there is batch norm and a backward pass, rather than a bias.
    pub training: bool,
}

impl Problem {
    /// Whether the settings call for a variant that can do this layer.
    pub fn is_wanted(&self, plan: &Plan) -> bool {
        let (target, conv) = (&plan.target, plan.names("conv").into_iter().flatten().next());
        let wanted = |variant: &Variant<_, _>| {
            conv.as_ref().map_or((variant.preferred)(target, self), |name| name == variant.family())
                && variant.is_usable(target, self)
        };
        (!self.training || batchnorm::may_fuse(target, &plan.layer_kernels))
            && VARIANTS.iter().any(wanted)
    }
}

impl Display for Problem {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let ConvShape { batch, input, filters, stride, .. } = self.shape;
        let norm = if self.training { " with batch norm" } else { "" };
        let pool = if self.pool { ", pool" } else { "" };
        write!(f, "first layer {batch}x{input} to {filters}, 3x3/{stride}{norm}{pool}")
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Stem {
    pub shape: ConvShape,
    /// The images.
    pub x: Tensor,
    pub weights: Slice,
    pub activation: Activation,
    pub pool: bool,
    /// Added to the convolution's output, unless there is a `norm`.
    pub biases: Slice,
    /// In training, and only then. Its `z` just gives the shape.
    pub norm: Option<BatchNorm>,
}

/// What a forward pass in training leaves for the backward pass.
#[derive(Clone, Copy, Debug)]
pub struct Saved {
    statistics: Slice,
    /// Σ z p for each padded filter, and then Σ p, where p is a patch.
    projections: Partials,
}

#[derive(Debug)]
pub struct Planner {
    /// Writes the tensor given, with the statistics of an earlier pass if there are any.
    forward: fn(&mut Plan, &Planned, Tensor) -> Option<Saved>,
    /// The program that has `stem_backward` and `finish.cl`, and the launch size of the first.
    backward: fn(&Plan, &Stem, &Tiling) -> (Source, Grid),
}

/// In the order that `auto` tries them. They answer to `conv`, by the name of their family.
pub static VARIANTS: &[Variant<Problem, Planner>] = &[tensor::VARIANT, lanes::SIMD, lanes::TILED];

/// A first layer whose forward pass is planned.
#[derive(Debug)]
pub struct Planned {
    pub stem: Stem,
    planner: &'static Planner,
    tiling: Tiling,
    saved: Option<Saved>,
}

impl Stem {
    pub fn problem(&self) -> Problem {
        Problem { shape: self.shape, pool: self.pool, training: self.norm.is_some() }
    }

    /// `y = pool(activation(z))`, where `z` is `x * weights`, normalised or with its bias.
    pub fn forward(self, plan: &mut Plan, y: Tensor) -> Result<Planned> {
        let (names, problem) = (plan.names("conv"), self.problem());
        let (variant, tiling) = plan.choose("conv", VARIANTS, names, &problem, self)?;
        let first = Planned { stem: self, planner: &variant.plan, tiling, saved: None };
        Ok(Planned { saved: (variant.plan.forward)(plan, &first, y), ..first })
    }

    /// The kernels' `Layer`, and the number of tasks.
    fn layer(&self, tiling: &Tiling) -> (Arg, usize) {
        let (Tensor { batch, height, width, .. }, shape) = (self.x, self.shape);
        let tasks = [width.div_ceil(2 * tiling["COLUMNS"]), height.div_ceil(2 * tiling["ROWS"])];
        let sizes = fields![batch, height, width, shape.filters, shape.padded_filters()];
        (fields![sizes, divisor(tasks[0]), divisor(tasks[1])], batch * tasks[0] * tasks[1])
    }

    /// Adds the defines of the files that all variants share.
    fn specialise(&self, target: &Target, source: Source, tiling: &Tiling) -> Source {
        (source.tiling(tiling).activation(self.activation))
            .define("WIDTH", 1)
            .define("STRIDE", self.shape.stride)
            .define("FINISH_ITEMS", target.team_size())
            .flag("POOL", self.pool)
            .flag("TRAINING", self.problem().training)
            .flag("MONOTONIC", self.activation.is_monotonic())
    }
}

impl Planned {
    /// The output of a layer with no pool once more, in a new tensor.
    pub fn recompute(&self, plan: &mut Plan) -> Tensor {
        let y = plan.tensor(self.stem.x.batch, self.stem.shape.output());
        (self.planner.forward)(plan, self, y);
        y
    }

    /// Writes the gradients of batch norm, and `gradient` as a convolution's weight gradient does.
    pub fn backward(&self, plan: &mut Plan, dy: Tensor, gradient: Slice) {
        let (Some(norm), Some(Saved { statistics, projections })) = (self.stem.norm, self.saved)
        else {
            unreachable!("inference has no backward pass")
        };
        let (Stem { x, weights, shape, .. }, Partials { values, parts }) = (self.stem, projections);
        let (source, grid) = (self.planner.backward)(plan, &self.stem, &self.tiling);
        let sums = Partials::new(plan, grid.groups[1], dy.padded * RECORD);
        let args = args![x, weights, dy, self.stem.layer(&self.tiling).0, statistics, sums.values];
        plan.launch(&source, "stem_backward", grid, args).flops = shape.flops();
        let args = args![weights, values, parts, sums.values, sums.parts, gradient];
        let coefficients = plan.floats(2 * dy.padded);
        let args = [args, norm.backward_arrays(statistics, coefficients)].concat();
        plan.launch(&source, "stem_finish", Grid::linear(dy.padded, plan.target.team_size()), args);
    }
}

/// About `per_unit` groups on each compute unit, in at most `most` parts.
fn grid(plan: &Plan, most: usize, slabs: usize, items: usize, per_unit: usize) -> Grid {
    let parts = (per_unit * plan.target.info().compute_units / slabs).clamp(1, most);
    Grid { groups: [slabs, parts, 1], items: [items, 1, 1] }
}

/// Whether a layer has the shape that every variant needs: whole cells of 2x2 input pixels.
fn is_stem(Problem { shape, pool, .. }: &Problem) -> bool {
    let whole = (shape.input.width | shape.input.height).is_multiple_of(2);
    (shape.padded_channels, shape.groups) == (4, 1)
        && (shape.size, shape.padding, shape.dilation) == (3, 1, 1)
        && shape.filters <= 64
        && (shape.stride == 1 && whole || shape.stride == 2 && !pool)
}
