//! The optimiser's step over the parameter arena.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};

use super::{Arg, Plan, Slice};
use crate::config::Train;
use crate::opencl::Grid;
use crate::{args, kernel};

/// Segments start at multiples of this many values.
pub const ALIGNMENT: usize = 64;

/// A gradient this large counts as not finite, since Adam squares it.
pub const GRADIENT_LIMIT: f32 = 1e19;

/// A run of the arenas that is updated in one way.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Segment {
    pub layer: usize,
    pub offset: usize,
    /// A multiple of [`ALIGNMENT`]. Padding is zero in every arena, and stays so.
    pub len: usize,
    pub role: Role,
    /// Multiplies the learning rate. A frozen layer has only its rolling segments.
    pub rate: f32,
    /// Earlier steps leave the segment as it is.
    pub first_step: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Weights,
    /// Biases or scales.
    Vector,
    /// A rolling mean or variance; see [`super::Clock`].
    Rolling {
        fresh: bool,
    },
}

/// Arenas of one length and layout, of `f32` unless said otherwise.
#[derive(Clone, Debug)]
pub struct Arenas {
    pub values: Slice,
    /// `values` as bf16, for the convolutions of a bf16 plan. The update keeps it in step.
    pub shadow: Option<Slice>,
    /// δ summed over the whole batch. No segment covers the first [`ALIGNMENT`] values, which start
    /// with [`super::head::LOSS_PARTS`].
    pub gradients: Slice,
    /// SGD's buffer, or Adam's two.
    pub moments: Vec<Slice>,
    pub average: Option<Slice>,
}

/// What an update reports.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Record {
    /// [`super::head::LOSS_PARTS`], divided by the batch.
    pub loss: [f32; 4],
    pub step: u32,
    /// The first index in the gradient arena that is not finite, or `u32::MAX`.
    pub fault: u32,
}

/// The part of a segment that one work-group updates.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Job {
    offset: u32,
    len: u32,
    role: u32,
    first_step: u32,
    rate: f32,
}

impl Segment {
    fn jobs(self, longest: usize) -> impl Iterator<Item = Job> {
        let role = match self.role {
            Role::Weights => 0,
            Role::Vector => 1,
            Role::Rolling { fresh } => 2 + u32::from(fresh),
        };
        (0..self.len).step_by(longest).map(move |start| Job {
            offset: (self.offset + start) as u32,
            len: longest.min(self.len - start) as u32,
            role,
            first_step: self.first_step,
            rate: self.rate,
        })
    }
}

/// Updates the segments unless the loss or a gradient is not finite, and writes a [`Record`] at
/// `step % ring.len` of `ring`.
pub fn update(
    plan: &mut Plan,
    train: &Train,
    arenas: &Arenas,
    segments: &[Segment],
    ring: Slice,
) -> Result<()> {
    let (items, units) = (plan.target.team_size(), plan.target.info().compute_units);
    let total: usize = segments.iter().map(|segment| segment.len).sum();
    let longest = if plan.target.is_cpu() {
        16_384
    } else {
        (total / (32 * units)).next_power_of_two().clamp(1024, 8192)
    };
    let mut jobs: Vec<_> = segments.iter().flat_map(|segment| segment.jobs(longest)).collect();
    if jobs.is_empty() {
        jobs.push(Job::default()); // the record is still due
    }
    let (job_count, jobs) = (jobs.len(), plan.constant(&jobs));
    let source = kernel!("update.cl")
        .define("GRADIENT_LIMIT", format!("{GRADIENT_LIMIT:e}f"))
        .define("GROUP_SIZE", items)
        .define("OPTIMIZER", format!("{:?}", train.optimizer).to_uppercase());

    let Arenas { values, shadow, gradients, ref moments, average } = *arenas;
    let faults = plan.floats(gradients.len.div_ceil(longest).min(8 * units));
    let args = args![gradients, gradients.len, longest, faults];
    plan.launch(&source, "find_faults", Grid::linear(faults.len, items), args);

    let &Train { momentum, decay, beta1, beta2, epsilon, .. } = train;
    let recipe = Arg::value([train.batch as f32, momentum, decay, beta1, beta2, epsilon]);
    let ring_len = ring.len * ring.element_bytes / size_of::<Record>();
    let mut args = args![values, gradients, moments[0], moments[moments.len() - 1]];
    for optional in [shadow, average] {
        args.extend(args![optional.unwrap_or(values), optional.is_some()]);
    }
    args.extend(args![jobs, faults, faults.len, ring, ring_len, recipe, Arg::Clock]);
    let rewritten = 1 + moments.len() + usize::from(average.is_some());
    let bytes = total * (4 + 8 * rewritten + shadow.map_or(0, |shadow| shadow.element_bytes));
    plan.launch(&source, "update", Grid::linear(job_count, items), args).bytes = bytes as u64;
    Ok(())
}
