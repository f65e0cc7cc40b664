//! Runs a case with one variant and tiling after another, to judge and time each.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::{Candidate, Case, Expected, Rig, automatic, pick};
use crate::ops::{Choice, Plan, Pool, Replay, Step, Target};

/// The driver of a GPU that also runs a display may end a launch that takes a second or two.
const LONGEST_LAUNCH: Duration = Duration::from_millis(500);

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

/// A sealed rig that runs `case` as `choice` says, by way of the tuning cache.
fn rig(target: &Target, case: &dyn Case, choice: &Choice, expected: &[Expected]) -> Result<Rig> {
    let mut target = automatic(target);
    target.excluded.retain(|name| *name != choice.variant);
    let tuned = Arc::new([(pick(&target, case)?.problem, choice.clone())].into());
    let mut rig = Rig::staged(&Target { tuned, ..target }, case)?;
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
            tilings.truncate(if self.every_tiling { usize::MAX } else { 1 });
            tilings.into_iter().map(move |tiling| Choice { variant: variant.into(), tiling })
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

    /// Builds the programs of many trials at once, on every core, and `also` those of a plan.
    pub fn compile(target: &Target, work: &[(&dyn Case, Vec<Choice>)], also: Option<Plan>) {
        let each = work.iter().flat_map(|(case, all)| all.iter().map(move |one| (*case, one)));
        let rigs: Vec<_> =
            each.filter_map(|(case, one)| rig(target, case, one, &[]).ok()).collect();
        let plans: Vec<_> = rigs.iter().map(|rig| &rig.plan).chain(&also).collect();
        // A program that fails does so again in its trial, which reports it.
        _ = Plan::compile(&plans);
    }

    /// Runs a trial of each of `choices`. It fails only if none can be set up.
    pub fn run(&self, target: &Target, case: &dyn Case, choices: &[Choice]) -> Result<Vec<Trial>> {
        if choices.is_empty() {
            return Ok(Vec::new());
        }
        let expected = case.expected(&Rig::staged(target, case)?, self.effort);
        let rigs = choices.iter().map(|choice| rig(target, case, choice, &expected));
        let rigs = rigs.collect::<Result<Vec<_>>>()?;
        let plans: Vec<_> = rigs.iter().map(|rig| &rig.plan).collect();
        let pool = Pool::new(&target.device, &plans)?;
        let usual = pick(target, case)?.choice.variant;
        let mut too_slow = HashMap::new();
        let trials = choices.iter().zip(&rigs).map(|(choice, rig)| {
            log::debug!("trying {} {} on {case}", choice.variant, choice.tiling);
            // Training would run the usual variant however long it took.
            let foresee = || is_too_slow(target, case, &choice.variant).unwrap_or(false);
            let runs = self.slow
                || choice.variant == usual
                || !*too_slow.entry(&choice.variant).or_insert_with(foresee);
            let mut timing = None;
            let error = runs.then(|| {
                let mut replay = Replay::in_pool(rig.plan.clone(), &pool)?;
                let error = rig.judge(&mut replay)?;
                timing = self.timed.then(|| time(rig, &mut replay)).transpose()?;
                Ok(error)
            });
            Trial { choice: choice.clone(), error, timing }
        });
        Ok(trials.collect())
    }
}

/// Runs a smaller case, and scales up the time of its longest launch.
fn is_too_slow(target: &Target, case: &dyn Case, variant: &str) -> Result<bool> {
    let Some((small, factor)) = case.preview() else { return Ok(false) };
    let choices = Trials::default().choices(target, &*small, |name| name == variant);
    let rig = rig(target, &*small, choices.first().context("no kernel for the preview")?, &[])?;
    let mut replay = Replay::new(rig.plan.clone())?;
    replay.run(&rig.clock)?;
    let longest = replay.profile(rig.timed.clone(), &rig.clock)?.into_iter().max();
    Ok(longest.unwrap_or_default() * factor as u32 > LONGEST_LAUNCH)
}

/// The median of up to nine runs, by the device's clock. With a step on the host, by the host's.
fn time(rig: &Rig, replay: &mut Replay) -> Result<Timing> {
    let (steps, started) = (&rig.plan.steps[rig.timed.clone()], Instant::now());
    let mut runs = Vec::new();
    replay.run_steps(0..rig.timed.start, &rig.clock)?;
    while runs.len() < 9 && (runs.is_empty() || started.elapsed() < Duration::from_millis(150)) {
        let mut timing = Timing::default();
        for (step, time) in steps.iter().zip(replay.profile(rig.timed.clone(), &rig.clock)?) {
            if let Step::Launch(launch) = step {
                timing.launches.push((launch.kernel, time));
                timing.flops += launch.flops;
                timing.bytes += launch.bytes;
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
