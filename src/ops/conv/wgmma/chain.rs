//! Consecutive small convolutions of an inference as one launch, as each would take less time than
//! its launch does.

use super::blocks::{Blocks, Cut, HALO_SIDE};
use super::map::{MAP_BYTES, Map};
use super::product::Product;
use super::{chunk, copy_cycles, has_halo, multiply_cycles, with_multiply};
use crate::config::Activation;
use crate::opencl::{Grid, Source};
use crate::ops::conv::{Conv, ConvShape, Pass, Planner, Problem, Then};
use crate::ops::{Arg, Launch, Plan, Slice, Step, Target, Tensor, Tiling, Variant};
use crate::{args, fields, kernel};

pub const VARIANT: Variant<Problem, Planner> = Variant {
    name: "tensor/chain",
    runs_on: super::runs_on,
    tilings: |_, Problem { shape, light, .. }| {
        Vec::from_iter((*light && super::is_dense(shape)).then(Tiling::default))
    },
    preferred,
    plan: |plan, conv, _| {
        link(plan, conv, None);
        None
    },
};

/// As in the kernel.
const TILE_N: usize = 32;
const MOST_LINKS: usize = 128;
const LINK_BYTES: usize = 144;
const LINKS_AT: usize = 256;
const MAPS_AT: usize = LINKS_AT + MOST_LINKS * LINK_BYTES;

/// What a layer saves by staying in the chain.
const LAUNCH_CYCLES: usize = 7000;

/// What a tile costs besides its steps.
const TILE_CYCLES: usize = 1500;

/// The chain that was planned last.
#[derive(Clone)]
pub struct Chain {
    table: Slice,
    activation: Activation,
    links: usize,
    tiles: usize,
}

/// The blocks, the tiles, and the channels in a row of a stage.
fn sizes(shape: &ConvShape) -> (Blocks, usize, usize) {
    let blocks = Blocks::new(Product::new(shape, false).pixels, Cut::Halo);
    let tiles = blocks.count() * shape.padded_filters().div_ceil(TILE_N);
    (blocks, tiles, chunk(shape.padded_channels).max(32))
}

fn preferred(target: &Target, Problem { shape, .. }: &Problem) -> bool {
    let (units, (_, tiles, row)) = (target.info().compute_units, sizes(shape));
    let pixels = if has_halo(shape) { HALO_SIDE * HALO_SIDE } else { 64 * shape.taps() };
    let loading = copy_cycles(pixels + TILE_N * shape.taps(), row, shape.padded_channels);
    let step = loading.max(shape.taps() * row / 16 * multiply_cycles(TILE_N));
    let chained =
        tiles.div_ceil(units) * (shape.padded_channels.div_ceil(row) * step + TILE_CYCLES);
    let alone = Product::new(&super::flattened(*shape), false).tilings(units);
    alone.iter().all(|(cycles, _)| chained < cycles + LAUNCH_CYCLES)
}

fn source(activation: Activation) -> Source {
    let source = kernel!(
        "ptx/hopper.cl",
        "conv/geometry.cl",
        "conv/wgmma/blocks.cl",
        "conv/wgmma/chunks.cl",
        "conv/wgmma/chain.cl"
    );
    let sizes = [("TILE_N", TILE_N), ("CHUNK", TILE_N), ("MOST_LINKS", MOST_LINKS)];
    with_multiply(source.tiling(&sizes.into()).activation(activation), TILE_N, [false; 2])
}

/// Takes the chain's launch back, if nothing has been planned since and it can have this layer too.
fn reopen(plan: &mut Plan, activation: Activation) -> Option<(Chain, Launch)> {
    let chain = plan.chain.take().filter(|chain| {
        chain.links < MOST_LINKS && [chain.activation, Activation::Linear].contains(&activation)
    })?;
    let is_it = |step: &mut Step| matches!(step, Step::Launch(last) if last.kernel == "conv_chain");
    match plan.steps.pop_if(is_it)? {
        Step::Launch(launch) => Some((chain, launch)),
        Step::Host { .. } => None,
    }
}

pub fn link(plan: &mut Plan, conv: &Conv, then: Option<Then>) {
    let Conv { shape, x, y, weights, pass: Pass::Forward { bias: Some(bias), activation, .. } } =
        *conv
    else {
        unreachable!("an inference has a bias");
    };
    let (before, earlier) = reopen(plan, activation).unzip();
    let mut chain = before.unwrap_or_else(|| {
        let table = plan.constant(&vec![0u8; MAPS_AT + 2 * MOST_LINKS * MAP_BYTES]);
        Chain { table, activation, links: 0, tiles: 0 }
    });
    let ((blocks, tiles, row), halo) = (sizes(&shape), has_halo(&shape));
    let maps = [
        Map::pixels(x, row, blocks.loaded(halo), shape.stride),
        Map::weights(&shape, weights, [row, TILE_N, if halo { 9 } else { 1 }]),
    ];
    let place = chain.table.part(MAPS_AT + 2 * chain.links * MAP_BYTES, 2 * MAP_BYTES);
    Map::write_to(plan, &maps, place);

    let (to, spread, other) = match then {
        None => (y, 1, y),
        Some(Then::Pool { to, keep }) => (if keep { y } else { to }, usize::from(keep), to),
        Some(Then::Upsample { to, stride }) => (to, stride, to),
        Some(Then::Add { from, to }) => (to, 1, from),
    };
    let (pools, adds) =
        (matches!(then, Some(Then::Pool { .. })), matches!(then, Some(Then::Add { .. })));
    let link = fields![
        fields![Arg::value([0u64; 3]), shape, blocks],
        fields![chain.tiles, chain.tiles + tiles, 2 * row, halo, activation != Activation::Linear],
        fields![to.stride, spread, other.stride, pools, adds, 0],
    ];
    assert!(matches!(&link, Arg::Value(bytes) if bytes.len() == LINK_BYTES));
    let (source, span) = (source(chain.activation), |tensor: Tensor| tensor.span(2));
    let args = args![chain.table, chain.links, link, bias, span(to), span(other)];
    plan.launch(&source, "chain_link", Grid::linear(1, 1), args).once = true;

    (chain.links, chain.tiles) = (chain.links + 1, chain.tiles + tiles);
    let grid = Grid::linear(chain.tiles.min(plan.target.info().compute_units), 160);
    let mut args = args![chain.table, chain.links, chain.tiles];
    let held = earlier.iter().flat_map(|launch| &launch.args).cloned();
    let held = held.filter(|arg| matches!(arg, Arg::Indirect(_)));
    args.extend(held.chain([span(x), weights, bias, span(to), span(other)].map(Arg::Indirect)));
    let bytes = plan.bytes_of(x) + 2 * weights.len as u64 + plan.bytes_of(to);
    let launch = plan.launch(&source, "conv_chain", grid, args);
    let (flops, moved) = earlier.map_or((0, 0), |earlier| (earlier.flops, earlier.bytes));
    (launch.flops, launch.bytes) = (flops + shape.flops(), moved + bytes);
    plan.chain = Some(chain);
}
