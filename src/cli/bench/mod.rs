//! `trainer bench`

mod layers;
mod variants;

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ArgGroup;
use serde_json::json;

use super::{Options, print};
use crate::config::Config;
use crate::data::{self, Encoded};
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
    /// Also time reading and decoding these images on all cores
    #[arg(long, value_name = "DIR", conflicts_with = "variants")]
    images: Option<PathBuf>,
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
    let budget = Duration::from_millis(args.time.into());
    let seconds = steps.time(budget)?.as_secs_f64();
    let decoded = args.images.map(|folder| decoding_rate(folder, budget)).transpose()?;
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
            "decoded_per_s": decoded,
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
    ))?;
    decoded.map_or(Ok(()), |rate| print(format_args!("All cores decode {rate:.0} images/s")))
}

/// The images a second that all cores read and decode, each into memory that it reuses.
fn decoding_rate(folder: PathBuf, budget: Duration) -> Result<f64> {
    let paths = data::find_images(&[folder])?;
    let (count, start) = (AtomicUsize::new(0), Instant::now());
    let rates = rayon::broadcast(|_| {
        let mut decoded = 0.0;
        while decoded == 0.0 || start.elapsed() < budget {
            let path = &paths[count.fetch_add(1, Ordering::Relaxed) % paths.len()];
            Encoded::with_file(path, |encoded| encoded.verify())?;
            decoded += 1.0;
        }
        Ok(decoded / start.elapsed().as_secs_f64())
    });
    rates.into_iter().sum()
}

pub(super) fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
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
