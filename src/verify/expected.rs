//! What a reference says that an output should hold, and how near it must come.

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::{Array, Noise};

/// What some places of an output should hold.
#[derive(Clone, Debug)]
pub struct Expected {
    pub name: &'static str,
    /// Row and channel.
    pub places: Vec<[u32; 2]>,
    pub values: Vec<f64>,
    /// The error allowed, as a share of a value's size plus the typical size.
    pub tolerance: f64,
}

impl Expected {
    /// No place yet.
    pub fn new(name: &'static str, tolerance: f64) -> Self {
        Self { name, tolerance, places: Vec::new(), values: Vec::new() }
    }

    pub fn push(&mut self, row: usize, channel: usize, value: f64) {
        self.places.push([row as u32, channel as u32]);
        self.values.push(value);
    }

    /// Every place of an array, whose rows hold `channels` values each.
    pub fn whole(name: &'static str, channels: usize, values: Vec<f64>, tolerance: f64) -> Self {
        let places = (0..values.len()).map(|at| [(at / channels) as u32, (at % channels) as u32]);
        Self { name, places: places.collect(), values, tolerance }
    }

    /// About `share` of an array's places, with the `value` that each row and channel is to gain.
    pub fn sampled(
        of: Array,
        share: f64,
        tolerance: f64,
        value: impl Fn(usize, usize) -> f64 + Sync,
    ) -> Self {
        let (len, width) = (of.extent.rows.0 * of.extent.channels.0, of.extent.channels.0);
        let all = sample(len, ((len as f64 * share) as usize).clamp(16, 1 << 16));
        let all = all.par_iter().map(|at| (at / width, at % width));
        let place = |(row, at)| ([row as u32, at as u32], value(row, at) + of.old(row, at));
        let (places, values) = all.map(place).unzip();
        Self { name: of.name, places, values, tolerance }
    }

    /// The largest error of `found`, which fails if it is over the tolerance or NaN.
    pub fn compare(&self, found: impl IntoIterator<Item = f64>) -> Result<f64> {
        let finite = self.values.iter().filter(|value| value.is_finite());
        let squares: f64 = finite.map(|value| value * value).sum();
        let typical = if squares > 0.0 { (squares / self.values.len() as f64).sqrt() } else { 1.0 };
        let mut worst = 0.0_f64;
        for ((found, &wanted), [row, channel]) in
            found.into_iter().zip(&self.values).zip(&self.places)
        {
            let same = found == wanted;
            let error = if same { 0.0 } else { (found - wanted).abs() / (wanted.abs() + typical) };
            ensure!(
                error <= self.tolerance,
                "{}[{row}][{channel}] is {found:.6e}, not {wanted:.6e} (error {error:.1e}, allowed {:.0e})",
                self.name,
                self.tolerance
            );
            worst = worst.max(error);
        }
        Ok(worst)
    }
}

/// Up to `count` different places below `len`: all of them, or else both ends and a scatter.
pub fn sample(len: usize, count: usize) -> Vec<usize> {
    if len <= count {
        return (0..len).collect();
    }
    let scatter = |n| ((Noise::new(0).at(n) + 1.0) / 2.0 * len as f64) as usize;
    let ends = (0..count.div_ceil(8)).flat_map(|at| [at, len - 1 - at]);
    let places: std::collections::BTreeSet<_> =
        ends.chain((0..).map(scatter)).take(count).collect();
    places.into_iter().collect()
}
