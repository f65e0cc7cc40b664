//! Device memory, and pinned host memory for transfers that do not block.

use std::ptr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use opencl3::memory::{
    self, CL_MAP_READ, CL_MAP_WRITE, CL_MEM_ALLOC_HOST_PTR, CL_MEM_READ_WRITE, ClMem,
};
use opencl3::types::{CL_BLOCKING, cl_mem, cl_mem_flags};

use super::{Device, Event, Queue};

/// A handle to device memory. Clones share it.
#[derive(Clone)]
pub struct Buffer {
    memory: Arc<memory::Buffer<u8>>,
    bytes: usize,
}

/// Handles are equal if they share their memory.
impl PartialEq for Buffer {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.memory, &other.memory)
    }
}

impl Buffer {
    /// Memory with undefined contents.
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        Self::create(device, bytes, CL_MEM_READ_WRITE)
    }

    /// Memory that the main queue sees as zeros.
    pub fn zeroed(device: &Device, bytes: usize) -> Result<Self> {
        let buffer = Self::new(device, bytes)?;
        if !device.is_dry {
            device.queue().zero(&buffer)?;
        }
        Ok(buffer)
    }

    pub fn with<T: Pod>(device: &Device, values: &[T]) -> Result<Self> {
        let buffer = Self::new(device, size_of_val(values))?;
        device.queue().write(&buffer, 0, values)?;
        Ok(buffer)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn create(device: &Device, bytes: usize, flags: cl_mem_flags) -> Result<Self> {
        let (info, mib) = (device.info(), bytes >> 20);
        // OpenCL has no empty buffers.
        let (real, limit) = (if device.is_dry { 1 } else { bytes.max(1) }, info.max_buffer_bytes);
        ensure!(
            real as u64 <= limit,
            "a buffer of {mib} MiB is over the {} MiB that {} allows",
            limit >> 20,
            info.name
        );
        // SAFETY: no host pointer is passed.
        let memory =
            unsafe { memory::Buffer::create(device.context(), flags, real, ptr::null_mut()) }
                .with_context(|| format!("cannot allocate {mib} MiB on {}", info.name))?;
        Ok(Self { memory: Arc::new(memory), bytes })
    }

    pub(super) fn raw(&self) -> cl_mem {
        self.memory.get()
    }
}

/// Page-locked host memory. Access waits for the transfer that last used it.
pub struct Pinned {
    /// For mapping alone, as any thread may make or drop this; see [`Queue`].
    queue: Queue,
    buffer: Buffer,
    pub(super) address: cl_mem,
    pub(super) transfer: Option<Event>,
}

// SAFETY: the mapping belongs to this value alone and is not tied to a thread.
unsafe impl Send for Pinned {}

impl Pinned {
    /// Zero-filled memory.
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        let buffer = Buffer::create(device, bytes, CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR)?;
        let (mut address, access) = (ptr::null_mut(), CL_MAP_READ | CL_MAP_WRITE);
        let (queue, memory) = (device.new_queue(false)?, &*buffer.memory);
        // SAFETY: the blocking call maps the whole buffer, which stays mapped until `drop`.
        unsafe {
            (queue.raw)
                .enqueue_map_buffer(memory, CL_BLOCKING, access, 0, bytes.max(1), &mut address, &[])
                .context("cannot pin host memory")?;
            address.cast::<u8>().write_bytes(0, bytes);
        }
        Ok(Self { queue, buffer, address, transfer: None })
    }

    pub fn bytes(&self) -> usize {
        self.buffer.bytes
    }

    /// Sleeps until [`Self::values`] would return at once.
    pub fn doze(&self) -> Result<()> {
        self.transfer.iter().try_for_each(Event::doze)
    }

    /// The memory, once its last transfer is over.
    pub fn values<T: Pod>(&mut self) -> Result<&mut [T]> {
        self.settle()?;
        let whole = self.bytes() / size_of::<T>() * size_of::<T>();
        // SAFETY: the range is mapped and initialised, and no transfer is using it.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.address.cast::<u8>(), whole) };
        Ok(bytemuck::cast_slice_mut(bytes))
    }

    pub(super) fn settle(&mut self) -> Result<()> {
        self.transfer.take().map_or(Ok(()), |event| event.wait())
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // A failed transfer is over too, so its error changes nothing here.
        let _ = self.settle();
        let queue = &self.queue.raw;
        // SAFETY: the address is this buffer's mapping, and nothing refers to it any more.
        let _ = unsafe { queue.enqueue_unmap_mem_object(self.buffer.raw(), self.address, &[]) };
    }
}
