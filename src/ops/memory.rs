//! Shares memory between temporaries whose lifetimes do not overlap.

use std::cmp::Reverse;
use std::ops::{Range, RangeInclusive};

use anyhow::Result;

use super::Slice;
use super::plan::{Plan, Storage};
use crate::opencl::{Buffer, Device};

/// Temporaries start at multiples of this many bytes.
pub(super) const ALIGNMENT: usize = 512;

/// The most that temporaries share of one buffer. Drivers find room for smaller ones more easily.
const SHARED_BUFFER_BYTES: u64 = 2 << 30;

/// The memory behind the temporaries of plans that never run at the same time.
#[derive(Clone)]
pub struct Pool(pub(super) Vec<Buffer>);

impl Pool {
    pub fn new(device: &Device, plans: &[&Plan]) -> Result<Self> {
        let buffers = Self::sizes(plans).into_iter().map(|bytes| Buffer::zeroed(device, bytes));
        Ok(Self(buffers.collect::<Result<_>>()?))
    }

    /// The size of each buffer that a pool for `plans` has.
    fn sizes(plans: &[&Plan]) -> Vec<usize> {
        let mut sizes: Vec<usize> = Vec::new();
        for place in plans.iter().flat_map(|plan| plan.pack()).flatten() {
            sizes.resize(sizes.len().max(place.buffer + 1), 0);
            sizes[place.buffer] = sizes[place.buffer].max(place.bytes.end);
        }
        sizes
    }
}

/// Device memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    pub total: usize,
    pub largest_buffer: usize,
}

impl Memory {
    /// What `plans` take when they are bound to one pool, with the buffers outside that they use.
    pub fn of(plans: &[&Plan]) -> Self {
        let (mut sizes, mut outside) = (Pool::sizes(plans), Vec::new());
        for storage in plans.iter().flat_map(|plan| &plan.storage) {
            match storage {
                Storage::Kept(bytes) => sizes.push(*bytes),
                Storage::Constant(values) => sizes.push(values.len().next_multiple_of(ALIGNMENT)),
                Storage::External(buffer) if !outside.contains(&buffer) => outside.push(buffer),
                _ => {}
            }
        }
        sizes.extend(outside.into_iter().map(Buffer::bytes));
        Self { total: sizes.iter().sum(), largest_buffer: sizes.into_iter().max().unwrap_or(0) }
    }
}

/// Where a temporary lies in a pool.
#[derive(Clone)]
pub(super) struct Place {
    pub buffer: usize,
    pub bytes: Range<usize>,
}

impl Plan {
    /// For each buffer, the steps from its first use until its last is known to be over.
    fn lifetimes(&self) -> Vec<Option<RangeInclusive<usize>>> {
        let mut lifetimes: Vec<Option<RangeInclusive<usize>>> = vec![None; self.storage.len()];
        for (time, (step, over)) in self.steps.iter().zip(self.endings()).enumerate() {
            for Slice { buffer: id, .. } in step.slices(&self.target) {
                let owner =
                    if let Storage::Within(owner, _) = self.storage[id.0] { owner } else { id };
                let life = lifetimes[owner.0].get_or_insert(time..=over);
                *life = *life.start()..=over.max(*life.end());
            }
        }
        lifetimes
    }

    /// The most bytes of temporaries that live together, from the step `first` on.
    pub(super) fn peak(&self, first: usize) -> usize {
        let mut changes = vec![[0; 2]; self.steps.len() + 1];
        for entry in self.storage.iter().zip(self.lifetimes()) {
            if let (Storage::Temporary(bytes), Some(life)) = entry
                && *life.end() >= first
            {
                changes[first.max(*life.start())][0] += bytes;
                changes[*life.end()][1] += bytes;
            }
        }
        let step = |(live, peak): (usize, usize), [born, dead]: [usize; 2]| {
            (live + born - dead, peak.max(live + born))
        };
        changes.into_iter().fold((0, 0), step).1
    }

    /// For each buffer, its place if it is a temporary in use. In order of size times lifetime,
    /// each takes the lowest place that is free for its lifetime.
    pub(super) fn pack(&self) -> Vec<Option<Place>> {
        let mut temporaries: Vec<_> = (self.storage.iter().zip(self.lifetimes()).enumerate())
            .filter_map(|(id, entry)| match entry {
                (Storage::Temporary(bytes), Some(life)) => Some((id, *bytes, life)),
                _ => None,
            })
            .collect();
        temporaries.sort_by_key(|(_, bytes, life)| Reverse(bytes * life.clone().count()));

        let capacity = self.target.info().max_buffer_bytes.min(SHARED_BUFFER_BYTES) as usize;
        let mut places = vec![None; self.storage.len()];
        // For each buffer of the pool, its tenants in order of address.
        let mut pool: Vec<Vec<(Range<usize>, RangeInclusive<usize>)>> = Vec::new();
        for (id, bytes, life) in temporaries {
            let lowest = |tenants: &[(Range<usize>, RangeInclusive<usize>)]| {
                let mut start = 0;
                for (taken, other) in tenants {
                    if start + bytes <= taken.start {
                        break;
                    } else if other.start() <= life.end() && life.start() <= other.end() {
                        start = start.max(taken.end.next_multiple_of(ALIGNMENT));
                    }
                }
                (start == 0 || start + bytes <= capacity).then_some(start)
            };
            let found = pool
                .iter()
                .enumerate()
                .find_map(|(buffer, tenants)| Some((buffer, lowest(tenants)?)));
            let (buffer, start) = found.unwrap_or((pool.len(), 0));
            pool.resize(pool.len().max(buffer + 1), Vec::new());
            let index = pool[buffer].partition_point(|(taken, _)| taken.start < start);
            pool[buffer].insert(index, (start..start + bytes, life));
            places[id] = Some(Place { buffer, bytes: start..start + bytes });
        }
        places
    }
}
