//! In-order command queues. Offsets and lengths are in bytes.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow, ensure};
use bytemuck::Pod;
use cl3::command_queue as cl;
use cl3::error_codes::DLOPEN_FUNCTION_NOT_AVAILABLE;
use opencl3::command_queue::{CL_QUEUE_PROFILING_ENABLE, CommandQueue};
use opencl3::context::Context;
use opencl3::error_codes::{CL_SUCCESS, ClError};
use opencl3::event::{self, CL_COMPLETE};
use opencl3::types::{cl_event, cl_int};

use super::{Buffer, Kernel, Pinned};

/// Keep each to one thread at a time. Once two have enqueued on one together, NVIDIA's driver keeps
/// a core busy for good, and launches take up to two fifths longer.
pub struct Queue {
    pub(super) raw: CommandQueue,
}

/// To the device, or from it.
enum Way {
    Up,
    Down,
}

/// The end of a command. Clones share it.
#[derive(Clone)]
pub struct Event(Arc<event::Event>);

impl Event {
    fn new(made: Result<cl_event, cl_int>) -> Result<Self> {
        let raw = made.map_err(ClError).context("the device refused a command")?;
        Ok(Self(Arc::new(event::Event::new(raw))))
    }

    pub fn wait(&self) -> Result<()> {
        self.0.wait().context("the device failed")
    }

    /// Waits asleep, and wakes up to an eighth late. Some drivers' own wait keeps a core busy, and
    /// every question takes a lock that launches need.
    pub fn doze(&self) -> Result<()> {
        let start = Instant::now();
        while !self.is_done()? {
            std::thread::sleep(Duration::from_micros(100).max(start.elapsed() / 8));
        }
        Ok(())
    }

    fn is_done(&self) -> Result<bool> {
        match self.0.command_execution_status()?.0 {
            status if status < 0 => Err(ClError(status)).context("the device failed"),
            status => Ok(status == CL_COMPLETE),
        }
    }

    /// Waits for a command of a timed queue, and says how long it ran.
    pub fn duration(&self) -> Result<Duration> {
        self.wait()?;
        let (start, end) = (self.0.profiling_command_start()?, self.0.profiling_command_end()?);
        Ok(Duration::from_nanos(end.saturating_sub(start)))
    }
}

impl Queue {
    pub(super) fn new(context: &Context, timed: bool) -> Result<Self> {
        let properties = if timed { CL_QUEUE_PROFILING_ENABLE } else { 0 };
        Ok(Self { raw: CommandQueue::create_default(context, properties)? })
    }

    /// Starts a kernel once `after` is over. Makes an event only if asked, as that takes time.
    pub fn launch_after(
        &self,
        kernel: &Kernel,
        after: Option<&Event>,
        with_event: bool,
    ) -> Result<Option<Event>> {
        let mut made = null_mut();
        let event = if with_event { &raw mut made } else { null_mut() };
        let after = after.map(|event| event.0.get());
        let (count, list) = after.as_ref().map_or((0, null()), |event| (1, &raw const *event));
        let runtime = cl3::load_library().as_ref().map_err(|error| anyhow!("{error}"))?;
        let (global, local) = (kernel.global.as_ptr(), kernel.local.as_ptr());
        let (queue, raw, offset) = (self.raw.get(), kernel.raw.get(), null());
        let status = runtime
            .clEnqueueNDRangeKernel(queue, raw, 3, offset, global, local, count, list, event)
            .unwrap_or(DLOPEN_FUNCTION_NOT_AVAILABLE);
        ensure!(
            status == CL_SUCCESS,
            "cannot launch the kernel {}: {}",
            kernel.name,
            ClError(status)
        );
        with_event.then(|| Event::new(Ok(made))).transpose()
    }

    pub fn launch(&self, kernel: &Kernel) -> Result<()> {
        self.launch_after(kernel, None, false).map(drop)
    }

    /// Starts a copy between `range` of `buffer`, which is not empty, and as many bytes at `host`.
    ///
    /// # Safety
    ///
    /// Those bytes must be valid, and left alone, until the copy is over.
    unsafe fn transfer(
        &self,
        way: Way,
        buffer: &Buffer,
        range: Range<usize>,
        host: *mut c_void,
        blocks: bool,
    ) -> Result<Event> {
        let (queue, memory, blocks) = (self.raw.get(), buffer.raw(), blocks.into());
        let (at, len) = (range.start, range.len());
        // SAFETY: the caller vouches for `host`, and the runtime checks `range`.
        Event::new(unsafe {
            match way {
                Way::Up => {
                    cl::enqueue_write_buffer(queue, memory, blocks, at, len, host, 0, null())
                }
                Way::Down => {
                    cl::enqueue_read_buffer(queue, memory, blocks, at, len, host, 0, null())
                }
            }
        })
    }

    /// Returns once `values` may change again.
    pub fn write<T: Pod>(&self, to: &Buffer, offset: usize, values: &[T]) -> Result<()> {
        let (range, host) = (offset..offset + size_of_val(values), values.as_ptr().cast_mut());
        if !range.is_empty() {
            // SAFETY: the call blocks, and only reads the slice.
            unsafe { self.transfer(Way::Up, to, range, host.cast(), true) }?;
        }
        Ok(())
    }

    /// Waits for everything enqueued before, and reads `count` values.
    pub fn read<T: Pod>(&self, from: &Buffer, offset: usize, count: usize) -> Result<Vec<T>> {
        let (mut values, range) =
            (vec![T::zeroed(); count], offset..offset + count * size_of::<T>());
        if !range.is_empty() {
            // SAFETY: the call blocks and fills exactly the vector; any bits are a valid `T`.
            unsafe { self.transfer(Way::Down, from, range, values.as_mut_ptr().cast(), true) }?;
        }
        Ok(values)
    }

    /// Starts to copy the first `range.len()` bytes of `from` into `range`, which is not empty.
    pub fn upload(&self, from: &mut Pinned, to: &Buffer, range: Range<usize>) -> Result<Event> {
        self.transfer_pinned(Way::Up, to, range, from)
    }

    /// Starts to copy `range`, which is not empty, to the start of `to`.
    pub fn download(&self, from: &Buffer, range: Range<usize>, to: &mut Pinned) -> Result<Event> {
        self.transfer_pinned(Way::Down, from, range, to)
    }

    fn transfer_pinned(
        &self,
        way: Way,
        buffer: &Buffer,
        range: Range<usize>,
        pinned: &mut Pinned,
    ) -> Result<Event> {
        assert!(range.len() <= pinned.bytes());
        pinned.settle()?;
        // SAFETY: `pinned` keeps the event, so it is neither used nor freed before the end.
        let event = unsafe { self.transfer(way, buffer, range, pinned.address, false) }?;
        pinned.transfer = Some(event.clone());
        self.flush()?;
        Ok(event)
    }

    pub fn copy(&self, from: &Buffer, range: Range<usize>, to: &Buffer, at: usize) -> Result<()> {
        let (queue, start, bytes) = (self.raw.get(), range.start, range.len());
        // SAFETY: no host memory is involved, and the runtime checks the ranges.
        let made = unsafe {
            cl::enqueue_copy_buffer(queue, from.raw(), to.raw(), start, at, bytes, 0, null())
        };
        Event::new(made).map(drop)
    }

    pub fn zero(&self, buffer: &Buffer) -> Result<()> {
        let (queue, pattern, bytes) = (self.raw.get(), [0u8; 4], buffer.bytes().max(1));
        let (zeros, width) = (pattern.as_ptr().cast(), if bytes % 4 == 0 { 4 } else { 1 });
        // SAFETY: the runtime copies the pattern before it returns.
        let made = unsafe {
            cl::enqueue_fill_buffer(queue, buffer.raw(), zeros, width, 0, bytes, 0, null())
        };
        Event::new(made).map(drop)
    }

    /// An event for everything enqueued so far, which another queue can wait for.
    pub fn marker(&self) -> Result<Event> {
        // SAFETY: the wait list is empty.
        let made = unsafe { cl::enqueue_marker_with_wait_list(self.raw.get(), 0, null()) };
        self.flush()?;
        Event::new(made)
    }

    /// Holds back later commands until `event`, without blocking the host.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: the list holds one live event.
        let made = unsafe { cl::enqueue_barrier_with_wait_list(self.raw.get(), 1, &event.0.get()) };
        Event::new(made).map(drop)
    }

    pub fn flush(&self) -> Result<()> {
        self.raw.flush().context("the device failed")
    }

    pub fn finish(&self) -> Result<()> {
        self.raw.finish().context("the device failed")
    }
}
