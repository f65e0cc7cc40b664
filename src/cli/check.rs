//! `trainer check`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Overrides, print_and_go_on as print};
use crate::config::Config;
use crate::data::{self, Dataset, Problem, Report, Request, Sample, Task};
use crate::{ops, report};

#[derive(clap::Args)]
pub struct Args {
    /// A TOML config or a Darknet .cfg
    config: PathBuf,
    /// The data set, in place of the config's
    #[arg(long)]
    data: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let config = Config::load(&args.config, &args.overrides.set);
    let skips_bad = config.as_ref().is_ok_and(|config| config.data.skip_bad);
    let report = match config {
        Err(error) if args.json => {
            Report { problems: vec![problem(&args, error)], ..Report::default() }
        }
        config => inspect(config?, &args)?,
    };
    if args.json { print_json(&report) } else { print_text(&report) }?;
    let errors = report.errors();
    let hint = if report.bad_images > 0 && !skips_bad { data::SKIP_HINT } else { "" };
    let plural = if errors == 1 { "" } else { "s" };
    ensure!(errors == 0, "{}", format!("found {errors} error{plural}\n{hint}").trim_end());
    Ok(())
}

fn inspect(mut config: Config, args: &Args) -> Result<Report> {
    config.warn_of_test_batch();
    config.data.path = args.data.clone().or(config.data.path);
    let mut report = Report::default();
    if config.data.path.is_some() {
        report = data::check(&config.data, Request { task: Some(Task::of(&config)), train: true })?;
    } else {
        let message = "names no data, so only the network is checked; give `--data DATA`";
        report.problems.push(Problem::warning(&args.config, None, message));
    }
    let classes = report.dataset.classes.len();
    let counted = if classes > 0 { config.set_classes(classes) } else { Ok(()) };
    // The sizes of multi-scale training must fit the layers too.
    let sizes = data::draw::sizes(&config).into_iter().filter(|_| config.classes().is_some());
    let mut networks = sizes.map(|size| config.trainable_at(size).map(drop));
    let fits = counted.and_then(|()| networks.try_for_each(|network| network));
    for error in [ops::check_names(&config), fits].into_iter().filter_map(Result::err) {
        report.problems.insert(0, problem(args, error));
    }
    Ok(report)
}

/// An error in the config, with the line taken out of a message that starts with `file:line: `.
fn problem(Args { config: file, .. }: &Args, error: anyhow::Error) -> Problem {
    let message = &format!("{error:#}");
    let rest = message.strip_prefix(&format!("{}:", file.display())).unwrap_or(message);
    match rest.split_once(": ").map(|(line, rest)| (line.parse(), rest)) {
        Some((Ok(line), rest)) => Problem::error(file, Some(line), rest),
        _ => Problem::error(file, None, rest.trim_start()),
    }
}

fn per_class(samples: &[Sample], classes: usize) -> Vec<usize> {
    let mut counts = vec![0; classes];
    samples.iter().flat_map(|sample| &sample.objects).for_each(|object| counts[object.class] += 1);
    counts
}

fn print_json(report: &Report) -> Result<()> {
    let Dataset { classes, train, valid, .. } = &report.dataset;
    let [train, valid] = [train, valid].map(|samples| {
        let counts = per_class(samples, classes.len());
        json!({"images": samples.len(), "boxes": counts.iter().sum::<usize>(), "per_class": counts})
    });
    print(json!({
        "format": report.format,
        "classes": classes,
        "train": train,
        "valid": valid,
        "held_out": report.held_out,
        "bad_images": report.bad_images,
        "problems": report.problems,
    }))
}

fn print_text(report: &Report) -> Result<()> {
    for problem in &report.problems {
        print(format_args!("{}: {problem}", if problem.is_error() { "error" } else { "warning" }))?;
    }
    let Dataset { classes, train, valid, .. } = &report.dataset;
    if !train.is_empty() {
        let counts = [train, valid].map(|samples| per_class(samples, classes.len()));
        let row = |name: &str, [a, b]: [usize; 2]| [name.to_owned(), a.to_string(), b.to_string()];
        let mut rows = vec![row("images", [train.len(), valid.len()])];
        if !report.classifies {
            rows.push(row("boxes", counts.each_ref().map(|counts| counts.iter().sum())));
        }
        for (at, name) in classes.iter().enumerate() {
            rows.push(row(&format!("  {name}"), [counts[0][at], counts[1][at]]));
        }
        let valid = if report.held_out { "valid (held out)" } else { "valid" };
        print(report::table([report.format, "train", valid], rows))?;
    }
    if !report.repairs().is_empty() {
        print(format_args!("Repaired: {}.", report.repairs().join(", ")))?;
    }
    if report.errors() == 0 { print("No errors.") } else { Ok(()) }
}
