//! Finds the fastest variant and tiling for each operation of a network.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::cache::{Cache, Winners};
use super::{Job, Work, with_winners};
use crate::ops::{Choice, Target};
use crate::progress;
use crate::verify::{self, Case, Trial, Trials};

/// What a launch costs beyond its own time on the device.
const LAUNCH_GAP: Duration = Duration::from_micros(2);
/// The share of the built-in choice's time that another must beat, so that noise changes nothing.
const MARGIN: f64 = 0.98;

/// Runs trials of each case, of the variants that `wanted` holds for, under progress bars.
pub fn run_all(
    target: &Target,
    trials: Trials,
    cases: &[&dyn Case],
    wanted: impl Fn(&dyn Case, &str) -> bool,
    mut done: impl FnMut(usize, Vec<Trial>) -> Result<()>,
) -> Result<()> {
    let choices = |case| trials.choices(target, case, |variant| wanted(case, variant));
    let mut work: Vec<_> = cases.iter().map(|&case| (case, choices(case))).collect();
    if trials.quick {
        Trials::thin(target, &mut work)?;
    }
    Trials::compile(target, &work, None);
    let bar = progress::bar("running", work.len());
    for (index, (case, choices)) in work.iter().enumerate() {
        let results = trials.run(target, *case, choices)?;
        bar.suspend(|| done(index, results))?;
        bar.inc(1);
    }
    Ok(())
}

/// What the search found for one operation.
pub struct Found {
    pub work: Work,
    /// The time of the built-in choice, unless that was wrong.
    pub before: Option<Duration>,
    pub best: Option<Trial>,
    pub tried: usize,
    pub rejected: usize,
}

/// Checks and times every candidate, and adds the winners to the cache, whose path it returns.
pub fn search(target: &Target, job: Job, slow: bool) -> Result<(Vec<Found>, PathBuf)> {
    let cache = Cache::new(target, "tuning");
    let untuned = Target { tuned: Default::default(), ..verify::automatic(target) };
    let (mut winners, mut found) = (Winners::new(), Vec::new());
    // What batch norm has to do depends on the convolution before it, so that is settled first.
    for convolutions in [true, false] {
        let mut all = job.workload(&with_winners(target, &winners))?;
        all.retain(|work| (work.chosen.key == "conv") == convolutions);
        let (cases, mut results): (Vec<_>, _) =
            (all.iter().map(|work| &*work.case).collect(), Vec::new());
        let trials = Trials { every_tiling: true, timed: true, slow, ..Trials::default() };
        let trusted = |_: &dyn Case, variant: &str| !target.excluded.contains(&variant);
        run_all(&untuned, trials, &cases, trusted, |_, trials| {
            results.push(trials);
            Ok(())
        })?;
        for (work, trials) in all.into_iter().zip(results) {
            found.push(rank(&untuned, work, trials, &mut winners)?);
        }
    }
    let mut known: Winners = cache.load().unwrap_or_default();
    known.extend(winners);
    Ok((found, cache.store(known)?))
}

/// Drops the trials that were wrong, and enters the best of the rest in `winners`.
pub(super) fn rank(
    untuned: &Target,
    work: Work,
    mut trials: Vec<Trial>,
    winners: &mut Winners,
) -> Result<Found> {
    let usual = verify::pick(untuned, &*work.case)?.choice;
    let (tried, mut rejected) = (trials.iter().filter(|trial| trial.error.is_some()).count(), 0);
    for Trial { choice, error, .. } in &trials {
        if let Some(Err(error)) = error {
            let Choice { variant, tiling } = choice;
            log::warn!("rejected {variant} {tiling} for {}: {error:#}", work.case);
            rejected += 1;
        }
    }
    trials.retain(|trial| trial.timing.is_some());
    trials.sort_by_key(|Trial { choice, timing, .. }| {
        let cost = timing.as_ref().map(|time| time.total + LAUNCH_GAP * time.launches.len() as u32);
        cost.map(|cost| if *choice == usual { cost.mul_f64(MARGIN) } else { cost })
    });
    let by_name = winners.entry(work.chosen.problem.clone()).or_default();
    for Trial { choice, .. } in &trials {
        for name in ["auto", &choice.variant].into_iter().chain(choice.variant.split('/').next()) {
            by_name.entry(name.to_owned()).or_insert_with(|| choice.clone());
        }
    }
    let before = trials.iter().find(|trial| trial.choice == usual);
    let before = before.and_then(|trial| Some(trial.timing.as_ref()?.total));
    Ok(Found { work, before, best: trials.into_iter().next(), tried, rejected })
}
