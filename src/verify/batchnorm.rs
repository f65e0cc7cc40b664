//! The reference for batch norm with its activation and pool, forward and backward.

use anyhow::Result;
use rayon::prelude::*;

use super::channel::{self, Channel, SUMS, total};
use super::expected::sample;
use super::{Candidate, Case, Expected, Extent, Noise, Rig, activate, notes};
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

    /// Adds one channel to `all`: y and δz at the `windows` given, [`SUMS`] and [`PLAIN_SUM`].
    /// Nothing if rounding could decide the side of the activation's bend, or a contest in the pool.
    fn reference(&self, rig: &Rig, at: usize, windows: &[usize], all: &mut [Expected]) {
        let [z, dy] = [rig["dz"], rig["dy"]].map(|array| move |pixel| array.at(pixel, at));
        let [scale, bias] = ["scales", "biases"].map(|name| rig[name].at(0, at));
        let z: Vec<_> = (0..self.pixels()).into_par_iter().map(z).collect();
        let pooled = self.pool.then_some(self.shape.width);
        let channel @ Channel { mean, deviation, .. } =
            Channel::new(&z, pooled, self.activation, [scale, bias]);
        let bend = 64.0 * (mean - bias * deviation / scale); // z is a whole number of 64ths
        let clearance = (bend - bend.round()).abs() / 64.0 * scale.abs() / deviation;
        if clearance < 1e-5 && self.activation != Activation::Linear || scale.abs() < 1e-3 {
            return;
        }
        let term = |at| dy(at) * activate(self.shortcut.unwrap_or_default(), dy(at)).1;
        let sums = channel.sums(term);
        for &window in windows {
            let (_, y, _) = channel.winner(window);
            let y = self.shortcut.map_or(y, |after| activate(after, y + dy(window)).0);
            all[0].push(window, at, y);
            // With fewer pixels, δz is what is left when its terms cancel.
            let deltas = channel.dz(window, term(window), sums).filter(|_| z.len() >= 8);
            deltas.for_each(|(pixel, dz)| all[1].push(pixel, at, dz));
        }
        let sums = sums.into_iter().chain([total(channel.windows(), term)]);
        for (expected, sum) in all[2..].iter_mut().zip(sums) {
            expected.push(0, at, sum + rig[expected.name].old(0, at));
        }
    }
}

impl Case for BatchNormCase {
    fn name(&self) -> String {
        let tuning = match self.tuning {
            Some(Tuning::Items(items)) => format!("tuning {items}"),
            _ => "tuning filters/4".into(),
        };
        let notes = notes([
            (self.pool, "pool"),
            (self.shortcut.is_some(), "shortcut"),
            (self.awkward, "adding, views"),
            (self.large_mean, "large mean"),
            (self.tuning.is_some(), &tuning),
            (self.groups.is_some(), &format!("groups {}", self.groups.unwrap_or(0))),
        ]);
        format!("batchnorm {}x{}, {}{notes}", self.batch, self.shape, self.activation.name())
    }

    fn candidates(&self, target: &Target) -> Vec<Candidate> {
        let (pixels, channels, moments) = (self.pixels(), self.shape.channels, self.moments);
        let mut all =
            Candidate::all(batchnorm::VARIANTS, target, &Problem { pixels, channels, moments });
        if self.tuning.is_some() || self.groups.is_some() {
            all.retain(|one| one.variant == "fast");
        }
        all.retain(|one| !(self.large_mean && one.variant == "serial"));
        all
    }

    fn stage(&self, rig: &mut Rig) -> Result<()> {
        let Self { batch, shape, activation, pool, awkward, .. } = *self;
        // Coarse values tie in the pool, and keep clear of the bend of an activation.
        let (bits, centre, spread) =
            if self.large_mean { (23, 1000.0, 3.0_f32.sqrt()) } else { (7, 0.5, 2.0) };
        let (z, padded) = (Noise { bits, centre, spread, ..rig.stored(1) }, padded(shape.channels));
        let dy = Noise { centre: if self.large_mean { 0.0 } else { 0.25 }, ..rig.stored(2) };
        let z = rig.input("dz", Extent::pixels(batch, shape, padded, false), z).tensor();
        let extent = Extent::pixels(batch, channel::output(shape, pool), padded, awkward);
        let y = rig.output("y", extent, dy.or_poison(false)).tensor();
        let dy = rig.input("dy", extent, dy).tensor();
        let plain =
            rig.output(PLAIN_SUM, extent.planes(1), Noise::new(5).or_poison(awkward)).slice();
        let norm = channel::stage(rig, z, 3, awkward);
        let shortcut = self.shortcut.map(|after| (dy, after));
        let norm = BatchNorm { activation, pool, shortcut, ..norm };
        (rig.plan.layer_kernels.tuning, rig.plan.layer_kernels.groups) = (self.tuning, self.groups);
        batchnorm::bias_gradient(&mut rig.plan, self.shortcut.unwrap_or_default(), dy, dy, plain);
        let moments = self.moments.then(|| batchnorm::moments(&mut rig.plan, z, None));
        rig.operation(|plan| {
            let saved = norm.forward(plan, moments, y)?;
            let is_linear = self.shortcut.unwrap_or_default() == Activation::Linear;
            let terms = (!is_linear).then(|| plan.tensor(batch, shape));
            let sums =
                terms.and_then(|terms| norm.shortcut_backward(plan, &saved, [dy, dy, terms]));
            norm.backward(plan, &saved, terms.unwrap_or(dy), sums);
            Ok(())
        })
    }

    fn expected(&self, rig: &Rig, effort: usize) -> Vec<Expected> {
        let channels = sample(self.shape.channels, (effort / (8 * self.pixels())).max(2));
        let windows = sample(rig["y"].extent.rows.0, (1 << 16) / channels.len());
        // At 1,000, f32 holds a value to 3e-5 of the deviation, and running sums are coarser still.
        let (sum, stored) = if self.large_mean { (5e-4, 1e-3) } else { rig.tolerances() };
        let mut all = Vec::from(["y", "dz"].map(|name| Expected::new(name, stored)));
        all.extend(SUMS.into_iter().chain([PLAIN_SUM]).map(|name| Expected::new(name, sum)));
        for channel in channels {
            self.reference(rig, channel, &windows, &mut all);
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
