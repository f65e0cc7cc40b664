//! The command line: one file per command.
//!
//! Results go to stdout through [`print`]; logs and progress go to stderr.

mod bench;
mod check;
mod detect;
mod detector;
mod devices;
mod eval;
mod export;
mod init;
mod model;
mod selftest;
mod train;
mod tune;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use crate::opencl;

const FIRST_STEPS: &str = "To try it on a generated data set:
  trainer init
  trainer train cfg/tiny.toml";

/// Trains Darknet-style networks on any OpenCL device.
#[derive(Parser)]
#[command(name = "trainer", version, after_help = FIRST_STEPS)]
enum Command {
    /// Write a ready config for a data set
    Init(init::Args),
    /// Check a config and its data, without a device
    Check(check::Args),
    /// Train a network, or resume a run
    Train(train::Args),
    /// Write a model as Darknet weights, ONNX or safetensors
    Export(export::Args),
    /// Score a model on labelled images
    Eval(eval::Args),
    /// Find objects in images
    Detect(detect::Detect),
    /// Name what images show
    Classify(detect::Classify),
    /// Time a network's steps, or compare its kernels
    Bench(bench::Args),
    /// Measure the best kernels for a network on this device, and remember them
    Tune(tune::Args),
    /// Verify every kernel variant on this device
    Selftest(selftest::Args),
    /// Darknet's spelling of train, map, test, valid and calc_anchors
    Detector(detector::Args),
    /// List the OpenCL devices
    Devices(devices::Args),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    fn run(self) -> Result<()> {
        match self {
            Self::Init(args) => init::run(args),
            Self::Check(args) => check::run(args),
            Self::Train(args) => train::run(args),
            Self::Export(args) => export::run(args),
            Self::Eval(args) => eval::run(args),
            Self::Detect(args) => detect::detect(args),
            Self::Classify(args) => detect::classify(args),
            Self::Bench(args) => bench::run(args),
            Self::Tune(args) => tune::run(args),
            Self::Selftest(args) => selftest::run(args),
            Self::Detector(args) => detector::run(args),
            Self::Devices(args) => devices::run(args),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "trainer", &mut script);
                print(String::from_utf8(script)?)
            }
        }
    }
}

/// The options of every command that runs a network.
#[derive(clap::Args, Clone, Debug)]
pub struct Options {
    /// auto, gpu, cpu, an index from `trainer devices`, or part of a name
    #[arg(long, default_value = "auto")]
    pub device: String,
    #[command(flatten)]
    pub overrides: Overrides,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args, Clone, Debug, Default)]
pub struct Overrides {
    /// Change a config key, such as train.steps=2000; repeatable
    #[arg(long, value_name = "SECTION.KEY=VALUE", value_parser = assignment)]
    pub set: Vec<String>,
}

fn assignment(text: &str) -> Result<String, &'static str> {
    text.contains('=').then(|| text.into()).ok_or("expected section.key=value")
}

/// Prints a line of results. Unlike `println!`, it does not panic when the reader has gone.
pub fn print(line: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout().lock(), "{line}")?)
}

/// Whether `error` says that the reader of our output has gone.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// [`print`] for a command with files or a verdict still to come, which a closed pipe must not lose.
fn print_and_go_on(line: impl Display) -> Result<()> {
    print(line).or_else(|error| if is_closed_pipe(&error) { Ok(()) } else { Err(error) })
}

/// Exits with 0 on success, 1 on failure and 2 on a wrong command line.
pub fn main() -> ExitCode {
    if let Ok(device) = std::env::var(opencl::WORKER_VARIABLE) {
        return opencl::serve(&device).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    opencl::enable_workers();
    let command = Command::parse();
    crate::progress::init_logging();
    match command.run() {
        Err(error) if !is_closed_pipe(&error) => {
            crate::progress::report_failure(&error);
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
