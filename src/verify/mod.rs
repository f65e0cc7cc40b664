//! Checks kernel variants against float64 arithmetic on the host, and times them.
//!
//! A [`Case`] is one operation at one shape. A trial runs it with one variant and tiling, on
//! inputs between NaN guards and on poisoned outputs. Every value must come out finite, padding
//! zero and guards untouched; as many values as the effort pays for must match the reference; and
//! a second run must give the same bits.

mod array;
mod batchnorm;
mod channel;
mod conv;
mod expected;
mod fused;
mod head;
pub mod layers;
mod reduce;
mod rig;
mod stem;
pub mod suite;
#[cfg(test)]
pub(crate) mod tests;
mod trial;
mod update;

use anyhow::{Context, Result};
use array::{Array, Extent, Noise};
pub use batchnorm::BatchNormCase;
pub use conv::ConvCase;
pub use expected::Expected;
pub use fused::FusedCase;
pub use reduce::ReduceCase;
pub use rig::Rig;
pub use stem::StemCase;
pub use trial::{Timing, Trial, Trials};

use crate::config::Kernels;
pub use crate::config::activate;
use crate::ops::{Chosen, Target, Tiling, Variant};

/// The name of the one kernel of an operation that has no variants.
const PLAIN: &str = "standard";

/// An operation at one shape, with everything else that a trial needs.
pub trait Case: Send + Sync {
    /// Starts with the operation's own name.
    fn name(&self) -> String;

    /// Each variant of the operation, with its tilings or the reason that it has none.
    fn candidates(&self, _: &Target) -> Vec<Candidate> {
        vec![Candidate { variant: PLAIN, tilings: Ok(vec![Tiling::default()]) }]
    }

    /// Adds the arrays and the operation.
    fn stage(&self, rig: &mut Rig) -> Result<()>;

    /// The float64 results from a staged rig's arrays, at as many places as `effort` terms pay for.
    fn expected(&self, rig: &Rig, effort: usize) -> Vec<Expected>;

    /// A case that predicts the time of this one, and how many times smaller it is. `None` if this
    /// one is too small to be slow.
    fn preview(&self) -> Option<(Box<dyn Case>, usize)> {
        None
    }
}

impl std::fmt::Display for dyn Case + '_ {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.name())
    }
}

pub struct Candidate {
    pub variant: &'static str,
    /// The default first, and never none.
    pub tilings: Result<Vec<Tiling>, &'static str>,
}

impl Candidate {
    fn all<P, F>(table: &[Variant<P, F>], target: &Target, problem: &P) -> Vec<Self> {
        let of =
            |it: &Variant<P, F>| Self { variant: it.name, tilings: it.candidates(target, problem) };
        table.iter().map(of).collect()
    }
}

/// What `target` picks for `case`.
pub fn pick(target: &Target, case: &dyn Case) -> Result<Chosen> {
    Rig::staged(target, case)?.plan.chosen.pop().context("the operation chose no variant")
}

/// `target` with every choice of variant left to `auto`.
pub fn automatic(target: &Target) -> Target {
    let Kernels { portable, precision, .. } = target.kernels;
    Target { kernels: Kernels { portable, precision, ..Kernels::default() }, ..target.clone() }
}

/// The end of a case's name: each note that holds, after a comma.
fn notes<const N: usize>(all: [(bool, &str); N]) -> String {
    all.iter().filter(|(holds, _)| *holds).flat_map(|(_, note)| [", ", note]).collect()
}
