//! An open device: its context, main queue and built programs.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use anyhow::{Context as _, Result};
use opencl3::context::Context;
use rayon::prelude::*;

use super::{DeviceInfo, Program, Queue, Source, select, workers};
use crate::progress;

/// A handle to an open device. Clones share it.
#[derive(Clone)]
pub struct Device {
    open: Arc<Open>,
    queue: Arc<Queue>,
    pub(super) is_dry: bool,
}

struct Open {
    info: &'static DeviceInfo,
    programs: Mutex<HashMap<Source, Program>>,
    context: Context,
}

impl Device {
    pub fn open(info: &'static DeviceInfo) -> Result<Self> {
        let context = Context::from_device(&info.handle)
            .with_context(|| format!("cannot open the device {}", info.name))?;
        let queue = Arc::new(Queue::new(&context, false)?);
        let open = Arc::new(Open { info, programs: Mutex::default(), context });
        Ok(Self { open, queue, is_dry: false })
    }

    /// The same device with another main queue, for a thread whose waits must not hold up steps.
    pub fn with_own_queue(&self) -> Result<Self> {
        Ok(Self { queue: Arc::new(self.new_queue(false)?), ..self.clone() })
    }

    /// The same device, but its buffers have only a size. No kernel can be made for it.
    pub fn dry(&self) -> Self {
        Self { is_dry: true, ..self.clone() }
    }

    pub fn info(&self) -> &'static DeviceInfo {
        self.open.info
    }

    /// The in-order queue that steps run on.
    pub fn queue(&self) -> &Queue {
        &self.queue
    }

    /// Another in-order queue. The events of a `timed` one have durations.
    pub fn new_queue(&self, timed: bool) -> Result<Queue> {
        Queue::new(self.context(), timed)
    }

    /// The built program, from memory, the binary cache or the compiler.
    pub fn program(&self, source: &Source) -> Result<Program> {
        if let Some(program) = self.programs().get(source) {
            return Ok(program.clone());
        }
        let program = Program::build(self, &source.text())
            .with_context(|| format!("cannot build {source} for {}", self.info().name))?;
        self.programs().insert(source.clone(), program.clone());
        Ok(program)
    }

    /// Builds programs in parallel behind a progress bar, and fails if any does.
    pub fn build_all<'a>(&self, sources: impl Iterator<Item = &'a Source>) -> Result<()> {
        let distinct: HashSet<_> =
            sources.filter(|source| !self.programs().contains_key(source)).collect();
        if distinct.is_empty() {
            return Ok(());
        }
        let sources = Vec::from_iter(distinct);
        let uncached = |source: &&Source| {
            Program::cache_path(self, &source.text()).is_some_and(|path| !path.exists())
        };
        let uncached: Vec<_> = sources.iter().copied().filter(uncached).collect();
        let bar = progress::bar("compiling kernels", uncached.len() + sources.len());
        workers::precompile(self, &uncached, &|| bar.inc(1));
        let build = |source| self.program(source).map(|_| bar.inc(1));
        let results: Vec<_> = sources.into_par_iter().with_max_len(1).map(build).collect();
        results.into_iter().collect()
    }

    fn programs(&self) -> MutexGuard<'_, HashMap<Source, Program>> {
        self.open.programs.lock().expect("no thread panics with this lock")
    }

    pub(super) fn context(&self) -> &Context {
        &self.open.context
    }
}

/// The device that tests share: the one that `auto` picks.
#[doc(hidden)]
pub fn test_device() -> Device {
    static DEVICE: OnceLock<Device> = OnceLock::new();
    let open = || select("auto").and_then(Device::open).expect("tests need an OpenCL device");
    DEVICE.get_or_init(open).clone()
}
