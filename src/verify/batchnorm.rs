//! The reference for batch norm with its activation and pool, forward and backward.

use std::fmt::Display;

use anyhow::Result;
use rayon::prelude::*;

use super::channel::{self, Channel, SUMS, total};
use super::rig::{Extent, Noise, sample};
use super::{Candidate, Case, Expected, Rig, activate, notes, tolerances};
use crate::config::{Activation, Shape, Tuning};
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

/// Not batch norm's output, but that of a plain bias under δy.
const PLAIN_SUM: &str = "sum of dy";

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

    /// Adds one channel to `all`: y and δz at the `windows` given, [`SUMS`] and [`PLAIN_SUM`].
    /// Nothing if rounding could decide the side of the activation's bend, or a contest in the pool.
    fn reference(&self, noises: [Noise; 5], at: usize, windows: &[usize], all: &mut [Expected]) {
        let [z, dy] = [0, 1].map(|i| move |pixel| noises[i].at(pixel * self.shape.channels + at));
        let [scale, bias, old] = [2, 3, 4].map(|i| noises[i].at(at));
        let z: Vec<_> = (0..self.pixels()).into_par_iter().map(z).collect();
        let pooled = self.pool.then_some(self.shape.width);
        let channel @ Channel { mean, deviation, .. } =
            Channel::new(&z, pooled, self.activation, [scale, bias]);
        let bend = 64.0 * (mean - bias * deviation / scale); // z is a whole number of 64ths
        let clearance = (bend - bend.round()).abs() / 64.0 * scale.abs() / deviation;
        if clearance < 1e-5 && self.activation != Activation::Linear || scale.abs() < 1e-3 {
            return;
        }
        let sums = channel.sums(dy);
        for &window in windows {
            let (_, y, _) = channel.winner(window);
            let y = self.shortcut.map_or(y, |after| activate(after, y + dy(window)).0);
            all[0].push(window, at, y);
            // With fewer pixels, δz is what is left when its terms cancel.
            let deltas = channel.dz(window, dy(window), sums).filter(|_| z.len() >= 8);
            deltas.for_each(|(pixel, dz)| all[1].push(pixel, at, dz));
        }
        let plain = |at| dy(at) * activate(self.shortcut.unwrap_or_default(), dy(at)).1;
        let sums = sums.into_iter().chain([total(channel.windows(), plain)]);
        for (expected, sum) in all[2..].iter_mut().zip(sums) {
            expected.push(0, at, sum + if self.awkward { old } else { 0.0 });
        }
    }
}

impl Display for BatchNormCase {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "batchnorm {}x{}, {}", self.batch, self.shape, self.activation.name())?;
        let all = [
            (self.pool, "pool"),
            (self.shortcut.is_some(), "shortcut"),
            (self.awkward, "adding, views"),
            (self.large_mean, "large mean"),
        ];
        f.write_str(&notes(all))?;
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
        let z = rig.input("dz", Extent::pixels(batch, shape, padded, false), z).tensor();
        let (output, row) = (self.output(), Extent::row(shape.channels, padded));
        let extent = Extent::pixels(batch, output, padded, awkward);
        let y = rig.output("y", extent, dy.or_poison(false)).tensor();
        let dy = rig.input("dy", extent, dy).tensor();
        let plain = rig.output(PLAIN_SUM, row, old.or_poison(awkward)).slice();
        let norm = channel::stage(rig, z, [scales, biases, old], awkward);
        let shortcut = self.shortcut.map(|after| (dy, after));
        let norm = BatchNorm { activation, pool, shortcut, ..norm };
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
        let mut all = Vec::from(["y", "dz"].map(|name| Expected::new(name, stored)));
        all.extend(SUMS.into_iter().chain([PLAIN_SUM]).map(|name| Expected::new(name, sum)));
        for channel in channels {
            self.reference(self.noises(target), channel, &windows, &mut all);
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
