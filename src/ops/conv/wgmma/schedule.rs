//! Deals a product's tiles out evenly, without the taps that would read only padding.
//!
//! A 13x13 layer has under three tiles for each compute unit, so that whole tiles leave many units
//! idle, and a tenth of its taps are padding.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::blocks::Blocks;

/// Mirrored in `pieces.cl`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Entry {
    blocks: [u32; 4],
    channels: [u32; 2],
    is_last: u32,
    /// The first tap and their count, across and then down.
    taps: [[u8; 2]; 2],
}

/// Along each axis, tap `t` of pixel `p` reads `p * stride + offset + t * step` of the source.
#[derive(Clone, Copy)]
pub struct Window {
    pub size: usize,
    pub stride: usize,
    pub offset: isize,
    pub step: isize,
    pub source: [usize; 2],
}

impl Window {
    /// For each place of a block along an axis, the taps that reach the source. At least one.
    fn reach(self, blocks: Blocks, axis: usize) -> impl Iterator<Item = Range<usize>> + Clone {
        (0..blocks.counts()[axis]).map(move |place| {
            let span = (blocks.size[axis] - 1) * self.stride;
            let first = (place * blocks.size[axis] * self.stride) as isize + self.offset;
            let inside = -(span as isize)..self.source[axis] as isize;
            let reaches = |tap: &usize| inside.contains(&(first + *tap as isize * self.step));
            let taps = (0..self.size).filter(reaches);
            taps.clone().min().unwrap_or(0)..taps.max().unwrap_or(0) + 1
        })
    }

    /// The share of all taps that is left.
    pub fn share(self, blocks: Blocks) -> f64 {
        let along = |axis| {
            let taps: usize = self.reach(blocks, axis).map(|taps| taps.len()).sum();
            taps as f64 / (self.size * blocks.counts()[axis]) as f64
        };
        along(0) * along(1)
    }

    /// Tiles of `count` blocks with like taps, as whole entries. Missing blocks lie past the last.
    pub fn tiles(self, blocks: Blocks, count: usize, channels: usize) -> Vec<Entry> {
        let [across, down] = [0, 1].map(|axis| Vec::from_iter(self.reach(blocks, axis)));
        let taps = |block: usize| {
            [&across[block % across.len()], &down[block / across.len() % down.len()]]
        };
        let mut order = Vec::from_iter(0..blocks.count());
        order.sort_by_key(|&block| taps(block).map(|taps| (taps.start, taps.end)));
        let tile = |some: &[usize]| Entry {
            blocks: std::array::from_fn(|at| *some.get(at).unwrap_or(&blocks.count()) as u32),
            channels: [0, channels as u32],
            is_last: 0,
            taps: [0, 1].map(|axis| {
                let all = some.iter().map(|&block| taps(block)[axis].clone());
                let any = all.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
                any.map_or([0; 2], |taps| [taps.start as u8, taps.len() as u8])
            }),
        };
        order.chunks(count).map(tile).collect()
    }
}

impl Entry {
    fn cost(&self) -> usize {
        usize::from(self.taps[0][1]) * usize::from(self.taps[1][1])
    }
}

/// The entries of at most `most` parts, as `[turn][part]`, and the number of parts.
///
/// A tile may be split between neighbouring parts, at a multiple of `grain` channels. Every part
/// ends some tile, and takes its pieces last to first.
pub fn deal(tiles: &[Entry], grain: usize, most: usize) -> (Vec<Entry>, usize) {
    let channels = tiles[0].channels[1];
    let grains = (channels as usize).div_ceil(grain);
    let fill = |limit: usize| {
        let (mut parts, mut room) = (Vec::<Vec<Entry>>::new(), 0);
        for tile in tiles {
            let fitting = (room / tile.cost()).min(grains);
            let cut = channels.min((fitting * grain) as u32);
            room -= fitting * tile.cost();
            if let Some(part) = parts.last_mut().filter(|_| cut > 0) {
                part.push(Entry { channels: [0, cut], ..*tile });
            }
            if cut < channels {
                parts.push(vec![Entry { channels: [cut, channels], is_last: 1, ..*tile }]);
                room = limit - (grains - fitting) * tile.cost();
            }
        }
        parts
    };
    // The least limit that leaves few enough parts. It is never under one whole tile.
    let costs = tiles.iter().map(|tile| grains * tile.cost());
    let (largest, even) = (costs.clone().max().unwrap_or(0), costs.sum::<usize>() / most);
    let limits = Vec::from_iter(even.max(largest)..=even + largest + 1);
    let parts = fill(limits[limits.partition_point(|&limit| fill(limit).len() > most)]);

    let turns = parts.iter().map(Vec::len).max().unwrap_or(0);
    let entry = |at: usize| parts[at % parts.len()].iter().rev().nth(at / parts.len()).copied();
    ((0..turns * parts.len()).map(|at| entry(at).unwrap_or_default()).collect(), parts.len())
}

#[cfg(test)]
mod tests {
    use super::super::blocks::Cut;
    use super::*;

    #[test]
    fn every_needed_product_is_dealt_once_and_evenly() {
        let window = Window { size: 3, stride: 1, offset: -1, step: 1, source: [13, 13] };
        let blocks = Blocks::new([13, 13, 64], Cut::Deep);
        assert!((window.share(blocks) - (37.0_f64 / 39.0).powi(2)).abs() < 1e-9);
        for (count, grain, most, longest) in [(4, 64, 16, 192), (2, 64, 33, 180), (4, 512, 16, 216)]
        {
            let (entries, parts) = deal(&window.tiles(blocks, count, 504), grain, most);
            assert!(parts <= most);
            let mut done = vec![0; blocks.count()];
            for part in 0..parts {
                let own = entries[part..].iter().step_by(parts);
                let own = Vec::from_iter(own.take_while(|entry| entry.cost() > 0));
                let mut steps = 0;
                for (turn, entry) in own.iter().enumerate().rev() {
                    let [first, end] = entry.channels;
                    assert_eq!(entry.is_last == 1, turn + 1 == own.len());
                    assert!(first == 0 || entry.is_last == 1 && end == 504);
                    assert!(end == 504 || turn == 0 && entry.is_last == 0);
                    steps += (end - first).div_ceil(64) as usize * entry.cost();
                    for &block in entry.blocks.iter().filter(|&&block| block < 169) {
                        assert_eq!(std::mem::replace(&mut done[block as usize], end), first);
                        for (place, [tap, taps]) in [block % 13, block / 13].iter().zip(entry.taps)
                        {
                            assert!(tap == 0 || *place == 0, "{entry:?}");
                            assert!(tap + taps == 3 || *place == 12, "{entry:?}");
                        }
                    }
                }
                assert!(steps <= longest, "a part has {steps} steps");
            }
            assert!(done.iter().all(|&end| end == 504));
        }
    }
}
