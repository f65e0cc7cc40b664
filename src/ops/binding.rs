//! Gives a plan's buffers their memory, and its kernels their arguments.

use anyhow::{Context, Result, ensure};

use super::memory::ALIGNMENT;
use super::plan::Storage;
use super::{Arg, Launch, Plan, Pool, Slice, Target};
use crate::kernel;
use crate::opencl::{Buffer, Grid, Kernel, Source};

/// The memory behind a plan.
pub(super) struct Binding {
    /// No two are the same.
    buffers: Vec<Buffer>,
    /// Of each buffer, if the target [`Target::has_addresses`].
    addresses: Vec<u64>,
    /// For each of the plan's buffers in use: which of these holds it, and from which byte.
    places: Vec<Option<(usize, usize)>>,
}

/// A kernel with its arguments, and the index of the one that is its clock.
pub(super) type Bound = (Kernel, Option<usize>);

pub(super) fn address_program(target: &Target) -> Option<Source> {
    target.has_addresses().then(|| target.specialise(kernel!("address.cl")))
}

fn addresses(target: &Target, buffers: &[Buffer]) -> Result<Vec<u64>> {
    let Some(source) = address_program(target) else { return Ok(Vec::new()) };
    let device = &target.device;
    let found = Buffer::new(device, buffers.len() * size_of::<u64>())?;
    let mut kernel = Kernel::new(device, &device.program(&source)?, "address", Grid::linear(1, 1))?;
    kernel.set_buffer(1, &found)?;
    for (index, buffer) in (0u32..).zip(buffers) {
        kernel.set_buffer(0, buffer)?;
        kernel.set(2, &index.to_ne_bytes())?;
        device.queue().launch(&kernel)?;
    }
    device.queue().read(&found, 0, buffers.len())
}

impl Binding {
    pub fn new(plan: &Plan, pool: &Pool) -> Result<Self> {
        let (device, packed) = (&plan.target.device, plan.pack());
        // The pool's buffers come first, and then one for all the constants.
        let (mut buffers, mut constants) = (pool.0.clone(), Vec::new());
        let mut starts = Vec::new();
        for storage in &plan.storage {
            starts.push(constants.len());
            if let Storage::Constant(values) = storage {
                constants.extend(values);
                constants.resize(constants.len().next_multiple_of(ALIGNMENT), 0u8);
            }
        }
        buffers.push(Buffer::with(device, &constants)?);
        let pooled = |id: usize, offset: usize| {
            packed[id].as_ref().map(|place| (place.buffer, place.bytes.start + offset))
        };
        let place = |(id, storage): (usize, &Storage)| {
            let whole = match storage {
                Storage::Temporary(_) => return Ok(pooled(id, 0)),
                Storage::Within(owner, offset) => return Ok(pooled(owner.0, *offset)),
                Storage::Constant(_) => return Ok(Some((pool.0.len(), starts[id]))),
                Storage::Kept(bytes) => Buffer::zeroed(device, *bytes)?,
                Storage::External(buffer) => buffer.clone(),
            };
            let index = buffers.iter().position(|known| *known == whole).unwrap_or(buffers.len());
            buffers.extend((index == buffers.len()).then_some(whole));
            Ok(Some((index, 0)))
        };
        let places = plan.storage.iter().enumerate().map(place).collect::<Result<_>>()?;
        Ok(Self { addresses: addresses(&plan.target, &buffers)?, buffers, places })
    }

    fn place(&self, slice: Slice) -> Result<(usize, usize)> {
        let (index, start) = self.places[slice.buffer.0].context("no launch uses this buffer")?;
        Ok((index, start + slice.offset * slice.element_bytes))
    }

    /// The memory behind `slice`, and the byte at which the slice starts.
    pub fn locate(&self, slice: Slice) -> Result<(&Buffer, usize)> {
        self.place(slice).map(|(index, start)| (&self.buffers[index], start))
    }

    /// Where there are addresses, a buffer that is in `named` already goes as a null pointer and
    /// an offset from that, which costs a launch a sixth as much.
    pub fn bind(&self, target: &Target, launch: &Launch, named: &mut Vec<usize>) -> Result<Bound> {
        let program = target.device.program(&launch.source)?;
        let mut kernel = Kernel::new(&target.device, &program, launch.kernel, launch.grid)?;
        let (mut index, mut clock) = (0, None);
        for arg in &launch.args {
            let mut values = Vec::new();
            if let Some(slice) = arg.slice(target) {
                ensure!(
                    slice.len <= i32::MAX as usize,
                    "{} would index over 2^31 values; use a smaller batch or more subdivisions",
                    launch.kernel
                );
                let (buffer, start) = self.place(slice)?;
                let address = self.addresses.get(buffer).filter(|_| named.contains(&buffer));
                if address.is_some() {
                    kernel.set(index, &0usize.to_ne_bytes())?;
                } else {
                    kernel.set_buffer(index, &self.buffers[buffer])?;
                    named.extend((!self.addresses.is_empty()).then_some(buffer));
                }
                index += 1;
                values.push((address.unwrap_or(&0) + start as u64).to_ne_bytes().into());
            }
            match arg {
                Arg::Tensor(tensor) => values.push((tensor.stride as u32).to_ne_bytes().into()),
                Arg::Slice(_) => {}
                Arg::Indirect(_) => values.clear(),
                Arg::Value(bytes) => values.push(bytes.clone()),
                Arg::Clock => (clock, index) = (Some(index), index + 1),
            }
            for value in values {
                kernel.set(index, &value)?;
                index += 1;
            }
        }
        let expected = kernel.argument_count();
        ensure!(index == expected, "{} takes {expected} arguments, not {index}", launch.kernel);
        Ok((kernel, clock))
    }
}
