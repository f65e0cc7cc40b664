//! A plan bound to memory and built kernels.

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use bytemuck::Pod;
use half::bf16;

use super::aside::{Lane, Turn};
use super::binding::{Binding, Bound};
use super::{Clock, Plan, Pool, Slice, Step, Tensor, addresses};
use crate::opencl::{Buffer, Device, Event, Queue};

pub struct Replay {
    pub plan: Plan,
    memory: Binding,
    /// For launches that run aside.
    second_queue: Option<Queue>,
    turns: Vec<Turn>,
    /// For each step that is a repeated launch.
    kernels: Vec<Option<Bound>>,
}

/// The driver does not know of memory that launches reach by its address, and would free it early.
impl Drop for Replay {
    fn drop(&mut self) {
        // A failed device has stopped too.
        _ = self.device().queue().finish();
    }
}

impl Plan {
    /// Builds the programs of all `plans`, which are for one device, in parallel.
    pub fn compile(plans: &[&Plan]) -> Result<()> {
        let sources = plans.iter().flat_map(|plan| plan.launches()).map(|launch| &launch.source);
        let Some(Plan { target, .. }) = plans.first() else { return Ok(()) };
        let address = target.has_addresses().then(|| addresses::program(target));
        target.device.build_all(sources.chain(&address))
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
        let (target, memory, turns) = (&plan.target, Binding::new(&plan, pool)?, plan.turns());
        let bind = |step: &Step| match step {
            Step::Launch(launch) if launch.once => {
                let mut bound = memory.bind(target, launch)?;
                target.device.queue().launch(bound.at(&Clock::default())?).map(|()| None)
            }
            Step::Launch(launch) => memory.bind(target, launch).map(Some),
            Step::Host { .. } => Ok(None),
        };
        let kernels = plan.steps.iter().map(bind).collect::<Result<_>>()?;
        let has_aside = turns.iter().any(|turn| turn.lane.is_aside());
        let second_queue = has_aside.then(|| target.device.new_queue(false)).transpose()?;
        target.device.queue().finish()?;
        Ok(Self { plan, memory, second_queue, turns, kernels })
    }

    fn device(&self) -> &Device {
        &self.plan.target.device
    }

    /// The buffers that its launches reach by address.
    pub(super) fn addresses(&self) -> impl Iterator<Item = (Buffer, u64)> {
        self.memory.addresses()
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
        let [first, end] =
            [steps.start, steps.end].map(|at| self.turns.partition_point(|turn| turn.step < at));
        // What the next launch on each queue waits for.
        let (mut for_main, mut for_second) = (None, None);
        // The latest signal from aside, and whether more follows it.
        let (mut latest, mut more) = (None, false);
        if first < end && self.turns[first].lane.is_aside() {
            for_second = Some(main.marker()?);
        }
        for index in first..end {
            let Turn { step, lane, signals } = self.turns[index];
            let (queue, after) = match lane {
                Lane::Main => (main, for_main.take()),
                Lane::Joined => (main, latest.take()),
                Lane::Aside | Lane::Awaited => (second, for_second.take()),
            };
            let event = self.enqueue(queue, step, clock, after.as_ref(), signals)?;
            if signals {
                queue.flush()?;
            }
            match lane {
                Lane::Main | Lane::Joined => for_second = event,
                Lane::Aside => more = true,
                Lane::Awaited => (for_main, latest, more) = (latest, event, false),
            }
        }
        let latest = if more { Some(second.marker()?) } else { latest };
        latest.map_or(Ok(()), |event| main.wait_for(&event))
    }

    /// Runs some of [`Plan::steps`] once, and gives the device time of each.
    pub fn profile(&mut self, steps: Range<usize>, clock: &Clock) -> Result<Vec<Duration>> {
        self.device().queue().finish()?;
        let queue = self.device().new_queue(true)?;
        let events: Vec<_> = steps
            .map(|step| self.enqueue(&queue, step, clock, None, true))
            .collect::<Result<_>>()?;
        queue.finish()?;
        let time = |event: Option<Event>| event.map_or(Ok(Duration::ZERO), |it| it.duration());
        events.into_iter().map(time).collect()
    }

    fn enqueue(
        &mut self,
        queue: &Queue,
        step: usize,
        clock: &Clock,
        after: Option<&Event>,
        with_event: bool,
    ) -> Result<Option<Event>> {
        if let Some(bound) = &mut self.kernels[step] {
            return queue.launch_after(bound.at(clock)?, after, with_event);
        }
        if let Step::Host { input, output } = self.plan.steps[step] {
            after.map_or(Ok(()), Event::wait)?;
            queue.finish()?;
            let total = |row: &[f32]| row.iter().copied().map(f64::from).sum::<f64>() as f32;
            let sums: Vec<_> =
                self.read(input)?.chunks(input.len / output.len).map(total).collect();
            self.write(output, &sums)?;
        }
        Ok(None)
    }

    /// The memory that holds `slice`. For kept and external memory, the slice's offset applies to it.
    pub fn buffer(&self, slice: Slice) -> Result<&Buffer> {
        Ok(self.memory.locate(slice)?.0)
    }

    /// Waits for the device, and reads a slice.
    pub fn read<T: Pod>(&self, slice: Slice) -> Result<Vec<T>> {
        self.memory.read(&self.plan.target, slice)
    }

    pub fn write<T: Pod>(&self, slice: Slice, values: &[T]) -> Result<()> {
        assert!(size_of_val(values) <= slice.len * slice.element_bytes);
        let (buffer, start) = self.memory.locate(slice)?;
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
