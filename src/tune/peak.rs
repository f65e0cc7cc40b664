//! Measures the limits of a device.

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use crate::opencl::Grid;
use crate::ops::conv::Direction;
use crate::ops::{Clock, Plan, Replay, Target};
use crate::verify::{ConvCase, Timing, Trials, pick};
use crate::{args, kernel, verify};

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Peak {
    /// Of a copy, counting reads and writes.
    pub bytes_per_s: f64,
    /// Of multiply-adds on registers; with tensor cores, of a large matrix product.
    pub flops_per_s: f64,
}

impl Peak {
    pub fn measure(target: &Target) -> Result<Self> {
        let (info, mut plan) = (target.info(), Plan::new(target));
        let width = if target.is_cpu() { 16 } else { 4 };
        let source = kernel!("peak.cl").define("VECTOR", format!("float{width}"));
        // Far larger than any cache, where the device has the room.
        let bytes = info.max_buffer_bytes.min(info.global_bytes / 8).min(1 << 29);
        let vectors = (1 << bytes.ilog2()) / (4 * width);
        let [from, to] = [(); 2].map(|()| plan.scratch(vectors, 4 * width));
        plan.launch(&source, "peak_copy", plan.items(vectors), args![from, to]);
        let grid = Grid::linear(32 * info.compute_units, target.team_size());
        let rounds: usize = if target.is_cpu() { 1 << 16 } else { 1 << 10 };
        let launch = plan.launch(&source, "peak_multiply", grid, args![to, 0.5_f32, rounds]);
        launch.flops = (grid.groups[0] * grid.items[0] * rounds * 12 * 2 * width) as u64;
        let work = [2 * vectors as u64 * 4 * width as u64, launch.flops];

        let (mut replay, mut rates) = (Replay::new(plan)?, [0.0_f64; 2]);
        for _ in 0..5 {
            for (at, time) in replay.profile(0..2, &Clock::default())?.into_iter().enumerate() {
                rates[at] = rates[at].max(per_second(work[at], time));
            }
        }
        if target.has_tensor_cores() {
            rates[1] = rates[1].max(matrix_product(&verify::automatic(target))?);
        }
        Ok(Self { bytes_per_s: rates[0], flops_per_s: rates[1] })
    }

    /// The time that the nearer limit allows, as a share of the time taken.
    pub fn share(&self, timing: &Timing) -> f64 {
        let memory = per_second(timing.bytes, timing.total) / self.bytes_per_s;
        memory.max(per_second(timing.flops, timing.total) / self.flops_per_s)
    }
}

pub fn per_second(amount: u64, time: Duration) -> f64 {
    amount as f64 / time.as_secs_f64().max(1e-9)
}

/// The rate of a 1x1 convolution that is as deep and as even as tensor cores could wish.
fn matrix_product(target: &Target) -> Result<f64> {
    let shape = ConvCase::shape([target.info().compute_units, 16, 8, 8192], 2048, 1, 1);
    let case = ConvCase::new(Direction::Forward, shape);
    let trials = Trials { timed: true, ..Trials::default() };
    let timing =
        trials.run(target, &case, &[pick(target, &case)?.choice])?.pop().and_then(|t| t.timing);
    Ok(timing.map_or(0.0, |timing| per_second(timing.flops, timing.total)))
}
