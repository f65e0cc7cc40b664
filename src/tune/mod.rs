//! Fits the kernels to a device: the tuning cache, the search that fills it, and the check on a
//! device's first use.

mod cache;
mod first_use;
mod job;
mod peak;
mod search;
pub mod step;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use cache::{Cache, Winners};
pub use job::{Job, Work, with_classes};
pub use peak::{Peak, per_second};
pub use search::{Found, run_all, search};

use crate::config::LayerKernels;
use crate::opencl::{self, Device};
use crate::ops::{self, Target};

/// Opens the device that `--device` names, as a [`target`].
pub fn open(device: &str, job: Job) -> Result<Target> {
    target(&Device::open(opencl::select(device)?)?, job)
}

/// A target that knows the device's tuned winners, and avoids those of the kernels for `job` that
/// are wrong on it.
pub fn target(device: &Device, job: Job) -> Result<Target> {
    ops::check_names(job.config)?;
    let target = Target::new(device, &job.config.kernels)?;
    let mut target =
        with_winners(&target, &Cache::new(&target, "tuning").load().unwrap_or_default());
    // A failure may pass, as when memory was short, so only success is remembered.
    let cache = Cache::new(&target, "verified");
    let mut passed: BTreeSet<String> = cache.load().unwrap_or_default();
    let known = passed.len();
    // What cannot be planned is reported when it is planned in earnest, with its file and line.
    let workload = |target: &Target| job.workload(target).unwrap_or_default();
    first_use::check(&mut target, &mut passed, workload, |target| job.sketch(target).ok())?;
    if passed.len() > known
        && let Err(error) = cache.store(passed)
    {
        log::warn!("the check of the kernels will be repeated: {error:#}");
    }
    Ok(target)
}

/// `target` with the winners under the names that its settings give.
fn with_winners(target: &Target, winners: &Winners) -> Target {
    let tuned = winners.iter().filter_map(|(problem, by_name)| {
        let [_, name] = target.names(problem.split(' ').next()?, &LayerKernels::default());
        let choice = name.and_then(|name| by_name.get(&name)).or(by_name.get("auto"))?;
        Some((problem.clone(), choice.clone()))
    });
    Target { tuned: Arc::new(tuned.collect()), ..target.clone() }
}
