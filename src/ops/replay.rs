//! A plan bound to memory and built kernels.

use std::collections::HashSet;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use half::bf16;
use rayon::prelude::*;

use super::plan::{Arg, Launch, Plan, Step, Storage};
use super::{Clock, Pool, Slice, Tensor};
use crate::opencl::{Buffer, Device, Event, Kernel, Queue};

pub struct Replay {
    pub plan: Plan,
    buffers: Vec<Option<Buffer>>,
    /// For each step that is a repeated launch: its kernel, and the index of its clock argument.
    kernels: Vec<Option<(Kernel, Option<usize>)>>,
}

impl Plan {
    /// Builds the programs of all `plans`, which are for one device, in parallel.
    pub fn compile(plans: &[&Plan]) -> Result<()> {
        let sources: HashSet<_> =
            plans.iter().flat_map(|p| p.launches()).map(|l| &l.source).collect();
        let sources: Vec<_> = sources.into_iter().collect();
        let build = |source| plans[0].target.device.program(source).map(drop);
        sources.into_par_iter().with_max_len(1).try_for_each(build)
    }
}

impl Replay {
    /// Binds `plan` to a pool of its own.
    pub fn new(plan: Plan) -> Result<Self> {
        let pool = Pool::new(&plan.target.device, &[&plan])?;
        Self::in_pool(plan, &pool)
    }

    /// Binds `plan` to a pool that was sized for it.
    pub fn in_pool(plan: Plan, pool: &Pool) -> Result<Self> {
        Plan::compile(&[&plan])?;
        let device = &plan.target.device;
        let buffers = (plan.storage.iter().zip(plan.pack().places))
            .map(|(storage, place)| match storage {
                Storage::Temporary(_) => Ok(place.map(|place| pool.0[place].clone())),
                Storage::Kept(bytes, values) if values.is_empty() => {
                    Buffer::zeroed(device, *bytes).map(Some)
                }
                Storage::Kept(_, values) => Buffer::with(device, values).map(Some),
                Storage::External(buffer) => Ok(Some(buffer.clone())),
            })
            .collect::<Result<_>>()?;
        let mut replay = Self { plan, buffers, kernels: Vec::new() };
        for step in &replay.plan.steps {
            let kernel = match step {
                Step::Launch(launch) if launch.once => {
                    replay.device().queue().launch(&replay.bind(launch)?.0)?;
                    None
                }
                Step::Launch(launch) => Some(replay.bind(launch)?),
                Step::Host { .. } => None,
            };
            replay.kernels.push(kernel);
        }
        replay.device().queue().finish()?;
        Ok(replay)
    }

    fn bind(&self, launch: &Launch) -> Result<(Kernel, Option<usize>)> {
        let program = self.device().program(&launch.source)?;
        let mut kernel = Kernel::new(self.device(), &program, launch.kernel, launch.grid)?;
        let (mut index, mut clock) = (0, None);
        for arg in &launch.args {
            let (slice, stride) = match arg {
                Arg::Tensor(tensor) => (self.span(*tensor), Some(tensor.stride)),
                Arg::Slice(slice) => (*slice, None),
                Arg::Value(bytes) => {
                    kernel.set(index, bytes)?;
                    index += 1;
                    continue;
                }
                Arg::Clock => {
                    clock = Some(index);
                    index += 1;
                    continue;
                }
            };
            ensure!(
                slice.offset + slice.len <= i32::MAX as usize,
                "{} would index over 2^31 values; use a smaller batch or more subdivisions",
                launch.kernel
            );
            kernel.set_buffer(index, self.buffer(slice)?)?;
            index += 1;
            for size in std::iter::once(slice.offset).chain(stride) {
                kernel.set(index, &(size as u32).to_ne_bytes())?;
                index += 1;
            }
        }
        let expected = kernel.argument_count();
        ensure!(index == expected, "{} takes {expected} arguments, not {index}", launch.kernel);
        Ok((kernel, clock))
    }

    fn device(&self) -> &Device {
        &self.plan.target.device
    }

    /// Enqueues every step on the device's main queue, and does not wait.
    pub fn run(&mut self, clock: &Clock) -> Result<()> {
        self.run_steps(0..self.kernels.len(), clock)
    }

    /// Enqueues some of [`Plan::steps`].
    pub fn run_steps(&mut self, steps: Range<usize>, clock: &Clock) -> Result<()> {
        let device = self.device().clone();
        steps
            .into_iter()
            .try_for_each(|step| self.enqueue(device.queue(), step, clock, false).map(drop))
    }

    /// Runs the plan once, and gives the device time of each of [`Plan::steps`].
    pub fn profile(&mut self, clock: &Clock) -> Result<Vec<Duration>> {
        self.profile_steps(0..self.kernels.len(), clock)
    }

    /// [`Self::profile`] for some of the steps.
    pub fn profile_steps(&mut self, steps: Range<usize>, clock: &Clock) -> Result<Vec<Duration>> {
        self.device().queue().finish()?;
        let queue = self.device().new_queue(true)?;
        let events: Vec<_> =
            steps.map(|step| self.enqueue(&queue, step, clock, true)).collect::<Result<_>>()?;
        queue.finish()?;
        events
            .iter()
            .map(|event| event.as_ref().map_or(Ok(Duration::ZERO), Event::duration))
            .collect()
    }

    fn enqueue(
        &mut self,
        queue: &Queue,
        step: usize,
        clock: &Clock,
        timed: bool,
    ) -> Result<Option<Event>> {
        if let Some((kernel, clock_index)) = &mut self.kernels[step] {
            if let Some(index) = clock_index {
                kernel.set(*index, bytemuck::bytes_of(clock))?;
            }
            if timed {
                return queue.launch_with_event(kernel).map(Some);
            }
            queue.launch(kernel)?;
        } else if let Step::Host { input, output, function } = &self.plan.steps[step] {
            let values =
                queue.read(self.buffer(*input)?, input.offset * size_of::<f32>(), input.len)?;
            queue.write(
                self.buffer(*output)?,
                output.offset * size_of::<f32>(),
                &function(&values, clock),
            )?;
        }
        Ok(None)
    }

    /// The memory behind `slice`. Outside a replay, only kept and external memory holds its contents.
    pub fn buffer(&self, slice: Slice) -> Result<&Buffer> {
        self.buffers[slice.buffer.0].as_ref().context("no launch uses this buffer")
    }

    /// Waits for the device, and reads a slice.
    pub fn read<T: Pod>(&self, slice: Slice) -> Result<Vec<T>> {
        let count = slice.len * slice.element_bytes / size_of::<T>();
        self.device().queue().read(self.buffer(slice)?, slice.offset * slice.element_bytes, count)
    }

    pub fn write<T: Pod>(&self, slice: Slice, values: &[T]) -> Result<()> {
        assert!(size_of_val(values) <= slice.len * slice.element_bytes);
        self.device().queue().write(self.buffer(slice)?, slice.offset * slice.element_bytes, values)
    }

    /// Reads a slice of `f32` or `bf16` values.
    pub fn read_floats(&self, slice: Slice) -> Result<Vec<f32>> {
        if slice.element_bytes == size_of::<bf16>() {
            return Ok(self.read(slice)?.into_iter().map(bf16::to_f32).collect());
        }
        self.read(slice)
    }

    /// Writes a slice of `f32` or `bf16` values.
    pub fn write_floats(&self, slice: Slice, values: &[f32]) -> Result<()> {
        if slice.element_bytes == size_of::<bf16>() {
            return self
                .write(slice, &values.iter().copied().map(bf16::from_f32).collect::<Vec<_>>());
        }
        self.write(slice, values)
    }

    /// Reads a tensor in NCHW order, without its padding.
    pub fn read_tensor(&self, tensor: Tensor) -> Result<Vec<f32>> {
        let span = self.read_floats(self.span(tensor))?;
        Ok(tensor.places().map(|place| span[place]).collect())
    }

    /// Writes a tensor from NCHW order, and leaves its padding as it is.
    pub fn write_tensor(&self, tensor: Tensor, values: &[f32]) -> Result<()> {
        assert_eq!(values.len(), tensor.pixels() * tensor.channels);
        let mut span = self.read_floats(self.span(tensor))?;
        tensor.places().zip(values).for_each(|(place, &value)| span[place] = value);
        self.write_floats(self.span(tensor), &span)
    }

    fn span(&self, tensor: Tensor) -> Slice {
        tensor.span(self.plan.target.precision.bytes())
    }
}
