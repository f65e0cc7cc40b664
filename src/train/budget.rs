//! Cuts the batch into mini-batches that fit every device, before anything is allocated.

use anyhow::{Result, ensure};

use super::group::Member;
use super::start::Start;
use crate::config::Network;
use crate::eval::Predictor;
use crate::feed;
use crate::net::{Layout, Setup};
use crate::ops::{Memory, Target};

/// The share of a device's memory that a run may plan to use. The driver and a desktop need some.
const USABLE: f64 = 0.9;

pub struct Budget {
    pub mini_batch: usize,
    /// Device memory for training at the largest size and for validation, without the image cache.
    pub bytes: usize,
    /// What that leaves for the image cache.
    pub spare_bytes: u64,
}

/// The checkpoint's mini-batch, or else the config's, unless this group needs a smaller one.
pub fn plan(target: &Target, start: &Start, setup: Setup, member: &mut Member) -> Result<Budget> {
    let (config, info) = (start.config(), target.info());
    let (batch, devices) = (config.train.batch, member.size);
    let at = config.locate("train.batch");
    ensure!(batch >= devices, "{at}: a batch of {batch} cannot be shared by {devices} devices");
    let wanted = match start.checkpoint.state.mini_batch {
        0 => (batch / config.train.subdivisions.unwrap_or(1) / devices).max(1),
        kept => kept,
    };
    let fixed = fixed_bytes(target, start, &config.network()?, member)?;
    let memory = |mini_batch| -> Result<Memory> {
        let Memory { total, largest_buffer } = Setup { mini_batch, ..setup }.memory(target)?;
        let staging = feed::staging_bytes(config, &start.dataset.train, mini_batch);
        Ok(Memory { total: total + staging + fixed, largest_buffer })
    };
    let usable = (info.global_bytes as f64 * USABLE) as usize;
    // Kernels index with 32-bit integers.
    let limit = info.max_buffer_bytes.min(i32::MAX as u64 * target.precision.bytes() as u64);
    let mut sizes = (1..=wanted.min(batch / devices)).rev().filter(|&n| batch.is_multiple_of(n));
    let (fitting, mut needs) = loop {
        let size = sizes.next().unwrap_or(1);
        let needs = memory(size)?;
        if needs.total <= usable && needs.largest_buffer as u64 <= limit {
            break (size, needs);
        }
        let (total, buffer) = (needs.total >> 20, needs.largest_buffer >> 20);
        let (name, usable, limit) = (&info.name, usable >> 20, limit >> 20);
        ensure!(
            size > 1,
            "even one image at a time needs {total} MiB, with {buffer} MiB in one buffer, and \
             {name} has {usable} and {limit}; make the input or the network smaller"
        );
    };
    let mini_batch = member.gather(fitting as u32)?.into_iter().min().unwrap_or(1) as usize;
    if mini_batch < fitting {
        needs = memory(mini_batch)?;
    }
    if mini_batch < wanted {
        log::warn!(
            "batch norm will see {mini_batch} images at a time instead of {wanted}, so that the \
             batch fits the devices"
        );
    }
    if !(batch / mini_batch).is_multiple_of(devices) {
        log::warn!("{devices} devices share {} mini-batches unevenly", batch / mini_batch);
    }
    let spare_bytes = usable.saturating_sub(needs.total) as u64;
    Ok(Budget { mini_batch, bytes: needs.total, spare_bytes })
}

/// What validation and the gradient exchange take, whatever the mini-batch.
fn fixed_bytes(target: &Target, start: &Start, net: &Network, member: &Member) -> Result<usize> {
    let images = start.dataset.valid.len();
    let validates = member.rank == 0 && images > 0;
    let validation = if validates { Predictor::bytes(target, net, images)? } else { 0 };
    let exchange = if member.size > 1 { Layout::new(net, false).len * size_of::<f32>() } else { 0 };
    Ok(validation + exchange)
}
