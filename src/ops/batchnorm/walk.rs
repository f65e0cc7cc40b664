//! How work-items divide a tensor between them. `kernels/batchnorm/walk.cl` has the picture.

use super::{Problem, problem};
use crate::config::Tuning;
use crate::fields;
use crate::opencl::{Grid, Source};
use crate::ops::walk::divisor;
use crate::ops::{Arg, Launch, Partials, Plan, Target, Tensor, Tiling, padded};

/// Channels in one vector: 16 bytes on a GPU, and the widest that fits on a CPU.
fn width(target: &Target, items: usize, padded: usize) -> usize {
    match items {
        1 if padded.is_multiple_of(16) => 16,
        1 => 8,
        _ => 16 / target.precision.bytes(),
    }
}

/// The candidates for a tensor, the default first.
///
/// `tuning` is the number of items that share a channel in a group, and `groups` the number of
/// groups that do.
pub fn tilings(target: &Target, &Problem { pixels, channels, .. }: &Problem) -> Vec<Tiling> {
    let (units, size) = (target.info().compute_units, target.group_size());
    let on_cpu = |waves: usize| {
        // A block is worth a thread's while from about 64 KiB.
        let groups = (pixels * padded(channels) / 16384).clamp(1, units * waves);
        Tiling::from([("ITEMS", 1), ("LOADS", 4), ("tuning", 1), ("groups", groups)])
    };
    let on_gpu = |(items, unroll, waves, span): (usize, usize, usize, usize)| {
        let vectors = padded(channels) / width(target, items, padded(channels));
        // Groups divide a pixel only at the edges of cache lines, unless it is very wide.
        let whole = vectors.div_ceil(vectors.div_ceil((items / 4).max(1)));
        let lanes = if vectors.is_multiple_of(span) { span.min(items) } else { whole };
        let (tuning, blocks) = (items / lanes, vectors.div_ceil(lanes));
        let groups = (units * waves / blocks).min(pixels.div_ceil(tuning)).max(1);
        Tiling::from([("ITEMS", items), ("LOADS", unroll), ("tuning", tuning), ("groups", groups)])
    };
    let mut all = Vec::new();
    if target.is_cpu() || size == 1 {
        all.extend([4, 1, 16].map(on_cpu));
        all.extend((size > 1).then(|| on_gpu((size.min(64), 4, 4, 8))));
    } else {
        // One large group on each unit leaves the fewest parts to merge. Only NVIDIA's units are
        // known to have the registers for it. A small tensor is cut finer, to reach more units.
        let is_small = pixels * padded(channels) <= units * 24_576;
        let (items, waves) = match target.info().nvidia_sm {
            Some(_) => (if is_small { size } else { 512 }, 1),
            None => (size, 4),
        };
        let [first, second] = if is_small { [4, 8] } else { [8, 4] };
        let usual = [(4, first), (4, second), (4, 32), (8, 8)]
            .map(|(unroll, span)| (items, unroll, waves, span));
        let others = [2, 3, 8, 16].map(|waves| (size, 4, waves, 8));
        all.extend(usual.into_iter().chain(others).map(on_gpu));
    }
    all
}

/// `tiling` with the `tuning` and `groups` that the settings give.
pub fn configured(plan: &Plan, z: Tensor, tiling: &Tiling) -> Tiling {
    let (layer, section) = (&plan.layer_kernels, &plan.target.kernels.layers);
    let mut tiling = tiling.clone();
    let mut set = |name: &str, size: usize| tiling.0.insert(name.to_owned(), size);
    if let Some(tuning) = layer.tuning.or(section.tuning) {
        let items = match tuning {
            Tuning::Items(items) => items,
            Tuning::QuarterOfFilters => z.channels / 4,
        };
        // Where a group holds fewer items than that, each takes several shares.
        let size = plan.target.group_size();
        set("ITEMS", size);
        set("tuning", items.clamp(1, size));
    }
    if let Some(groups) = layer.groups.or(section.groups) {
        set("groups", groups.min(65_535));
    }
    tiling
}

/// The launch of one pass over a tensor.
#[derive(Clone, Copy, Debug)]
pub struct Walk {
    over: Tensor,
    items: usize,
    unroll: usize,
    width: usize,
    lanes: usize,
    rows: usize,
    /// The groups that share a channel.
    parts: usize,
    reversed: bool,
}

impl Walk {
    /// With no `tiling`, it takes the default.
    pub fn new(Plan { target, .. }: &Plan, over: Tensor, tiling: Option<&Tiling>) -> Self {
        let tiling =
            tiling.cloned().unwrap_or_else(|| tilings(target, &problem(over, false)).remove(0));
        let (items, unroll) = (tiling["ITEMS"], tiling["LOADS"]);
        let width = width(target, items, over.padded);
        let (lanes, rows) = match items {
            1 => (over.padded / width, (2048 / over.padded).max(8).next_multiple_of(unroll)),
            _ => ((items / tiling["tuning"]).min(over.padded / width), tiling["tuning"]),
        };
        let parts = tiling["groups"].min(over.pixels().div_ceil(rows));
        Self { over, items, unroll, width, lanes, rows, parts, reversed: false }
    }

    #[must_use]
    pub fn reversed(self, reversed: bool) -> Self {
        Self { reversed, ..self }
    }

    /// Room for `planes` results of each channel and part.
    pub fn partials(&self, plan: &mut Plan, planes: usize) -> Partials {
        Partials::new(plan, self.parts, planes * self.over.padded)
    }

    /// Whether each group of this pass should add up `parts` for itself, which saves a launch.
    pub fn can_merge(&self, parts: usize) -> bool {
        self.items > 1 && parts <= 6 * self.rows
    }

    /// The launch that adds up `parts` before this pass.
    #[must_use]
    pub fn merging(self, parts: usize) -> Self {
        let over = Tensor { batch: 1, height: 1, width: 1, ..self.over };
        let lanes = if self.items == 1 { self.lanes } else { 1 };
        Self { over, lanes, rows: self.items.min(parts), parts: 1, ..self }
    }

    /// Launches `kernel`, whose last argument is the walk.
    pub fn launch<'a>(
        self,
        plan: &'a mut Plan,
        source: Source,
        kernel: &'static str,
        mut args: Vec<Arg>,
    ) -> &'a mut Launch {
        let Self { over, items, unroll, width, lanes, rows, parts, reversed } = self;
        let source = source.define("ITEMS", items).define("LOADS", unroll).define("WIDTH", width);
        let sizes = fields![over.pixels(), over.channels, over.padded, rows, reversed];
        args.push(fields![sizes, divisor(lanes), divisor(parts * rows)]);
        let groups = [(over.padded / width).div_ceil(lanes), parts, 1];
        plan.launch(&source, kernel, Grid { groups, items: [items, 1, 1] }, args)
    }
}
