//! Shares buffers between temporaries whose lifetimes do not overlap.

use std::ops::RangeInclusive;

use anyhow::Result;

use super::plan::{Plan, Storage};
use crate::opencl::{Buffer, Device};

/// The memory behind the temporaries of plans that never run at the same time.
#[derive(Clone)]
pub struct Pool(pub(super) Vec<Buffer>);

impl Pool {
    pub fn new(device: &Device, plans: &[&Plan]) -> Result<Self> {
        let buffers = Self::sizes(plans).into_iter().map(|bytes| Buffer::zeroed(device, bytes));
        Ok(Self(buffers.collect::<Result<_>>()?))
    }

    /// The size of each buffer that a pool for `plans` has, largest first.
    pub fn sizes(plans: &[&Plan]) -> Vec<usize> {
        let mut sizes: Vec<usize> = Vec::new();
        for needs in plans.iter().map(|plan| plan.pack().sizes) {
            sizes.resize(sizes.len().max(needs.len()), 0);
            sizes.iter_mut().zip(needs).for_each(|(size, need)| *size = need.max(*size));
        }
        sizes
    }

    /// The device memory that binding `plans` to one pool takes, external buffers aside.
    pub fn bytes(plans: &[&Plan]) -> usize {
        let kept = plans.iter().flat_map(|plan| &plan.storage).map(|storage| match storage {
            Storage::Kept(bytes, _) => *bytes,
            _ => 0,
        });
        kept.chain(Self::sizes(plans)).sum()
    }
}

pub(super) struct Packing {
    pub sizes: Vec<usize>,
    /// For each of the plan's buffers, its place in the pool if it is a temporary in use.
    pub places: Vec<Option<usize>>,
}

impl Plan {
    /// Largest first, puts each temporary in the smallest buffer that is free for its lifetime.
    pub(super) fn pack(&self) -> Packing {
        let mut lifetimes: Vec<Option<RangeInclusive<usize>>> = vec![None; self.storage.len()];
        for (time, step) in self.steps.iter().enumerate() {
            for id in step.buffers() {
                let first = lifetimes[id.0].as_ref().map_or(time, |life| *life.start());
                lifetimes[id.0] = Some(first..=time);
            }
        }
        let mut temporaries: Vec<_> = (self.storage.iter().zip(lifetimes).enumerate())
            .filter_map(|(id, entry)| match entry {
                (Storage::Temporary(bytes), Some(life)) => Some((id, *bytes, life)),
                _ => None,
            })
            .collect();
        temporaries.sort_by_key(|&(_, bytes, _)| std::cmp::Reverse(bytes));

        let mut packing = Packing { sizes: Vec::new(), places: vec![None; self.storage.len()] };
        let mut tenants: Vec<Vec<RangeInclusive<usize>>> = Vec::new();
        for (id, bytes, life) in temporaries {
            let apart = |other: &RangeInclusive<_>| {
                other.end() < life.start() || life.end() < other.start()
            };
            let place =
                tenants.iter().rposition(|lives| lives.iter().all(apart)).unwrap_or_else(|| {
                    packing.sizes.push(bytes);
                    tenants.push(Vec::new());
                    tenants.len() - 1
                });
            tenants[place].push(life);
            packing.places[id] = Some(place);
        }
        packing
    }
}
