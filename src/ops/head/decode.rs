//! Inference: the heads' inputs become boxes with scores; see `head.cl`.

use anyhow::Result;

use super::Kernels;
use crate::args;
use crate::config::Network;
use crate::opencl::Queue;
use crate::ops::{Plan, Replay, Slice, Tensor};

/// The values of a record before its scores.
const HEADER: usize = 5;

/// Where a plan leaves its boxes.
#[derive(Clone, Copy, Debug)]
pub struct Candidates {
    records: Slice,
    count: Slice,
    /// The boxes that the heads predict for one image.
    slots: usize,
    record_len: usize,
}

/// Adds the launches that keep each box with a score over `threshold`, and all of a classifier's
/// scores. `heads` are each head's layer and input.
pub fn decode(
    plan: &mut Plan,
    network: &Network,
    heads: &[(usize, Tensor)],
    threshold: f32,
) -> Candidates {
    let kind = |layer: usize| &network.nodes[layer].layer.kind;
    let slots_of = |&(layer, x): &(usize, Tensor)| {
        x.height * x.width * kind(layer).anchors_per_cell().unwrap_or(1)
    };
    let (slots, record_len) = (heads.iter().map(slots_of).sum(), HEADER + network.classes);
    let batch = heads.first().map_or(0, |(_, x)| x.batch);
    let (records, count) = (plan.floats(batch * slots * record_len), plan.floats(1));
    plan.keep(count.buffer);
    plan.keep(records.buffer);
    let mut first = 0usize;
    for head @ &(layer, x) in heads {
        let (kernels, args) = (
            Kernels::new(plan, network, layer, x),
            args![x, records, count, first, slots, threshold],
        );
        kernels.launch(plan, kernels.decode, kernels.groups, args);
        first += slots_of(head);
    }
    Candidates { records, count, slots, record_len }
}

impl Candidates {
    /// Takes the boxes of a run that is over, and makes room for the next. They come through
    /// `reader`, so that they do not wait for what is on the main queue.
    pub fn take(&self, replay: &Replay, reader: &Queue) -> Result<Boxes> {
        let (counter, records) = (replay.buffer(self.count)?, replay.buffer(self.records)?);
        let count = reader.read::<u32>(counter, 0, 1)?[0] as usize;
        let values = reader.read(records, 0, count * self.record_len)?;
        replay.plan.target.device.queue().zero(counter)?;
        Ok(Boxes { layout: *self, values })
    }
}

/// A mini-batch's boxes on the host.
pub struct Boxes {
    layout: Candidates,
    values: Vec<f32>,
}

impl Boxes {
    /// For each of the first `images`, its boxes (centre and size, in fractions of the input) and
    /// their scores, in the order of the heads' slots.
    pub fn by_image(&self, images: usize) -> Vec<Vec<([f32; 4], &[f32])>> {
        let number = |record: &&[f32]| record[0].to_bits() as usize;
        let mut records: Vec<_> = self.values.chunks(self.layout.record_len).collect();
        records.sort_by_cached_key(number);
        let mut boxes = vec![Vec::new(); images];
        for record in records {
            if let Some(boxes) = boxes.get_mut(number(&record) / self.layout.slots) {
                boxes.push(([record[1], record[2], record[3], record[4]], &record[HEADER..]));
            }
        }
        boxes
    }
}
