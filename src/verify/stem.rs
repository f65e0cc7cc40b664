//! The reference for the fused first layer, which goes the long way round: through z and δz.

use std::fmt::Display;

use anyhow::Result;
use rayon::prelude::*;

use super::rig::{Extent, Noise, sample};
use super::{Candidate, Case, Expected, Rig, activate, tolerances};
use crate::config::{Activation, Shape};
use crate::format::BATCH_NORM_EPSILON;
use crate::ops::Target;
use crate::ops::batchnorm::BatchNorm;
use crate::ops::channels;
use crate::ops::conv::ConvShape;
use crate::ops::stem::{self, Problem, Stem};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StemCase {
    pub problem: Problem,
    pub activation: Activation,
    /// Whether sums are added to what is there, and y and its δ are views of wider tensors.
    pub awkward: bool,
    /// Whether the images are bright with little contrast, which is hard on the Gram matrix.
    pub faint: bool,
}

const OUTPUTS: [&str; 6] =
    ["y", "weight gradient", "scale gradient", "bias gradient", "rolling mean", "rolling variance"];
const AGAIN: &str = "y recomputed";
const ROLLING_WEIGHT: f32 = 0.75;

impl StemCase {
    /// A leaky layer in training.
    pub fn new(size: [usize; 4], filters: usize, stride: usize, pool: bool) -> Self {
        let shape =
            ConvShape { padded_channels: 4, ..super::ConvCase::shape(size, filters, 3, stride) };
        let problem = Problem { shape, pool, training: true };
        Self { problem, activation: Activation::Leaky, awkward: false, faint: false }
    }

    fn output(&self) -> Shape {
        let (z, side) = (self.problem.shape.output(), if self.problem.pool { 2 } else { 1 });
        Shape { width: z.width / side, height: z.height / side, ..z }
    }

    /// The noise of x, the weights, δy, the scales (some negative), the biases and the old sums.
    fn noises(&self, target: &Target) -> [Noise; 6] {
        // Coarse values make z exact in f32, so that rounding decides no contest in the pool.
        let (centre, spread) = if self.faint { (0.875, 0.03125) } else { (0.5, 0.5) };
        let x = Noise { bits: 5, centre, spread, ..Noise::stored(target, 1) };
        let weights = Noise { bits: 5, spread: 0.5, ..Noise::stored(target, 2) };
        let dy = Noise { centre: 0.25, ..Noise::stored(target, 3) };
        [x, weights, dy, Noise { centre: 0.5, ..Noise::new(4) }, Noise::new(5), Noise::new(6)]
    }

    /// Calls `visit` with the place in a filter and the value of each input of an output pixel.
    fn patch(&self, image: &[f32], pixel: usize, mut visit: impl FnMut(usize, f64)) {
        let (ConvShape { input, stride, .. }, z) =
            (self.problem.shape, self.problem.shape.output());
        let (line, left) = (pixel / z.width, pixel % z.width * stride);
        for tap in 0..9 {
            let row = (line % z.height * stride + tap / 3).wrapping_sub(1);
            let column = (left + tap % 3).wrapping_sub(1);
            if row < input.height && column < input.width {
                let at = (line / z.height * input.height + row) * input.width + column;
                for c in 0..input.channels {
                    visit(tap * input.channels + c, image[at * input.channels + c].into());
                }
            }
        }
    }

    /// What one filter gives to [`OUTPUTS`]: y at `windows`, its weights' δ, and a value each.
    fn reference(
        &self,
        (noises, image): ([Noise; 6], &[f32]),
        filter: usize,
        windows: &[usize],
    ) -> Vec<Vec<f64>> {
        let Problem { shape, pool, training } = self.problem;
        let (length, pixels) = (9 * shape.input.channels, shape.output_pixels());
        let weights: Vec<_> = (0..length).map(|k| noises[1].at(filter * length + k)).collect();
        let convolve = |pixel| {
            let mut sum = 0.0;
            self.patch(image, pixel, |k, value| sum += weights[k] * value);
            sum
        };
        let z: Vec<f64> = (0..pixels).into_par_iter().map(convolve).collect();
        let (count, [scale, bias]) = (pixels as f64, [3, 4].map(|at| noises[at].at(filter)));
        let mean = z.iter().sum::<f64>() / count;
        let variance = z.iter().map(|z| (z - mean).powi(2)).sum::<f64>() / count;
        let deviation = (variance + f64::from(BATCH_NORM_EPSILON)).sqrt();
        let normal = |pixel: usize| (z[pixel] - mean) / deviation;
        let activated = |pixel| {
            activate(
                self.activation,
                bias + if training { scale * normal(pixel) } else { z[pixel] },
            )
        };
        let winner = |window: usize| {
            let width = shape.output().width;
            let cells =
                [0, 1, width, width + 1].map(|at| at + 2 * window + 2 * window / width * width);
            let better = |a, b| if activated(b).0 > activated(a).0 { b } else { a };
            cells.into_iter().filter(|_| pool).reduce(better).unwrap_or(window)
        };
        let y = windows.iter().map(|&window| activated(winner(window)).0).collect();
        if !training {
            return vec![y];
        }

        let mut g = vec![0.0; pixels];
        let winners = (0..if pool { pixels / 4 } else { pixels }).into_par_iter().map(winner);
        for (window, pixel) in winners.collect::<Vec<_>>().into_iter().enumerate() {
            g[pixel] = noises[2].at(window * shape.filters + filter) * activated(pixel).1;
        }
        let bias_gradient: f64 = g.iter().sum();
        let scale_gradient: f64 = (0..pixels).map(|pixel| g[pixel] * normal(pixel)).sum();
        let add_pixel = |mut sums: Vec<f64>, pixel: usize| {
            let shared = (bias_gradient + normal(pixel) * scale_gradient) / count;
            let dz = scale / deviation * (g[pixel] - shared);
            self.patch(image, pixel, |k, value| sums[k] += dz * value);
            sums
        };
        let parts: Vec<_> =
            (0..pixels).into_par_iter().fold(|| vec![0.0; length], add_pixel).collect();
        let gradient = (0..length).map(|k| parts.iter().map(|part| part[k]).sum()).collect();
        let (weight, unbiased) = (f64::from(ROLLING_WEIGHT), count / (count - 1.0).max(1.0));
        let sums = [scale_gradient, bias_gradient, weight * mean, weight * unbiased * variance];
        [y, gradient].into_iter().chain(sums.map(|sum| vec![sum])).collect()
    }
}

impl Display for StemCase {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let note = if self.awkward { ", adding, views" } else { "" };
        let faint = if self.faint { ", faint" } else { "" };
        write!(f, "conv {}, {}{note}{faint}", self.problem, self.activation.name())
    }
}

impl Case for StemCase {
    fn candidates(&self, target: &Target) -> Vec<Candidate> {
        Candidate::all(stem::VARIANTS, target, &self.problem)
    }

    fn stage(&self, rig: &mut Rig) -> Result<()> {
        let Self { problem: Problem { shape, pool, training }, activation, awkward, .. } = *self;
        let [x, weights, dy, scales, biases, old] = self.noises(&rig.plan.target);
        let (ConvShape { batch, input, filters, .. }, padded) = (shape, shape.padded_filters());
        let x = rig.input("x", Extent::pixels(batch, input, 4, false), x).tensor(batch, input);
        let (rows, channels) = ((9 * filters, 9 * padded), (input.channels, 4));
        let (kernel, row) =
            (Extent { rows, channels, strided: false }, Extent::row(filters, padded));
        let weights = rig.input("weights", kernel, weights).slice();
        let biases = rig.input("biases", row, biases).slice();
        let extent = Extent::pixels(batch, self.output(), padded, awkward);
        let poison = dy.or_poison(false);
        let y = rig.output("y", extent, poison).tensor(batch, self.output());
        let stem = Stem { shape, x, weights, activation, pool, biases, norm: None };
        if !training {
            return rig.operation(|plan| stem.forward(plan, y).map(drop));
        }

        let dy = rig.input("dy", extent, dy).tensor(batch, self.output());
        let scales = rig.input("scales", row, scales).slice();
        let [gradient, scale_gradient, bias_gradient, mean_sum, variance_sum] =
            std::array::from_fn(|at| {
                let extent = if at == 0 { kernel } else { row };
                rig.output(OUTPUTS[at + 1], extent, old.or_poison(awkward)).slice()
            });
        rig.clock.accumulate = awkward.into();
        rig.clock.rolling_weight[usize::from(awkward)] = ROLLING_WEIGHT;
        let norm = BatchNorm {
            z: rig.plan.tensor(batch, shape.output()),
            scales,
            biases,
            scale_gradient,
            bias_gradient,
            mean_sum,
            variance_sum,
            fresh: awkward,
            activation,
            pool,
            shortcut: None,
        };
        let planned = rig.operation(|plan| {
            let planned = Stem { norm: Some(norm), ..stem }.forward(plan, y)?;
            planned.backward(plan, dy, gradient);
            Ok(planned)
        })?;
        if awkward && !pool {
            let to = rig.output_view(AGAIN, batch, self.output(), poison);
            let again = planned.recompute(&mut rig.plan);
            channels::copy(&mut rig.plan, (again, 0), (to, 0), filters, false);
        }
        Ok(())
    }

    fn expected(&self, target: &Target, effort: usize) -> Vec<Expected> {
        let (shape, noises) = (self.problem.shape, self.noises(target));
        let (channels, area) = (shape.input.channels, shape.input.height * shape.input.width);
        let image =
            (0..shape.batch * area * channels).into_par_iter().map(|at| noises[0].at(at) as f32);
        let image: Vec<_> = image.collect();
        let filters = sample(shape.filters, (effort / (16 * shape.output_pixels())).max(2));
        let outputs = shape.batch * self.output().height * self.output().width;
        let windows = sample(outputs, (1 << 16) / filters.len());
        // The gradients are sums of g, which is rounded as a stored value is.
        let (sum, stored) = tolerances(target);
        let expect = |(name, tolerance)| Expected { name, tolerance, ..Expected::default() };
        let mut all: Vec<_> = OUTPUTS
            .into_iter()
            .zip([stored, stored, stored, stored, sum, sum])
            .map(expect)
            .collect();
        for filter in filters {
            let outputs =
                self.reference((noises, &image), filter, &windows).into_iter().enumerate();
            for (output, values) in outputs {
                for (at, value) in values.into_iter().enumerate() {
                    let (row, channel, width) = match output {
                        0 => (windows[at], filter, 0),
                        1 => (9 * filter + at / channels, at % channels, channels),
                        _ => (0, filter, 0),
                    };
                    let adds = self.awkward && output > 0;
                    let old = if adds { noises[5].at(row * width + channel) } else { 0.0 };
                    all[output].places.push([row as u32, channel as u32]);
                    all[output].values.push(value + old);
                }
            }
        }
        all.push(Expected { name: AGAIN, ..all[0].clone() });
        all
    }

    fn preview(&self) -> Option<(Box<dyn Case>, usize)> {
        let (shape, mut small) = (self.problem.shape, *self);
        (small.problem.shape.batch, small.problem.shape.input.height) = (1, 8);
        let factor = shape.output_pixels() / small.problem.shape.output_pixels();
        (shape.flops() > 1 << 28).then(|| (Box::new(small) as _, factor))
    }
}
