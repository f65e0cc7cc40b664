//! The end of the feed that steps draw from.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};

use super::packer::{Order, Packed, Packer, Packet, Slot};
use super::store::{Shrink, Store};
use crate::opencl::{Buffer, Device};
use crate::ops::sample::Sampler;
use crate::ops::{Batch, Target};

/// One packet is read while the next goes up. That bounds how far the packer runs ahead.
pub const SLOTS: usize = 2;

/// Where a pipe's images come from.
pub struct Supply {
    pub store: Store,
    pub shrink: Shrink,
    /// As [`Packer::resident`].
    pub resident: Option<(usize, usize)>,
    /// The bytes to set aside for a packet. A larger one gets more when it comes.
    pub slot_bytes: usize,
}

pub struct Pipe {
    device: Device,
    sampler: Sampler,
    current: Option<Packet>,
    packets: Receiver<Result<Packet>>,
    slots: Option<Sender<Slot>>,
    stop: Arc<AtomicBool>,
    packer: Option<JoinHandle<()>>,
}

impl Pipe {
    pub fn new(
        target: &Target,
        batch: &Batch,
        supply: Supply,
        orders: impl Iterator<Item = Order> + Send + 'static,
    ) -> Result<Self> {
        let Supply { store, shrink, resident, slot_bytes } = supply;
        let (device, sampler) = (target.device.clone(), Sampler::new(target, batch, shrink.input)?);
        let ((slots, free), (sender, packets)) = (channel(), channel());
        for _ in 0..SLOTS {
            _ = slots.send((Buffer::new(&device, slot_bytes)?, None));
        }
        let stop = Arc::new(AtomicBool::new(false));
        let packer = Packer {
            device: device.clone(),
            batch_size: batch.size,
            shrink,
            store,
            resident,
            stop: stop.clone(),
        };
        let (builder, source) = (device.clone(), Sampler::source(target, shrink.input.channels).0);
        let packer = thread::Builder::new().name("feed".into()).spawn(move || {
            let built = builder.program(&source);
            if let Err(error) = built.and_then(|_| packer.run(orders, &free, &sender)) {
                _ = sender.send(Err(error));
            }
        })?;
        Ok(Self {
            device,
            sampler,
            current: None,
            packets,
            slots: Some(slots),
            stop,
            packer: Some(packer),
        })
    }

    /// Enqueues the launch that fills the batch with the next order.
    pub fn advance(&mut self) -> Result<Packed> {
        const ENDED: &str = "the feed of images has ended";
        let mut packet = match self.current.take() {
            Some(packet) => packet,
            None => self.packets.recv().context(ENDED)??,
        };
        let packed = packet.batches.pop_front().context(ENDED)?;
        let pixels = packet.cache.as_ref().unwrap_or(&packet.buffer);
        self.sampler.launch(packed.shape, &packet.buffer, packed.first, pixels)?;
        if !packet.batches.is_empty() {
            self.current = Some(packet);
        } else if let Some(slots) = &self.slots {
            _ = slots.send((packet.buffer, Some(self.device.queue().marker()?)));
        }
        Ok(packed)
    }
}

impl Drop for Pipe {
    /// A thread that is inside the driver when the process exits can crash it.
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.slots = None;
        _ = self.packer.take().map(JoinHandle::join);
    }
}
