//! How work-items divide a tensor between them. `kernels/batchnorm/walk.cl` has the picture.

use crate::config::Tuning;
use crate::opencl::{Grid, Source};
use crate::ops::{Arg, Launch, Plan, Target, Tensor, Tiling, padded};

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
pub fn tilings(target: &Target, pixels: usize, channels: usize) -> Vec<Tiling> {
    let (units, size) = (target.info().compute_units, target.group_size());
    let on_cpu = |waves: usize| {
        // A block is worth a thread's while from about 64 KiB.
        let groups = (pixels * padded(channels) / 16384).clamp(1, units * waves);
        Tiling::from([("ITEMS", 1), ("UNROLL", 4), ("tuning", 1), ("groups", groups)])
    };
    let on_gpu = |(items, unroll, waves, span): (usize, usize, usize, usize)| {
        let vectors = padded(channels) / width(target, items, padded(channels));
        // Groups divide a pixel only at the edges of cache lines, unless it is very wide.
        let whole = vectors.div_ceil(vectors.div_ceil((items / 4).max(1)));
        let lanes = if vectors.is_multiple_of(span) { span.min(items) } else { whole };
        let (tuning, blocks) = (items / lanes, vectors.div_ceil(lanes));
        let groups = (units * waves / blocks).min(pixels.div_ceil(tuning * unroll)).max(1);
        Tiling::from([("ITEMS", items), ("UNROLL", unroll), ("tuning", tuning), ("groups", groups)])
    };
    let mut all = Vec::new();
    if target.is_cpu() || size == 1 {
        all.extend([4, 1, 16].map(on_cpu));
        all.extend((size > 1).then(|| on_gpu((size.min(64), 4, 4, 8))));
    } else {
        if target.info().nvidia_sm.is_some() {
            let tried = [
                (512, 4, 1, 8, 1, 0, 2),
                (512, 4, 1, 8, 1, 3, 2),
                (512, 4, 1, 8, 0, 2, 2),
                (512, 4, 1, 8, 0, 4, 3),
                (512, 8, 1, 8, 0, 1, 3),
                (512, 8, 1, 8, 1, 0, 1),
                (512, 4, 1, 4, 1, 0, 2),
                (512, 4, 1, 4, 0, 2, 2),
                (256, 4, 2, 8, 0, 2, 1),
                (256, 4, 3, 8, 0, 2, 1),
                (256, 4, 3, 8, 1, 0, 1),
            ];
            all.extend(tried.map(|(items, unroll, waves, span, pipe, ahead, merge)| {
                let mut tiling = on_gpu((items, unroll, waves, span));
                tiling
                    .0
                    .extend(Tiling::from([("PIPE", pipe), ("AHEAD", ahead), ("MERGE", merge)]).0);
                tiling
            }));
        } else {
            all.extend([4, 2, 8, 16].map(|waves| on_gpu((size, 4, waves, 8))));
            all.extend(
                [(8, 4, 8), (4, 4, 4), (4, 4, 32)]
                    .map(|(unroll, waves, span)| on_gpu((size, unroll, waves, span))),
            );
        }
    }
    let first_of_its_kind = |at: &usize| !all[..*at].contains(&all[*at]);
    (0..all.len()).filter(first_of_its_kind).map(|at| all[at].clone()).collect()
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
    loading: [usize; 3],
    width: usize,
    lanes: usize,
    rows: usize,
    /// The groups that share a channel.
    pub parts: usize,
    reversed: bool,
}

impl Walk {
    pub fn new(target: &Target, over: Tensor, tiling: &Tiling) -> Self {
        let (items, unroll) = (tiling["ITEMS"], tiling["UNROLL"]);
        let width = width(target, items, over.padded);
        let (lanes, rows) = match items {
            1 => (over.padded / width, (2048 / over.padded).max(8).next_multiple_of(unroll)),
            _ => ((items / tiling["tuning"]).min(over.padded / width), tiling["tuning"]),
        };
        let parts = tiling["groups"].min(over.pixels().div_ceil(rows));
        let loading = [("PIPE", 1), ("AHEAD", 0), ("MERGE", 2)]
            .map(|(name, usual)| *tiling.0.get(name).unwrap_or(&usual));
        Self { over, items, unroll, loading, width, lanes, rows, parts, reversed: false }
    }

    #[must_use]
    pub fn reversed(self, reversed: bool) -> Self {
        Self { reversed, ..self }
    }

    /// Whether each group of this pass should add up `parts` for itself, which saves a launch.
    pub fn can_merge(&self, parts: usize) -> bool {
        self.items > 1 && parts <= 5 * self.rows
    }

    /// The launch that adds up `parts` before this pass.
    #[must_use]
    pub fn merging(self, parts: usize) -> Self {
        let over = Tensor { batch: 1, height: 1, width: 1, ..self.over };
        let narrow = self.narrow();
        Self { over, rows: narrow.rows.min(parts), ..narrow }
    }

    /// The launch in which a group has all the pixels of its channels, if that takes less time
    /// than a second launch would. Each pixel costs `accesses` loads and stores.
    pub fn whole(self, accesses: usize) -> Option<Self> {
        (self.items > 1 && self.over.pixels() * accesses <= 12_288).then(|| self.narrow())
    }

    fn narrow(self) -> Self {
        let lanes = if self.items == 1 { self.lanes } else { 1 };
        Self { lanes, rows: self.items, parts: 1, ..self }
    }

    /// Launches `kernel`, whose last argument is the walk.
    pub fn launch<'a>(
        self,
        plan: &'a mut Plan,
        source: Source,
        kernel: &'static str,
        mut args: Vec<Arg>,
    ) -> &'a mut Launch {
        let Self {
            over,
            items,
            unroll,
            loading: [pipe, ahead, merge],
            width,
            lanes,
            rows,
            parts,
            reversed,
        } = self;
        let source = source.define("ITEMS", items).define("UNROLL", unroll).define("WIDTH", width);
        let source = source.define("PIPE", pipe).define("AHEAD", ahead).define("MERGE", merge);
        let walk = [over.pixels(), over.channels, over.padded, lanes, rows, reversed.into()];
        args.push(Arg::value(walk.map(|size| size as u32)));
        let groups = [(over.padded / width).div_ceil(lanes), parts, 1];
        plan.launch(&source, kernel, Grid { groups, items: [items, 1, 1] }, args)
    }
}
