//! `trainer selftest`

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::json;

use super::{Options, print_and_go_on as print};
use crate::config::{Config, Kernels, Precision};
use crate::opencl::{self, Device};
use crate::ops::Target;
use crate::report::table;
use crate::tune;
use crate::verify::{Case, Trial, Trials, suite};

#[derive(clap::Args)]
pub struct Args {
    /// Only the checks that hold all the words of one of these, such as "conv forward tiled"
    #[arg(value_name = "WORDS")]
    filter: Vec<String>,
    /// One small check of each kernel, for a slow device or a simulator
    #[arg(long, conflicts_with = "tilings")]
    quick: bool,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub struct Selection {
    /// Try every tiling of each variant, and not only the one in use
    #[arg(long)]
    tilings: bool,
    /// Also run launches that are predicted to take over half a second
    #[arg(long)]
    slow: bool,
}

impl Selection {
    pub fn trials(&self) -> Trials {
        Trials { every_tiling: self.tilings, slow: self.slow, ..Trials::default() }
    }
}

/// Whether there are no `filters`, or the case and the variant hold all the words of one.
pub fn matches(filters: &[String], case: &dyn Case, variant: &str) -> bool {
    let text = format!("{case} {variant}");
    let holds = |filter: &String| filter.split_whitespace().all(|word| text.contains(word));
    filters.is_empty() || filters.iter().any(holds)
}

/// The checks of one variant in one precision.
#[derive(Default, Serialize)]
struct Tally {
    operation: String,
    variant: String,
    precision: String,
    passed: usize,
    worst_error: f64,
    failures: Vec<String>,
    /// Why nothing was checked.
    skipped: Option<String>,
}

pub fn run(args: Args) -> Result<()> {
    let overrides = &args.options.overrides.set;
    let settings = Config::parse("[[layers]]\ntype = 'avgpool'", "selftest", overrides)?.kernels;
    let device = Device::open(opencl::select(&args.options.device)?)?;
    let target = Target::new(&device, &settings)?;
    let mut tallies = check(&args, &target)?;
    // Where bf16 is the default, f32 is only a setting away.
    if target.is_bf16() && settings.precision.is_none() {
        let settings = Kernels { precision: Some(Precision::F32), ..settings };
        tallies.extend(check(&args, &Target::new(&device, &settings)?)?);
    }
    ensure!(!tallies.is_empty(), "no check matches `{}`", args.filter.join("` or `"));

    let (info, version) = (device.info(), env!("CARGO_PKG_VERSION"));
    let passed: usize = tallies.iter().map(|tally| tally.passed).sum();
    let failures: Vec<_> = tallies.iter().flat_map(|tally| &tally.failures).collect();
    let skipped = tallies.iter().filter(|tally| tally.skipped.is_some()).count();
    let driver = format!("{} {}", info.platform, info.driver);
    let (device, failed) = (&info.name, failures.len());
    if args.options.json {
        print(json!({
            "version": version, "device": device, "driver": driver,
            "passed": passed, "failed": failed, "skipped": skipped, "variants": tallies,
        }))?;
    } else {
        print(format_args!(
            "trainer {version} on {device} ({driver}): {} units, groups of {}, {} KiB local",
            info.compute_units,
            info.max_work_group,
            info.local_bytes >> 10
        ))?;
        let header = ["operation", "variant", "precision", "passed", "worst error", ""];
        print(table(header, tallies.iter().map(Tally::row)))?;
        failures.iter().try_for_each(|failure| print(format_args!("FAILED {failure}")))?;
        print(format_args!("{passed} checks passed, {failed} failed; {skipped} variants skipped"))?;
    }
    ensure!(failed == 0, "some kernels are wrong on {device}");
    Ok(())
}

fn check(args: &Args, target: &Target) -> Result<Vec<Tally>> {
    let (cases, precision) = (suite::awkward(target), target.precision.name());
    let cases: Vec<_> = cases.iter().map(|case| &**case).collect();
    let wanted = |case: &dyn Case, variant: &str| matches(&args.filter, case, variant);
    let mut tallies = BTreeMap::new();
    // A build without optimisation, as in CI, works out fewer of the reference values.
    let effort = if cfg!(debug_assertions) { 1 << 20 } else { 1 << 26 };
    let trials = Trials { effort, quick: args.quick, ..args.selection.trials() };
    tune::run_all(target, trials, &cases, wanted, |index, trials| {
        let (case, label) = (cases[index], cases[index].to_string());
        let operation = label.split(' ').next().unwrap_or_default();
        for candidate in case.candidates(target).into_iter().filter(|c| wanted(case, c.variant)) {
            let tally = tallies.entry((operation.to_owned(), candidate.variant)).or_insert(Tally {
                operation: operation.into(),
                variant: candidate.variant.into(),
                precision: precision.into(),
                skipped: Some(format!(
                    "it {}",
                    candidate.tilings.err().unwrap_or("would take too long")
                )),
                ..Tally::default()
            });
            let own = trials.iter().filter(|trial| trial.choice.variant == candidate.variant);
            own.for_each(|trial| tally.add(&label, trial));
        }
        Ok(())
    })?;
    Ok(tallies.into_values().collect())
}

impl Tally {
    fn add(&mut self, case: &str, Trial { choice, error, .. }: &Trial) {
        match error {
            None => return,
            Some(Ok(error)) => {
                (self.passed, self.worst_error) = (self.passed + 1, self.worst_error.max(*error));
            }
            Some(Err(error)) => self.failures.push(format!(
                "{} {} in {} on {case}: {error:#}",
                choice.variant, choice.tiling, self.precision
            )),
        }
        self.skipped = None;
    }

    fn row(&self) -> [String; 6] {
        let verdict = match (&self.skipped, self.failures.len()) {
            (Some(reason), _) => format!("skipped: {reason}"),
            (None, 0) => "ok".into(),
            (None, failed) => format!("{failed} FAILED"),
        };
        let error =
            if self.passed > 0 { format!("{:.0e}", self.worst_error) } else { String::new() };
        let Self { operation, variant, precision, passed, .. } = self;
        [operation.clone(), variant.clone(), precision.clone(), passed.to_string(), error, verdict]
    }
}
