//! Batch norm with its activation and pool, as the references of two operations need it.

use rayon::prelude::*;

use super::{Extent, Noise, Rig, activate};
use crate::config::{Activation, Shape};
use crate::format::BATCH_NORM_EPSILON;
use crate::ops::Tensor;
use crate::ops::batchnorm::BatchNorm;

/// The outputs that have one value for each channel.
pub const SUMS: [&str; 4] = ["scale gradient", "bias gradient", "rolling mean", "rolling variance"];
const ROLLING_WEIGHT: f32 = 0.75;

/// A linear batch norm of `z` between guards. Its noises take three seeds from `seed` on, and some
/// of its scales are negative.
pub fn stage(rig: &mut Rig, z: Tensor, seed: u32, adds: bool) -> BatchNorm {
    let row = Extent::row(z.channels, z.padded);
    let [scale_gradient, bias_gradient, mean_sum, variance_sum] =
        SUMS.map(|name| rig.output(name, row, Noise::new(seed + 2).or_poison(adds)).slice());
    rig.clock.accumulate = adds.into();
    rig.clock.rolling_weight[usize::from(adds)] = ROLLING_WEIGHT;
    BatchNorm {
        z,
        scales: rig.input("scales", row, Noise { centre: 0.5, ..Noise::new(seed) }).slice(),
        biases: rig.input("biases", row, Noise::new(seed + 1)).slice(),
        scale_gradient,
        bias_gradient,
        mean_sum,
        variance_sum,
        fresh: adds,
        activation: Activation::Linear,
        pool: false,
        shortcut: None,
    }
}

/// The shape of y.
pub fn output(z: Shape, pool: bool) -> Shape {
    if pool { Shape { width: z.width / 2, height: z.height / 2, ..z } } else { z }
}

pub fn total(len: usize, term: impl Fn(usize) -> f64 + Send + Sync) -> f64 {
    (0..len).into_par_iter().with_min_len(1 << 14).map(term).sum()
}

/// One channel, in float64. A window is the pixels behind one output.
pub struct Channel<'a> {
    pub z: &'a [f64],
    /// The width of z, if it is pooled.
    pub pooled: Option<usize>,
    pub activation: Activation,
    pub scale: f64,
    pub bias: f64,
    pub mean: f64,
    pub deviation: f64,
}

impl<'a> Channel<'a> {
    pub fn new(z: &'a [f64], pooled: Option<usize>, activation: Activation, own: [f64; 2]) -> Self {
        let ([scale, bias], count) = (own, z.len() as f64);
        let mean = total(z.len(), |pixel| z[pixel]) / count;
        let variance = total(z.len(), |pixel| (z[pixel] - mean).powi(2)) / count;
        let deviation = (variance + f64::from(BATCH_NORM_EPSILON)).sqrt();
        Self { z, pooled, activation, scale, bias, mean, deviation }
    }

    pub fn windows(&self) -> usize {
        self.z.len() / self.pooled.map_or(1, |_| 4)
    }

    fn cells(&self, window: usize) -> impl Iterator<Item = usize> + use<> {
        let (first, width, count) = match self.pooled {
            Some(width) => (2 * window + 2 * window / width * width, width, 4),
            None => (window, 0, 1),
        };
        [first, first + 1, first + width, first + width + 1].into_iter().take(count)
    }

    fn normal(&self, pixel: usize) -> f64 {
        (self.z[pixel] - self.mean) / self.deviation
    }

    /// The pixel of a window's first maximum, with the activation's value and slope there.
    pub fn winner(&self, window: usize) -> (usize, f64, f64) {
        let activated = self.cells(window).map(|pixel| {
            let (y, slope) = activate(self.activation, self.scale * self.normal(pixel) + self.bias);
            (pixel, y, slope)
        });
        activated.reduce(|best, next| if next.1 > best.1 { next } else { best }).expect("a cell")
    }

    /// [`SUMS`], given each window's δ.
    pub fn sums(&self, dy: impl Fn(usize) -> f64 + Sync) -> [f64; 4] {
        let gradient = |factor: &(dyn Fn(usize) -> f64 + Sync)| {
            total(self.windows(), |window| {
                let (pixel, _, slope) = self.winner(window);
                dy(window) * slope * factor(pixel)
            })
        };
        let squares = total(self.z.len(), |pixel| (self.z[pixel] - self.mean).powi(2));
        let (weight, variance) =
            (f64::from(ROLLING_WEIGHT), squares / (self.z.len().max(2) - 1) as f64);
        let [scale, bias] = [gradient(&|pixel| self.normal(pixel)), gradient(&|_| 1.0)];
        [scale, bias, weight * self.mean, weight * variance]
    }

    /// Each pixel of a window with the δ of its z, given the window's δ and the [`Self::sums`].
    pub fn dz(&self, window: usize, dy: f64, sums: [f64; 4]) -> impl Iterator<Item = (usize, f64)> {
        let (winner, _, slope) = self.winner(window);
        self.cells(window).map(move |pixel| {
            let own = if pixel == winner { dy * slope } else { 0.0 };
            let shared = (sums[1] + self.normal(pixel) * sums[0]) / self.z.len() as f64;
            (pixel, self.scale / self.deviation * (own - shared))
        })
    }
}
