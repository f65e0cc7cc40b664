//! The reference for convolutions that are fused with batch norm: the plain one, on values that
//! the host has normalised.

use anyhow::Result;
use half::bf16;

use super::conv::{reference::Reference, require_moments, require_sums, smaller};
use super::{Array, Candidate, Case, ConvCase, Expected, Noise, Rig, activate, notes};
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

impl FusedCase {
    /// The forward and the backward pass of a layer.
    pub fn passes(shape: ConvShape, before: Option<Activation>, after: Activation) -> [Self; 2] {
        [None, Some(after)]
            .map(|after| Self { problem: Problem { shape, before, after }, awkward: false })
    }
}

impl Case for FusedCase {
    fn name(&self) -> String {
        format!("conv {}{}", self.problem, notes([(self.awkward, "adding, views")]))
    }

    fn candidates(&self, target: &Target) -> Vec<Candidate> {
        Candidate::all(fused::VARIANTS, target, &self.problem)
    }

    fn stage(&self, rig: &mut Rig) -> Result<()> {
        let Self { problem: Problem { shape, before, after }, awkward } = *self;
        let plain = ConvCase { strided: awkward, ..ConvCase::new(Direction::Forward, shape) };
        let [inputs, filters, outputs] = plain.extents();
        // Coarse values normalise exactly in f32, so that rounding never decides a slope.
        let coarse = |noise| Noise { bits: 5, ..noise };
        let x = rig.input("x", inputs, coarse(rig.stored(1))).tensor();
        let weights = rig.input("weights", filters, rig.stored(2)).slice();
        let statistics = rig.input("x statistics", inputs.planes(4), coarse(Noise::new(5))).slice();
        let x_norm = before.map(|activation| Norm { statistics, activation });
        let Some(activation) = after else {
            let z = rig.output("z", outputs, coarse(rig.stored(3)).or_poison(false)).tensor();
            let fused = Fused { shape, x, x_norm, weights, z };
            let moments = rig.operation(|plan| fused.forward(plan))?;
            require_moments(rig, moments, z, rig.tolerances().1);
            return Ok(());
        };

        let z = rig.input("z", outputs, coarse(rig.stored(3))).tensor();
        let own = rig.input("z statistics", outputs.planes(4), coarse(Noise::new(6))).slice();
        let (small, accumulate) =
            (Noise { spread: 0.25, ..Noise::new(7) }, awkward && before.is_none());
        let deltas = Deltas {
            dy: rig.input("dy", outputs, rig.stored(4)).tensor(),
            norm: Norm { statistics: own, activation },
            coefficients: rig.input("coefficients", outputs.planes(2), small).slice(),
            dx: rig.output("dx", inputs, rig.stored(8).or_poison(accumulate)).tensor(),
            accumulate,
            gradient: rig.output("gradient", filters, Noise::new(9).or_poison(awkward)).slice(),
        };
        rig.clock.accumulate = awkward.into();
        let fused = Fused { shape, x, x_norm, weights, z };
        if let Some(given) = rig.operation(|plan| fused.backward(plan, &deltas))? {
            let upstream = Upstream { z: x, statistics, activation: Activation::Linear };
            require_sums(rig, given.values, upstream, deltas.dx);
        }
        Ok(())
    }

    fn expected(&self, rig: &Rig, effort: usize) -> Vec<Expected> {
        let Problem { shape, before, after } = self.problem;
        let [x, statistics, weights, z] =
            ["x", "x statistics", "weights", "z"].map(|name| rig[name]);
        let input =
            |at| before.map_or((x.noise.at(at), 1.0), |kind| normalise(x, statistics, kind, at).2);
        // Tensor cores take both x and δz as bf16.
        let round = |value| if shape.groups == 1 { bf16::from_f64(value).to_f64() } else { value };
        let (x, weights) = (|at| round(input(at).0), |at| weights.noise.at(at));
        let reference = Reference { shape, values: [&x, &weights, &|_| f64::NAN] };
        let (share, tolerance) = (effort as f64 / (4 * shape.flops()) as f64, rig.tolerances().1);
        let Some(after) = after else {
            return vec![Expected::sampled(z, share, tolerance, |row, at| {
                reference.forward(row, at)
            })];
        };

        let [statistics, coefficients, dy] =
            ["z statistics", "coefficients", "dy"].map(|name| rig[name]);
        let dz = |at: usize| {
            let (deviation, gain, (_, slope)) = normalise(z, statistics, after, at);
            let [offset, factor] = [0, 1].map(|row| coefficients.at(row, at % shape.filters));
            round(gain * dy.noise.at(at) * slope + factor * deviation + offset)
        };
        let reference = Reference { shape, values: [&x, &weights, &dz] };
        let slope = |row, channel| input(row * shape.input.channels + channel).1;
        let dx = |row, channel| reference.input_gradient(row, channel) * slope(row, channel);
        let gradient = |row, column| reference.weight_gradient(row, column);
        vec![
            Expected::sampled(rig["dx"], share, tolerance, dx),
            Expected::sampled(rig["gradient"], share, tolerance, gradient),
        ]
    }

    fn preview(&self) -> Option<(Box<dyn Case>, usize)> {
        let (shape, factor) = smaller(self.problem.shape)?;
        Some((Box::new(Self { problem: Problem { shape, ..self.problem }, ..*self }), factor))
    }
}

/// A value less its channel's mean, the gain, and the activation's value and slope.
fn normalise(of: Array, statistics: Array, kind: Activation, at: usize) -> (f64, f64, (f64, f64)) {
    let [mean, gain, bias] = [0, 1, 2].map(|row| statistics.at(row, at % of.extent.channels.0));
    let deviation = of.noise.at(at) - mean;
    (deviation, gain, activate(kind, deviation * gain + bias))
}
