//! Dense convolution for CPUs: explicit vectors across channels, and no barriers.

use super::gather::{Gather, Panels, staggered};
use super::multiplier::{self, Correlation, Multiplier, Operands, Product};
use super::winograd::{self, PART, PLANES, Transforms};
use super::{Conv, Pass, Planner, Problem};
use crate::config::Activation;
use crate::opencl::{Grid, Source};
use crate::ops::batchnorm::Moments;
use crate::ops::{Plan, Target, Tiling, Variant};
use crate::{args, kernel};

pub const DIRECT: Variant<Problem, Planner> = Variant {
    name: "simd/direct",
    runs_on,
    tilings: |target, problem| if multiplier::is_dense(problem) { tilings(target) } else { vec![] },
    preferred: |_, _| true,
    plan: multiplier::direct::<Simd>,
};

pub const WINOGRAD: Variant<Problem, Planner> = Variant {
    name: "simd/winograd",
    runs_on,
    tilings: |target, problem| {
        let blocks = if winograd::applies(target, problem) { tilings(target) } else { vec![] };
        let sized = |block: Tiling| {
            [16, 4, 64].map(|mib| winograd::tiling(block.clone(), mib, block["LANES"]))
        };
        blocks.into_iter().flat_map(sized).collect()
    },
    preferred: |_, Problem { shape, .. }| {
        shape.padded_channels.min(shape.filters) >= 48 && winograd::tiles(shape) >= 32
    },
    plan: winograd::plan::<Simd>,
};

pub const CACHED_WINOGRAD: Variant<Problem, Planner> = Variant {
    name: "simd/winograd-cached",
    runs_on,
    tilings: |target, problem| {
        let (channels, filters) = (problem.shape.padded_channels, problem.shape.padded_filters());
        let able = winograd::applies(target, problem) && channels * filters <= 256 * 256;
        let fills = |block: &Tiling| (channels | filters).is_multiple_of(block["LANES"]);
        tilings(target).into_iter().filter(|block| able && fills(block)).collect()
    },
    preferred: |target, Problem { shape, .. }| {
        let (channels, filters) = (shape.padded_channels, shape.padded_filters());
        (channels | filters).is_multiple_of(tilings(target)[0]["LANES"])
            && (16 * 32..=128 * 128).contains(&(channels * filters))
            && winograd::tiles(shape) >= 2 * BATCH * target.info().compute_units
    },
    plan: plan_cached_winograd,
};

/// The vectors across a register block, as in the kernel.
const VECTORS: usize = 3;
/// The cells that a weight gradient gathers at a time: a panel of them fits a first-level cache.
const RUN: usize = 128;
/// The tiles that the cached Winograd transforms at a time.
const BATCH: usize = 16;
/// The values that one group should revisit: a share of a second-level cache.
const CACHED: usize = 64 << 10;
/// Enough groups for each core that the last ones end close together.
const GROUPS_PER_CORE: usize = 8;

fn runs_on(target: &Target) -> Result<(), &'static str> {
    if target.is_cpu() { multiplier::needs_f32(target) } else { Err("needs a CPU") }
}

/// A block takes 28 of AVX-512's 32 registers. The narrow one fills AVX2's 16, or NEON's 32
/// in pairs.
fn tilings(target: &Target) -> Vec<Tiling> {
    let blocks = [(16, 8), (8, 4)].into_iter();
    let fitting = blocks.filter(|&(lanes, _)| lanes <= target.info().vector_width.max(8));
    fitting.map(|(lanes, rows)| [("LANES", lanes), ("ROWS", rows)].into()).collect()
}

struct Simd {
    source: Source,
    rows: usize,
    panel: usize,
    wanted_groups: usize,
}

impl Simd {
    /// The columns of a weight gradient that one group takes. Each group reads all of `to`, so a
    /// small gradient is split by cells alone.
    fn span(&self, gather: &Gather) -> usize {
        let panels = gather.depth().div_ceil(self.panel);
        let spans = panels.div_ceil((CACHED / gather.width() / self.panel).max(1));
        panels.div_ceil(spans) * self.panel
    }
}

impl Multiplier for Simd {
    fn new(target: &Target, tiling: &Tiling) -> Self {
        let source =
            kernel!("conv/gather.cl", "conv/lanes.cl", "conv/simd_blocks.cl", "conv/simd.cl");
        Self {
            source: source.tiling(tiling).define("RUN", RUN).activation(Activation::Linear),
            rows: tiling["ROWS"],
            panel: VECTORS * tiling["LANES"],
            wanted_groups: GROUPS_PER_CORE * target.info().compute_units,
        }
    }

    fn panels(&self, gather: &Gather) -> Panels {
        Panels::new(gather, self.panel, 4)
    }

    fn multiply(&self, plan: &mut Plan, product: &Product) -> Option<Moments> {
        let operands @ Operands { gather, from, planes, .. } = product.operands;
        let panels = self.panels(&gather);
        let chunks = (self.wanted_groups.div_ceil(panels.count * planes))
            .max(gather.cells().div_ceil((CACHED / from.padded).clamp(128, 512)));
        let chunk = gather.cells().div_ceil(chunks).next_multiple_of(self.rows);
        let chunks = gather.cells().div_ceil(chunk);
        let (mut args, moments) = product.args(plan, panels, chunks);
        args.extend(args![plan.constant(&vec![0f32; from.padded]), chunk]);
        let grid = Grid { groups: [panels.count, chunks, planes], items: [1; 3] };
        let source = self.source.clone().activation(product.epilogue.activation);
        operands.count(plan.launch(&source, "conv_simd_product", grid, args));
        moments
    }

    fn parts(&self, gather: &Gather, planes: usize) -> usize {
        let groups = gather.depth().div_ceil(self.span(gather)) * planes;
        (self.wanted_groups / 2).div_ceil(groups).min(gather.cells().div_ceil(RUN))
    }

    fn correlate(&self, plan: &mut Plan, correlation: &Correlation) {
        let Correlation { operands: Operands { gather, planes, .. }, parts, .. } = *correlation;
        let (span, chunk) = (self.span(&gather), gather.cells().div_ceil(parts));
        let grid = Grid { groups: [gather.depth().div_ceil(span), parts, planes], items: [1; 3] };
        let args = [correlation.args(), args![chunk, span]].concat();
        correlation.operands.count(plan.launch(&self.source, "conv_simd_correlation", grid, args));
    }
}

fn plan_cached_winograd(plan: &mut Plan, conv: &Conv, tiling: &Tiling) -> Option<Moments> {
    let simd = Simd::new(&plan.target, tiling);
    let transforms = Transforms::new(conv, tiling["LANES"]);
    let source = kernel!(
        "conv/gather.cl",
        "conv/lanes.cl",
        "conv/simd_blocks.cl",
        "conv/winograd_tiles.cl",
        "conv/simd_winograd.cl"
    );
    let source =
        source.tiling(tiling).define("RUN", RUN).define("PART", PART).define("BATCH", BATCH);

    // Each group brings its own scratch memory into the cache, so there are few of them.
    let matrix = transforms.matrix;
    let share = matrix.cells().div_ceil(simd.wanted_groups / 4).next_multiple_of(BATCH);
    let groups = matrix.cells().div_ceil(share);
    let steps = [matrix.depth(), matrix.width()].map(|padded| staggered(BATCH * padded));
    let scratch = plan.floats(groups * PLANES * (steps[0] + steps[1]));
    let shared = args![matrix, transforms.sheets.clone(), scratch, steps[0], steps[1], share];
    let launch = |plan: &mut Plan, kernel, activation, args: Vec<_>| {
        let (source, grid) = (source.clone().activation(activation), Grid::linear(groups, 1));
        let launch = plan.launch(&source, kernel, grid, [args, shared.clone()].concat());
        launch.flops = PLANES as u64 * matrix.flops();
    };
    if let Pass::WeightGradient { gradient } = conv.pass {
        let sums = plan.floats(groups * PLANES * matrix.depth() * matrix.width());
        launch(plan, "winograd_simd_correlation", Activation::Linear, args![conv.x, conv.y, sums]);
        transforms.gradient(plan, sums, groups, gradient);
        return None;
    }
    let ((from, to, epilogue), panels) = (conv.product(), simd.panels(&matrix));
    let packed = transforms.weights(plan, panels);
    let (output, moments) = transforms.output(plan, to, epilogue, packed);
    let args = [output, args![from, packed, panels.plane_step()]].concat();
    launch(plan, "winograd_simd_product", epilogue.activation, args);
    moments
}
