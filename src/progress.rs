//! Log lines and progress bars, which share stderr without drawing over each other.

use std::io::Write;
use std::sync::LazyLock;
use std::time::Duration;

use console::style;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use log::{Level, Log, Metadata, Record};

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// A bar that counts to `len`. It shows only on a terminal, and clears itself when dropped.
pub fn bar(label: &str, len: usize) -> ProgressBar {
    styled_bar("{prefix} {bar:30} {pos}/{len}, {eta} left", len as u64)
        .with_prefix(label.to_owned())
}

/// A spinner for a wait of unknown length. Like a [`bar`], it clears itself when dropped.
pub fn spinner(label: &str) -> ProgressBar {
    let spinner = styled_bar("{spinner} {msg}", 0).with_message(label.to_owned());
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

/// A bar with an `indicatif` template.
pub fn styled_bar(template: &str, len: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("templates are constants");
    BARS.add(ProgressBar::new(len).with_style(style).with_finish(ProgressFinish::AndClear))
}

struct Logger(env_logger::Logger);

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        self.0.enabled(metadata)
    }

    fn log(&self, record: &Record) {
        if self.0.matches(record) {
            BARS.suspend(|| self.0.log(record));
        }
    }

    fn flush(&self) {}
}

/// Logs from `info` up, unless `RUST_LOG` says otherwise.
pub fn init_logging() {
    let logger = env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("info"))
        .format(|out, record| {
            let label = match record.level() {
                Level::Info => return writeln!(out, "{}", record.args()),
                Level::Error => style("error:").red().bold(),
                Level::Warn => style("warning:").yellow().bold(),
                Level::Debug | Level::Trace => style("debug:").dim(),
            };
            writeln!(out, "{} {}", label.for_stderr(), record.args())
        })
        .build();
    log::set_max_level(logger.filter());
    _ = log::set_boxed_logger(Box::new(Logger(logger)));
}

/// Says why the command failed. This is not logged, so that `RUST_LOG` cannot hide it.
pub fn report_failure(error: &anyhow::Error) {
    _ = writeln!(std::io::stderr(), "{} {error:#}", style("error:").for_stderr().red().bold());
}
