//! `trainer bench`

mod layers;
mod variants;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ArgGroup;
use serde_json::json;

use super::{Options, print};
use crate::config::Config;
use crate::tune::{self, Job, step::Steps};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("trials").args(["tilings", "slow"]).multiple(true).requires("variants"))]
pub struct Args {
    #[command(flatten)]
    subject: Subject,
    /// Time inference, up to decoding and NMS
    #[arg(long)]
    forward_only: bool,
    /// Show where a step's time goes
    #[arg(long)]
    layers: bool,
    /// Compare the kernel variants on each operation and shape, and the reductions alone
    #[arg(long, conflicts_with = "layers")]
    variants: bool,
    #[command(flatten)]
    selection: super::selftest::Selection,
    /// With --variants, only the rows that hold all of these words, such as "conv forward"
    #[arg(long, value_name = "WORDS", requires = "variants")]
    only: Vec<String>,
    /// Milliseconds to spend timing steps
    #[arg(long, value_name = "MS", default_value = "1000")]
    time: u32,
}

/// A network to run on synthetic data.
#[derive(clap::Args)]
pub struct Subject {
    /// A TOML config or a Darknet .cfg
    config: PathBuf,
    /// Images in one pass
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub batch: Option<u16>,
    #[command(flatten)]
    pub options: Options,
}

impl Subject {
    /// A config that leaves its classes to the data gets twenty.
    pub fn load(&self) -> Result<Config> {
        let config = tune::with_classes(&Config::load(&self.config, &self.options.overrides.set)?)?;
        config.network()?;
        Ok(config)
    }
}

pub fn run(args: Args) -> Result<()> {
    let (started, config) = (Instant::now(), args.subject.load()?);
    let batch = args.subject.batch.map_or(config.train.batch, usize::from);
    let job = Job { config: &config, batch, training: !args.forward_only };
    let target = tune::open(&args.subject.options.device, job)?;
    if args.variants {
        return variants::run(&args, &target, job.workload(&target)?);
    }
    let mut steps = Steps::new(&target, job)?;
    steps.run(1)?;
    let first_step_s = started.elapsed().as_secs_f64();
    let seconds = steps.time(Duration::from_millis(args.time.into()))?.as_secs_f64();
    let (loss, launches, device) = (steps.loss()?, steps.launches(), &target.info().name);
    let (ms, rate, mib) = (seconds * 1e3, batch as f64 / seconds, steps.bytes.div_ceil(1 << 20));
    let precision = target.precision.name();
    let profile = if args.layers { steps.profile()? } else { Vec::new() };
    if args.subject.options.json {
        return print(json!({
            "device": device,
            "precision": precision,
            "batch": batch,
            "ms_per_step": ms,
            "images_per_s": rate,
            "peak_mib": mib,
            "first_step_s": first_step_s,
            "launches": launches,
            "loss": loss,
            "layers": args.layers.then(|| layers::to_json(&profile)),
        }));
    }
    if args.layers {
        print(layers::tables(&config.network()?, &profile))?;
    }
    print(format_args!(
        "{device}, {precision}, batch {batch}: {ms:.3} ms a step, {rate:.0} images/s, \
         {launches} launches, {mib} MiB, first step after {first_step_s:.2} s"
    ))
}

/// A time in microseconds.
pub(super) fn micros(time: Duration) -> String {
    format!("{:.1}", time.as_secs_f64() * 1e6)
}

/// GB/s and TFLOP/s. The second is blank where no arithmetic is counted.
fn rates(bytes: u64, flops: u64, time: Duration) -> [String; 2] {
    let tera = (flops > 0).then(|| format!("{:.3}", tune::per_second(flops, time) / 1e12));
    [format!("{:.0}", tune::per_second(bytes, time) / 1e9), tera.unwrap_or_default()]
}
