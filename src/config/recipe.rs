//! The `[data]`, `[train]`, `[augment]` and `[net]` sections.

use std::path::PathBuf;

use strum::{EnumIter, IntoStaticStr};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Data {
    pub path: Option<PathBuf>,
    pub train_split: Option<String>,
    pub valid_split: Option<String>,
    /// Leave out images that have errors instead of stopping.
    pub skip_bad: bool,
    /// The most memory that decoded images may take, on the device and again on the host.
    pub cache_mib: Option<usize>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Train {
    pub steps: u64,
    /// Images per update, over all devices.
    pub batch: usize,
    /// `None` takes the fewest that fit in memory.
    pub subdivisions: Option<usize>,
    pub seed: u64,
    pub shuffle: bool,
    pub learning_rate: f32,
    /// Steps over which the rate rises as `(step / warmup) ^ warmup_power`.
    pub warmup: u64,
    pub warmup_power: f32,
    pub policy: Policy,
    pub optimizer: Optimizer,
    pub momentum: f32,
    pub decay: f32,
    pub beta1: f32,
    pub beta2: f32,
    pub epsilon: f32,
    /// The share of the weight average that a step keeps; 0 turns averaging off.
    pub ema: f32,
    /// Average from half way and swap the average in 1,000 steps before the end, as Darknet does.
    pub ema_swap: bool,
    /// The share of each mini-batch in batch norm's rolling statistics.
    pub rolling_rate: f32,
    /// Freezes this many layers from the start of the network.
    pub freeze: usize,
    /// Steps between validations; `None` chooses.
    pub eval_every: Option<u64>,
    pub save_every: Option<u64>,
    pub save_seconds: f32,
}

#[derive(Clone, Debug, Default, PartialEq, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Policy {
    #[default]
    Constant,
    Cosine {
        final_share: f32,
    },
    Steps {
        steps: Vec<i64>,
        scales: Vec<f32>,
    },
    Step {
        step: u64,
        scale: f32,
    },
    Poly {
        power: f32,
    },
    Exp {
        gamma: f32,
    },
    Sigmoid {
        gamma: f32,
        step: u64,
    },
    Sgdr {
        min: f32,
        cycle: u64,
        mult: u64,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Optimizer {
    #[default]
    Sgd,
    /// Darknet's Adam: decay enters the gradient of every array.
    Adam,
    AdamW,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Augment {
    pub enabled: bool,
    pub flip: bool,
    pub flip_vertical: bool,
    pub hue: f32,
    pub saturation: f32,
    pub exposure: f32,
    pub jitter: f32,
    pub resize: f32,
    /// The share of images that are mosaics.
    pub mosaic: f32,
    /// The share of the schedule, at its end, that has no mosaics.
    pub mosaic_off: f32,
    /// The largest factor by which the input size varies; 1 keeps it fixed.
    pub multi_scale: f32,
    pub resize_step: usize,
    /// Keeps at most this many boxes of an image, as Darknet's `max` does; `None` keeps all.
    pub max_boxes: Option<usize>,
    /// Drops a box of which a crop leaves less than this share.
    pub min_visible: f32,
    pub angle: f32,
    pub aspect: f32,
    pub min_crop: Option<usize>,
    pub max_crop: Option<usize>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Net {
    pub width: usize,
    pub height: usize,
    pub channels: usize,
    /// Fit images inside the input and pad them, rather than stretch them.
    pub letterbox: bool,
}
