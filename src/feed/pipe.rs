//! The end of the feed that steps draw from.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, channel};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};

use super::packer::{Line, Order, Packed, Packer, Packet, Promise};
use super::store::Store;
use crate::opencl::{Buffer, Device};
use crate::ops::sample::Sampler;
use crate::ops::{Batch, Target};

/// The packets under way, which bounds how far the packer runs ahead. While one goes up, the next
/// is decoded. A third keeps the cores busy when a thread wakes late, which matters only beside
/// packets that are decoded in milliseconds.
pub fn slots(slot_bytes: usize) -> usize {
    if slot_bytes <= 128 << 20 { 3 } else { 2 }
}

/// Where a pipe's images come from.
pub struct Supply {
    pub store: Store,
    /// As [`Packer::resident`].
    pub resident: Option<usize>,
    /// The bytes to set aside for a packet. A larger one gets more when it comes.
    pub slot_bytes: usize,
}

pub struct Pipe {
    device: Device,
    sampler: Sampler,
    current: Option<Packet>,
    promises: Receiver<Promise>,
    stop: Arc<AtomicBool>,
    packer: Option<JoinHandle<Result<()>>>,
}

impl Pipe {
    pub fn new(
        target: &Target,
        batch: &Batch,
        Supply { store, resident, slot_bytes }: Supply,
        orders: impl Iterator<Item = Order> + Send + 'static,
    ) -> Result<Self> {
        let (device, input) = (target.device.clone(), store.shrink.input);
        let (sampler, source) =
            (Sampler::new(target, batch, input)?, Sampler::source(target, input.channels).0);
        let slot_bytes = slot_bytes.min(device.info().max_buffer_bytes as usize);
        let buffers = (0..slots(slot_bytes))
            .map(|_| Buffer::new(&device, slot_bytes))
            .collect::<Result<_>>()?;
        let ((sender, promises), stop) = (channel(), Arc::new(AtomicBool::new(false)));
        let packer = Packer {
            device: device.clone(),
            batch_size: batch.size,
            store,
            resident,
            stop: stop.clone(),
        };
        let packer = thread::Builder::new().name("feed".into()).spawn(move || {
            packer.device.program(&source)?;
            packer.run(Line { orders, promises: sender, most: 1 }, buffers)
        })?;
        Ok(Self { device, sampler, current: None, promises, stop, packer: Some(packer) })
    }

    fn take(&mut self) -> Result<Packet> {
        if let Some(packet) = self.current.take() {
            return Ok(packet);
        }
        let Ok(promise) = self.promises.recv() else {
            let failure = self.packer.take().and_then(|packer| packer.join().ok()?.err());
            return Err(failure.unwrap_or_else(|| anyhow!("the feed of images has ended")));
        };
        promise.recv()?
    }

    /// Waits until the next order is on the device.
    pub fn wait(&mut self) -> Result<()> {
        self.current = Some(self.take()?);
        Ok(())
    }

    /// Enqueues the launch that fills the batch with the next order.
    pub fn advance(&mut self) -> Result<Packed> {
        let mut packet = self.take()?;
        let packed = packet.batches.pop_front().context("a packet of images is empty")?;
        let pixels = packet.cache.as_ref().unwrap_or(&packet.buffer);
        self.sampler.launch(packed.shape, &packet.buffer, packed.first, pixels)?;
        if packet.batches.is_empty() {
            _ = packet.release.send(self.device.queue().marker()?);
        } else {
            self.current = Some(packet);
        }
        Ok(packed)
    }
}

impl Drop for Pipe {
    /// A thread that is inside the driver when the process exits can crash it.
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        // Dropping the packets, sent or promised, ends their lanes.
        (self.current, self.promises) = (None, channel().1);
        _ = self.packer.take().map(JoinHandle::join);
    }
}
