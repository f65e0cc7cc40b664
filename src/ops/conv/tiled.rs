//! Dense convolution for any GPU, in plain OpenCL C: tiles in local memory, blocks in registers.

use super::gather::{Gather, Panels, Phase};
use super::multiplier::{self, Correlation, Multiplier, Operands, Product};
use super::{Direction, Planner, Problem, winograd};
use crate::config::Activation;
use crate::opencl::{Grid, Source};
use crate::ops::batchnorm::Moments;
use crate::ops::{Plan, Target, Tiling, Variant};
use crate::{args, kernel};

pub const DIRECT: Variant<Problem, Planner> = Variant {
    name: "tiled/direct",
    runs_on: multiplier::needs_f32,
    tilings: |target, problem| {
        if !multiplier::is_dense(problem) {
            return vec![];
        }
        let gather = Phase::all(problem)[0].gather;
        ranked(target, problem.direction, &gather, 1, usize::MAX).map(Tiling::from).collect()
    },
    preferred: |_, _| true,
    plan: multiplier::direct::<Tiled>,
};

pub const WINOGRAD: Variant<Problem, Planner> = Variant {
    name: "tiled/winograd",
    runs_on: multiplier::needs_f32,
    tilings: |target, problem| {
        if !winograd::applies(target, problem) {
            return vec![];
        }
        // Slices multiply the sums to write, of which the planes already make many.
        let matrix = winograd::chunk_matrix(problem, SCRATCH_MIB);
        let tiles = ranked(target, problem.direction, &matrix, winograd::PLANES, 1);
        tiles.map(|tile| winograd::tiling(tile.into(), SCRATCH_MIB, 1)).collect()
    },
    // With fewer channels the transforms cost what the products save; with less work, the launches.
    // A direct product of few deep rows leaves most units idle, which the 36 planes do not.
    preferred: |_, Problem { direction, shape, .. }| {
        let channels = shape.padded_channels.min(shape.filters);
        let is_deep = channels >= 128 && *direction != Direction::WeightGradient;
        let least_flops = if is_deep { 1 << 27 } else { 1 << 31 };
        channels >= 24 && shape.flops() >= least_flops && winograd::tiles(shape) >= 8
    },
    plan: winograd::plan::<Tiled>,
};

/// Winograd's planes. Chunks that fit a cache lose more in their launches' tails than they gain.
const SCRATCH_MIB: usize = 256;

/// The shape of a work-group's share of a product. `kernels/conv/tiled.cl` explains the sizes.
#[derive(Clone, Copy, Debug)]
struct Tile {
    items: [usize; 2],
    block: [usize; 2],
    depth: usize,
    slices: usize,
}

const fn tile(items: [usize; 2], block: [usize; 2], depth: usize, slices: usize) -> Tile {
    Tile { items, block, depth, slices }
}

/// Each with its TFLOP/s on an H200, on products that fill it. None needs over 32 KB of local
/// memory, and every width has one of 64 items.
const PRODUCT_TILES: &[(Tile, usize)] = &[
    (tile([8, 16], [8, 8], 16, 1), 44),
    (tile([8, 8], [8, 8], 16, 1), 43),
    (tile([8, 16], [16, 8], 16, 1), 41),
    (tile([16, 16], [8, 8], 16, 1), 37),
    (tile([16, 8], [8, 4], 16, 1), 36),
    (tile([16, 4], [8, 8], 8, 1), 35),
    (tile([8, 8], [4, 4], 16, 1), 32),
    (tile([16, 4], [8, 4], 16, 1), 30),
];

const CORRELATION_TILES: &[(Tile, usize)] = &[
    (tile([8, 16], [16, 8], 8, 1), 46),
    (tile([8, 16], [8, 8], 16, 1), 45),
    (tile([16, 8], [8, 8], 16, 1), 44),
    (tile([16, 16], [8, 8], 16, 1), 42),
    (tile([8, 8], [8, 8], 8, 1), 41),
    (tile([8, 8], [4, 4], 16, 1), 29),
    (tile([4, 8], [8, 12], 16, 2), 29),
    (tile([4, 12], [8, 12], 16, 2), 26),
    (tile([2, 3], [8, 12], 32, 16), 18),
];

impl Tile {
    fn group_size(&self) -> usize {
        self.items[0] * self.items[1] * self.slices
    }

    fn size(&self) -> [usize; 2] {
        [0, 1].map(|i| self.items[i] * self.block[i])
    }

    fn local_bytes(&self) -> usize {
        2 * self.depth * (self.size()[0] + self.size()[1]) * size_of::<f32>()
    }

    /// The tiles that cover a product of this size.
    fn count(&self, size: [usize; 2]) -> usize {
        size[0].div_ceil(self.size()[0]) * size[1].div_ceil(self.size()[1])
    }
}

impl From<Tile> for Tiling {
    fn from(Tile { items, block, depth, slices }: Tile) -> Self {
        let names = ["ITEMS_M", "ITEMS_N", "BLOCK_M", "BLOCK_N", "TILE_K", "SLICES"];
        Self::named(names, [items[0], items[1], block[0], block[1], depth, slices])
    }
}

/// The tiles that fit the device and suit the product, the likely fastest first.
fn ranked(
    target: &Target,
    direction: Direction,
    gather: &Gather,
    planes: usize,
    most_slices: usize,
) -> impl Iterator<Item = Tile> {
    let (info, is_split) = (target.info(), direction == Direction::WeightGradient);
    let cost = |tile: &Tile, speed: usize| {
        let [rows, columns] = tile.size();
        let work = if is_split {
            tile.count([gather.width(), gather.depth()]) * rows * columns
        } else {
            // That of the busiest unit, which is no faster for holding under 256 items.
            let groups = (tile.count([gather.cells(), gather.width()]) * planes)
                .div_ceil(info.compute_units);
            let depth = gather.depth().max(1).next_multiple_of(tile.depth);
            (groups * tile.group_size()).max(256) * tile.block[0] * tile.block[1] * depth
        };
        work as f64 / speed as f64
    };
    let fits = |tile: &Tile| {
        tile.group_size() <= info.max_work_group
            && tile.local_bytes() <= info.local_bytes
            && tile.slices <= most_slices
    };
    let table = if is_split { CORRELATION_TILES } else { PRODUCT_TILES };
    let mut tiles: Vec<_> = (table.iter().filter(|(tile, _)| fits(tile)))
        .map(|(tile, speed)| (cost(tile, *speed), *tile))
        .collect();
    tiles.sort_by(|a, b| a.0.total_cmp(&b.0));
    let least = tiles.first().map_or(0.0, |best| best.0);
    tiles.into_iter().filter(move |(cost, _)| *cost <= 2.0 * least).map(|(_, tile)| tile)
}

struct Tiled {
    tile: Tile,
    compute_units: usize,
}

impl Tiled {
    fn specialise(&self, source: Source, gather: &Gather) -> Source {
        source.tiling(&self.tile.into()).flag("MATRIX", gather.is_matrix())
    }
}

impl Multiplier for Tiled {
    fn new(target: &Target, tiling: &Tiling) -> Self {
        let (items, block) =
            ([tiling["ITEMS_M"], tiling["ITEMS_N"]], [tiling["BLOCK_M"], tiling["BLOCK_N"]]);
        let tile = tile(items, block, tiling["TILE_K"], tiling["SLICES"]);
        Self { tile, compute_units: target.info().compute_units }
    }

    fn panels(&self, gather: &Gather) -> Panels {
        Panels::new(gather, self.tile.size()[1], self.tile.depth)
    }

    fn multiply(&self, plan: &mut Plan, product: &Product) -> Option<Moments> {
        let Product { operands: Operands { gather, planes, .. }, epilogue, .. } = *product;
        let (panels, parts) = (self.panels(&gather), gather.cells().div_ceil(self.tile.size()[0]));
        let (args, moments) = product.args(plan, panels, parts);
        let source =
            kernel!("conv/gather.cl", "conv/lanes.cl", "conv/tiled.cl", "conv/tiled_product.cl");
        let source = (self.specialise(source, &gather).define("LANES", 4))
            .activation(epilogue.activation)
            .flag("IS_LINEAR", epilogue.activation == Activation::Linear);
        let grid = Grid {
            groups: [parts * panels.count, planes, 1],
            items: [self.tile.group_size(), 1, 1],
        };
        product.operands.count(plan.launch(&source, "conv_tiled_product", grid, args));
        moments
    }

    fn parts(&self, gather: &Gather, planes: usize) -> usize {
        let tiles = self.tile.count([gather.width(), gather.depth()]) * planes;
        // Groups that a unit holds at once, if a quarter of a megabyte of registers is half sums.
        let resident =
            (32768 / (self.tile.size()[0] * self.tile.size()[1] * self.tile.slices)).clamp(1, 8);
        let slots = self.compute_units * resident;
        // Rounds of groups, each as long as its cells and the writing of its sums.
        let time = |&chunks: &usize| {
            (tiles * chunks).div_ceil(slots)
                * (gather.cells().div_ceil(chunks) + 96 * self.tile.slices)
        };
        (1..=(4 * slots).div_ceil(tiles)).min_by_key(time).unwrap_or(1) * self.tile.slices
    }

    fn correlate(&self, plan: &mut Plan, correlation: &Correlation) {
        let Correlation { operands: Operands { gather, planes, .. }, parts, .. } = *correlation;
        let (tiles, chunks) =
            (self.tile.count([gather.width(), gather.depth()]), parts / self.tile.slices);
        let chunk = gather.cells().div_ceil(chunks).next_multiple_of(self.tile.depth);
        let args = [correlation.args(), args![chunk]].concat();
        let source = kernel!("conv/gather.cl", "conv/tiled.cl", "conv/tiled_correlation.cl");
        let grid = Grid { groups: [tiles, planes, chunks], items: [self.tile.group_size(), 1, 1] };
        let source = self.specialise(source, &gather);
        correlation.operands.count(plan.launch(&source, "conv_tiled_correlation", grid, args));
    }
}
