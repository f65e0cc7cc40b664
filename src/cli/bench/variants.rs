//! `trainer bench --variants`

use std::time::Duration;

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde_json::{Value, json};

use super::{Args, micros, millis, rates};
use crate::cli::print;
use crate::cli::selftest::matches;
use crate::ops::reduce::Operation;
use crate::ops::{Choice, Target};
use crate::report::table;
use crate::tune::{self, Peak, Work};
use crate::verify::{self, Case, ReduceCase, Trial, Trials};

pub fn run(args: &Args, target: &Target, mut all: Vec<Work>) -> Result<()> {
    let automatic = verify::automatic(target);
    for length in [1, 100, 10_000, 1_000_000, 100_000_000] {
        let case = Box::new(ReduceCase::new(Operation::Sum, 1, length));
        if (length as u64 + 1024) * 4 <= target.info().max_buffer_bytes {
            all.push(Work { chosen: verify::pick(target, &*case)?, case, layers: Vec::new() });
        }
    }
    let (peak, json) = (Peak::measure(target)?, args.subject.options.json);
    if !json {
        print(format_args!(
            "{} peaks at {:.0} GB/s and {:.2} TFLOP/s. * marks what auto picks.",
            target.info().name,
            peak.bytes_per_s / 1e9,
            peak.flops_per_s / 1e12
        ))?;
    }
    let (cases, mut rows): (Vec<_>, _) = (all.iter().map(|work| &*work.case).collect(), Vec::new());
    let trials = Trials { timed: true, ..args.selection.trials() };
    let wanted = |case: &dyn Case, variant: &str| matches(&args.only, case, variant);
    tune::run_all(target, trials, &cases, wanted, |index, mut trials| {
        let Work { case, layers, .. } = &all[index];
        let auto = verify::pick(&automatic, &**case)?.choice;
        trials.sort_by_key(|trial| trial.timing.as_ref().map_or(Duration::MAX, |time| time.total));
        rows.extend(trials.iter().map(|trial| to_json(&all[index], trial, &auto, &peak)));
        if !json && !trials.is_empty() {
            let list = layers.iter().join(", ");
            let place = if list.is_empty() { list } else { format!(" (layer {list})") };
            let header = ["", "variant", "µs", "GB/s", "TFLOP/s", "of peak", "error", "tiling", ""];
            let rows = trials.iter().map(|trial| to_row(trial, &auto, &peak));
            print(format_args!("\n{case}{place}\n{}", table(header, rows)))?;
        }
        Ok(())
    })?;
    ensure!(!rows.is_empty(), "no variant matches `{}`", args.only.join("` or `"));
    if json {
        print(json!({ "device": target.info().name, "peak": peak, "variants": rows }))?;
    }
    Ok(())
}

/// Why a trial has no time.
fn failure(trial: &Trial) -> Option<String> {
    match &trial.error {
        None => Some("skipped: a launch would take over 0.5 s; --slow runs it".into()),
        Some(Err(error)) => Some(format!("FAILED: {error:#}")),
        Some(Ok(_)) => None,
    }
}

fn to_row(trial: &Trial, auto: &Choice, peak: &Peak) -> Vec<String> {
    let mut row =
        vec![if trial.choice == *auto { "*" } else { "" }.into(), trial.choice.variant.clone()];
    let mut note = failure(trial).unwrap_or_default();
    if let (Some(timing), Some(Ok(error))) = (&trial.timing, &trial.error) {
        row.push(micros(timing.total));
        row.extend(rates(timing.bytes, timing.flops, timing.total));
        row.extend([format!("{:.0}%", 100.0 * peak.share(timing)), format!("{error:.0e}")]);
        let times: Vec<_> = timing.launches.iter().map(|(_, time)| micros(*time)).collect();
        note = match times.len() {
            1 => note,
            ..=8 => format!("{} µs", times.join(" + ")),
            count => format!("{count} launches"),
        };
    }
    row.resize(7, String::new());
    row.extend([trial.choice.tiling.to_string(), note]);
    row
}

fn to_json(work: &Work, trial: &Trial, auto: &Choice, peak: &Peak) -> Value {
    let timing = trial.timing.as_ref();
    let launches = timing.into_iter().flat_map(|timing| &timing.launches);
    let launch = |(kernel, time): &(_, Duration)| json!({ "kernel": kernel, "ms": millis(*time) });
    json!({
        "operation": work.case.to_string(),
        "layers": work.layers,
        "variant": trial.choice.variant,
        "tiling": trial.choice.tiling,
        "auto": trial.choice == *auto,
        "ms": timing.map(|timing| millis(timing.total)),
        "gb_per_s": timing.map(|timing| tune::per_second(timing.bytes, timing.total) / 1e9),
        "tflop_per_s": timing.map(|timing| tune::per_second(timing.flops, timing.total) / 1e12),
        "share_of_peak": timing.map(|timing| peak.share(timing)),
        "error": trial.error.as_ref().and_then(|error| error.as_ref().ok()),
        "failure": failure(trial),
        "launches": Value::from_iter(launches.map(launch)),
    })
}
