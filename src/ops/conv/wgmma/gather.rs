//! Launches the forward pass and the input gradient.

use super::blocks::{Blocks, Cut};
use super::map::{Map, indirect};
use super::product::{Product, cut, tile_blocks};
use super::{schedule, with_multiply};
use crate::opencl::Grid;
use crate::ops::batchnorm::Moments;
use crate::ops::conv::{Conv, ConvShape, Epilogue, Pass, Then};
use crate::ops::{Arg, Plan, Tensor, Tiling};
use crate::{args, kernel};

/// A schedule starts with this many words for its counter, and as many for each group's signals.
const SIGNALS: usize = 16;

pub fn plan(plan: &mut Plan, conv: &Conv, tiling: &Tiling, then: Option<Then>) -> Option<Moments> {
    let (Conv { shape, weights, .. }, backward) = (*conv, !conv.is_forward());
    let (from, to, Epilogue { bias, activation, accumulate, moments }) = conv.product();
    // The largest tiles would keep the tensor cores waiting for longer than a pass takes.
    let upstream = match conv.pass {
        Pass::InputGradient { upstream, .. } if tile_blocks(tiling) * tiling["TILE_N"] < 512 => {
            upstream
        }
        _ => None,
    };
    let activation = upstream.map_or(activation, |norm| norm.activation);
    let (product, halo) = (Product::new(&shape, backward), tiling["HALO"] > 0);
    let (sums, step) = (moments || upstream.is_some(), if backward { 1 } else { shape.stride });
    // The tensor that the copy engine writes, and how many places along an axis a pixel has there.
    let (to, period, pooled) = match then {
        None => (Some(to), product.phases, None),
        Some(Then::Pool { to: pooled, keep }) => (keep.then_some(to), 1, Some(pooled)),
        Some(Then::Upsample { to, stride }) => (Some(to), stride, None),
        Some(Then::Add { .. }) => unreachable!("only a chain adds"),
    };
    let cut = if pooled.is_some() && !halo { Cut::Windows } else { cut(tiling) };
    let blocks = Blocks::new(product.pixels, cut);
    let [tile_n, tile_k, chunk] = ["TILE_N", "TILE_K", "CHUNK"].map(|name| tiling[name]);

    let bank = if backward { [chunk, tile_k, 1] } else { [tile_k, tile_n, 1] };
    let source = Map::pixels(from, tile_k, blocks.loaded(halo), step);
    let mut maps = vec![source, Map::weights(&shape, weights, bank)];
    let phase = |to: Tensor, index| {
        Map::pixels(to, chunk, blocks.quarter(), 1).phase([index % period, index / period], period)
    };
    maps.extend((0..period * period).filter_map(|index| Some(phase(to?, index))));
    let (map_count, maps) = (maps.len(), Map::argument(plan, &maps));

    let [columns, mut parts, _] = product.share(plan.target.info().compute_units, blocks, tiling);
    let schedule = (tiling["SCHEDULED"] > 0).then(|| {
        let tiles = product.window().tiles(blocks, tile_blocks(tiling), product.depth);
        // An activation needs the whole sum.
        let grain = if bias.is_some() { product.depth } else { tile_k };
        let entries;
        (entries, parts) = schedule::deal(&tiles, grain, parts);
        let signals = vec![0u32; SIGNALS * (1 + columns * parts)];
        plan.constant(&[&signals, bytemuck::cast_slice(&entries)].concat())
    });
    let kinds = if backward { 2 } else { 3 };
    let moments = sums.then(|| Moments::new(plan, parts, kinds * product.width));
    let source = kernel!(
        "ptx/hopper.cl",
        "conv/geometry.cl",
        "conv/wgmma/blocks.cl",
        "conv/wgmma/pieces.cl",
        "conv/wgmma/chunks.cl",
        "conv/wgmma/gather.cl"
    )
    .tiling(tiling)
    .define("MAP_COUNT", map_count)
    .define("SIGNALS", SIGNALS)
    .flag("BACKWARD", backward)
    .flag("SUMS", sums)
    .flag("BIAS", bias.is_some())
    .flag("POOL", pooled.is_some())
    .activation(activation);
    let grid = Grid::linear(columns * parts, 128 * tiling["WARPGROUPS"] + 32 * tiling["LOADERS"]);
    let mut args = args![maps];
    args.extend(moments.map(|moments| moments.values).or(bias).map(Arg::from));
    args.extend(schedule.map(Arg::from));
    let shares = to.filter(|_| schedule.is_some() && sums && !backward);
    args.extend(pooled.or(shares).map(Arg::from));
    args.extend(upstream.map_or(vec![], |norm| args![norm.z, norm.statistics]));
    let geometry = match backward {
        true => ConvShape { filters: product.depth, ..shape },
        false => ConvShape { padded_channels: product.depth, ..shape },
    };
    args.extend(args![geometry, blocks, columns, parts, accumulate]);
    args.extend([indirect(from), Arg::Indirect(weights)]);
    args.extend(to.filter(|_| shares.is_none()).map(indirect));
    plan.launch(&with_multiply(source, tile_n, [false, backward]), "conv_wgmma", grid, args)
        .flops = shape.flops();
    moments
}
