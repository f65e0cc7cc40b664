//! A connected layer, with a work-group for each neuron.

use super::{Conv, Direction, Pass, Planner, Problem};
use crate::config::Activation;
use crate::opencl::Grid;
use crate::ops::batchnorm::Moments;
use crate::ops::{Arg, Plan, Target, Tiling, Variant};
use crate::{args, kernel};

pub const VARIANT: Variant<Problem, Planner> = Variant {
    name: "neuron",
    runs_on: |_| Ok(()),
    tilings,
    // With few images the weights are read once, and a matrix kernel's tiles would be mostly empty.
    preferred: |_, problem| {
        problem.direction == Direction::Forward && problem.shape.batch <= IMAGES
    },
    plan,
};

/// The images that one group takes, as in the kernel.
const IMAGES: usize = 8;

fn tilings(target: &Target, Problem { shape, .. }: &Problem) -> Vec<Tiling> {
    let sides = [shape.input.width, shape.input.height, shape.size, shape.groups];
    let is_connected = sides == [1; 4] && shape.padding == 0 && shape.padded_channels >= 8;
    let items = if shape.padded_channels < 2048 { 32 } else { 128 };
    let tiling = [("GROUP_SIZE", target.team_size().min(items))].into();
    is_connected.then_some(tiling).into_iter().collect()
}

fn plan(plan: &mut Plan, conv: &Conv, tiling: &Tiling) -> Option<Moments> {
    let Conv { shape, x, y, weights, pass } = *conv;
    let source = kernel!("conv/geometry.cl", "conv/neuron.cl").tiling(tiling);
    let mut source = source.activation(Activation::Linear);
    let (kernel, grid, args) = match pass {
        Pass::Forward { bias, activation, .. } => {
            source = source.activation(activation);
            let groups = [y.padded, shape.batch.div_ceil(IMAGES), 1];
            let args = args![x, weights, bias.unwrap_or(weights), bias.is_some(), y, shape];
            ("conv_neuron_forward", Grid { groups, items: [tiling["GROUP_SIZE"], 1, 1] }, args)
        }
        Pass::InputGradient { accumulate, .. } => {
            let args = args![y, weights, x, accumulate, shape];
            ("conv_neuron_input_gradient", plan.items(shape.batch * x.padded / 8), args)
        }
        Pass::WeightGradient { gradient } => {
            let args = args![x, y, gradient, shape, Arg::Clock];
            ("conv_neuron_weight_gradient", plan.items(gradient.len / 8), args)
        }
    };
    plan.launch(&source, kernel, grid, args).flops = shape.flops();
    None
}
