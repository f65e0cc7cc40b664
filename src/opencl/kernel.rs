//! A kernel with its launch size and arguments.

use anyhow::{Context, Result, ensure};
use opencl3::error_codes::ClError;

use super::{Buffer, Device, Program};

/// The size of a launch. No dimension is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub groups: [usize; 3],
    /// Work-items in one group.
    pub items: [usize; 3],
}

impl Grid {
    /// A row of `groups` work-groups of `items` each.
    pub fn linear(groups: usize, items: usize) -> Self {
        Self { groups: [groups, 1, 1], items: [items, 1, 1] }
    }
}

pub struct Kernel {
    pub name: &'static str,
    pub(super) raw: opencl3::kernel::Kernel,
    pub(super) global: [usize; 3],
    pub(super) local: [usize; 3],
    /// OpenCL does not keep a kernel's buffers alive, so this does.
    buffers: Vec<Option<Buffer>>,
}

impl Kernel {
    pub fn new(device: &Device, program: &Program, name: &'static str, grid: Grid) -> Result<Self> {
        assert!(!device.is_dry, "{name} would have no memory to work in");
        let raw = opencl3::kernel::Kernel::create(&program.0, name)
            .with_context(|| format!("cannot create the kernel {name}"))?;
        // NVIDIA's driver says 256 for every kernel, and runs any size that the registers allow.
        if device.info().nvidia_sm.is_none() {
            let items: usize = grid.items.iter().product();
            let limit = raw.get_work_group_size(device.info().handle.id())?;
            ensure!(
                items <= limit,
                "{name} needs work-groups of {items}, and its limit is {limit}"
            );
        }
        let buffers = vec![None; raw.num_args()? as usize];
        let global = std::array::from_fn(|axis| grid.groups[axis] * grid.items[axis]);
        Ok(Self { name, raw, global, local: grid.items, buffers })
    }

    pub fn argument_count(&self) -> usize {
        self.buffers.len()
    }

    pub fn set_buffer(&mut self, index: usize, buffer: &Buffer) -> Result<()> {
        self.set(index, &(buffer.raw() as usize).to_ne_bytes())?;
        self.buffers[index] = Some(buffer.clone());
        Ok(())
    }

    /// Sets an argument that is passed by value.
    pub fn set(&mut self, index: usize, bytes: &[u8]) -> Result<()> {
        let (size, value) = (bytes.len(), bytes.as_ptr().cast());
        // SAFETY: the runtime checks the size against the parameter, and copies the bytes.
        unsafe { cl3::kernel::set_kernel_arg(self.raw.get(), index as u32, size, value) }
            .map_err(ClError)
            .with_context(|| format!("cannot set argument {index} of the kernel {}", self.name))
    }
}
