//! Checks `auto`'s kernels once on each device, so that a driver's bug never trains a wrong model.

use anyhow::{Result, ensure};

use super::cache::Cache;
use crate::config::Activation;
use crate::ops::conv::ConvShape;
use crate::ops::conv::fused::Fused;
use crate::ops::reduce::Operation;
use crate::ops::{Choice, Plan, Target};
use crate::verify::{
    self, BatchNormCase, Case, ConvCase, FusedCase, ReduceCase, Trial, Trials, suite,
};

/// The definitions, behind which there is nothing to fall back on.
const PLAIN: [&str; 2] = ["naive", "serial"];

/// Typical work, which says what `auto` picks; and a small version of it to check that on.
fn probes(target: &Target) -> Vec<[Box<dyn Case>; 2]> {
    let layers = [
        (416, 3, 16, 3, 1),
        (52, 64, 64, 3, 1),
        (26, 256, 256, 3, 1),
        (26, 128, 64, 1, 1),
        (40, 32, 32, 3, 32),
    ];
    let mut probes: Vec<[Box<dyn Case>; 2]> = Vec::new();
    for (side, channels, filters, size, groups) in layers {
        let shape = |[batch, width, height]: [usize; 3]| ConvShape {
            groups,
            ..ConvCase::shape([batch, width, height, channels], filters, size, 1)
        };
        let [real, small] = [[32, side, side], [2, 10, 6]].map(|size| suite::passes(shape(size)));
        probes.extend(
            real.zip(small).map(|(real, small)| [real, small].map(|case| Box::new(case) as _)),
        );
    }
    for (side, groups) in [(3, 32), (1, 1)] {
        let passes = |size| {
            let shape = ConvShape { groups, ..ConvCase::shape(size, 32, side, 1) };
            FusedCase::passes(shape, Some(Activation::Leaky), Activation::Linear)
        };
        let pairs = passes([32, 40, 40, 32]).into_iter().zip(passes([2, 10, 6, 32]));
        let runs =
            |(real, _): &(FusedCase, _)| Fused::suits(&Plan::new(target), real.problem.shape);
        probes.extend(
            pairs.filter(runs).map(|(real, small)| [real, small].map(|case| Box::new(case) as _)),
        );
    }
    for moments in [true, false] {
        let case =
            |size| Box::new(BatchNormCase { moments, ..BatchNormCase::new(size, true) }) as _;
        probes.push([[32, 52, 52, 32], [2, 30, 22, 32]].map(case));
    }
    probes
        .push([20_011; 2].map(|length| Box::new(ReduceCase::new(Operation::Sum, 2, length)) as _));
    probes
}

/// The variants that `auto` must avoid on `target`.
pub fn excluded(target: &Target) -> Result<Vec<&'static str>> {
    let cache = Cache::new(target, "verified");
    if cache.load() == Some(true) {
        return Ok(Vec::new());
    }
    log::info!("checking the kernels on {} before their first use", target.info().name);
    let excluded = check(target, &probes(&verify::automatic(target)))?;
    // A failure may pass, as when memory was short, so only success is remembered.
    if excluded.is_empty()
        && let Err(error) = cache.store(true)
    {
        log::warn!("the check will be repeated: {error:#}");
    }
    Ok(excluded)
}

/// Tries each variant that `auto` picks, in each pass, and then whatever replaces those that fail.
pub(super) fn check(target: &Target, probes: &[[Box<dyn Case>; 2]]) -> Result<Vec<&'static str>> {
    let (mut target, trials) =
        (verify::automatic(target), Trials { effort: 1 << 18, ..Trials::default() });
    let mut seen = Vec::new();
    loop {
        let mut work: Vec<(&dyn Case, Vec<Choice>)> = Vec::new();
        for [real, small] in probes {
            let chosen = verify::pick(&target, &**real)?;
            let pass: String = chosen.problem.split(|c: char| c.is_ascii_digit()).take(1).collect();
            let (choices, kind) = (
                trials.choices(&target, &**small, |name| name == chosen.choice.variant),
                (pass, chosen.choice.variant.clone()),
            );
            if !choices.is_empty() && !seen.contains(&kind) {
                seen.push(kind);
                work.push((&**small, choices));
            }
        }
        if work.is_empty() {
            return Ok(target.excluded);
        }
        Trials::compile(&target, &work, |_| ());
        for (case, choices) in work {
            for Trial { choice, error, .. } in trials.run(&target, case, &choices)? {
                let Some(Err(error)) = error else { continue };
                let (name, device) = (choice.variant, &target.info().name);
                let fault = format!("the kernel `{name}` fails on {device} ({case}: {error:#})");
                ensure!(
                    !PLAIN.contains(&name.as_str()),
                    "{fault}, and it is the plainest. Update the driver or pick another --device"
                );
                log::warn!(
                    "{fault}; auto will avoid it. Please report `trainer selftest`'s output"
                );
                target.excluded.push(name.leak());
            }
        }
    }
}
