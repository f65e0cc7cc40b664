//! The `[data]`, `[train]`, `[augment]` and `[net]` sections.

use std::{ops::RangeInclusive, path::PathBuf};

use strum::{EnumIter, IntoEnumIterator, IntoStaticStr};

use super::{keys::*, limits, rule::*};

const RATIO: RangeInclusive<f32> = 0.01..=100.0;
const SIDE: RangeInclusive<usize> = 1..=limits::SIDE;
const STEPS: RangeInclusive<u64> = 0..=limits::STEPS;
const PERIOD: RangeInclusive<u64> = 1..=limits::STEPS;

keys! {
    struct Data(k) {
        path: Option<PathBuf> = key(None, auto(word()));
        train_split: Option<String> = key(None, auto(word()));
        valid_split: Option<String> = key(None, auto(word()));
        /// Leave out images that have errors instead of stopping.
        skip_bad: bool = key(false, flag());
        /// The most memory that decoded images may take, on the device and again on the host.
        cache_mib: Option<usize> = key(None, auto(0..=1 << 24));
    }
}

keys! {
    struct Train(k) {
        steps: u64 = key(1000, STEPS).cfg("max_batches=0");
        /// Images per update, over all devices.
        batch: usize = key(32, 1..=limits::BATCH).cfg("batch=1");
        /// `None` takes the fewest that fit in memory.
        subdivisions: Option<usize> = key(None, auto(1..=limits::BATCH)).cfg("subdivisions=1");
        seed: u64 = key(1, 0..=i64::MAX as u64);
        shuffle: bool = key(true, flag());
        learning_rate: f32 = key(0.001, 0.0..=f32::MAX).cfg("learning_rate");
        /// Steps over which the rate rises as `(step / warmup) ^ warmup_power`.
        warmup: u64 = key((*steps / 10).min(100), STEPS).cfg("burn_in=0");
        warmup_power: f32 = key(1.0, FACTOR).cfg("power=4");
        policy: Policy = policy(*steps);
        optimizer: Optimizer = key(Optimizer::Sgd, named());
        momentum: f32 = key(0.9, SHARE).cfg("momentum");
        decay: f32 = key(0.0005, FACTOR).cfg("decay=.0001");
        beta1: f32 = key(0.9, BELOW_ONE).cfg("B1");
        beta2: f32 = key(0.999, BELOW_ONE).cfg("B2");
        epsilon: f32 = key(1e-8, 1e-12..=1.0).cfg("eps=.000001");
        /// The share of the weight average that a step keeps; 0 turns averaging off.
        ema: f32 = key(0.0, BELOW_ONE).cfg("ema_alpha");
        /// Average from half way and swap the average in 1,000 steps before the end, as Darknet does.
        ema_swap: bool = key(false, flag());
        /// The share of each mini-batch in batch norm's rolling statistics.
        rolling_rate: f32 = key(0.01, SHARE);
        /// Freezes this many layers from the start of the network.
        freeze: usize = key(0, 0..=limits::LAYERS);
        /// Steps between validations; `None` chooses.
        eval_every: Option<u64> = key(None, auto(STEPS));
        save_every: Option<u64> = key(None, auto(STEPS));
        save_seconds: f32 = key(300.0, FACTOR);
    } then {
        let parts = subdivisions.unwrap_or(1);
        k.ensure(batch.is_multiple_of(parts), "subdivisions", || {
            format!("{parts} subdivisions do not divide a batch of {batch}; set train.subdivisions")
        });
    }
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

impl Policy {
    fn keys(&mut self, k: &mut Keys, total: u64) {
        match self {
            Self::Constant => {}
            Self::Cosine { final_share } => _ = k.key("final_share", final_share, 0.01, SHARE),
            Self::Steps { steps, scales } => {
                let most = limits::STEPS as i64;
                let late = [8, 9].map(|tenths| total as i64 * tenths / 10);
                k.key("milestones", steps, late.into(), list(-most..=most)).cfg("steps");
                k.key("scales", scales, vec![0.1; steps.len()], list(FACTOR)).cfg("scales");
                k.ensure(scales.len() == steps.len(), "scales", || {
                    format!("{} scales for {} steps; expected one each", scales.len(), steps.len())
                });
            }
            Self::Step { step, scale } => {
                k.key("step", step, 1, PERIOD).cfg("step");
                k.key("scale", scale, 1.0, FACTOR).cfg("scale");
            }
            Self::Poly { power } => _ = k.key("power", power, 4.0, FACTOR),
            Self::Exp { gamma } => k.key("gamma", gamma, 1.0, FACTOR).cfg("gamma"),
            Self::Sigmoid { gamma, step } => {
                k.key("gamma", gamma, 1.0, -1e6..=1e6).cfg("gamma");
                k.key("step", step, 1, STEPS).cfg("step");
            }
            Self::Sgdr { min, cycle, mult } => {
                k.key("min_rate", min, 1e-5, FACTOR).cfg("learning_rate_min");
                k.key("cycle", cycle, total.max(1), PERIOD).cfg("sgdr_cycle");
                k.key("cycle_mult", mult, 2, 1..=1000).cfg("sgdr_mult");
            }
        }
    }
}

impl Keys<'_> {
    /// The policy, its own keys, and then those of the other policies, which are idle.
    fn policy(&mut self, key: &str, policy: &mut Policy, total: u64) {
        self.key(key, policy, Policy::Cosine { final_share: 0.01 }, named()).cfg("policy=constant");
        policy.keys(self, total);
        let mut all = Keys::new(None, "train");
        Policy::iter().for_each(|mut policy| policy.keys(&mut all, 0));
        for other in all.listed {
            if self.listed.iter().all(|own| own.name != other.name) {
                self.listed.push(Key { value: None, is_idle: true, ..other });
            }
        }
    }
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

keys! {
    struct Augment(k) {
        enabled: bool = key(true, flag());
        flip: bool = key(true, flag()).cfg("flip");
        flip_vertical: bool = key(false, flag());
        hue: f32 = key(0.1, SHARE).cfg("hue=0");
        saturation: f32 = key(1.5, RATIO).cfg("saturation=1");
        exposure: f32 = key(1.5, RATIO).cfg("exposure=1");
        jitter: f32 = key(0.2, 0.0..=0.5).cfg("jitter");
        resize: f32 = key(1.0, RATIO).cfg("resize");
        /// The share of images that are mosaics.
        mosaic: f32 = key(0.0, SHARE);
        /// The share of the schedule, at its end, that has no mosaics.
        mosaic_off: f32 = key(0.1, SHARE);
        /// The largest factor by which the input size varies; 1 keeps it fixed.
        multi_scale: f32 = key(1.0, 1.0..=4.0);
        resize_step: usize = key(32, SIDE).cfg("resize_step");
        /// Keeps at most this many boxes of an image, as Darknet's `max` does; `None` keeps all.
        max_boxes: Option<usize> = key(None, auto(1..=1_000_000)).cfg("max");
        /// Drops a box of which a crop leaves less than this share.
        min_visible: f32 = key(0.0, SHARE);
        angle: f32 = key(0.0, 0.0..=360.0).cfg("angle");
        aspect: f32 = key(1.0, RATIO).cfg("aspect");
        min_crop: Option<usize> = key(None, auto(SIDE)).cfg("min_crop");
        max_crop: Option<usize> = key(None, auto(SIDE)).cfg("max_crop");
    }
}

keys! {
    struct Net(k) {
        width: usize = key(416, SIDE).cfg("width");
        height: usize = key(416, SIDE).cfg("height");
        channels: usize = key(3, 1..=limits::CHANNELS).cfg("channels");
        /// Fit images inside the input and pad them, rather than stretch them.
        letterbox: bool = key(false, flag()).cfg("letter_box");
    }
}
