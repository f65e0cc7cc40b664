//! `trainer train`

use std::path::PathBuf;

use anyhow::Result;

use super::{Options, print};
use crate::format::Source;
use crate::train::{self, Outcome, Request};

#[derive(clap::Args)]
#[command(after_help = "Several devices train together with --device 0,1.")]
pub struct Args {
    /// A .toml or Darknet .cfg file
    #[arg(required_unless_present = "resume")]
    config: Option<PathBuf>,
    /// The data set, in place of the config's
    #[arg(long)]
    data: Option<PathBuf>,
    /// The run folder [default: runs/<config name>, numbered if that exists]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Fine-tune from step 0: a run folder, a checkpoint or a .weights file
    #[arg(long, value_name = "FILE", conflicts_with = "resume")]
    weights: Option<PathBuf>,
    /// The network of a .weights file that was made for another one
    #[arg(long, value_name = "FILE", requires = "weights")]
    weights_cfg: Option<PathBuf>,
    /// Take only the first N layers of --weights
    #[arg(long, value_name = "N", requires = "weights")]
    weights_layers: Option<usize>,
    /// Continue a run folder, a checkpoint or a .weights file
    #[arg(long, value_name = "FILE_OR_RUN")]
    resume: Option<PathBuf>,
    /// Pause after N more steps, without changing the schedule
    #[arg(long, value_name = "N")]
    stop_after: Option<u64>,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: Args) -> Result<()> {
    let Args { config, data, out, resume, stop_after, options, .. } = args;
    let source = |path| Source { path, config: args.weights_cfg, layers: args.weights_layers };
    let weights = args.weights.map(source);
    start(Request { config, data, out, weights, resume, stop_after, ..Request::default() }, options)
}

/// Trains as `request` and `options` say, and prints the outcome.
pub(super) fn start(request: Request, options: Options) -> Result<()> {
    let request = Request { overrides: options.overrides.set, devices: options.device, ..request };
    let Some(outcome) = train::run(&request)? else { return Ok(()) };
    let (run, step) = (quoted(&outcome.run), outcome.step);
    if step < outcome.steps {
        let device = match request.devices.as_str() {
            "auto" => String::new(),
            named => format!(" --device {}", quoted(named)),
        };
        log::info!("Paused at step {step}. To continue:\n  trainer train --resume {run}{device}");
    }
    if options.json {
        return print(serde_json::to_string(&outcome)?);
    }
    if let Some(scores) = &outcome.scores {
        print(format_args!("{}\n{}", crate::report::scores(scores), scores.summary()))?;
    }
    if let Outcome {
        first_loss: Some(first), loss: Some(loss), images_per_s: Some(speed), ..
    } = outcome
    {
        print(format!("loss {first:.3} -> {loss:.3} in {step} steps, at {speed:.0} images/s"))?;
    }
    print(format_args!("The run is in {run}"))
}

/// `text` as one word of this system's shell.
pub(super) fn quoted(text: &str) -> String {
    shell_escape::escape(text.into()).into()
}
