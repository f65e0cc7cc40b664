//! A plan that surrounds one operation with launches that fill its inputs and inspect its outputs.

use std::ops::{Index, Range};
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::array::GUARD;
use super::{Array, Case, Expected, Extent, Noise, PLAIN};
use crate::ops::{Arg, Choice, Chosen, Clock, Plan, Replay, Slice, Target};
use crate::{args, kernel};

/// What surrounds an output. An input is surrounded by NaN, so that a stray read shows too.
const SENTINEL: f32 = -12288.0;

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

impl Index<&str> for Rig {
    type Output = Array;

    fn index(&self, name: &str) -> &Array {
        self.arrays.iter().find(|array| array.name == name).expect("the case staged this array")
    }
}

impl Rig {
    pub fn staged(target: &Target, case: &dyn Case) -> Result<Self> {
        let (plan, clock) = (Plan::new(target), Clock::default());
        let (arrays, results, verdicts) = Default::default();
        let mut rig = Self { plan, clock, timed: 0..0, arrays, results, verdicts };
        case.stage(&mut rig).map(|()| rig)
    }

    /// [`Noise::new`] in the target's precision.
    pub fn stored(&self, seed: u32) -> Noise {
        Noise { is_bf16: self.plan.target.is_bf16(), ..Noise::new(seed) }
    }

    /// The error allowed in a sum kept in `f32`, and in a value of a tensor.
    ///
    /// Sums of thousands of terms and Winograd's transforms lose up to three of `f32`'s seven digits.
    /// Tensor cores truncate as they add. A bf16 value has eight bits, and may be rounded twice.
    pub fn tolerances(&self) -> (f64, f64) {
        if self.plan.target.is_bf16() { (1e-3, 1e-2) } else { (1e-4, 1e-4) }
    }

    pub fn input(&mut self, name: &'static str, extent: Extent, noise: Noise) -> Array {
        self.array(name, extent, noise, f32::NAN)
    }

    /// An array that starts as `noise`. If that is poison, so is its padding.
    pub fn output(&mut self, name: &'static str, extent: Extent, noise: Noise) -> Array {
        self.array(name, extent, noise, SENTINEL)
    }

    fn array(&mut self, name: &'static str, extent: Extent, noise: Noise, guard: f32) -> Array {
        let len = 2 * GUARD + extent.rows.1 * extent.stride();
        let whole = self.plan.scratch(len, if noise.is_bf16 { 2 } else { 4 });
        let array = Array { name, whole, offset: GUARD, extent, noise, guard };
        self.launch("verify_fill", whole.len, array, vec![]);
        self.arrays.push(array);
        array
    }

    fn launch(&mut self, kernel: &'static str, items: usize, array: Array, rest: Vec<Arg>) {
        let args = [args![array.whole, array.layout()], rest].concat();
        self.plan.launch(&kernel!("verify.cl"), kernel, self.plan.items(items), args);
    }

    /// Adds the operation under test.
    pub fn operation<T>(&mut self, add: impl FnOnce(&mut Plan) -> Result<T>) -> Result<T> {
        let start = self.plan.steps.len();
        let result = add(&mut self.plan)?;
        self.timed = start..self.plan.steps.len();
        Ok(result)
    }

    /// Adds an operation that has no variants.
    pub fn plain(&mut self, add: impl FnOnce(&mut Plan) -> Result<()>) -> Result<()> {
        self.operation(add)?;
        let choice = Choice { variant: PLAIN.into(), tiling: Default::default() };
        let (problem, operation) = (PLAIN.into(), Arc::new(()));
        self.plan.chosen.push(Chosen { layer: None, key: "", problem, operation, choice });
        Ok(())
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
        let places: Vec<_> = (0..values.len as u32).map(|at| [0, at]).collect();
        self.gather(Array::bare(values, values.len, Noise::new(0), 0.0), &places)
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
            self.require(move |replay| array.report(&replay.read(faults)?));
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
                let poison = Array::bare(scratch, 0, noise, f32::NAN);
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
