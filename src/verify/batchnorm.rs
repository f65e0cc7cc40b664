//! The reference for batch norm with its activation and pool, forward and backward.

use std::fmt::Display;

use anyhow::Result;
use rayon::prelude::*;

use super::rig::{Extent, Noise, sample};
use super::{Candidate, Case, Expected, Rig, activate, tolerances};
use crate::config::{Activation, Shape, Tuning};
use crate::format::BATCH_NORM_EPSILON;
use crate::ops::batchnorm::{self, BatchNorm, Problem};
use crate::ops::{Target, padded};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BatchNormCase {
    pub batch: usize,
    pub shape: Shape,
    pub activation: Activation,
    pub pool: bool,
    /// The activation of a shortcut after y, and of the plain bias. δy stands for their other inputs.
    pub shortcut: Option<Activation>,
    /// Whether the layer is given moments, as if by its convolution.
    pub moments: bool,
    /// Whether sums are added to what is there, and y and its δ are views of wider tensors.
    pub awkward: bool,
    /// Whether z has a mean of 1,000 and a deviation of 1.
    pub large_mean: bool,
    /// The settings of `fast`.
    pub tuning: Option<Tuning>,
    pub groups: Option<usize>,
}

/// The per-channel outputs. The last is not batch norm's: it is that of a plain bias under δy.
const SUMS: [&str; 5] =
    ["scale gradient", "bias gradient", "rolling mean", "rolling variance", "sum of dy"];
const ROLLING_WEIGHT: f32 = 0.75;

impl BatchNormCase {
    /// A leaky layer that is given moments.
    pub fn new([batch, width, height, channels]: [usize; 4], pool: bool) -> Self {
        Self {
            batch,
            shape: Shape { width, height, channels },
            activation: Activation::Leaky,
            pool,
            shortcut: None,
            moments: true,
            awkward: false,
            large_mean: false,
            tuning: None,
            groups: None,
        }
    }

    fn pixels(&self) -> usize {
        self.batch * self.shape.height * self.shape.width
    }

    fn output(&self) -> Shape {
        let side = |len| if self.pool { len / 2 } else { len };
        Shape { width: side(self.shape.width), height: side(self.shape.height), ..self.shape }
    }

    /// The noise of z, δy, the scales (some of them negative), the biases and the old sums.
    fn noises(&self, target: &Target) -> [Noise; 5] {
        // Coarse values tie in the pool, and keep clear of the bend of an activation.
        let (bits, centre, spread) =
            if self.large_mean { (23, 1000.0, 3.0_f32.sqrt()) } else { (7, 0.5, 2.0) };
        let z = Noise { bits, centre, spread, ..Noise::stored(target, 1) };
        let dy =
            Noise { centre: if self.large_mean { 0.0 } else { 0.25 }, ..Noise::stored(target, 2) };
        [z, dy, Noise { centre: 0.5, ..Noise::new(3) }, Noise::new(4), Noise::new(5)]
    }

    /// For one channel: y and δz at the `windows` given, and then [`SUMS`]. Nothing if
    /// rounding could decide the side of the activation's bend, or a contest in the pool.
    fn reference(&self, noises: [Noise; 5], channel: usize, windows: &[usize]) -> [Vec<Value>; 7] {
        let (Shape { width, channels, .. }, pixels) = (self.shape, self.pixels());
        let [z, dy] =
            [0, 1].map(|at| move |pixel: usize| noises[at].at(pixel * channels + channel));
        let [scale, bias, old] = [2, 3, 4].map(|at| noises[at].at(channel));
        let total = |len, term: &(dyn Fn(usize) -> f64 + Sync)| -> f64 {
            (0..len).into_par_iter().with_min_len(1 << 14).map(term).sum()
        };
        let count = pixels as f64;
        let mean = total(pixels, &z) / count;
        let variance = total(pixels, &|pixel| (z(pixel) - mean).powi(2)) / count;
        let deviation = (variance + f64::from(BATCH_NORM_EPSILON)).sqrt();
        let bend = 64.0 * (mean - bias * deviation / scale); // z is a whole number of 64ths
        let clearance = (bend - bend.round()).abs() / 64.0 * scale.abs() / deviation;
        if clearance < 1e-5 && self.activation != Activation::Linear || scale.abs() < 1e-3 {
            return Default::default();
        }
        let normal = |pixel| (z(pixel) - mean) / deviation;
        let activated = |pixel| activate(self.activation, scale * normal(pixel) + bias);

        let (outputs, size) = if self.pool { (pixels / 4, 4) } else { (pixels, 1) };
        let cells = |window: usize| {
            let (row, column) = (window / self.output().width, window % self.output().width);
            let first = if self.pool { 2 * row * width + 2 * column } else { window };
            [first, first + 1, first + width, first + width + 1].into_iter().take(size)
        };
        let winner = |window| {
            let better =
                |best, next| if activated(next).0 > activated(best).0 { next } else { best };
            cells(window).reduce(better).unwrap_or(window)
        };
        let y = |window| {
            let own = activated(winner(window)).0;
            self.shortcut.map_or(own, |after| activate(after, own + dy(window)).0)
        };
        let plain = |at| dy(at) * activate(self.shortcut.unwrap_or_default(), dy(at)).1;
        let delta = |window| dy(window) * activated(winner(window)).1;
        let bias_gradient = total(outputs, &delta);
        let scale_gradient = total(outputs, &|window| delta(window) * normal(winner(window)));
        let dz = |window, pixel| {
            let own = if pixel == winner(window) { delta(window) } else { 0.0 };
            scale / deviation * (own - (bias_gradient + normal(pixel) * scale_gradient) / count)
        };

        let weight = f64::from(ROLLING_WEIGHT);
        let sum = |value: f64| vec![(0, value + if self.awkward { old } else { 0.0 })];
        [
            windows.iter().map(|&window| (window, y(window))).collect(),
            windows
                .iter()
                .filter(|_| pixels >= 8) // with fewer, δz is what is left when its terms cancel
                .flat_map(|&at| cells(at).map(move |cell| (cell, dz(at, cell))))
                .collect(),
            sum(scale_gradient),
            sum(bias_gradient),
            sum(weight * mean),
            sum(weight * variance * count / (count - 1.0).max(1.0)),
            sum(total(outputs, &plain)),
        ]
    }
}

/// A row, and what it holds.
type Value = (usize, f64);

impl Display for BatchNormCase {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "batchnorm {}x{}, {}", self.batch, self.shape, self.activation.name())?;
        let notes = [
            (self.pool, "pool"),
            (self.shortcut.is_some(), "shortcut"),
            (self.awkward, "adding, views"),
            (self.large_mean, "large mean"),
        ];
        notes.iter().filter(|(holds, _)| *holds).try_for_each(|(_, note)| write!(f, ", {note}"))?;
        match self.tuning {
            Some(Tuning::Items(items)) => write!(f, ", tuning {items}")?,
            Some(Tuning::QuarterOfFilters) => write!(f, ", tuning filters/4")?,
            None => {}
        }
        self.groups.iter().try_for_each(|groups| write!(f, ", groups {groups}"))
    }
}

impl Case for BatchNormCase {
    fn candidates(&self, target: &Target) -> Vec<Candidate> {
        let (pixels, channels, moments) = (self.pixels(), self.shape.channels, self.moments);
        let mut all =
            Candidate::all(batchnorm::VARIANTS, target, &Problem { pixels, channels, moments });
        let configured = self.tuning.is_some() || self.groups.is_some();
        all.retain(|one| {
            if configured {
                one.variant == "fast"
            } else {
                !(self.large_mean && one.variant == "serial")
            }
        });
        all
    }

    fn stage(&self, rig: &mut Rig) -> Result<()> {
        let Self { batch, shape, activation, pool, awkward, .. } = *self;
        let ([z, dy, scales, biases, old], padded) =
            (self.noises(&rig.plan.target), padded(shape.channels));
        let z =
            rig.input("dz", Extent::pixels(batch, shape, padded, false), z).tensor(batch, shape);
        let (output, row) = (self.output(), Extent::row(shape.channels, padded));
        let extent = Extent::pixels(batch, output, padded, awkward);
        let y = rig.output("y", extent, dy.or_poison(false)).tensor(batch, output);
        let dy = rig.input("dy", extent, dy).tensor(batch, output);
        let scales = rig.input("scales", row, scales).slice();
        let biases = rig.input("biases", row, biases).slice();
        let [scale_gradient, bias_gradient, mean_sum, variance_sum, plain] =
            SUMS.map(|name| rig.output(name, row, old.or_poison(awkward)).slice());
        let (fresh, clock) = (awkward, &mut rig.clock);
        (clock.accumulate, clock.rolling_weight[usize::from(fresh)]) =
            (awkward.into(), ROLLING_WEIGHT);
        let norm = BatchNorm {
            z,
            scales,
            biases,
            scale_gradient,
            bias_gradient,
            mean_sum,
            variance_sum,
            fresh,
            activation,
            pool,
            shortcut: self.shortcut.map(|after| (dy, after)),
        };
        (rig.plan.layer_kernels.tuning, rig.plan.layer_kernels.groups) = (self.tuning, self.groups);
        batchnorm::bias_gradient(&mut rig.plan, self.shortcut.unwrap_or_default(), dy, dy, plain);
        let moments = self.moments.then(|| batchnorm::moments(&mut rig.plan, z));
        rig.operation(|plan| {
            let saved = norm.forward(plan, moments, y)?;
            norm.backward(plan, &saved, dy, None)
        })
    }

    fn expected(&self, target: &Target, effort: usize) -> Vec<Expected> {
        let channels = sample(self.shape.channels, (effort / (8 * self.pixels())).max(2));
        let outputs = self.batch * self.output().height * self.output().width;
        let windows = sample(outputs, (1 << 16) / channels.len());
        // At 1,000, f32 holds a value to 3e-5 of the deviation, and running sums are coarser still.
        let (sum, stored) = if self.large_mean { (5e-4, 1e-3) } else { tolerances(target) };
        let names = [("y", stored), ("dz", stored)].into_iter().chain(SUMS.map(|name| (name, sum)));
        let mut all: Vec<_> = names
            .map(|(name, tolerance)| Expected { name, tolerance, ..Expected::default() })
            .collect();
        for channel in channels {
            let values = self.reference(self.noises(target), channel, &windows);
            for (expected, values) in all.iter_mut().zip(values) {
                expected.places.extend(values.iter().map(|&(row, _)| [row as u32, channel as u32]));
                expected.values.extend(values.iter().map(|(_, value)| value));
            }
        }
        all
    }

    fn preview(&self) -> Option<(Box<dyn Case>, usize)> {
        let height = self.shape.height.min(2 * 2048_usize.div_ceil(self.shape.width));
        let small = Self { batch: 1, shape: Shape { height, ..self.shape }, ..*self };
        let factor = self.pixels() / small.pixels();
        (self.pixels() as u64 * (self.shape.channels as u64).max(64) > 1 << 22)
            .then(|| (Box::new(small) as _, factor))
    }
}
