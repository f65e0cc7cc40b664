//! A plan that surrounds one operation with launches that fill its inputs and inspect its outputs.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use bytemuck::{Pod, Zeroable};
use half::bf16;
use rayon::prelude::*;

use crate::config::Shape;
use crate::ops::{Arg, Clock, Plan, Replay, Slice, Target, Tensor, padded};
use crate::{args, kernel};

/// Values before and after every array. It keeps the alignment of the parameter arenas.
const GUARD: usize = 256;
/// What surrounds an output. An input is surrounded by NaN, so that a stray read shows too.
const SENTINEL: f32 = -12288.0;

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
    pub fn new(seed: u32) -> Self {
        Self { seed, bits: 23, centre: 0.0, spread: 1.0, is_bf16: false }
    }

    /// The same in the target's precision.
    pub fn stored(target: &Target, seed: u32) -> Self {
        Self { is_bf16: target.is_bf16(), ..Self::new(seed) }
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

    pub fn first(&self, count: usize) -> Vec<f64> {
        (0..count).map(|index| self.at(index)).collect()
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
}

/// Mirrored in `verify.cl`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Layout {
    sizes: [u32; 10],
    values: [f32; 4],
}

/// An array with guards around it.
#[derive(Clone, Copy)]
pub struct Array {
    name: &'static str,
    whole: Slice,
    stride: usize,
    extent: Extent,
    layout: Layout,
}

impl Array {
    pub fn slice(&self) -> Slice {
        self.whole.part(GUARD, self.whole.len - 2 * GUARD)
    }

    pub fn tensor(&self) -> Tensor {
        let Extent { rows, channels: (channels, padded), image: [width, height], .. } = self.extent;
        let (buffer, stride, batch) = (self.whole.buffer, self.stride, rows.0 / (width * height));
        Tensor { buffer, offset: GUARD, stride, batch, height, width, channels, padded }
    }
}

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

    /// Takes about `share` of an array's places, with the `value` at each row and channel.
    #[must_use]
    pub fn sampled(
        self,
        of: Extent,
        share: f64,
        value: impl Fn(usize, usize) -> f64 + Sync,
    ) -> Self {
        let (len, width) = (of.rows.0 * of.channels.0, of.channels.0);
        let all = sample(len, ((len as f64 * share) as usize).clamp(16, 1 << 16));
        let places = all.iter().map(|at| [at / width, at % width].map(|n| n as u32)).collect();
        let values = all.par_iter().map(|at| value(at / width, at % width)).collect();
        Self { places, values, ..self }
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

/// Reads what a trial left, and gives its error.
type Verdict = Box<dyn Fn(&Replay) -> Result<f64> + Send + Sync>;

pub struct Rig {
    pub plan: Plan,
    pub clock: Clock,
    /// The steps of the operation itself.
    pub timed: Range<usize>,
    arrays: Vec<Array>,
    /// Results that must have the same bits every time.
    results: Vec<Slice>,
    verdicts: Vec<Verdict>,
}

impl Rig {
    pub fn new(target: &Target) -> Self {
        let (plan, clock) = (Plan::new(target), Clock::default());
        Self { plan, clock, timed: 0..0, arrays: vec![], results: vec![], verdicts: vec![] }
    }

    pub fn input(&mut self, name: &'static str, extent: Extent, noise: Noise) -> Array {
        self.array(name, extent, noise, f32::NAN)
    }

    /// An array that starts as `noise`. If that is poison, so is its padding.
    pub fn output(&mut self, name: &'static str, extent: Extent, noise: Noise) -> Array {
        self.array(name, extent, noise, SENTINEL)
    }

    fn array(&mut self, name: &'static str, extent: Extent, noise: Noise, guard: f32) -> Array {
        let Extent { rows, channels, strided, .. } = extent;
        let stride = channels.1 + if strided { 8 } else { 0 };
        let whole =
            self.plan.scratch(2 * GUARD + rows.1 * stride, if noise.is_bf16 { 2 } else { 4 });
        let array = describe(name, whole, (GUARD, stride), extent, noise, guard);
        self.launch("verify_fill", whole.len, array, vec![]);
        self.arrays.push(array);
        array
    }

    fn launch(&mut self, kernel: &'static str, items: usize, array: Array, rest: Vec<Arg>) {
        let args = [args![array.whole, Arg::value(array.layout)], rest].concat();
        self.plan.launch(&kernel!("verify.cl"), kernel, self.plan.items(items), args);
    }

    /// Adds the operation under test.
    pub fn operation<T>(&mut self, add: impl FnOnce(&mut Plan) -> Result<T>) -> Result<T> {
        let start = self.plan.steps.len();
        let result = add(&mut self.plan)?;
        self.timed = start..self.plan.steps.len();
        Ok(result)
    }

    /// Copies some places of an array to where the host can read them.
    fn gather(&mut self, array: Array, places: &[[u32; 2]]) -> Slice {
        let (samples, found) = (self.plan.constant(places), self.plan.floats(places.len()));
        self.plan.keep(found.buffer);
        self.launch("verify_gather", places.len(), array, args![samples, places.len(), found]);
        self.results.push(found);
        found
    }

    /// A copy of `f32` scratch memory that the host can read.
    pub fn copy(&mut self, values: Slice) -> Slice {
        let (extent, frame) = (Extent::row(values.len, values.len), (0, values.len));
        let places: Vec<_> = (0..values.len as u32).map(|at| [0, at]).collect();
        self.gather(describe("", values, frame, extent, Noise::new(0), 0.0), &places)
    }

    pub fn require(&mut self, check: impl Fn(&Replay) -> Result<f64> + Send + Sync + 'static) {
        self.verdicts.push(Box::new(check));
    }

    /// Adds the launches that inspect every array, and then poison all scratch memory.
    pub fn seal(&mut self, expected: &[Expected]) {
        for array in self.arrays.clone() {
            let expected = expected.iter().find(|expected| expected.name == array.name).cloned();
            let faults = self.plan.constant(&[u32::MAX; 3]);
            self.launch("verify_scan", array.whole.len, array, args![expected.is_some(), faults]);
            self.require(move |replay| report(array, &replay.read(faults)?));
            if let Some(expected) = expected {
                let found = self.gather(array, &expected.places);
                self.require(move |replay| {
                    expected.compare(replay.read_floats(found)?.into_iter().map(f64::from))
                });
            }
        }
        for scratch in self.plan.temporaries() {
            if self.arrays.iter().all(|array| array.whole.buffer != scratch.buffer) {
                let noise = Noise { is_bf16: true, ..Noise::new(0) };
                let poison = describe("", scratch, (0, 1), Extent::row(0, 0), noise, f32::NAN);
                self.launch("verify_fill", scratch.len, poison, vec![]);
            }
        }
    }

    /// Runs the sealed plan twice, the second time on poisoned scratch memory, and gives the
    /// largest error. It fails if a result is wrong, or differs between the runs.
    pub fn judge(&self, replay: &mut Replay) -> Result<f64> {
        let (mut worst, mut runs) = (0.0_f64, Vec::new());
        for _ in 0..2 {
            replay.run(&self.clock)?;
            for verdict in &self.verdicts {
                worst = worst.max(verdict(replay)?);
            }
            let bits = self.results.iter().map(|&result| replay.read::<u32>(result));
            runs.push(bits.collect::<Result<Vec<_>>>()?);
        }
        ensure!(runs[0] == runs[1], "two runs on the same input gave different bits");
        Ok(worst)
    }
}

fn describe(
    name: &'static str,
    whole: Slice,
    (offset, stride): (usize, usize),
    extent: Extent,
    Noise { seed, bits, centre, spread, is_bf16 }: Noise,
    guard: f32,
) -> Array {
    let Extent { rows, channels, .. } = extent;
    let sizes = [whole.len, offset, stride.max(1), rows.0, rows.1, channels.0, channels.1];
    let mut layout = Layout { sizes: [0; 10], values: [centre, spread, guard, centre * 0.0] };
    layout.sizes[..7].copy_from_slice(&sizes.map(|size| size as u32));
    layout.sizes[7..].copy_from_slice(&[is_bf16.into(), seed, bits]);
    Array { name, whole, stride, extent, layout }
}

fn report(array: Array, faults: &[u32]) -> Result<f64> {
    let kinds = ["was written, and lies outside it", "is padding, and not zero", "is not finite"];
    match faults.iter().zip(kinds).find(|(at, _)| **at != u32::MAX) {
        Some((&at, kind)) => {
            let (at, stride) = (i64::from(at) - GUARD as i64, array.stride.max(1) as i64);
            bail!("{}[{}][{}] {kind}", array.name, at.div_euclid(stride), at.rem_euclid(stride))
        }
        None => Ok(0.0),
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
