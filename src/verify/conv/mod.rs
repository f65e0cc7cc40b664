//! Convolutions, with whatever they do for the layers around them.

pub(super) mod reference;

use anyhow::{Result, ensure};
use reference::Reference;

use super::{Candidate, Case, Expected, Extent, Noise, Rig, activate, notes};
use crate::config::{Activation, Shape};
use crate::ops::batchnorm::{self, Moments, Upstream};
use crate::ops::conv::{self, Conv, ConvShape, Direction, Pass, Problem, Then};
use crate::ops::{Slice, Target, Tensor, padded, padded_input};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ConvCase {
    pub problem: Problem,
    /// A forward pass with this adds a bias, and one without it is asked for moments. An input
    /// gradient with this is asked for the sums of a batch norm before it.
    pub activation: Option<Activation>,
    /// Whether a gradient is added to what is there.
    pub accumulate: bool,
    /// Whether both tensors are views of wider ones.
    pub strided: bool,
    /// The mean of the input.
    pub centre: f32,
    /// Whether an inference is repeated with each layer that it can do as well.
    pub followed: bool,
}

impl ConvCase {
    /// A pass as it runs before batch norm.
    pub fn new(direction: Direction, shape: ConvShape) -> Self {
        let problem = Problem { direction, shape, light: false };
        let [accumulate, strided, followed] = [false; 3];
        Self { problem, activation: None, accumulate, strided, centre: 0.0, followed }
    }

    /// The forward pass of a light inference.
    pub fn inference(shape: ConvShape, activation: Activation) -> Self {
        let problem = Problem { direction: Direction::Forward, shape, light: true };
        Self { problem, activation: Some(activation), ..Self::new(problem.direction, shape) }
    }

    /// A dense convolution that keeps the size at stride 1. Three channels or fewer are an image.
    pub fn shape(input: [usize; 4], filters: usize, size: usize, stride: usize) -> ConvShape {
        let [batch, width, height, channels] = input;
        let padded_channels = if channels <= 3 { padded_input(channels) } else { padded(channels) };
        let input = Shape { width, height, channels };
        let pointwise = ConvShape::pointwise(batch, input, padded_channels, filters);
        ConvShape { size, stride, padding: size / 2, ..pointwise }
    }

    /// The extents of x, the weights and y.
    pub(super) fn extents(&self) -> [Extent; 3] {
        let shape = self.problem.shape;
        let ConvShape { batch, input, padded_channels, filters, groups, .. } = shape;
        let (taps, padded_filters) = (shape.taps(), shape.padded_filters());
        let (rows, channels) = match taps * input.channels / groups {
            _ if groups == 1 => {
                ((filters * taps, padded_filters * taps), (input.channels, padded_channels))
            }
            rows => ((rows, rows), (filters, padded_filters)),
        };
        [
            // An image is never a view.
            Extent::pixels(batch, input, padded_channels, self.strided && padded_channels > 4),
            Extent::matrix(rows, channels),
            Extent::pixels(batch, shape.output(), padded_filters, self.strided),
        ]
    }
}

impl Case for ConvCase {
    fn name(&self) -> String {
        let notes = notes([
            (self.activation.is_some(), self.activation.unwrap_or_default().name()),
            (self.accumulate, "adding"),
            (self.strided, "views"),
            (self.followed, "followed"),
            (self.centre != 0.0, "large mean"),
        ]);
        format!("conv {}{notes}", self.problem)
    }

    fn candidates(&self, target: &Target) -> Vec<Candidate> {
        Candidate::all(conv::VARIANTS, target, &self.problem)
    }

    fn stage(&self, rig: &mut Rig) -> Result<()> {
        let Problem { direction, shape, .. } = self.problem;
        let [inputs, filters, outputs] = self.extents();
        let (x_noise, y_noise) = (Noise { centre: self.centre, ..rig.stored(1) }, rig.stored(3));
        let fan_in = shape.taps() * shape.input.channels / shape.groups;
        let mut weights = Noise { spread: 3.0 / (fan_in as f32).sqrt(), ..rig.stored(2) };
        weights.is_bf16 &= direction != Direction::WeightGradient;
        let mut array = |name, extent, noise: Noise, writer| match direction == writer {
            true => rig.output(name, extent, noise.or_poison(self.accumulate)),
            false => rig.input(name, extent, noise),
        };
        let x = array("x", inputs, x_noise, Direction::InputGradient).tensor();
        let weights = array("weights", filters, weights, Direction::WeightGradient).slice();
        let y = array("y", outputs, y_noise, Direction::Forward).tensor();
        let pass = match direction {
            Direction::Forward => {
                let bias = |_| rig.input("bias", outputs.planes(1), Noise::new(4)).slice();
                let bias = self.activation.map(bias);
                let activation = self.activation.unwrap_or_default();
                Pass::Forward { bias, activation, moments: bias.is_none() }
            }
            Direction::InputGradient => {
                let upstream = self.activation.map(|activation| {
                    let z = rig.input("z", inputs, Noise { seed: 5, ..x_noise }).tensor();
                    let statistics = rig.input("statistics", inputs.planes(4), Noise::new(4));
                    Upstream { z, statistics: statistics.slice(), activation }
                });
                Pass::InputGradient { accumulate: self.accumulate, upstream }
            }
            Direction::WeightGradient => Pass::WeightGradient { gradient: weights },
        };
        rig.clock.accumulate = self.accumulate.into();
        let conv = Conv { shape, x, y, weights, pass };
        if self.problem.light {
            rig.operation(|plan| conv.infer(plan, None, true))?;
            return if self.followed { require_followers(rig, conv) } else { Ok(()) };
        }
        let moments = rig.operation(|plan| {
            let moments = conv.plan(plan)?;
            // A kernel that leaves the sums to batch norm is timed with the pass that this costs.
            if let (None, Pass::InputGradient { upstream: Some(upstream), .. }) = (moments, pass) {
                upstream.sums(plan, x, None);
            }
            Ok(moments)
        })?;
        let Some(moments) = moments else { return Ok(()) };
        if let Pass::InputGradient { upstream: Some(upstream), .. } = pass {
            require_sums(rig, moments.values, upstream, x);
            return Ok(());
        }
        let tolerance = if self.centre == 0.0 { rig.tolerances().1 } else { 1e-3 };
        require_moments(rig, moments, y, tolerance);
        Ok(())
    }

    fn expected(&self, rig: &Rig, effort: usize) -> Vec<Expected> {
        let Problem { direction, shape, .. } = self.problem;
        let arrays @ [x, weights, y] = ["x", "weights", "y"].map(|name| rig[name]);
        let values = arrays.map(|array| move |at| array.noise.at(at));
        let reference = Reference { shape, values: values.each_ref().map(|value| value as _) };
        let (share, (sum, stored)) = (effort as f64 / (shape.flops() / 2) as f64, rig.tolerances());
        vec![match direction {
            Direction::Forward => {
                let bias = self.activation.map(|activation| (activation, rig["bias"]));
                Expected::sampled(y, share, stored, |pixel, filter| {
                    let z = reference.forward(pixel, filter);
                    bias.map_or(z, |(kind, bias)| activate(kind, z + bias.at(0, filter)).0)
                })
            }
            Direction::InputGradient => {
                Expected::sampled(x, share, stored, |row, at| reference.input_gradient(row, at))
            }
            Direction::WeightGradient => {
                Expected::sampled(weights, share, sum, |row, at| reference.weight_gradient(row, at))
            }
        }]
    }

    fn preview(&self) -> Option<(Box<dyn Case>, usize)> {
        let (shape, factor) = smaller(self.problem.shape)?;
        Some((Box::new(Self { problem: Problem { shape, ..self.problem }, ..*self }), factor))
    }
}

/// The shape for [`Case::preview`], and how many times smaller it is.
pub(super) fn smaller(shape: ConvShape) -> Option<(ConvShape, usize)> {
    let mut small = ConvShape { batch: 1, ..shape };
    let rows = (1024 / shape.output().width).clamp(1, shape.output().height);
    let rows = if shape.batch < 8 { rows.min(shape.output().height.div_ceil(8)) } else { rows };
    small.input.height = shape.input.height.min(rows * shape.stride + shape.size * shape.dilation);
    let is_large = shape.flops() > 1 << 28 || shape.output_pixels() > 1 << 14;
    is_large.then(|| (small, shape.output_pixels() / small.output_pixels()))
}

/// The values of `conv.y` are checked apart, and so are the kernels of the layers that follow here.
fn require_followers(rig: &mut Rig, conv: Conv) -> Result<()> {
    let (y, Shape { width, height, channels }) = (conv.y, conv.y.shape());
    let mut followers = || {
        let sizes = [(width, height), (width / 2, height / 2), (2 * width, 2 * height)];
        let all = sizes
            .map(|(width, height)| rig.plan.tensor(y.batch, Shape { width, height, channels }));
        all.iter().for_each(|to| rig.plan.keep(to.buffer));
        let [sum, pooled, spread] = all;
        [
            (sum, Then::Add { from: y, to: sum }),
            (pooled, Then::Pool { to: pooled, keep: false }),
            (spread, Then::Upsample { to: spread, stride: 2 }),
        ]
    };
    let (given, again) = (followers(), followers());
    for (_, then) in given {
        let y = rig.plan.tensor(y.batch, y.shape());
        Conv { y, ..conv }.infer(&mut rig.plan, Some(then), true)?;
    }
    for ((given, _), (again, then)) in given.into_iter().zip(again) {
        then.plan(&mut rig.plan, y);
        rig.require(move |replay| {
            let same = replay.read_tensor(given)? == replay.read_tensor(again)?;
            ensure!(same, "the following layer's output of {} differs", given.shape());
            Ok(0.0)
        });
    }
    Ok(())
}

/// The values of `y` are checked apart, and so is the kernel that takes their moments here.
pub(super) fn require_moments(rig: &mut Rig, moments: Moments, y: Tensor, tolerance: f64) {
    let again = batchnorm::moments(&mut rig.plan, y, None);
    let [given, again] = [moments.values, again.values].map(|values| rig.copy(values));
    rig.require(move |replay| {
        let given = merge(&replay.read_floats(given)?, y.padded)?;
        let wanted = merge(&replay.read_floats(again)?, y.padded)?;
        let mut worst = 0.0_f64;
        for (at, name) in ["count", "mean plus deviation", "variance"].into_iter().enumerate() {
            let values = wanted.iter().map(|merged| merged[at]).collect();
            let tolerance = if at == 0 { 1e-6 } else { tolerance / 2.0 };
            let expected = Expected::whole(name, y.padded, values, tolerance);
            worst = worst.max(expected.compare(given[..y.channels].iter().map(|one| one[at]))?);
        }
        Ok(worst)
    });
}

/// The values of `delta` are checked apart, and so is the kernel that takes their sums here.
pub(super) fn require_sums(rig: &mut Rig, given: Slice, upstream: Upstream, delta: Tensor) {
    let again = upstream.sums(&mut rig.plan, delta, None).values;
    let ([given, again], padded) = ([given, again].map(|sums| rig.copy(sums)), delta.padded);
    let tolerance = rig.tolerances().1;
    rig.require(move |replay| {
        let total = |parts: Vec<f32>| -> Vec<f64> {
            let sum = |at| parts[at..].iter().step_by(2 * padded).map(|&v| f64::from(v)).sum();
            (0..2 * padded).map(sum).collect()
        };
        Expected::whole("sums", padded, total(replay.read_floats(again)?), tolerance)
            .compare(total(replay.read_floats(given)?))
    });
}

/// Each channel's count, mean and variance. The deviation is added to the mean, whose error only
/// matters on that scale.
fn merge(moments: &[f32], padded: usize) -> Result<Vec<[f64; 3]>> {
    ensure!(moments.iter().all(|value| value.is_finite()), "a moment is not finite");
    ensure!(moments[0] > 0.0, "the first part of the moments is empty");
    let merged = |channel: usize| {
        let parts = moments.chunks(3 * padded);
        let parts = parts.map(|part| [0, 1, 2].map(|at| f64::from(part[at * padded + channel])));
        let count: f64 = parts.clone().map(|[count, ..]| count).sum();
        let mean = parts.clone().map(|[count, mean, _]| count * mean).sum::<f64>() / count;
        let squares = parts.map(|[count, own, squares]| squares + count * (own - mean).powi(2));
        let variance = squares.sum::<f64>() / count;
        [count, mean + variance.sqrt(), variance]
    };
    Ok((0..padded).map(merged).collect())
}
