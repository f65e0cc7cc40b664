//! The values that change from one replay of a plan to the next.

use bytemuck::{Pod, Zeroable};

/// Passed by value to each kernel that takes [`super::Arg::Clock`]. Mirrored in `common.cl`.
///
/// Rolling statistics are linear in the mini-batches' statistics. So each mini-batch adds
/// `rolling_weight` times its own to the gradient arena, and the update sets
/// `rolling = rolling_keep * rolling + that sum`. Devices then share them like any gradient, and a
/// skipped update leaves them alone. In both arrays, index 0 is for loaded layers, 1 for fresh ones.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Clock {
    /// The number of the update being made, from 1.
    pub step: u32,
    /// Images trained on, this mini-batch included; saturates.
    pub seen: u32,
    pub seed: u32,
    /// The index, in the whole batch, of this mini-batch's first image.
    pub first_sample: u32,
    /// 0 for a device's first mini-batch of a step, which overwrites the gradient arena; else 1.
    pub accumulate: u32,
    /// The scheduled learning rate, not divided by the batch.
    pub rate: f32,
    /// The share of the weight average that this update keeps.
    pub ema: f32,
    /// `1 / (1 - beta^step)` for each of Adam's moments.
    pub adam_correction: [f32; 2],
    pub rolling_weight: [f32; 2],
    pub rolling_keep: [f32; 2],
}
