//! `trainer tune`

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::bench::{Subject, micros, millis};
use super::print;
use crate::report::table;
use crate::tune::{self, Found, Job};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    subject: Subject,
    /// Also run launches that are predicted to take over half a second
    #[arg(long)]
    slow: bool,
}

fn best_time(found: &Found) -> Option<Duration> {
    Some(found.best.as_ref()?.timing.as_ref()?.total)
}

pub fn run(Args { subject, slow }: Args) -> Result<()> {
    let config = subject.load()?;
    let mut job = Job::training(&config);
    job.batch = subject.batch.map_or(job.batch, usize::from);
    let (target, mini_batch) = (tune::open(&subject.options.device, job)?, job.batch);
    let (all, path) = tune::search(&target, job, slow)?;
    if subject.options.json {
        let describe = |found: &Found| {
            json!({
                "operation": found.work.chosen.problem,
                "winner": found.best.as_ref().map(|trial| &trial.choice),
                "untuned_ms": found.before.map(millis),
                "ms": best_time(found).map(millis),
                "tried": found.tried,
                "rejected": found.rejected,
            })
        };
        let operations = Value::from_iter(all.iter().map(describe));
        let (device, cache) = (&target.info().name, path.display().to_string());
        return print(json!({ "device": device, "cache": cache, "operations": operations }));
    }
    let rows = all.iter().map(|found| {
        let winner =
            found.best.as_ref().map(|t| format!("{} {}", t.choice.variant, t.choice.tiling));
        let [before, after] =
            [found.before, best_time(found)].map(|time| time.map_or("-".into(), micros));
        let (operation, tried) = (found.work.case.name(), found.tried.to_string());
        [operation, tried, before, after, winner.unwrap_or_default()]
    });
    print(table(["operation", "tried", "untuned µs", "tuned µs", "winner"], rows))?;
    let total = |time: fn(&Found) -> Option<Duration>| -> f64 {
        let of_layers =
            |found: &Found| Some(millis(time(found)?) * found.work.layers.len().max(1) as f64);
        all.iter().filter_map(of_layers).sum()
    };
    print(format_args!(
        "At a mini-batch of {mini_batch}, these take {:.3} ms untuned and {:.3} ms tuned. \
         {} candidates were wrong. The winners are in {}",
        total(|found| found.before),
        total(best_time),
        all.iter().map(|found| found.rejected).sum::<usize>(),
        path.display()
    ))
}
