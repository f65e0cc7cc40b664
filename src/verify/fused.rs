//! The reference for convolutions that are fused with batch norm: the plain one, on values that
//! the host has normalised.

use std::fmt::Display;

use anyhow::Result;
use half::bf16;

use super::conv::{Reference, require_moments};
use super::rig::{Extent, Noise};
use super::{Candidate, Case, ConvCase, Expected, Rig, activate, notes, tolerances};
use crate::config::Activation;
use crate::ops::Target;
use crate::ops::batchnorm::Upstream;
use crate::ops::conv::fused::{self, Deltas, Fused, Norm, Problem};
use crate::ops::conv::{ConvShape, Direction};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FusedCase {
    pub problem: Problem,
    /// Whether gradients are added to what is there, and tensors are views of wider ones.
    pub awkward: bool,
}

/// The inputs, and what outputs hold before they are added to.
struct Noises {
    x: Noise,
    weights: Noise,
    z: Noise,
    dy: Noise,
    x_statistics: Noise,
    statistics: Noise,
    coefficients: Noise,
    dx: Noise,
    gradient: Noise,
}

impl FusedCase {
    /// The forward and the backward pass of a layer.
    pub fn passes(shape: ConvShape, before: Option<Activation>, after: Activation) -> [Self; 2] {
        [None, Some(after)]
            .map(|after| Self { problem: Problem { shape, before, after }, awkward: false })
    }

    fn noises(&self, target: &Target) -> Noises {
        // Coarse values normalise exactly in f32, so that rounding never decides a slope.
        let coarse = |noise| Noise { bits: 5, ..noise };
        Noises {
            x: coarse(Noise::stored(target, 1)),
            weights: Noise::stored(target, 2),
            z: coarse(Noise::stored(target, 3)),
            dy: Noise::stored(target, 4),
            x_statistics: coarse(Noise::new(5)),
            statistics: coarse(Noise::new(6)),
            coefficients: Noise { spread: 0.25, ..Noise::new(7) },
            dx: Noise::stored(target, 8).or_poison(self.adds_to_dx()),
            gradient: Noise::new(9).or_poison(self.awkward),
        }
    }

    fn adds_to_dx(&self) -> bool {
        self.awkward && self.problem.before.is_none()
    }

    /// Of x, the weights and z.
    fn extents(&self) -> [Extent; 3] {
        let plain = ConvCase::new(Direction::Forward, self.problem.shape);
        ConvCase { strided: self.awkward, ..plain }.extents()
    }
}

impl Display for FusedCase {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "conv {}{}", self.problem, notes([(self.awkward, "adding, views")]))
    }
}

impl Case for FusedCase {
    fn candidates(&self, target: &Target) -> Vec<Candidate> {
        Candidate::all(fused::VARIANTS, target, &self.problem)
    }

    fn stage(&self, rig: &mut Rig) -> Result<()> {
        let (Problem { shape, before, after }, target) = (self.problem, rig.plan.target.clone());
        let (noises, [inputs, filters, outputs]) = (self.noises(&target), self.extents());
        let x = rig.input("x", inputs, noises.x).tensor();
        let weights = rig.input("weights", filters, noises.weights).slice();
        let statistics =
            rig.input("statistics of x", inputs.planes(4), noises.x_statistics).slice();
        let x_norm = before.map(|activation| Norm { statistics, activation });
        let Some(activation) = after else {
            let z = rig.output("z", outputs, noises.z.or_poison(false));
            let fused = Fused { shape, x, x_norm, weights, z: z.tensor() };
            let moments = rig.operation(|plan| fused.forward(plan))?;
            require_moments(rig, moments, fused.z, tolerances(&target).1);
            return Ok(());
        };

        let z = rig.input("z", outputs, noises.z).tensor();
        let own = rig.input("statistics", outputs.planes(4), noises.statistics).slice();
        let deltas = Deltas {
            dy: rig.input("dy", outputs, noises.dy).tensor(),
            norm: Norm { statistics: own, activation },
            coefficients: rig.input("coefficients", outputs.planes(2), noises.coefficients).slice(),
            dx: rig.output("dx", inputs, noises.dx).tensor(),
            accumulate: self.adds_to_dx(),
            gradient: rig.output("gradient", filters, noises.gradient).slice(),
        };
        rig.clock.accumulate = self.awkward.into();
        let fused = Fused { shape, x, x_norm, weights, z };
        let Some((given, _)) = rig.operation(|plan| fused.backward(plan, &deltas))? else {
            return Ok(());
        };

        let upstream = Upstream { z: x, statistics, activation: Activation::Linear };
        super::conv::require_sums(rig, given, upstream, deltas.dx);
        Ok(())
    }

    fn expected(&self, target: &Target, effort: usize) -> Vec<Expected> {
        let (Problem { shape, before, after }, noises) = (self.problem, self.noises(target));
        // A value less its channel's mean, the gain, and the activation's value and slope.
        let normalise =
            |values: Noise, statistics: Noise, channels: usize, activation, at: usize| {
                let [mean, gain, bias] =
                    [0, 1, 2].map(|row| statistics.at(row * channels + at % channels));
                let deviation = values.at(at) - mean;
                (deviation, gain, activate(activation, deviation * gain + bias))
            };
        let input = |at| match before {
            Some(before) => {
                normalise(noises.x, noises.x_statistics, shape.input.channels, before, at).2
            }
            None => (noises.x.at(at), 1.0),
        };
        let delta = |at: usize| {
            let (deviation, gain, (_, slope)) = normalise(
                noises.z,
                noises.statistics,
                shape.filters,
                after.unwrap_or_default(),
                at,
            );
            let [offset, factor] =
                [0, 1].map(|row| noises.coefficients.at(row * shape.filters + at % shape.filters));
            gain * noises.dy.at(at) * slope + factor * deviation + offset
        };
        // Tensor cores take both as bf16.
        let operand =
            |value| if shape.groups == 1 { bf16::from_f64(value).to_f64() } else { value };
        let (x, dz) = (|at| operand(input(at).0), |at| operand(delta(at)));
        let reference = Reference { shape, values: [&x, &|at| noises.weights.at(at), &dz] };

        let (share, tolerance) = (effort as f64 / (4 * shape.flops()) as f64, tolerances(target).1);
        let expect = |name, extent, value: &(dyn Fn(usize, usize) -> f64 + Sync)| {
            Expected::new(name, tolerance).sampled(extent, share, value)
        };
        let [inputs, filters, outputs] = self.extents();
        if after.is_none() {
            return vec![expect("z", outputs, &|row, column| reference.forward(row, column))];
        }
        let old = |noise: Noise, at| if noise.centre.is_nan() { 0.0 } else { noise.at(at) };
        vec![
            expect("dx", inputs, &|row, column| {
                let at = row * inputs.channels.0 + column;
                reference.input_gradient(row, column) * input(at).1 + old(noises.dx, at)
            }),
            expect("gradient", filters, &|row, column| {
                let at = row * filters.channels.0 + column;
                reference.weight_gradient(row, column) + old(noises.gradient, at)
            }),
        ]
    }

    fn preview(&self) -> Option<(Box<dyn Case>, usize)> {
        let (shape, factor) = super::conv::smaller(self.problem.shape)?;
        Some((Box::new(Self { problem: Problem { shape, ..self.problem }, ..*self }), factor))
    }
}
