//! Keeps track of which parts of each layer's δ have been written.

use std::collections::HashSet;

use super::wiring::{Tensors, Wiring};
use crate::ops::{BufferId, Plan, Tensor, channels};

/// The δ of each layer's output. The first pass to reach a channel overwrites it, and others add.
pub(super) struct Deltas<'a> {
    wiring: &'a Wiring<'a>,
    tensors: Tensors,
    /// Blocks of 8 channels, by their buffer and offset.
    written: HashSet<(BufferId, usize)>,
}

impl<'a> Deltas<'a> {
    pub fn new(wiring: &'a Wiring, batch: usize) -> Self {
        Self { wiring, tensors: Tensors::new(wiring, batch), written: HashSet::new() }
    }

    /// Where a layer's δ lies.
    pub fn of(&mut self, plan: &mut Plan, layer: usize) -> Tensor {
        self.tensors.get(plan, self.wiring, layer)
    }

    /// Marks a layer's δ as written. If any of it was already, zeroes the rest and returns true.
    pub fn claim(&mut self, plan: &mut Plan, layer: usize) -> (Tensor, bool) {
        let delta = self.of(plan, layer);
        let blocks = (0..delta.channels).step_by(8);
        let new: Vec<_> = blocks
            .map(|first| (first, self.written.insert((delta.buffer, delta.offset + first))))
            .collect();
        if new.iter().all(|(_, new)| *new) {
            return (delta, false);
        }
        for run in new.chunk_by(|a, b| a.1 == b.1).filter(|run| run[0].1) {
            let first = run[0].0;
            channels::zero(plan, delta.view(first, (8 * run.len()).min(delta.channels - first)));
        }
        (delta, true)
    }

    /// A layer's complete δ, unless no head depends on the layer.
    pub fn read(&mut self, plan: &mut Plan, layer: usize) -> Option<Tensor> {
        let delta = self.of(plan, layer);
        let written = |first| self.written.contains(&(delta.buffer, delta.offset + first));
        (0..delta.channels).step_by(8).any(written).then(|| self.claim(plan, layer).0)
    }

    /// Adds `count` channels of `from` to a layer's δ, from its channel `first` on.
    pub fn add(
        &mut self,
        plan: &mut Plan,
        from: (Tensor, usize),
        layer: usize,
        first: usize,
        count: usize,
    ) {
        let (delta, accumulate) = self.claim(plan, layer);
        let partial = count < delta.channels;
        if partial && !accumulate {
            channels::zero(plan, delta);
        }
        channels::copy(plan, from, (delta, first), count, accumulate || partial);
    }

    /// Makes `delta` itself a layer's δ, if nothing has been written there and the shapes agree.
    pub fn adopt(&mut self, layer: usize, delta: Tensor) -> bool {
        let fits = self.wiring.network.nodes[layer].output == delta.shape();
        let unused = |&owner: &usize| {
            let written =
                |own: Tensor| self.written.iter().any(|(buffer, _)| *buffer == own.buffer);
            fits && !self.tensors.own[owner].is_some_and(written)
        };
        let Some(owner) = self.wiring.owner(layer).filter(unused) else { return false };
        self.tensors.own[owner] = Some(delta);
        self.written.extend(
            (0..delta.channels).step_by(8).map(|first| (delta.buffer, delta.offset + first)),
        );
        true
    }
}
