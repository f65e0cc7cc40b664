//! The reference for the fused first layer, which goes the long way round: through z and δz.

use anyhow::Result;
use rayon::prelude::*;

use super::channel::{self, Channel, SUMS};
use super::expected::sample;
use super::{Candidate, Case, Expected, Extent, Noise, Rig, notes};
use crate::config::Activation;
use crate::ops::batchnorm::BatchNorm;
use crate::ops::conv::ConvShape;
use crate::ops::stem::{self, Problem, Stem};
use crate::ops::{Target, channels};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StemCase {
    pub problem: Problem,
    pub activation: Activation,
    /// Whether sums are added to what is there, and y and its δ are views of wider tensors.
    pub awkward: bool,
    /// Whether the images are bright with little contrast, which is hard on the Gram matrix.
    pub faint: bool,
}

const GRADIENT: &str = "weight gradient";
const AGAIN: &str = "y recomputed";

impl StemCase {
    /// A leaky layer in training.
    pub fn new(size: [usize; 4], filters: usize, stride: usize, pool: bool) -> Self {
        let shape =
            ConvShape { padded_channels: 4, ..super::ConvCase::shape(size, filters, 3, stride) };
        let problem = Problem { shape, pool, training: true };
        Self { problem, activation: Activation::Leaky, awkward: false, faint: false }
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

    /// Adds one filter to `all`: y at the windows `at`, its weights' δ, and [`SUMS`].
    fn reference(
        &self,
        rig: &Rig,
        image: &[f32],
        filter: usize,
        at: &[usize],
        all: &mut [Expected],
    ) {
        let Problem { shape, pool, training } = self.problem;
        let (channels, length) = (shape.input.channels, 9 * shape.input.channels);
        let weights: Vec<_> =
            (0..length).map(|k| rig["weights"].noise.at(filter * length + k)).collect();
        let convolve = |pixel| {
            let mut sum = 0.0;
            self.patch(image, pixel, |k, value| sum += weights[k] * value);
            sum
        };
        let z: Vec<f64> = (0..shape.output_pixels()).into_par_iter().map(convolve).collect();
        let (pooled, bias) = (pool.then(|| shape.output().width), rig["biases"].at(0, filter));
        let scale = if training { rig["scales"].at(0, filter) } else { 1.0 };
        let mut channel = Channel::new(&z, pooled, self.activation, [scale, bias]);
        if !training {
            (channel.mean, channel.deviation) = (0.0, 1.0);
        }
        at.iter().for_each(|&window| all[0].push(window, filter, channel.winner(window).1));
        if !training {
            return;
        }

        let dy = rig["dy"];
        let dy = |window| dy.at(window, filter);
        let sums = channel.sums(dy);
        let add_window = |mut gradient: Vec<f64>, window| {
            for (pixel, dz) in channel.dz(window, dy(window), sums) {
                self.patch(image, pixel, |k, value| gradient[k] += dz * value);
            }
            gradient
        };
        let parts: Vec<_> =
            (0..channel.windows()).into_par_iter().fold(|| vec![0.0; length], add_window).collect();
        for k in 0..length {
            let (row, column) = (9 * filter + k / channels, k % channels);
            let sum: f64 = parts.iter().map(|part| part[k]).sum();
            all[1].push(row, column, sum + rig[GRADIENT].old(row, column));
        }
        for (expected, sum) in all[2..].iter_mut().zip(sums) {
            expected.push(0, filter, sum + rig[expected.name].old(0, filter));
        }
    }
}

impl Case for StemCase {
    fn name(&self) -> String {
        let notes = notes([(self.awkward, "adding, views"), (self.faint, "faint")]);
        format!("conv {}, {}{notes}", self.problem, self.activation.name())
    }

    fn candidates(&self, target: &Target) -> Vec<Candidate> {
        Candidate::all(stem::VARIANTS, target, &self.problem)
    }

    fn stage(&self, rig: &mut Rig) -> Result<()> {
        let Self { problem: Problem { shape, pool, training }, activation, awkward, .. } = *self;
        // Coarse values make z exact in f32, so that rounding decides no contest in the pool.
        let (centre, spread) = if self.faint { (0.875, 0.03125) } else { (0.5, 0.5) };
        let x = Noise { bits: 5, centre, spread, ..rig.stored(1) };
        let weights = Noise { bits: 5, spread: 0.5, ..rig.stored(2) };
        let dy = Noise { centre: 0.25, ..rig.stored(3) };
        let (ConvShape { batch, input, filters, .. }, padded) = (shape, shape.padded_filters());
        let x = rig.input("x", Extent::pixels(batch, input, 4, false), x).tensor();
        let kernel = Extent::matrix((9 * filters, 9 * padded), (input.channels, 4));
        let weights = rig.input("weights", kernel, weights).slice();
        let extent = Extent::pixels(batch, channel::output(shape.output(), pool), padded, awkward);
        let y = rig.output("y", extent, dy.or_poison(false)).tensor();
        if !training {
            let biases = rig.input("biases", extent.planes(1), Noise::new(5)).slice();
            let stem = Stem { shape, x, weights, activation, pool, biases, norm: None };
            return rig.operation(|plan| stem.forward(plan, y).map(drop));
        }

        let delta = rig.input("dy", extent, dy).tensor();
        let gradient = rig.output(GRADIENT, kernel, Noise::new(6).or_poison(awkward)).slice();
        let z = rig.plan.tensor(batch, shape.output());
        let norm = channel::stage(rig, z, 4, awkward);
        let (biases, norm) = (norm.biases, Some(BatchNorm { activation, pool, ..norm }));
        let planned = rig.operation(|plan| {
            let planned =
                Stem { shape, x, weights, activation, pool, biases, norm }.forward(plan, y)?;
            planned.backward(plan, delta, gradient);
            Ok(planned)
        })?;
        if awkward && !pool {
            let to = rig.output(AGAIN, extent, dy.or_poison(false)).tensor();
            let again = planned.recompute(&mut rig.plan);
            channels::copy(&mut rig.plan, (again, 0), (to, 0), filters, false);
        }
        Ok(())
    }

    fn expected(&self, rig: &Rig, effort: usize) -> Vec<Expected> {
        let (shape, x) = (self.problem.shape, rig["x"]);
        let image = (0..shape.batch * shape.input.values() as usize).into_par_iter();
        let image: Vec<_> = image.map(|at| x.noise.at(at) as f32).collect();
        let filters = sample(shape.filters, (effort / (16 * shape.output_pixels())).max(2));
        let windows = sample(rig["y"].extent.rows.0, (1 << 16) / filters.len());
        // The gradients are sums of g, which is rounded as a stored value is.
        let (sum, stored) = rig.tolerances();
        let names = ["y", GRADIENT].into_iter().chain(SUMS);
        let named = names.zip([stored, stored, stored, stored, sum, sum]);
        let mut all = Vec::from_iter(named.map(|(name, tolerance)| Expected::new(name, tolerance)));
        for filter in filters {
            self.reference(rig, &image, filter, &windows, &mut all);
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
