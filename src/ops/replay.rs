//! A plan bound to memory and built kernels.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use half::bf16;

use super::plan::{Arg, Launch, Plan, Step, Storage};
use super::{Clock, Pool, Slice, Tensor};
use crate::opencl::{Buffer, Device, Event, Kernel, Queue};

pub struct Replay {
    pub plan: Plan,
    /// For each of the plan's buffers in use: its memory, and the byte at which it starts there.
    buffers: Vec<Option<(Buffer, usize)>>,
    /// For launches that run aside.
    second_queue: Option<Queue>,
    /// For each step that is a repeated launch: its kernel, and the index of its clock argument.
    kernels: Vec<Option<(Kernel, Option<usize>)>>,
}

impl Plan {
    /// Builds the programs of all `plans`, which are for one device, in parallel.
    pub fn compile(plans: &[&Plan]) -> Result<()> {
        let sources = plans.iter().flat_map(|plan| plan.launches()).map(|launch| &launch.source);
        plans[0].target.device.build_all(sources)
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
        let places = plan.pack();
        let pooled = |id: usize, offset: usize| {
            places[id]
                .as_ref()
                .map(|place| (pool.0[place.buffer].clone(), place.bytes.start + offset))
        };
        let buffers = (plan.storage.iter().enumerate())
            .map(|(id, storage)| {
                let whole = match storage {
                    Storage::Temporary(_) => return Ok(pooled(id, 0)),
                    Storage::Within(owner, offset) => return Ok(pooled(owner.0, *offset)),
                    Storage::Kept(bytes, values) if values.is_empty() => {
                        Buffer::zeroed(device, *bytes)?
                    }
                    Storage::Kept(_, values) => Buffer::with(device, values)?,
                    Storage::External(buffer) => buffer.clone(),
                };
                Ok(Some((whole, 0)))
            })
            .collect::<Result<_>>()?;
        let second_queue =
            plan.steps.iter().any(Step::is_aside).then(|| device.new_queue(false)).transpose()?;
        let mut replay = Self { plan, buffers, second_queue, kernels: Vec::new() };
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
                Arg::Indirect(slice) => {
                    kernel.set_needed(index, self.buffer(*slice)?)?;
                    index += 1;
                    continue;
                }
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
            let (buffer, start) = self.locate(slice)?;
            ensure!(
                slice.len <= i32::MAX as usize,
                "{} would index over 2^31 values; use a smaller batch or more subdivisions",
                launch.kernel
            );
            kernel.set_buffer(index, buffer)?;
            kernel.set(index + 1, &(start as u64).to_ne_bytes())?;
            index += 2;
            if let Some(stride) = stride {
                kernel.set(index, &(stride as u32).to_ne_bytes())?;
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

    /// Enqueues some of [`Plan::steps`]. What follows on the main queue waits for all of them.
    pub fn run_steps(&mut self, steps: Range<usize>, clock: &Clock) -> Result<()> {
        let device = self.device().clone();
        let second = self.second_queue.take();
        let result =
            self.run_on([device.queue(), second.as_ref().unwrap_or(device.queue())], steps, clock);
        self.second_queue = second;
        result
    }

    fn run_on(
        &mut self,
        [main, second]: [&Queue; 2],
        steps: Range<usize>,
        clock: &Clock,
    ) -> Result<()> {
        // What the next launch waits for, and the end of the latest run aside.
        let (mut after, mut latest) = (None, None);
        let replayed = steps.filter(|&step| self.plan.steps[step].is_replayed());
        let order: Vec<_> = replayed.map(|step| (step, self.plan.steps[step].is_aside())).collect();
        if let Some((_, true)) = order.first() {
            after = Some(main.marker()?);
        }
        for (index, &(step, aside)) in order.iter().enumerate() {
            let last_of_run = aside != order.get(index + 1).is_some_and(|&(_, aside)| aside);
            let queue = if aside { second } else { main };
            let event = self.enqueue(queue, step, clock, after.as_ref(), last_of_run)?;
            after =
                if aside && last_of_run { std::mem::replace(&mut latest, event) } else { event };
            if last_of_run {
                queue.flush()?;
            }
        }
        latest.map_or(Ok(()), |event| main.wait_for(&event))
    }

    /// Runs the plan once, and gives the device time of each of [`Plan::steps`].
    pub fn profile(&mut self, clock: &Clock) -> Result<Vec<Duration>> {
        self.profile_steps(0..self.kernels.len(), clock)
    }

    /// [`Self::profile`] for some of the steps.
    pub fn profile_steps(&mut self, steps: Range<usize>, clock: &Clock) -> Result<Vec<Duration>> {
        self.device().queue().finish()?;
        let queue = self.device().new_queue(true)?;
        let events: Vec<_> = steps
            .map(|step| self.enqueue(&queue, step, clock, None, true))
            .collect::<Result<_>>()?;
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
        after: Option<&Event>,
        with_event: bool,
    ) -> Result<Option<Event>> {
        if let Some((kernel, clock_index)) = &mut self.kernels[step] {
            if let Some(index) = clock_index {
                kernel.set(*index, bytemuck::bytes_of(clock))?;
            }
            return queue.launch_after(kernel, after, with_event);
        }
        if let Step::Host { input, output, function } = &self.plan.steps[step] {
            after.map_or(Ok(()), Event::wait)?;
            queue.finish()?;
            self.write(*output, &function(&self.read(*input)?, clock))?;
        }
        Ok(None)
    }

    /// The memory behind `slice`, and the byte at which the slice starts.
    fn locate(&self, slice: Slice) -> Result<(&Buffer, usize)> {
        let (buffer, start) =
            self.buffers[slice.buffer.0].as_ref().context("no launch uses this buffer")?;
        Ok((buffer, start + slice.offset * slice.element_bytes))
    }

    /// The memory that holds `slice`. For kept and external memory, the slice's offset applies to it.
    pub fn buffer(&self, slice: Slice) -> Result<&Buffer> {
        Ok(self.locate(slice)?.0)
    }

    /// Waits for the device, and reads a slice.
    pub fn read<T: Pod>(&self, slice: Slice) -> Result<Vec<T>> {
        let (buffer, start) = self.locate(slice)?;
        self.device().queue().read(buffer, start, slice.len * slice.element_bytes / size_of::<T>())
    }

    pub fn write<T: Pod>(&self, slice: Slice, values: &[T]) -> Result<()> {
        assert!(size_of_val(values) <= slice.len * slice.element_bytes);
        let (buffer, start) = self.locate(slice)?;
        self.device().queue().write(buffer, start, values)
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
