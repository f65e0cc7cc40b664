//! The variants that spread a channel over many work-items. They differ in where the forward
//! pass gets its [`Moments`], and share the rest.

use super::walk::{self, Walk, tilings};
use super::{BatchNorm, Moments, Planner, Problem, Saved, Sums, Upstream};
use crate::config::Activation;
use crate::opencl::Source;
use crate::ops::walk::divisor;
use crate::ops::{Arg, Partials, Plan, Slice, Tensor, Tiling, Variant, activation, sum_parts};
use crate::{args, kernel};

pub const FUSED: Variant<Problem, Planner> = Variant {
    name: "fused",
    tilings: |target, problem| if problem.moments { tilings(target, problem) } else { vec![] },
    plan: |plan, norm, moments, y, tiling| {
        let moments = moments.expect("only problems with moments have tilings");
        norm.apply(plan, moments, y, [tiling, tiling], true)
    },
    ..WELFORD
};

pub const WELFORD: Variant<Problem, Planner> = Variant {
    name: "welford",
    runs_on: |_| Ok(()),
    tilings,
    preferred: |_, _| true,
    plan: |plan, norm, _, y, tiling| {
        let moments = moments(plan, norm.z, Some(tiling));
        norm.apply(plan, moments, y, [tiling, tiling], false)
    },
};

pub const FAST: Variant<Problem, Planner> = Variant { name: "fast", plan: fast, ..WELFORD };

fn sums() -> Source {
    kernel!("batchnorm/formulas.cl", "batchnorm/walk.cl", "batchnorm/sums.cl")
}

fn fast(
    plan: &mut Plan,
    norm: &BatchNorm,
    _: Option<Moments>,
    y: Tensor,
    tiling: &Tiling,
) -> Saved {
    let (z, summing) = (norm.z, walk::configured(plan, norm.z, tiling));
    if let Some(record) = plan.chosen.last_mut() {
        record.choice.tiling = summing.clone();
    }
    let walk = Walk::new(plan, z, Some(&summing));
    let Partials { values: mut partials, mut parts } = walk.partials(plan, 2);
    walk.reversed(true).launch(plan, sums(), "fast_mean", args![z, partials]);
    if parts > 1 && !walk.can_merge(parts) {
        let total = plan.floats(2 * z.padded);
        walk.merging(parts).launch(plan, sums(), "fast_mean_merge", args![partials, parts, total]);
        (partials, parts) = (total, 1);
    }
    let moments = walk.partials(plan, 3);
    walk.launch(plan, sums(), "fast_variance", args![z, partials, parts, moments.values]);
    norm.apply(plan, moments, y, [&summing, tiling], true)
}

/// The backward pass of a bias and an activation, whose `z` is as for [`activation::backward`].
/// Gives the δ of `z`, and sums it into `gradient`: overwritten, or added to if the clock says so.
///
/// [`activation::backward`]: crate::ops::activation::backward
pub fn bias_gradient(
    plan: &mut Plan,
    activation: Activation,
    z: Tensor,
    dy: Tensor,
    gradient: Slice,
) -> Tensor {
    let linear = activation == Activation::Linear;
    let (z, dz) = if linear { (dy, dy) } else { (z, plan.tensor(dy.batch, dy.shape())) };
    let walk = Walk::new(plan, dy, None);
    let partials = walk.partials(plan, 1);
    let source = kernel!("batchnorm/formulas.cl", "batchnorm/walk.cl", "batchnorm/bias.cl");
    let source = source.activation(activation).flag("LINEAR", linear);
    let traffic = plan.bytes_of(dy) * if linear { 1 } else { 3 };
    walk.launch(plan, source, "bias_sums", args![z, dy, dz, partials.values]).bytes = traffic;
    sum_parts(plan, partials, gradient.part(0, dy.padded));
    dz
}

/// The moments of `z`, as `welford` finds them.
pub fn moments(plan: &mut Plan, z: Tensor, tiling: Option<&Tiling>) -> Moments {
    let walk = Walk::new(plan, z, tiling).reversed(true);
    let moments = walk.partials(plan, 3);
    walk.launch(plan, sums(), "welford_moments", args![z, moments.values]);
    moments
}

fn passes(activation: Activation, pool: bool) -> Source {
    kernel!("batchnorm/formulas.cl", "batchnorm/walk.cl", "batchnorm/passes.cl")
        .activation(activation)
        .flag("POOL", pool)
        .flag("ADDS", false)
        .define("AFTER", Activation::Linear.prefix())
        .flag("LIFTS_ZERO", !activation.keeps_zero())
        .flag("RISING", activation.is_monotonic())
}

impl Upstream {
    pub fn sums(&self, plan: &mut Plan, dy: Tensor, tiling: Option<&Tiling>) -> Sums {
        let (source, tensors) = (passes(self.activation, false), args![self.z, dy]);
        backward_sums(plan, source, Walk::new(plan, dy, tiling), tensors, self.statistics)
    }
}

fn backward_sums(
    plan: &mut Plan,
    source: Source,
    walk: Walk,
    tensors: Vec<Arg>,
    statistics: Slice,
) -> Sums {
    let sums = walk.partials(plan, 2);
    let args = [tensors, args![statistics, sums.values]].concat();
    walk.reversed(true).launch(plan, source, "fast_mean_variance_delta", args);
    sums
}

impl BatchNorm {
    fn passes(&self) -> Source {
        passes(self.activation, self.pool)
    }

    /// The program of the passes that do the shortcut too, if there is one.
    fn adding_passes(&self) -> Source {
        let after = self.shortcut.map_or(Activation::Linear, |(_, after)| after);
        self.passes().flag("ADDS", self.shortcut.is_some()).define("AFTER", after.prefix())
    }

    /// Takes `dy`, the δ of the shortcut's output `y`, through its activation into `terms`. Gives
    /// the backward sums of `terms`, unless the variant finds its own.
    pub fn shortcut_backward(
        &self,
        plan: &mut Plan,
        saved: &Saved,
        [y, dy, terms]: [Tensor; 3],
    ) -> Option<Sums> {
        let (_, after) = self.shortcut.expect("the forward pass added a shortcut");
        if saved.winners.is_none() {
            activation::backward(plan, after, y, dy, terms);
            return None;
        }
        let (walk, tensors) =
            (Walk::new(plan, dy, Some(&saved.tilings[0])), args![self.z, dy, y, terms]);
        Some(backward_sums(plan, self.adding_passes(), walk, tensors, saved.statistics))
    }

    /// Finishes `moments` in a launch of its own, into [`Saved::statistics`] and the rolling sums.
    /// Like [`Self::coefficients`], it uses only the shape of `z`.
    pub fn statistics(&self, plan: &mut Plan, Moments { values, parts }: Moments) -> Slice {
        let statistics = plan.floats(4 * self.z.padded);
        let walk = Walk::new(plan, self.z, None);
        let args = [args![values, parts], self.forward_arrays(statistics)].concat();
        walk.merging(parts).launch(plan, sums(), "batchnorm_statistics", args);
        statistics
    }

    /// The pass that writes `y`. `tilings` are for sums and for passes that write.
    fn apply(
        &self,
        plan: &mut Plan,
        moments: Moments,
        y: Tensor,
        tilings: [&Tiling; 2],
        reversed: bool,
    ) -> Saved {
        let (z, walk) = (self.z, Walk::new(plan, y, Some(tilings[1])).reversed(reversed));
        let (statistics, partials, parts) = if walk.can_merge(moments.parts) {
            (plan.floats(4 * z.padded), moments.values, moments.parts)
        } else {
            let statistics = self.statistics(plan, moments);
            (statistics, statistics, 0)
        };
        let winners = if self.pool { plan.tensor(y.batch, y.shape()) } else { z };
        let other = self.shortcut.map_or(winners, |(addend, _)| addend);
        let args = args![z, divisor(y.width), y, other, partials, parts];
        let args = [args, self.forward_arrays(statistics)].concat();
        let traffic = plan.bytes_of(z) + plan.bytes_of(y) * (1 + u64::from(other != z));
        walk.launch(plan, self.adding_passes(), "batchnorm_forward", args).bytes = traffic;
        Saved { statistics, winners: Some(winners), tilings: tilings.map(Tiling::clone) }
    }

    /// Finishes the backward sums in a launch of its own, into the δ of the scales and biases and
    /// the coefficients that it returns, `f32` as `[2][padded channels]`.
    pub fn coefficients(
        &self,
        plan: &mut Plan,
        statistics: Slice,
        Sums { values, parts }: Sums,
    ) -> Slice {
        let coefficients = plan.floats(2 * self.z.padded);
        let args = [args![values, parts], self.backward_arrays(statistics, coefficients)].concat();
        Walk::new(plan, self.z, None).merging(parts).launch(
            plan,
            sums(),
            "batchnorm_coefficients",
            args,
        );
        coefficients
    }

    /// The rest of a backward pass whose `sums` are known.
    pub fn write_delta(
        &self,
        plan: &mut Plan,
        statistics: Slice,
        mut sums: Sums,
        dy: Tensor,
        tiling: Option<&Tiling>,
    ) {
        let (z, walk) = (self.z, Walk::new(plan, dy, tiling));
        let coefficients = if walk.can_merge(sums.parts) {
            plan.floats(2 * z.padded)
        } else {
            sums = Sums { values: self.coefficients(plan, statistics, sums), parts: 0 };
            sums.values
        };
        let args = args![z, divisor(dy.width), dy, sums.values, sums.parts];
        let args = [args, self.backward_arrays(statistics, coefficients)].concat();
        let traffic = 2 * plan.bytes_of(z) + plan.bytes_of(dy);
        walk.launch(plan, self.passes(), "batchnorm_backward", args).bytes = traffic;
    }
}
