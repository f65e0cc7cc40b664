//! The reference for the reductions.

use std::fmt::Display;

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::rig::{Extent, Noise};
use super::{Candidate, Case, Expected, Rig};
use crate::ops::Target;
use crate::ops::reduce::{self, Operation, Problem};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReduceCase {
    pub problem: Problem,
    pub accumulate: bool,
}

impl ReduceCase {
    pub fn new(operation: Operation, rows: usize, length: usize) -> Self {
        Self { problem: Problem { operation, rows, length }, accumulate: false }
    }

    /// Values of both signs whose sum does not cancel; coarse ones, which tie, for arg-max.
    fn noise(&self) -> Noise {
        let bits = if self.problem.operation == Operation::Sum { 23 } else { 10 };
        Noise { bits, centre: 0.5, ..Noise::new(1) }
    }

    fn row(&self, row: usize) -> impl IndexedParallelIterator<Item = f64> {
        let (noise, length) = (self.noise(), self.problem.length);
        (row * length..(row + 1) * length).into_par_iter().map(move |at| noise.at(at))
    }

    /// The maximum of a row, and its first index.
    fn largest(&self, row: usize) -> (f64, u32) {
        let order = |a: &(usize, f64), b: &(usize, f64)| a.1.total_cmp(&b.1).then(b.0.cmp(&a.0));
        let largest = self.row(row).enumerate().max_by(order);
        largest.map_or((f64::NEG_INFINITY, u32::MAX), |(at, value)| (value, at as u32))
    }
}

const OLD: Noise = Noise { seed: 2, bits: 23, centre: 0.0, spread: 0.25, is_bf16: false };

impl Display for ReduceCase {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "reduce {}{}", self.problem, if self.accumulate { ", adding" } else { "" })
    }
}

impl Case for ReduceCase {
    fn candidates(&self, target: &Target) -> Vec<Candidate> {
        Candidate::all(reduce::VARIANTS, target, &self.problem)
    }

    fn stage(&self, rig: &mut Rig) -> Result<()> {
        let (case, Problem { operation, rows, length }) = (*self, self.problem);
        let values = Extent::row(rows * length, rows * length);
        let values = rig.input("values", values, self.noise()).slice();
        let results = Extent::row(rows * operation.words(), rows * operation.words());
        let results = rig.output("results", results, OLD.or_poison(self.accumulate)).slice();
        rig.clock.accumulate = self.accumulate.into();
        if operation == Operation::Sum {
            return rig.operation(|plan| reduce::sum(plan, values, results));
        }
        rig.operation(|plan| reduce::arg_max(plan, values, results))?;
        let results = rig.copy(results);
        rig.require(move |replay| {
            for (row, [value, at]) in replay.read::<[u32; 2]>(results)?.into_iter().enumerate() {
                let (found, wanted) = ((f64::from(f32::from_bits(value)), at), case.largest(row));
                ensure!(found == wanted, "row {row} has its maximum at {wanted:?}, not {found:?}");
            }
            Ok(0.0)
        });
        Ok(())
    }

    fn expected(&self, _: &Target, _: usize) -> Vec<Expected> {
        let Problem { operation, rows, length } = self.problem;
        let sum =
            |row| self.row(row).sum::<f64>() + if self.accumulate { OLD.at(row) } else { 0.0 };
        // Rounding wanders as the root of the number of additions, until in `serial` the total is
        // so large that values fall off its end.
        let tolerance = 1e-6 + 1e-7 * (length as f64).sqrt();
        let places = (0..rows as u32).map(|row| [0, row]).collect();
        let sums = || Expected {
            name: "results",
            places,
            values: (0..rows).map(sum).collect(),
            tolerance,
        };
        (operation == Operation::Sum).then(sums).into_iter().collect()
    }

    fn preview(&self) -> Option<(Box<dyn Case>, usize)> {
        let Problem { operation, rows, length } = self.problem;
        (length > 1 << 19)
            .then(|| (Box::new(Self::new(operation, rows, 1 << 18)) as _, length >> 18))
    }
}
