//! The reference for the reductions.

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::{Array, Candidate, Case, Expected, Extent, Noise, Rig, notes};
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

    fn row(&self, values: Array, row: usize) -> impl IndexedParallelIterator<Item = f64> {
        let length = self.problem.length;
        (row * length..(row + 1) * length).into_par_iter().map(move |at| values.noise.at(at))
    }

    /// The maximum of a row, and its first index.
    fn largest(&self, values: Array, row: usize) -> (f64, u32) {
        let order = |a: &(usize, f64), b: &(usize, f64)| a.1.total_cmp(&b.1).then(b.0.cmp(&a.0));
        let largest = self.row(values, row).enumerate().max_by(order);
        largest.map_or((f64::NEG_INFINITY, u32::MAX), |(at, value)| (value, at as u32))
    }
}

impl Case for ReduceCase {
    fn name(&self) -> String {
        format!("reduce {}{}", self.problem, notes([(self.accumulate, "adding")]))
    }

    fn candidates(&self, target: &Target) -> Vec<Candidate> {
        Candidate::all(reduce::VARIANTS, target, &self.problem)
    }

    fn stage(&self, rig: &mut Rig) -> Result<()> {
        let (case, Problem { operation, rows, length }) = (*self, self.problem);
        // Values of both signs whose sum does not cancel; coarse ones, which tie, for arg-max.
        let bits = if operation == Operation::Sum { 23 } else { 10 };
        let noise = Noise { bits, centre: 0.5, ..Noise::new(1) };
        let old = Noise { spread: 0.25, ..Noise::new(2) }.or_poison(self.accumulate);
        let [ins, outs] =
            [length, operation.words()].map(|len| Extent::row(rows * len, rows * len));
        let (values, results) = (rig.input("values", ins, noise), rig.output("results", outs, old));
        let results = results.slice();
        rig.clock.accumulate = self.accumulate.into();
        if operation == Operation::Sum {
            return rig.operation(|plan| reduce::sum(plan, values.slice(), results));
        }
        rig.operation(|plan| reduce::arg_max(plan, values.slice(), results))?;
        let results = rig.copy(results);
        rig.require(move |replay| {
            for (row, [value, at]) in replay.read::<[u32; 2]>(results)?.into_iter().enumerate() {
                let (found, wanted) =
                    ((f32::from_bits(value).into(), at), case.largest(values, row));
                ensure!(found == wanted, "row {row} has its maximum at {wanted:?}, not {found:?}");
            }
            Ok(0.0)
        });
        Ok(())
    }

    fn expected(&self, rig: &Rig, _: usize) -> Vec<Expected> {
        let Problem { operation, rows, length } = self.problem;
        let sum = |row| self.row(rig["values"], row).sum::<f64>() + rig["results"].old(0, row);
        // Rounding wanders as the root of the number of additions, until in `serial` the total is
        // so large that values fall off its end.
        let tolerance = 1e-6 + 1e-7 * (length as f64).sqrt();
        let sums = || Expected::whole("results", rows, (0..rows).map(sum).collect(), tolerance);
        (operation == Operation::Sum).then(sums).into_iter().collect()
    }

    fn preview(&self) -> Option<(Box<dyn Case>, usize)> {
        let Problem { operation, rows, length } = self.problem;
        (length > 1 << 19)
            .then(|| (Box::new(Self::new(operation, rows, 1 << 18)) as _, length >> 18))
    }
}
