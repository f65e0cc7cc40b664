//! Fits the kernels to a device: the tuning cache, the search that fills it, and the check on a
//! device's first use.

mod cache;
mod first_use;
mod peak;
mod search;
pub mod step;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::Result;
use cache::{Cache, Winners};
pub use peak::{Peak, per_second};
pub use search::{Found, Work, run_all, search, workload};

use crate::config::Kernels;
use crate::opencl::{self, Device};
use crate::ops::Target;

/// Opens the device that `--device` names, as a [`target`].
pub fn open(device: &str, kernels: &Kernels) -> Result<Target> {
    target(&Device::open(opencl::select(device)?)?, kernels)
}

/// A target that knows the device's tuned winners, and avoids kernels that are wrong on it.
pub fn target(device: &Device, kernels: &Kernels) -> Result<Target> {
    let target = Target::new(device, kernels)?;
    let winners = Cache::new(&target, "tuning").load().unwrap_or_default();
    Ok(with_winners(&Target { excluded: first_use::excluded(&target)?, ..target }, &winners))
}

/// Whether `trainer tune` has measured anything for this target.
pub fn is_tuned(target: &Target) -> bool {
    !target.tuned.is_empty()
}

/// `target` with the winners under the names that its settings give.
fn with_winners(target: &Target, winners: &Winners) -> Target {
    let Kernels { layers, reduce, .. } = &target.kernels;
    let named = [("conv", &layers.conv), ("batchnorm", &layers.batchnorm), ("reduce", reduce)];
    let tuned = winners.iter().filter_map(|(problem, by_name)| {
        let name =
            named.iter().find(|(key, _)| problem.starts_with(key)).and_then(|(_, n)| n.as_ref());
        let choice = name.and_then(|name| by_name.get(name)).or(by_name.get("auto"))?;
        Some((problem.clone(), choice.clone()))
    });
    Target { tuned: Arc::new(tuned.collect()), ..target.clone() }
}
