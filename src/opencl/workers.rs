//! Fills the binary cache from several processes, as drivers compile one program at a time in each.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::{Device, Program, Source, select};
use crate::threads;

/// Starting a worker costs about as much as compiling one program.
const PROGRAMS_PER_WORKER: usize = 3;

/// A GPU opens one context at a time, so that more would only wait.
const MOST_WORKERS: usize = 8;

/// The device memory that justifies one more context.
const BYTES_PER_WORKER: u64 = 2 << 30;

/// As it was at the start: Khronos's loader cuts `OCL_ICD_FILENAMES` short as it reads it.
static ENVIRONMENT: OnceLock<Vec<(OsString, OsString)>> = OnceLock::new();

/// Promises that this executable runs [`serve`] when it is given [`WORKER_VARIABLE`].
/// Comes before any use of OpenCL.
pub fn enable_workers() {
    ENVIRONMENT.get_or_init(|| std::env::vars_os().collect());
}

/// Holds the index of a worker's device.
pub const WORKER_VARIABLE: &str = "TRAINER_COMPILE_FOR";

/// Builds each program on standard input, a JSON string a line, and answers with an empty line.
pub fn serve(device: &str) -> Result<()> {
    let device = Device::open(select(device)?)?;
    for line in io::stdin().lines() {
        // The process that asked will build it again, and report the error.
        _ = Program::build(&device, &serde_json::from_str::<String>(&line?)?);
        writeln!(io::stdout())?;
    }
    Ok(())
}

/// Has workers build `sources`, where that pays, and calls `built` after each. Whatever they leave
/// undone, for any reason, is built on first use.
pub(super) fn precompile(device: &Device, sources: &[&Source], built: &(impl Fn() + Sync)) {
    let count = (sources.len() / PROGRAMS_PER_WORKER)
        .min(rayon::current_num_threads())
        .min((device.info().global_bytes / BYTES_PER_WORKER) as usize)
        .min(MOST_WORKERS);
    if ENVIRONMENT.get().is_none() || count < 2 {
        return;
    }
    let (queue, start) = (Mutex::new(sources.iter()), Instant::now());
    let next = || queue.lock().ok()?.next().map(|source| source.text());
    threads::each(0..count, |_| {
        if let Err(error) = direct(device, &next, built) {
            log::debug!("a compiling process failed: {error:#}");
        }
    });
    log::debug!("{count} processes compiled {} programs in {:.2?}", sources.len(), start.elapsed());
}

/// Starts one worker, and keeps it busy until `next` has nothing left.
fn direct(device: &Device, next: &impl Fn() -> Option<String>, built: &impl Fn()) -> Result<()> {
    let mut child = Command::new(std::env::current_exe()?)
        .envs(ENVIRONMENT.get().cloned().unwrap_or_default())
        .env(WORKER_VARIABLE, device.info().index.to_string())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let (mut requests, answers) =
        child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
    let mut answers = BufReader::new(answers).lines();
    let result = std::iter::from_fn(next).try_for_each(|text| {
        writeln!(requests, "{}", serde_json::to_string(&text)?)?;
        ensure!(answers.next().transpose()?.is_some(), "it ended early");
        built();
        Ok(())
    });
    drop(requests);
    child.wait()?;
    result
}
