//! The end of the feed that steps draw from.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, channel};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};

use super::packer::{Order, Packed, Packer, Packet, Promise};
use crate::opencl::Device;
use crate::ops::Batch;
use crate::ops::sample::Sampler;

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
        packer: Packer,
        batch: &Batch,
        orders: impl Iterator<Item = Order> + Send + 'static,
    ) -> Result<Self> {
        let sampler = Sampler::new(&packer.target, batch, packer.store.shrink.input)?;
        let (device, buffers) = (packer.target.device.clone(), packer.buffers()?);
        let ((sender, promises), stop) = (channel(), Arc::<AtomicBool>::default());
        let (thread, stopped) = (thread::Builder::new().name("feed".into()), stop.clone());
        let packer = thread.spawn(move || packer.run(orders, sender, buffers, &stopped))?;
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
