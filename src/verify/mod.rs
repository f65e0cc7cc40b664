//! Checks kernel variants against float64 arithmetic on the host, and times them.
//!
//! A [`Case`] is one operation at one shape. A trial runs it with one variant and tiling, on
//! inputs between NaN guards and on poisoned outputs. Every value must come out finite, padding
//! zero and guards untouched; as many values as the effort pays for must match the reference; and
//! a second run must give the same bits.

mod batchnorm;
mod channel;
mod conv;
mod fused;
mod head;
pub mod layers;
mod reduce;
mod rig;
mod stem;
pub mod suite;
#[cfg(test)]
pub(crate) mod tests;
mod update;

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
pub use batchnorm::BatchNormCase;
pub use conv::ConvCase;
pub use fused::FusedCase;
pub use reduce::ReduceCase;
pub use rig::{Expected, Rig};
pub use stem::StemCase;

use crate::config::Kernels;
pub use crate::config::activate;
use crate::ops::{Choice, Chosen, Pool, Replay, Step, Target, Tiling, Variant};

/// The driver of a GPU that also runs a display may end a launch that takes a second or two.
pub const LONGEST_LAUNCH: Duration = Duration::from_millis(500);

/// An operation at one shape, with everything else that a trial needs.
pub trait Case: Display + Send + Sync {
    /// Each variant of the operation, with its tilings or the reason that it has none.
    fn candidates(&self, target: &Target) -> Vec<Candidate>;

    /// Adds the arrays and the operation.
    fn stage(&self, rig: &mut Rig) -> Result<()>;

    /// The float64 results, for as many places as about `effort` terms pay for.
    fn expected(&self, target: &Target, effort: usize) -> Vec<Expected>;

    /// A case that predicts the time of this one, and how many times smaller it is. `None` if this
    /// one is too small to be slow.
    fn preview(&self) -> Option<(Box<dyn Case>, usize)>;
}

/// A case of an operation that has no variants.
trait Plain: Display + Send + Sync {
    fn stage(&self, rig: &mut Rig) -> Result<()>;

    /// The float64 results at every place.
    fn expected(&self, target: &Target) -> Vec<Expected>;
}

/// The name of such an operation's one kernel.
const PLAIN: &str = "standard";

impl<T: Plain> Case for T {
    fn candidates(&self, _: &Target) -> Vec<Candidate> {
        vec![Candidate { variant: PLAIN, tilings: Ok(vec![Tiling::default()]) }]
    }

    fn stage(&self, rig: &mut Rig) -> Result<()> {
        Plain::stage(self, rig)?;
        let choice = Choice { variant: PLAIN.into(), tiling: Tiling::default() };
        let (problem, operation) = (self.to_string(), Arc::new(()));
        rig.plan.chosen.push(Chosen { layer: None, key: "", problem, operation, choice });
        Ok(())
    }

    fn expected(&self, target: &Target, _: usize) -> Vec<Expected> {
        Plain::expected(self, target)
    }

    fn preview(&self) -> Option<(Box<dyn Case>, usize)> {
        None
    }
}

pub struct Candidate {
    pub variant: &'static str,
    /// The default first, and never none.
    pub tilings: Result<Vec<Tiling>, String>,
}

impl Candidate {
    fn all<P, F>(table: &[Variant<P, F>], target: &Target, problem: &P) -> Vec<Self> {
        let tilings = |variant: &Variant<P, F>| {
            (variant.runs_on)(target).map_err(|reason| format!("it {reason}"))?;
            let tilings = (variant.tilings)(target, problem);
            if tilings.is_empty() {
                Err("it has no kernel for this shape".into())
            } else {
                Ok(tilings)
            }
        };
        table
            .iter()
            .map(|variant| Self { variant: variant.name, tilings: tilings(variant) })
            .collect()
    }
}

/// The device time of one run of an operation.
#[derive(Clone, Debug, Default)]
pub struct Timing {
    pub total: Duration,
    pub launches: Vec<(&'static str, Duration)>,
    pub flops: u64,
    pub bytes: u64,
}

/// What became of one variant and tiling.
pub struct Trial {
    pub choice: Choice,
    /// The largest error, or why the trial failed; `None` if it would have been too slow.
    pub error: Option<Result<f64>>,
    /// Only a variant that is right is timed.
    pub timing: Option<Timing>,
}

/// How to run trials.
#[derive(Clone, Copy, Debug)]
pub struct Trials {
    /// The terms that the reference may add up for one case.
    pub effort: usize,
    pub every_tiling: bool,
    pub timed: bool,
    /// Whether to run launches that are predicted to take over [`LONGEST_LAUNCH`].
    pub slow: bool,
    /// Whether one modest trial of each kernel is enough; see [`Self::thin`].
    pub quick: bool,
}

impl Default for Trials {
    fn default() -> Self {
        Self { effort: 1 << 21, every_tiling: false, timed: false, slow: false, quick: false }
    }
}

/// What `target` picks for `case`.
pub fn pick(target: &Target, case: &dyn Case) -> Result<Chosen> {
    let mut rig = Rig::new(target);
    case.stage(&mut rig)?;
    rig.plan.chosen.pop().context("the operation chose no variant")
}

/// `target` with every choice of variant left to `auto`.
pub fn automatic(target: &Target) -> Target {
    let Kernels { portable, precision, .. } = target.kernels;
    Target { kernels: Kernels { portable, precision, ..Kernels::default() }, ..target.clone() }
}

/// A sealed rig that runs `case` as `choice` says, by way of the tuning cache.
fn rig(target: &Target, case: &dyn Case, choice: &Choice, expected: &[Expected]) -> Result<Rig> {
    let mut target = automatic(target);
    target.excluded.retain(|name| *name != choice.variant);
    let tuned = Arc::new([(pick(&target, case)?.problem, choice.clone())].into());
    let mut rig = Rig::new(&Target { tuned, ..target });
    case.stage(&mut rig)?;
    let staged = rig.plan.chosen.last().map(|chosen| &chosen.choice.variant);
    ensure!(staged == Some(&choice.variant), "{} cannot do {case}", choice.variant);
    rig.seal(expected);
    Ok(rig)
}

impl Trials {
    /// The variants of `case` that run here and that `wanted` holds for, with their tilings.
    pub fn choices(
        &self,
        target: &Target,
        case: &dyn Case,
        wanted: impl Fn(&str) -> bool,
    ) -> Vec<Choice> {
        let candidates = case.candidates(target).into_iter().filter(|one| wanted(one.variant));
        let usual = pick(&automatic(target), case).map(|chosen| chosen.choice).ok();
        let choices = candidates.flat_map(|Candidate { variant, tilings }| {
            let mut tilings = tilings.unwrap_or_default();
            // The tuned one comes first.
            tilings
                .sort_by_key(|one| !usual.iter().any(|u| u.variant == variant && u.tiling == *one));
            let tilings = tilings.into_iter();
            let tilings = tilings.take(if self.every_tiling { usize::MAX } else { 1 });
            tilings.map(move |tiling| Choice { variant: variant.into(), tiling })
        });
        choices.collect()
    }

    /// Keeps only enough of `work` to launch each kernel of each variant, in trials that are as
    /// near as can be to a size that a simulator gets through in a second.
    pub fn thin(target: &Target, work: &mut [(&dyn Case, Vec<Choice>)]) -> Result<()> {
        let mut all = Vec::new();
        for (index, (case, choices)) in work.iter_mut().enumerate() {
            for choice in std::mem::take(choices) {
                let Rig { mut plan, timed, .. } = rig(target, *case, &choice, &[])?;
                let size: u64 = plan.launches().map(|launch| launch.bytes + launch.flops).sum();
                plan.steps = plan.steps[timed].to_vec();
                // Some operations share a kernel, and differ in its defines.
                let operation = case.to_string().split(' ').take(1).collect::<String>();
                let name = |kernel| format!("{operation} {} {kernel}", choice.variant);
                let kernels: Vec<_> = plan.launches().map(|launch| name(launch.kernel)).collect();
                all.push(((size as f64 / 3e5).ln().abs(), index, choice, kernels));
            }
        }
        all.sort_by(|one, other| one.0.total_cmp(&other.0));
        let mut launched = HashSet::new();
        for (_, index, choice, kernels) in all {
            let before = launched.len();
            launched.extend(kernels);
            work[index].1.extend((launched.len() > before).then_some(choice));
        }
        Ok(())
    }

    /// Builds the programs of many trials at once, on every core. Those that fail to build fail
    /// again in their trials.
    pub fn compile(target: &Target, work: &[(&dyn Case, Vec<Choice>)]) {
        let each = work.iter().flat_map(|(case, all)| all.iter().map(move |one| (*case, one)));
        let rigs: Vec<_> =
            each.filter_map(|(case, one)| rig(target, case, one, &[]).ok()).collect();
        let launches = rigs.iter().flat_map(|rig| rig.plan.launches());
        // A program that fails does so again in its trial, which reports it.
        _ = target.device.build_all(launches.map(|launch| &launch.source));
    }

    /// Runs a trial of each of `choices`. It fails only if none can be set up.
    pub fn run(&self, target: &Target, case: &dyn Case, choices: &[Choice]) -> Result<Vec<Trial>> {
        if choices.is_empty() {
            return Ok(Vec::new());
        }
        let expected = case.expected(target, self.effort);
        let rigs = choices.iter().map(|choice| rig(target, case, choice, &expected));
        let rigs = rigs.collect::<Result<Vec<_>>>()?;
        let plans: Vec<_> = rigs.iter().map(|rig| &rig.plan).collect();
        let pool = Pool::new(&target.device, &plans)?;
        let usual = pick(target, case)?.choice.variant;
        let mut too_slow = HashMap::new();
        let trials = choices.iter().zip(&rigs).map(|(choice, rig)| {
            log::debug!("trying {} {} on {case}", choice.variant, choice.tiling);
            let mut trial = Trial { choice: choice.clone(), error: None, timing: None };
            // Training would run the usual variant however long it took.
            let foresee = || is_too_slow(target, case, &choice.variant).unwrap_or(false);
            if self.slow
                || choice.variant == usual
                || !*too_slow.entry(&choice.variant).or_insert_with(foresee)
            {
                trial.error =
                    Some(Replay::in_pool(rig.plan.clone(), &pool).and_then(|mut replay| {
                        let error = rig.judge(&mut replay)?;
                        trial.timing = self.timed.then(|| time(rig, &mut replay)).transpose()?;
                        Ok(error)
                    }));
            }
            trial
        });
        Ok(trials.collect())
    }

    /// Fails unless each variant whose name contains `name` is right on `case`. Gives the number
    /// of trials, so that a test can tell when there were none.
    pub fn check(&self, target: &Target, case: &dyn Case, name: &str) -> Result<usize> {
        let choices = self.choices(target, case, |variant| variant.contains(name));
        let mut count = 0;
        for Trial { choice, error, .. } in self.run(target, case, &choices)? {
            let context = || format!("{} {} on {case}", choice.variant, choice.tiling);
            count += usize::from(error.transpose().with_context(context)?.is_some());
        }
        Ok(count)
    }
}

/// Runs a smaller case, and scales up the time of its longest launch.
fn is_too_slow(target: &Target, case: &dyn Case, variant: &str) -> Result<bool> {
    let Some((small, factor)) = case.preview() else { return Ok(false) };
    let choices = Trials::default().choices(target, &*small, |name| name == variant);
    let rig = rig(target, &*small, choices.first().context("no kernel for the preview")?, &[])?;
    let mut replay = Replay::new(rig.plan.clone())?;
    replay.run(&rig.clock)?;
    let longest = replay.profile_steps(rig.timed.clone(), &rig.clock)?.into_iter().max();
    Ok(longest.unwrap_or_default() * factor as u32 > LONGEST_LAUNCH)
}

/// The median of up to nine runs, by the device's clock. With a step on the host, by the host's.
fn time(rig: &Rig, replay: &mut Replay) -> Result<Timing> {
    let (steps, started) = (&rig.plan.steps[rig.timed.clone()], Instant::now());
    let mut runs = Vec::new();
    replay.run_steps(0..rig.timed.start, &rig.clock)?;
    while runs.len() < 9 && (runs.is_empty() || started.elapsed() < Duration::from_millis(150)) {
        let mut timing = Timing::default();
        for (step, time) in steps.iter().zip(replay.profile_steps(rig.timed.clone(), &rig.clock)?) {
            if let Step::Launch(launch) = step {
                timing.launches.push((launch.kernel, time));
                (timing.flops, timing.bytes) =
                    (timing.flops + launch.flops, timing.bytes + launch.bytes);
                timing.total += time;
            }
        }
        if steps.iter().any(|step| matches!(step, Step::Host { .. })) {
            let start = Instant::now();
            replay.run_steps(rig.timed.clone(), &rig.clock)?;
            rig.plan.target.device.queue().finish()?;
            timing.total = start.elapsed();
        }
        runs.push(timing);
    }
    runs.sort_by_key(|timing| timing.total);
    Ok(runs.swap_remove((runs.len() - 1) / 2))
}

/// The error allowed in a sum kept in `f32`, and in a value of a tensor.
///
/// Sums of thousands of terms and Winograd's transforms lose up to three of `f32`'s seven digits.
/// Tensor cores truncate as they add. A bf16 value has eight bits, and may be rounded twice.
fn tolerances(target: &Target) -> (f64, f64) {
    if target.is_bf16() { (1e-3, 1e-2) } else { (1e-4, 1e-4) }
}

/// The end of a case's name: each note that holds, after a comma.
fn notes<const N: usize>(all: [(bool, &str); N]) -> String {
    all.iter().filter(|(holds, _)| *holds).flat_map(|(_, note)| [", ", note]).collect()
}
