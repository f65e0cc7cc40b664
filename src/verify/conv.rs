//! The reference for convolution.

use std::fmt::Display;

use anyhow::{Result, ensure};

use super::rig::{Extent, Noise};
use super::{Candidate, Case, Expected, Rig, activate, notes, tolerances};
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

    /// The noise of x, the weights, y and the bias.
    fn noises(&self, target: &Target) -> [Noise; 4] {
        let shape = self.problem.shape;
        let fan_in = shape.taps() * shape.input.channels / shape.groups;
        let mut weights =
            Noise { spread: 3.0 / (fan_in as f32).sqrt(), ..Noise::stored(target, 2) };
        weights.is_bf16 &= self.problem.direction != Direction::WeightGradient;
        let x = Noise { centre: self.centre, ..Noise::stored(target, 1) };
        [x, weights, Noise::stored(target, 3), Noise::new(4)]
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

impl Display for ConvCase {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "conv {}", self.problem)?;
        self.activation.iter().try_for_each(|activation| write!(f, ", {}", activation.name()))?;
        let all = [
            (self.accumulate, "adding"),
            (self.strided, "views"),
            (self.followed, "followed"),
            (self.centre != 0.0, "large mean"),
        ];
        f.write_str(&notes(all))
    }
}

impl Case for ConvCase {
    fn candidates(&self, target: &Target) -> Vec<Candidate> {
        Candidate::all(conv::VARIANTS, target, &self.problem)
    }

    fn stage(&self, rig: &mut Rig) -> Result<()> {
        let Problem { direction, shape, .. } = self.problem;
        let (noises, extents) = (self.noises(&rig.plan.target), self.extents());
        let written = written(direction);
        let [x, weights, y] = std::array::from_fn(|at| match NAMES[at] {
            name if at == written => {
                rig.output(name, extents[at], noises[at].or_poison(self.accumulate))
            }
            name => rig.input(name, extents[at], noises[at]),
        });
        let (x, y) = (x.tensor(), y.tensor());
        let pass = match direction {
            Direction::Forward => {
                let extent = Extent::row(y.channels, y.padded);
                let bias = self.activation.map(|_| rig.input("bias", extent, noises[3]).slice());
                let activation = self.activation.unwrap_or_default();
                Pass::Forward { bias, activation, moments: bias.is_none() }
            }
            Direction::InputGradient => {
                let upstream = self.activation.map(|activation| {
                    let z = rig.input("z", extents[0], Noise { seed: 5, ..noises[0] });
                    let statistics =
                        rig.input("statistics", extents[0].planes(4), noises[3]).slice();
                    Upstream { z: z.tensor(), statistics, activation }
                });
                Pass::InputGradient { accumulate: self.accumulate, upstream }
            }
            Direction::WeightGradient => Pass::WeightGradient { gradient: weights.slice() },
        };
        rig.clock.accumulate = self.accumulate.into();
        let conv = Conv { shape, x, y, weights: weights.slice(), pass };
        if self.problem.light {
            rig.operation(|plan| conv.infer(plan, None, true))?;
            return if self.followed { require_followers(rig, conv) } else { Ok(()) };
        }
        let Some(moments) = rig.operation(|plan| conv.plan(plan))? else { return Ok(()) };
        if let Pass::InputGradient { upstream: Some(upstream), .. } = pass {
            require_sums(rig, moments.values, upstream, x);
            return Ok(());
        }
        let tolerance = if self.centre == 0.0 { tolerances(&rig.plan.target).1 } else { 1e-3 };
        require_moments(rig, moments, y, tolerance);
        Ok(())
    }

    fn expected(&self, target: &Target, effort: usize) -> Vec<Expected> {
        let Problem { direction, shape, .. } = self.problem;
        let (noises, written) = (self.noises(target), written(direction));
        let extent = self.extents()[written];
        let [x, weights, dy, _] = noises.map(|noise| move |at| noise.at(at));
        let (reference, is_sum) = (Reference { shape, values: [&x, &weights, &dy] }, written == 1);
        let value = |row, channel| {
            let sum = match direction {
                Direction::Forward => reference.forward(row, channel),
                Direction::InputGradient => reference.input_gradient(row, channel),
                Direction::WeightGradient => reference.weight_gradient(row, channel),
            };
            match self.activation.filter(|_| direction == Direction::Forward) {
                Some(activation) => activate(activation, sum + noises[3].at(channel)).0,
                None if self.accumulate => {
                    sum + noises[written].at(row * extent.channels.0 + channel)
                }
                None => sum,
            }
        };
        let tolerance = if is_sum { tolerances(target).0 } else { tolerances(target).1 };
        let share = effort as f64 / (shape.flops() / 2) as f64;
        vec![Expected::new(NAMES[written], tolerance).sampled(extent, share, value)]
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

const NAMES: [&str; 3] = ["x", "weights", "y"];

/// Which of [`NAMES`] a pass writes.
fn written(direction: Direction) -> usize {
    match direction {
        Direction::InputGradient => 0,
        Direction::WeightGradient => 1,
        Direction::Forward => 2,
    }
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
    let again = batchnorm::moments(&mut rig.plan, y);
    let [given, again] = [moments.values, again.values].map(|values| rig.copy(values));
    rig.require(move |replay| {
        let given = merge(&replay.read_floats(given)?, y.padded)?;
        let wanted = merge(&replay.read_floats(again)?, y.padded)?;
        let mut worst = 0.0_f64;
        for (at, name) in ["count", "mean plus deviation", "variance"].into_iter().enumerate() {
            let places = (0..y.channels as u32).map(|channel| [0, channel]).collect();
            let values = wanted.iter().map(|merged| merged[at]).collect();
            let tolerance = if at == 0 { 1e-6 } else { tolerance / 2.0 };
            let expected = Expected { name, places, values, tolerance };
            worst = worst.max(expected.compare(given.iter().map(|merged| merged[at]))?);
        }
        Ok(worst)
    });
}

/// The values of `delta` are checked apart, and so is the kernel that takes their sums here.
pub(super) fn require_sums(rig: &mut Rig, given: Slice, upstream: Upstream, delta: Tensor) {
    let (again, _) = upstream.sums(&mut rig.plan, delta, None);
    let ([given, again], padded) = ([given, again].map(|sums| rig.copy(sums)), delta.padded);
    let tolerance = tolerances(&rig.plan.target).1;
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

pub(super) struct Reference<'a> {
    pub shape: ConvShape,
    /// Of x, the weights and δy, by their index without padding.
    pub values: [&'a (dyn Fn(usize) -> f64 + Sync); 3],
}

impl Reference<'_> {
    /// The input pixel that a tap of an output pixel reads, unless that is padding.
    fn tapped(&self, output: Shape, pixel: usize, tap: usize) -> Option<usize> {
        let ConvShape { input, size, stride, padding, dilation, .. } = self.shape;
        let along = |at: usize, tap: usize, len: usize| {
            (at * stride + tap * dilation).checked_sub(padding).filter(|at| *at < len)
        };
        let row = along(pixel / output.width % output.height, tap / size, input.height)?;
        let column = along(pixel % output.width, tap % size, input.width)?;
        Some((pixel / output.width / output.height * input.height + row) * input.width + column)
    }

    /// The channels and the filters of a group.
    fn group(&self) -> (usize, usize) {
        (self.shape.input.channels / self.shape.groups, self.shape.filters / self.shape.groups)
    }

    fn x(&self, pixel: usize, filter: usize, channel: usize) -> f64 {
        let (channels, filters) = self.group();
        self.values[0](pixel * self.shape.input.channels + filter / filters * channels + channel)
    }

    fn weight(&self, filter: usize, tap: usize, channel: usize) -> f64 {
        self.values[1](match self.shape.groups {
            1 => (filter * self.shape.taps() + tap) * self.group().0 + channel,
            _ => (tap * self.group().0 + channel) * self.shape.filters + filter,
        })
    }

    fn dy(&self, pixel: usize, filter: usize) -> f64 {
        self.values[2](pixel * self.shape.filters + filter)
    }

    pub fn forward(&self, pixel: usize, filter: usize) -> f64 {
        let mut sum = 0.0;
        for tap in 0..self.shape.taps() {
            let Some(source) = self.tapped(self.shape.output(), pixel, tap) else { continue };
            for channel in 0..self.group().0 {
                sum += self.x(source, filter, channel) * self.weight(filter, tap, channel);
            }
        }
        sum
    }

    pub fn input_gradient(&self, pixel: usize, channel: usize) -> f64 {
        let ConvShape { input, size, stride, padding, dilation, .. } = self.shape;
        let ((channels, filters), output) = (self.group(), self.shape.output());
        let along = |at: usize, tap: usize, len: usize| {
            let reach = (at + padding).checked_sub(tap * dilation)?;
            (reach.is_multiple_of(stride) && reach / stride < len).then_some(reach / stride)
        };
        let (image, mut sum) = (pixel / input.width / input.height, 0.0);
        for tap in 0..self.shape.taps() {
            let row = along(pixel / input.width % input.height, tap / size, output.height);
            let column = along(pixel % input.width, tap % size, output.width);
            let Some((row, column)) = row.zip(column) else { continue };
            let reader = (image * output.height + row) * output.width + column;
            for filter in (channel / channels * filters..).take(filters) {
                sum += self.dy(reader, filter) * self.weight(filter, tap, channel % channels);
            }
        }
        sum
    }

    /// Of the weight at this row and column of the device's layout.
    pub fn weight_gradient(&self, row: usize, column: usize) -> f64 {
        let (taps, channels, output) = (self.shape.taps(), self.group().0, self.shape.output());
        let (filter, tap, channel) = match self.shape.groups {
            1 => (row / taps, row % taps, column),
            _ => (column, row / channels, row % channels),
        };
        let term = |pixel| {
            Some(self.x(self.tapped(output, pixel, tap)?, filter, channel) * self.dy(pixel, filter))
        };
        (0..self.shape.output_pixels()).filter_map(term).sum()
    }
}
