//! `trainer train`

use anyhow::Result;

use super::{Options, print};
use crate::train::{self, Request};

#[derive(clap::Args)]
#[command(after_help = "Several devices train together with --device 0,1.")]
pub struct Args {
    #[command(flatten)]
    pub request: Request,
    #[command(flatten)]
    pub options: Options,
}

pub fn run(Args { request, options }: Args) -> Result<()> {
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
    if let (Some(first), Some(loss), Some(speed)) =
        (outcome.first_loss, outcome.loss, outcome.images_per_s)
    {
        print(format!("loss {first:.3} -> {loss:.3} in {step} steps, at {speed:.0} images/s"))?;
    }
    print(format_args!("The run is in {run}"))
}

/// `text` as one word of this system's shell.
pub(super) fn quoted(text: &str) -> String {
    shell_escape::escape(text.into()).into()
}
