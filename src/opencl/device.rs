//! An open device: its context, main queue and built programs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context as _, Result};
use opencl3::context::Context;

use super::{DeviceInfo, Program, Queue, Source, select};

/// A handle to an open device. Clones share it.
#[derive(Clone)]
pub struct Device(Arc<Open>, Arc<Queue>);

struct Open {
    info: &'static DeviceInfo,
    programs: Mutex<HashMap<Source, Program>>,
    context: Context,
}

impl Device {
    pub fn open(info: &'static DeviceInfo) -> Result<Self> {
        let context = Context::from_device(&info.handle)
            .with_context(|| format!("cannot open the device {}", info.name))?;
        let queue = Queue::new(&context, false)?;
        Ok(Self(Arc::new(Open { info, programs: Mutex::default(), context }), Arc::new(queue)))
    }

    /// The same device with another main queue, for a thread whose waits must not hold up steps.
    pub fn with_own_queue(&self) -> Result<Self> {
        Ok(Self(self.0.clone(), Arc::new(self.new_queue(false)?)))
    }

    pub fn info(&self) -> &'static DeviceInfo {
        self.0.info
    }

    /// The in-order queue that steps run on.
    pub fn queue(&self) -> &Queue {
        &self.1
    }

    /// Another in-order queue. The events of a `timed` one have durations.
    pub fn new_queue(&self, timed: bool) -> Result<Queue> {
        Queue::new(self.context(), timed)
    }

    /// The built program, from memory, the binary cache or the compiler.
    pub fn program(&self, source: &Source) -> Result<Program> {
        let programs = || self.0.programs.lock().expect("no thread panics with this lock");
        if let Some(program) = programs().get(source) {
            return Ok(program.clone());
        }
        let program = Program::build(self, source)?;
        programs().insert(source.clone(), program.clone());
        Ok(program)
    }

    pub(super) fn context(&self) -> &Context {
        &self.0.context
    }
}

/// The device that tests share: the one that `auto` picks.
#[doc(hidden)]
pub fn test_device() -> Device {
    static DEVICE: OnceLock<Device> = OnceLock::new();
    let open = || select("auto").and_then(Device::open).expect("tests need an OpenCL device");
    DEVICE.get_or_init(open).clone()
}
