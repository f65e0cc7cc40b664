//! The forward pass and the input gradient.

use super::blocks::{Blocks, HALO_SIDE};
use super::map::{Map, indirect};
use super::{SHARED_BYTES, chunk, copy_cycles, has_halo, multiply_cycles, with_multiply};
use crate::config::Activation;
use crate::opencl::Grid;
use crate::ops::batchnorm::Moments;
use crate::ops::conv::{Conv, ConvShape, Pass};
use crate::ops::{Arg, Plan, Tiling};
use crate::{args, kernel};

/// A convolution as a product: pixels by `width` output channels, summed over `depth` source channels.
struct Product {
    depth: usize,
    width: usize,
    /// Along each axis.
    phases: usize,
    pixels: [usize; 3],
}

impl Product {
    fn new(shape: &ConvShape, backward: bool) -> Self {
        let (channels, filters) = (shape.padded_channels, shape.padded_filters());
        let (depth, width, phases, size) = if backward {
            (filters, channels, shape.stride, shape.input)
        } else {
            (channels, filters, 1, shape.output())
        };
        Self {
            depth,
            width,
            phases,
            pixels: [size.width.div_ceil(phases), size.height.div_ceil(phases), shape.batch],
        }
    }

    /// The groups across output channels, the groups across pixels, and the most tiles for a group.
    fn share(&self, units: usize, tiling: &Tiling) -> [usize; 3] {
        let blocks = Blocks::new(self.pixels, tiling["HALO"] > 0).count();
        let tiles = blocks.div_ceil(tile_blocks(tiling));
        let columns = self.width.div_ceil(tiling["TILE_N"]);
        let parts = (units / columns).clamp(1, tiles);
        [columns, parts, tiles.div_ceil(parts)]
    }
}

/// How the warpgroups of a group divide their work.
#[derive(Clone, Copy, PartialEq)]
enum Sharing {
    /// Each has some blocks of every tile.
    Tiles,
    /// The same, with the weights resident and each block loaded once for all taps.
    Halo,
    /// Two take whole tiles in turn.
    Turns,
}

/// A sharing, the warpgroups, the blocks of each, and the output channels.
const TILES: [(Sharing, usize, usize, usize); 21] = [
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
    (Sharing::Halo, 4, 1, 32),
    (Sharing::Halo, 4, 1, 16),
];

/// The blocks in one tile.
fn tile_blocks(tiling: &Tiling) -> usize {
    tiling["BLOCKS"] * if tiling["TURNS"] > 0 { 1 } else { tiling["WARPGROUPS"] }
}

/// Each tiling that fits, with its estimated cycles.
pub fn tilings(units: usize, shape: &ConvShape, backward: bool) -> Vec<(usize, Tiling)> {
    let product = Product::new(shape, backward);
    let least = shape.size.min(shape.input.width).min(shape.input.height);
    if product.phases > 1 && (shape.dilation > 1 || least < product.phases) {
        return Vec::new();
    }
    let candidate = |(sharing, warpgroups, blocks, tile_n): (Sharing, usize, usize, usize),
                     tile_k: usize| {
        let (chunks, chunk) = (product.depth.div_ceil(tile_k), 1 << tile_n.trailing_zeros().min(6));
        let halo = sharing == Sharing::Halo;
        let mut tiling = Tiling::from([
            ("HALO", if halo { chunks } else { 0 }),
            ("TURNS", usize::from(sharing == Sharing::Turns)),
            ("WARPGROUPS", warpgroups),
            ("BLOCKS", blocks),
            ("LOADERS", if blocks * tile_n > 128 { 4 } else { 1 }),
            ("TILE_N", tile_n),
            ("TILE_K", tile_k),
            ("CHUNK", chunk),
        ]);
        let (tile_blocks, tap_bytes) = (tile_blocks(&tiling), 2 * tile_k * tile_n);
        let box_bytes = 2 * tile_k * if halo { HALO_SIDE * HALO_SIDE } else { 64 };
        let (resident, streamed) = if halo { (9 * chunks * tap_bytes, 0) } else { (0, tap_bytes) };
        let stage =
            tile_blocks * box_bytes.next_multiple_of(1024) + streamed.next_multiple_of(1024);
        let stages_with = |stores: usize| {
            let outgoing = stores * warpgroups * 128 * chunk;
            (SHARED_BYTES.saturating_sub(resident.next_multiple_of(1024) + outgoing) / stage)
                .min(12)
        };
        let stores = if stages_with(2) < 3 { 1 } else { 2 };
        tiling.0.extend([("STAGES".into(), stages_with(stores)), ("STORES".into(), stores)]);

        let (taps, steps) = if halo { (9, chunks) } else { (1, chunks * shape.taps()) };
        let arithmetic = taps * tile_blocks * tile_k / 16 * multiply_cycles(tile_n);
        let weights = if backward {
            copy_cycles(tile_k * tile_n / chunk, chunk, product.width)
        } else {
            copy_cycles(tile_n, tile_k, product.depth)
        };
        let pixels = copy_cycles(tile_blocks * box_bytes / 2 / tile_k, tile_k, product.depth);
        let (at_first, loading) =
            if halo { (9 * chunks * weights, pixels) } else { (0, pixels + weights) };
        let multiplying = steps * arithmetic.max(loading).max(160);
        let storing = product.phases.pow(2) * (400 + 6 * blocks * tile_n);
        let tile = match sharing {
            Sharing::Tiles => multiplying + storing,
            // Warpgroups that share only the weights drift apart, and hide each other's stores.
            Sharing::Halo => multiplying + storing / 4,
            Sharing::Turns => multiplying.max((multiplying + storing) / 2),
        };
        let [columns, parts, tiles] = product.share(units, &tiling);
        let rounds = tiles * (columns * parts).div_ceil(units);
        let cycles = at_first + (rounds - 1) * tile + multiplying + storing;
        (stages_with(stores) >= 2).then_some((cycles, tiling))
    };
    // Half steps waste less where the last whole one would be half empty.
    let whole = chunk(product.depth);
    let half = (whole == 64 && (1..=32).contains(&(product.depth % 64))).then_some(32);
    (TILES.into_iter())
        .filter(|&(sharing, ..)| sharing != Sharing::Halo || has_halo(shape))
        .filter(|&(.., tile_n)| tile_n == 16 || tile_n < 2 * product.width)
        .filter(|&(.., tile_n)| tile_n.is_power_of_two() || !product.width.is_power_of_two())
        .flat_map(|tile| [whole].into_iter().chain(half).map(move |tile_k| (tile, tile_k)))
        .filter_map(|(tile, tile_k)| candidate(tile, tile_k))
        .collect()
}

pub fn plan(plan: &mut Plan, conv: &Conv, tiling: &Tiling) -> Option<Moments> {
    let Conv { shape, x, y, weights, pass } = *conv;
    let (backward, accumulate, bias, activation, sums, upstream) = match pass {
        Pass::Forward { bias, activation, moments } => {
            (false, false, bias, activation, moments, None)
        }
        Pass::InputGradient { accumulate, upstream } => {
            // The largest tiles would keep the tensor cores waiting for longer than a pass takes.
            let upstream = upstream.filter(|_| tile_blocks(tiling) * tiling["TILE_N"] < 512);
            let activation = upstream.map_or(Activation::Linear, |norm| norm.activation);
            (true, accumulate, None, activation, upstream.is_some(), upstream)
        }
        Pass::WeightGradient { .. } => unreachable!("a weight gradient has a kernel of its own"),
    };
    let (product, halo) = (Product::new(&shape, backward), tiling["HALO"] > 0);
    let (blocks, tile_n, tile_k) =
        (Blocks::new(product.pixels, halo), tiling["TILE_N"], tiling["TILE_K"]);
    let (from, to, step) = if backward { (y, x, 1) } else { (x, y, shape.stride) };

    let (channels, filter) = (shape.padded_channels, shape.taps() * shape.padded_channels);
    let mut maps = vec![
        Map::pixels(from, tile_k, blocks.loaded(halo), step),
        Map {
            values: weights,
            sizes: [channels, shape.taps(), shape.padded_filters(), 1],
            strides: [channels, filter, weights.len],
            tile: if backward { [tiling["CHUNK"], 1, tile_k, 1] } else { [tile_k, 1, tile_n, 1] },
            step: 1,
        },
    ];
    let period = product.phases;
    let phase = |index| {
        Map::pixels(to, tiling["CHUNK"], blocks.quarter(), 1)
            .phase([index % period, index / period], period)
    };
    maps.extend((0..period * period).map(phase));
    let maps = Map::write(plan, &maps);

    let [columns, parts, _] = product.share(plan.target.info().compute_units, tiling);
    let kinds = if backward { 2 } else { 3 };
    let moments =
        sums.then(|| Moments { values: plan.floats(parts * kinds * product.width), parts });
    let extra = moments.map(|moments| moments.values).or(bias).unwrap_or(maps);
    let source = kernel!(
        "ptx/hopper.cl",
        "conv/geometry.cl",
        "conv/wgmma/blocks.cl",
        "conv/wgmma/gather.cl"
    )
    .tiling(tiling)
    .flag("BACKWARD", backward)
    .flag("SUMS", sums)
    .flag("BIAS", bias.is_some())
    .activation(activation);
    let grid = Grid::linear(columns * parts, 128 * tiling["WARPGROUPS"] + 32 * tiling["LOADERS"]);
    let options = Arg::value([columns as u32, accumulate.into()]);
    let mut args = args![maps, extra, shape, blocks, options];
    args.extend(upstream.map_or(vec![], |norm| args![norm.z, norm.statistics]));
    args.extend([indirect(from), Arg::Indirect(weights), indirect(to)]);
    plan.launch(&with_multiply(source, tile_n, [false, backward]), "conv_wgmma", grid, args)
        .flops = shape.flops();
    moments
}
