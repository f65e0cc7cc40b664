//! The forward pass or the input gradient as a product, and what each tiling of it costs.

use super::blocks::{Blocks, Cut, HALO_SIDE};
use super::schedule::Window;
use super::{SHARED_BYTES, chunk, copy_cycles, has_halo, has_phases, multiply_cycles};
use crate::ops::Tiling;
use crate::ops::conv::ConvShape;

/// Pixels by `width` output channels, each summed over the `depth` source channels of its group.
pub struct Product {
    shape: ConvShape,
    backward: bool,
    pub depth: usize,
    pub width: usize,
    /// Along each axis.
    pub phases: usize,
    pub pixels: [usize; 3],
}

/// How the warpgroups of a group divide their work.
#[derive(Clone, Copy, PartialEq)]
enum Sharing {
    /// Each has some blocks of every tile.
    Tiles,
    /// The same, with each block loaded once for all taps.
    Halo,
    /// A halo that serves the four phases of an input gradient at stride 2.
    Phased,
    /// Two take whole tiles in turn.
    Turns,
}

/// A sharing, the warpgroups, the blocks of each, and the output channels.
type Tile = (Sharing, usize, usize, usize);

const TILES: [Tile; 29] = [
    (Sharing::Turns, 2, 2, 128),
    (Sharing::Turns, 2, 2, 96),
    (Sharing::Turns, 2, 2, 64),
    (Sharing::Tiles, 2, 1, 256),
    (Sharing::Tiles, 2, 1, 192),
    (Sharing::Tiles, 2, 2, 128),
    (Sharing::Tiles, 2, 2, 96),
    (Sharing::Tiles, 2, 1, 128),
    (Sharing::Tiles, 4, 1, 64),
    (Sharing::Tiles, 2, 1, 64),
    (Sharing::Tiles, 1, 1, 64),
    (Sharing::Tiles, 4, 1, 32),
    (Sharing::Tiles, 1, 1, 32),
    (Sharing::Tiles, 4, 1, 16),
    (Sharing::Tiles, 1, 1, 16),
    (Sharing::Halo, 2, 1, 128),
    (Sharing::Halo, 2, 1, 96),
    (Sharing::Halo, 2, 1, 64),
    (Sharing::Halo, 4, 1, 64),
    (Sharing::Halo, 1, 1, 64),
    (Sharing::Halo, 4, 1, 32),
    (Sharing::Halo, 2, 1, 32),
    (Sharing::Halo, 1, 1, 32),
    (Sharing::Halo, 4, 1, 16),
    (Sharing::Halo, 1, 1, 16),
    (Sharing::Phased, 2, 4, 64),
    (Sharing::Phased, 3, 4, 32),
    (Sharing::Phased, 2, 4, 32),
    (Sharing::Phased, 3, 4, 16),
];

/// With more tiles for each group, a schedule would be long and gain little.
const MOST_SCHEDULED: usize = 24;

/// The cycles that the barriers of a step take.
const LEAST_STEP: usize = 240;

/// The cycles that it takes to hand a share of a tile on, besides storing it.
const SPLIT_CYCLES: usize = 4000;

/// The blocks in one tile.
pub fn tile_blocks(tiling: &Tiling) -> usize {
    let own = if tiling["PHASED"] > 0 { 1 } else { tiling["BLOCKS"] };
    own * if tiling["TURNS"] > 0 { 1 } else { tiling["WARPGROUPS"] }
}

pub fn cut(tiling: &Tiling) -> Cut {
    match (tiling["HALO"], tiling["SCHEDULED"]) {
        (0, 0) => Cut::Wide,
        (0, _) => Cut::Deep,
        _ => Cut::Halo,
    }
}

impl Product {
    pub fn new(&shape: &ConvShape, backward: bool) -> Self {
        let (channels, filters) = (shape.padded_channels, shape.padded_filters());
        let (depth, width, phases, size) = if backward {
            (filters, channels, shape.stride, shape.input)
        } else {
            (channels, filters, 1, shape.output())
        };
        let depth = depth / shape.groups;
        let pixels = [size.width.div_ceil(phases), size.height.div_ceil(phases), shape.batch];
        Self { shape, backward, depth, width, phases, pixels }
    }

    /// Of a product with one phase.
    pub fn window(&self) -> Window {
        let ConvShape { size, stride, padding, dilation, input, .. } = self.shape;
        let (sign, source) = if self.backward { (-1, self.shape.output()) } else { (1, input) };
        let (offset, step) = (-sign * padding as isize, sign * dilation as isize);
        Window { size, stride, offset, step, source: [source.width, source.height] }
    }

    /// The groups across output channels, the most groups across pixels, and the tiles.
    pub fn share(&self, units: usize, blocks: Blocks, tiling: &Tiling) -> [usize; 3] {
        let tiles = blocks.count().div_ceil(tile_blocks(tiling));
        let columns = self.width.div_ceil(tiling["TILE_N"]);
        [columns, (units / columns).clamp(1, tiles), tiles]
    }

    /// Each tiling that fits, with its estimated cycles.
    pub fn tilings(&self, units: usize) -> Vec<(usize, Tiling)> {
        let Self { shape, depth, width, phases, .. } = *self;
        let least = shape.size.min(shape.input.width).min(shape.input.height);
        if phases > 1 && (shape.dilation > 1 || least < phases) {
            return Vec::new();
        }
        // Half steps waste less where the last whole one would be half empty.
        let whole = chunk(depth);
        let half = (whole == 64 && (1..=32).contains(&(depth % 64))).then_some(32);
        (TILES.into_iter())
            .filter(|&(sharing, ..)| match sharing {
                Sharing::Halo => has_halo(&shape),
                Sharing::Phased => self.backward && has_phases(&shape),
                Sharing::Tiles | Sharing::Turns => true,
            })
            .filter(|&(.., tile_n)| tile_n == 16 || tile_n < 2 * width)
            .filter(|&(.., tile_n)| tile_n.is_power_of_two() || !width.is_power_of_two())
            .flat_map(|tile| [whole].into_iter().chain(half).map(move |tile_k| (tile, tile_k)))
            .filter(|&((.., tile_n), tile_k)| {
                shape.groups == 1 || (width / shape.groups) % tile_n == 0 && depth % tile_k == 0
            })
            .flat_map(|(tile, tile_k)| [false, true].map(|other| self.tiling(tile, tile_k, other)))
            .filter_map(|tiling| Some((self.cycles(units, tiling.as_ref()?)?, tiling?)))
            .collect()
    }

    /// The `other` kind of a tile is scheduled, or with a halo has resident weights.
    fn tiling(&self, tile: Tile, tile_k: usize, other: bool) -> Option<Tiling> {
        let (sharing, warpgroups, blocks, tile_n) = tile;
        let halo = matches!(sharing, Sharing::Halo | Sharing::Phased);
        let chunk = 1 << tile_n.trailing_zeros().min(6);
        let resident = if halo && other { self.depth.div_ceil(tile_k) } else { 0 };
        let tiling = Tiling::from([
            ("HALO", usize::from(halo)),
            ("PHASED", usize::from(sharing == Sharing::Phased)),
            ("RESIDENT", resident),
            ("SCHEDULED", usize::from(!halo && other)),
            ("TURNS", usize::from(sharing == Sharing::Turns)),
            ("WARPGROUPS", warpgroups),
            ("BLOCKS", blocks),
            ("LOADERS", if blocks * tile_n > 128 { 4 } else { 1 }),
            ("TILE_N", tile_n),
            ("TILE_K", tile_k),
            ("CHUNK", chunk),
        ]);
        let (rows, taps) = if halo { (HALO_SIDE * HALO_SIDE, 9) } else { (64, 1) };
        let bytes = |rows: usize| (2 * rows * tile_k).next_multiple_of(1024);
        let streamed = if resident > 0 { 0 } else { bytes(taps * tile_n) };
        let stages_with = |stores: usize| {
            let fixed = bytes(resident * taps * tile_n) + stores * warpgroups * 128 * chunk;
            let stage = tile_blocks(&tiling) * bytes(rows) + streamed;
            (SHARED_BYTES.saturating_sub(fixed) / stage).min(12)
        };
        let stores = if stages_with(2) < 3 { 1 } else { 2 };
        let stages = stages_with(stores);
        (stages >= 2).then(|| tiling.with("STAGES", stages).with("STORES", stores))
    }

    /// None if the tiling is pointless here.
    fn cycles(&self, units: usize, tiling: &Tiling) -> Option<usize> {
        let [halo, resident, scheduled, turns] =
            ["HALO", "RESIDENT", "SCHEDULED", "TURNS"].map(|name| tiling[name] > 0);
        let [tile_n, tile_k, chunk] = ["TILE_N", "TILE_K", "CHUNK"].map(|name| tiling[name]);
        let (blocks, grains) = (Blocks::new(self.pixels, cut(tiling)), self.depth.div_ceil(tile_k));
        let (taps, steps) = if halo { (9, grains) } else { (1, grains * self.shape.taps()) };
        let arithmetic = taps * tile_blocks(tiling) * tile_k / 16 * multiply_cycles(tile_n);
        let weights = taps
            * match self.backward {
                true => copy_cycles(tile_k * tile_n / chunk, chunk, self.width),
                false => copy_cycles(tile_n, tile_k, self.depth),
            };
        let rows = tile_blocks(tiling) * blocks.loaded(halo).iter().product::<usize>();
        let pixels = copy_cycles(rows, tile_k, self.depth);
        let multiplying = |loading: usize| steps * arithmetic.max(loading).max(LEAST_STEP);
        let pieces = if halo { 1 } else { self.phases.pow(2) };
        let storing = pieces * (400 + 6 * tiling["BLOCKS"] * tile_n);
        let first = multiplying(pixels + weights);
        let later = if resident { multiplying(pixels) } else { first };
        let later = match (turns, resident) {
            (true, _) => later.max((later + storing) / 2),
            // Warpgroups that share only the weights drift apart, and hide each other's stores.
            (_, true) => later + storing / 4,
            _ => later + storing,
        };
        let [columns, parts, tiles] = self.share(units, blocks, tiling);
        let ends = (pixels + weights) / 2 + first + storing;
        if !scheduled {
            let rounds = tiles.div_ceil(parts) * (columns * parts).div_ceil(units);
            return Some(ends + (rounds - 1) * later);
        }
        let is_useful = self.phases == 1
            && self.shape.size <= u8::MAX.into()
            && (parts + 1..=MOST_SCHEDULED * parts).contains(&tiles)
            && columns <= units;
        is_useful.then(|| {
            let rounds = self.window().share(blocks) * tiles as f64 / parts as f64;
            let splitting = storing + later / grains / 2 + SPLIT_CYCLES;
            ends + ((rounds - 1.0).max(0.0) * later as f64) as usize + splitting
        })
    }
}
