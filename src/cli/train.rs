//! `trainer train`

use std::path::PathBuf;

use anyhow::Result;

use super::{Options, print};
use crate::format::Source;
use crate::train::{self, Request};

#[derive(clap::Args)]
#[command(after_help = "Several devices train together with --device 0,1.")]
pub struct Args {
    /// A .toml or Darknet .cfg file
    #[arg(required_unless_present = "resume")]
    pub config: Option<PathBuf>,
    /// The data set, in place of the config's
    #[arg(long)]
    pub data: Option<PathBuf>,
    /// The run folder [default: runs/<config name>, numbered if that exists]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Fine-tune from step 0: a run folder, a checkpoint or a .weights file
    #[arg(long, value_name = "FILE", conflicts_with = "resume")]
    pub weights: Option<PathBuf>,
    /// The network of a .weights file that was made for another one
    #[arg(long, value_name = "FILE", requires = "weights")]
    pub weights_cfg: Option<PathBuf>,
    /// Take only the first N layers of --weights
    #[arg(long, value_name = "N", requires = "weights")]
    pub weights_layers: Option<usize>,
    /// Continue a run folder, a checkpoint or a .weights file
    #[arg(long, value_name = "FILE_OR_RUN")]
    pub resume: Option<PathBuf>,
    /// Pause after N more steps, without changing the schedule
    #[arg(long, value_name = "N")]
    pub stop_after: Option<u64>,
    #[command(flatten)]
    pub options: Options,
    /// Also write Darknet's `PREFIX_last.weights` and its kin.
    #[arg(skip)]
    pub backup: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let Args { config, data, out, resume, stop_after, options, backup, .. } = args;
    let source = |path| Source { path, config: args.weights_cfg, layers: args.weights_layers };
    let (weights, overrides) = (args.weights.map(source), options.overrides.set);
    let devices = options.device;
    let request =
        Request { config, overrides, data, out, weights, resume, stop_after, devices, backup };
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
    if let (Some(first), Some(loss), Some(speed)) =
        (outcome.first_loss, outcome.loss, outcome.images_per_s)
    {
        print(format_args!(
            "loss {first:.3} -> {loss:.3} in {step} steps, at {speed:.0} images/s"
        ))?;
    }
    print(format_args!("The run is in {run}"))
}

/// `text` as one word of this system's shell.
pub(super) fn quoted(text: &str) -> String {
    shell_escape::escape(text.into()).into()
}
