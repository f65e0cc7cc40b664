//! Sums the gradient arena over the group, while the backward pass is still running.
//!
//! The arena is cut into buckets of whole layers. Once a bucket's last launch is done, a second
//! queue takes it to the host, and brings the group's sum back. The two queues meet only in the
//! bucket's own buffer, as OpenCL leaves concurrent use of one buffer undefined.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::group::AllReduce;
use crate::net::{Arena, Layout, Learner};
use crate::opencl::{Buffer, Device, Pinned, Queue};
use crate::ops::{Arg, Clock, Replay, Slice, Step};

/// A bucket closes at this many values, or at a quarter of a small network.
const BUCKET_LEN: usize = 1 << 21;

struct Bucket {
    /// In bytes of the arena.
    range: Range<usize>,
    /// For each pass, the number of its steps after which the bucket is complete.
    ready: Vec<usize>,
    staged: Buffer,
    host: Pinned,
}

pub struct Exchange {
    device: Device,
    side: Queue,
    gradients: Buffer,
    /// From the last layers to the first.
    buckets: Vec<Bucket>,
    /// Spent in the all-reduce, which includes waiting for slower members.
    pub summing: Duration,
}

impl Exchange {
    pub fn new(device: &Device, learner: &Learner, layers: usize) -> Result<Self> {
        let gradients = learner.parameters.buffer(Arena::Gradients)?.clone();
        let bucket = |values: Range<usize>| {
            let ready = learner.passes.iter().map(|pass| last_use(pass, &gradients, values.start));
            let range = values.start * size_of::<f32>()..values.end * size_of::<f32>();
            let staged = Buffer::zeroed(device, range.len())?;
            let host = Pinned::new(device, range.len())?;
            Ok(Bucket { range, ready: ready.collect(), staged, host })
        };
        let ranges = cut(&learner.parameters.layout, layers);
        let buckets = ranges.into_iter().map(bucket).collect::<Result<_>>()?;
        let (side, summing) = (device.new_queue(false)?, Duration::ZERO);
        Ok(Self { device: device.clone(), side, gradients, buckets, summing })
    }

    /// Runs the last mini-batch of a step with `passes[index]`. Launches that follow it find the
    /// whole group's gradients.
    pub fn run(
        &mut self,
        passes: &mut [Replay],
        index: usize,
        clock: &Clock,
        link: &mut dyn AllReduce,
    ) -> Result<()> {
        let (main, pass, mut done) = (self.device.queue(), &mut passes[index], 0);
        for Bucket { range, ready, staged, host } in &mut self.buckets {
            pass.run_steps(done..ready[index], clock)?;
            done = ready[index];
            main.copy(&self.gradients, range.clone(), staged, 0)?;
            self.side.wait_for(&main.marker()?)?;
            self.side.download(staged, 0..range.len(), host)?;
        }
        pass.run_steps(done..pass.plan.steps.len(), clock)?;
        for Bucket { range, staged, host, .. } in &mut self.buckets {
            let values = host.values()?;
            let start = Instant::now();
            link.sum(values)?;
            self.summing += start.elapsed();
            main.wait_for(&self.side.upload(host, staged, 0..range.len())?)?;
            main.copy(staged, 0..range.len(), &self.gradients, range.start)?;
        }
        Ok(())
    }
}

/// Ranges that cover the arena, last first. They depend on the network alone, so all ranks agree.
fn cut(layout: &Layout, layers: usize) -> Vec<Range<usize>> {
    let (mut ranges, mut end) = (Vec::new(), layout.len);
    for Range { start, .. } in (1..layers).rev().filter_map(|layer| layout.range(layer)) {
        if end - start >= BUCKET_LEN.min(layout.len / 4) {
            ranges.push(start..end);
            end = start;
        }
    }
    ranges.push(0..end);
    ranges
}

/// The number of steps up to the last one that touches `gradients` at or after the value `first`.
fn last_use(pass: &Replay, gradients: &Buffer, first: usize) -> usize {
    let touches = |slice: &Slice| {
        slice.offset + slice.len > first && pass.buffer(*slice).is_ok_and(|own| own == gradients)
    };
    let last = pass.plan.steps.iter().rposition(|step| match step {
        Step::Launch(launch) => {
            launch.args.iter().any(|a| matches!(a, Arg::Slice(s) if touches(s)))
        }
        Step::Host { output, .. } => touches(output),
    });
    last.map_or(0, |step| step + 1)
}
