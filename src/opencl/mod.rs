//! Devices, buffers, queues and programs. All of the crate's `unsafe` code is here.
//!
//! Host memory is safe to use through this module. Kernels are trusted to stay inside their buffers.
#![allow(unsafe_code)]

mod buffer;
mod device;
mod discover;
mod kernel;
mod packing;
mod program;
mod queue;
mod workers;

pub use buffer::{Buffer, Pinned};
pub use device::{Device, test_device};
pub use discover::{DeviceInfo, DeviceKind, GPU_DRIVER_HINT, devices, select};
pub use kernel::{Grid, Kernel};
pub use packing::{PACKED, pack};
pub use program::{Program, Source};
pub use queue::{Event, Queue};
pub use workers::{WORKER_VARIABLE, enable_workers, serve};
