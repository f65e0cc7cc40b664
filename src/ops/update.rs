//! The optimiser's step over the parameter arena.
#![allow(unused_variables)]

use anyhow::Result;

use super::{Plan, Slice};
use crate::config::Train;

/// Segments start at multiples of this many values.
pub const ALIGNMENT: usize = 64;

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
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Record {
    /// [`super::head::LOSS_PARTS`], divided by the batch.
    pub loss: [f32; 4],
    pub step: u32,
    /// The first index in the gradient arena that is not finite, or `u32::MAX`.
    pub fault: u32,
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
    todo!()
}
