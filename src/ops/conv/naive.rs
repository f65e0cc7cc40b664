//! The definition of convolution.

use super::{Conv, Pass, Planner, Problem};
use crate::config::Activation;
use crate::ops::batchnorm::Moments;
use crate::ops::{Arg, Plan, Tiling, Variant};
use crate::{args, kernel};

pub const VARIANT: Variant<Problem, Planner> = Variant {
    name: "naive",
    runs_on: |_| Ok(()),
    tilings: |_, _| vec![Tiling::default()],
    preferred: |_, _| true,
    plan,
};

fn plan(plan: &mut Plan, conv: &Conv, _: &Tiling) -> Option<Moments> {
    let Conv { shape, x, y, weights, pass } = *conv;
    let source = kernel!("conv/geometry.cl", "conv/naive.cl").activation(Activation::Linear);
    let (source, kernel, items, args) = match pass {
        Pass::Forward { bias, activation, .. } => {
            let args = args![x, weights, bias.unwrap_or(weights), bias.is_some(), y, shape];
            (source.activation(activation), "conv_naive_forward", y.pixels() * y.padded, args)
        }
        Pass::InputGradient { accumulate, .. } => {
            let args = args![y, weights, x, accumulate, shape];
            (source, "conv_naive_input_gradient", x.pixels() * x.padded, args)
        }
        Pass::WeightGradient { gradient } => {
            let args = args![x, y, gradient, shape, Arg::Clock];
            (source, "conv_naive_weight_gradient", gradient.len, args)
        }
    };
    plan.launch(&source, kernel, plan.items(items), args).flops = shape.flops();
    None
}
