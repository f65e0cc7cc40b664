//! Arrays between guards, filled with values that the host and the device both work out.

use anyhow::{Result, bail};
use half::bf16;

use crate::config::Shape;
use crate::fields;
use crate::ops::{Arg, Slice, Tensor, padded};

/// Values before and after every array. It keeps the alignment of the parameter arenas.
pub const GUARD: usize = 256;

/// The hash that kernels draw from.
pub fn scramble(mut x: u32) -> u32 {
    x = (x ^ x >> 16).wrapping_mul(0x85eb_ca6b);
    x = (x ^ x >> 13).wrapping_mul(0xc2b2_ae35);
    x ^ x >> 16
}

/// Uniform values that the host and `verify.cl` both work out from their index.
#[derive(Clone, Copy, Debug)]
pub struct Noise {
    pub seed: u32,
    /// There are two to this power different values, up to 23.
    pub bits: u32,
    pub centre: f32,
    pub spread: f32,
    pub is_bf16: bool,
}

impl Noise {
    /// `f32` values between -1 and 1.
    pub const fn new(seed: u32) -> Self {
        Self { seed, bits: 23, centre: 0.0, spread: 1.0, is_bf16: false }
    }

    /// `self` if the operation adds to the array, and else NaN, which it must overwrite.
    #[must_use]
    pub fn or_poison(self, accumulate: bool) -> Self {
        if accumulate { self } else { Self { centre: f32::NAN, ..self } }
    }

    /// `index` counts along the rows, without padding.
    pub fn at(&self, index: usize) -> f64 {
        let key = (index as u32).wrapping_add(self.seed.wrapping_mul(0x9e37_79b9));
        let x = scramble(key) >> (32 - self.bits);
        let unit = ((2 * x + 1) as i32 - (1 << self.bits)) as f32 / (1 << self.bits) as f32;
        let value = unit.mul_add(self.spread, self.centre);
        if self.is_bf16 { bf16::from_f32(value).to_f64() } else { value.into() }
    }
}

/// Rows of channels, each count without and with its zero padding.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub rows: (usize, usize),
    pub channels: (usize, usize),
    /// Whether the rows have gaps between them, as those of a view do.
    pub strided: bool,
    /// The width and height of an image, where the rows are pixels.
    pub image: [usize; 2],
}

impl Extent {
    pub fn matrix(rows: (usize, usize), channels: (usize, usize)) -> Self {
        Self { rows, channels, strided: false, image: [1; 2] }
    }

    pub fn row(channels: usize, padded: usize) -> Self {
        Self::matrix((1, 1), (channels, padded))
    }

    pub fn pixels(batch: usize, shape: Shape, padded: usize, strided: bool) -> Self {
        let (pixels, image) = (batch * shape.height * shape.width, [shape.width, shape.height]);
        Self { rows: (pixels, pixels), channels: (shape.channels, padded), strided, image }
    }

    /// A view of a wider tensor.
    pub fn view(batch: usize, shape: Shape) -> Self {
        Self::pixels(batch, shape, padded(shape.channels), true)
    }

    /// `count` values for each of these channels.
    pub fn planes(self, count: usize) -> Self {
        Self::matrix((count, count), self.channels)
    }

    pub fn stride(&self) -> usize {
        self.channels.1 + if self.strided { 8 } else { 0 }
    }
}

/// An array with guards around it.
#[derive(Clone, Copy)]
pub struct Array {
    pub name: &'static str,
    pub whole: Slice,
    /// The length of each guard, and the value in it.
    pub offset: usize,
    pub guard: f32,
    pub extent: Extent,
    /// What it starts as.
    pub noise: Noise,
}

impl Array {
    /// An operation's own scratch memory: a row of `len` values, and then `guard`.
    pub fn bare(whole: Slice, len: usize, noise: Noise, guard: f32) -> Self {
        Self { name: "", whole, offset: 0, guard, extent: Extent::row(len, len), noise }
    }

    pub fn slice(&self) -> Slice {
        self.whole.part(self.offset, self.whole.len - 2 * self.offset)
    }

    pub fn tensor(&self) -> Tensor {
        let Extent { rows, channels: (channels, padded), image: [width, height], .. } = self.extent;
        let (stride, batch) = (self.extent.stride(), rows.0 / (width * height));
        Tensor {
            stride,
            ..Tensor::dense(self.slice(), batch, Shape { width, height, channels }, padded)
        }
    }

    /// The value that a place starts as.
    pub fn at(&self, row: usize, channel: usize) -> f64 {
        self.noise.at(row * self.extent.channels.0 + channel)
    }

    /// What an operation adds its result to: nothing where it overwrites poison.
    pub fn old(&self, row: usize, channel: usize) -> f64 {
        if self.noise.centre.is_nan() { 0.0 } else { self.at(row, channel) }
    }

    /// All that it starts as, without padding.
    pub fn values(&self) -> Vec<f64> {
        (0..self.extent.rows.0 * self.extent.channels.0).map(|at| self.noise.at(at)).collect()
    }

    /// The `Layout` of `verify.cl`.
    pub fn layout(&self) -> Arg {
        let Noise { seed, bits, centre, spread, is_bf16 } = self.noise;
        let (Extent { rows, channels, .. }, stride) = (self.extent, self.extent.stride().max(1));
        let sizes = [self.whole.len, self.offset, stride, rows.0, rows.1, channels.0, channels.1];
        fields![Arg::joined(sizes), is_bf16, seed, bits, centre, spread, self.guard, centre * 0.0]
    }

    /// Fails with the first of the faults that `verify_scan` found.
    pub fn report(&self, faults: &[u32]) -> Result<f64> {
        let kinds =
            ["was written, and lies outside it", "is padding, and not zero", "is not finite"];
        let Some((&at, kind)) = faults.iter().zip(kinds).find(|(at, _)| **at != u32::MAX) else {
            return Ok(0.0);
        };
        let (at, stride) = (i64::from(at) - self.offset as i64, self.extent.stride().max(1) as i64);
        bail!("{}[{}][{}] {kind}", self.name, at.div_euclid(stride), at.rem_euclid(stride))
    }
}
