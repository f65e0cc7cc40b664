//! Checks each variant before its first use on a device, so that a driver's bug never trains a
//! wrong model. It tries a network's own programs on small inputs, so little more is compiled.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::Work;
use crate::ops::{Choice, Chosen, Plan, Target};
use crate::verify::{Case, Trial, Trials};

/// What one check vouches for, such as "conv forward tiled/direct".
fn kind(Chosen { problem, choice, .. }: &Chosen) -> String {
    let pass = problem.split(|c: char| c.is_ascii_digit()).next().unwrap_or_default();
    format!("{pass}{}", choice.variant)
}

/// Checks what `workload` says that `target` would run, but for the kinds in `passed`, to which it
/// adds. A variant that fails is excluded, and whatever replaces it is checked in turn.
/// The programs of the plan that is `next` are compiled beside those of the checks.
pub fn check(
    target: &mut Target,
    passed: &mut BTreeSet<String>,
    workload: impl Fn(&Target) -> Vec<Work>,
    next: impl Fn(&Target) -> Option<Plan>,
) -> Result<()> {
    let trials = Trials { effort: 1 << 18, every_tiling: true, slow: true, ..Trials::default() };
    let (device, mut seen) = (&target.info().name, passed.clone());
    loop {
        let mut all = workload(target);
        for Work { chosen: Chosen { choice: Choice { variant, .. }, key, .. }, .. } in &all {
            ensure!(
                !target.excluded.contains(&variant.as_str()),
                "the kernel `{variant}` is wrong on {device}; set kernels.{key} to auto"
            );
        }
        all.retain(|work| seen.insert(kind(&work.chosen)));
        if all.is_empty() {
            return Ok(());
        }
        log::info!("checking kernels before their first use on {device}");
        let previews: Vec<_> = all.iter().map(|work| work.case.preview()).collect();
        let mut checks: Vec<(&dyn Case, Vec<Choice>)> = Vec::new();
        for (work, preview) in all.iter().zip(&previews) {
            let real = &work.chosen.choice;
            let small = preview.as_ref().and_then(|(small, _)| {
                let choices = trials.choices(target, &**small, |name| name == real.variant);
                let alike =
                    choices.iter().find(|one| one.tiling.defines().eq(real.tiling.defines()));
                Some((&**small, alike.or(choices.first())?.clone()))
            });
            let (case, choice) = small.unwrap_or((&*work.case, real.clone()));
            checks.push((case, vec![choice]));
        }
        Trials::compile(target, &checks, next(target));
        // An exclusion can rule out other choices of this round, which could then not be tried.
        let planned = target.clone();
        for ((case, choices), work) in checks.into_iter().zip(&all) {
            for Trial { choice: Choice { variant, .. }, error, .. } in
                trials.run(&planned, case, &choices)?
            {
                if let Some(Err(error)) = error {
                    log::warn!(
                        "the kernel `{variant}` fails on {device} ({case}: {error:#}), so auto \
                         avoids it. Please report the output of `trainer selftest`"
                    );
                    target.excluded.push(variant.leak());
                } else {
                    passed.insert(kind(&work.chosen));
                }
            }
        }
        if target.excluded == planned.excluded {
            return Ok(());
        }
    }
}
