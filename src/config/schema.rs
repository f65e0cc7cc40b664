//! Every key of the sections, with its default and its range.

use std::{collections::BTreeSet, ops::RangeInclusive, path::PathBuf};

use strum::IntoEnumIterator;

use super::{keys::Keys, rule::*, *};

pub(super) const SHARE: RangeInclusive<f32> = 0.0..=1.0;
pub(super) const BELOW_ONE: RangeInclusive<f32> = 0.0..=0.999_999;
pub(super) const FACTOR: RangeInclusive<f32> = 0.0..=1e6;
const RATIO: RangeInclusive<f32> = 0.01..=100.0;
const SIDE: RangeInclusive<usize> = 1..=limits::SIDE;
const STEPS: RangeInclusive<u64> = 0..=limits::STEPS;
const PERIOD: RangeInclusive<u64> = 1..=limits::STEPS;

impl Data {
    pub(super) fn keys(&mut self, k: &mut Keys) {
        let mut path = self.path.as_ref().map(|path| path.to_string_lossy().into_owned());
        k.key("path", &mut path, None, Auto(Text));
        self.path = path.map(PathBuf::from);
        k.key("train_split", &mut self.train_split, None, Auto(Text));
        k.key("valid_split", &mut self.valid_split, None, Auto(Text));
        k.key("skip_bad", &mut self.skip_bad, false, Flag);
        k.key("cache_mib", &mut self.cache_mib, None, Auto(0..=1 << 24));
    }
}

impl Train {
    pub(super) fn keys(&mut self, k: &mut Keys) {
        k.key("steps", &mut self.steps, 1000, STEPS);
        k.key("batch", &mut self.batch, 32, 1..=limits::BATCH);
        k.key("subdivisions", &mut self.subdivisions, None, Auto(1..=limits::BATCH));
        let (batch, parts) = (self.batch, self.subdivisions.unwrap_or(1));
        k.ensure(batch.is_multiple_of(parts), "subdivisions", || {
            format!("{parts} subdivisions do not divide a batch of {batch}; set train.subdivisions")
        });
        k.key("seed", &mut self.seed, 1, 0..=i64::MAX as u64);
        k.key("shuffle", &mut self.shuffle, true, Flag);
        k.key("learning_rate", &mut self.learning_rate, 0.001, 0.0..=f32::MAX);
        k.key("warmup", &mut self.warmup, (self.steps / 10).min(100), STEPS);
        k.key("warmup_power", &mut self.warmup_power, 1.0, FACTOR);
        self.policy.keys(k, self.steps);
        k.key("optimizer", &mut self.optimizer, Optimizer::Sgd, Named);
        k.key("momentum", &mut self.momentum, 0.9, SHARE);
        k.key("decay", &mut self.decay, 0.0005, FACTOR);
        k.key("beta1", &mut self.beta1, 0.9, BELOW_ONE);
        k.key("beta2", &mut self.beta2, 0.999, BELOW_ONE);
        k.key("epsilon", &mut self.epsilon, 1e-8, 1e-12..=1.0);
        k.key("ema", &mut self.ema, 0.0, BELOW_ONE);
        k.key("ema_swap", &mut self.ema_swap, false, Flag);
        k.key("rolling_rate", &mut self.rolling_rate, 0.01, SHARE);
        k.key("freeze", &mut self.freeze, 0, 0..=limits::LAYERS);
        k.key("eval_every", &mut self.eval_every, None, Auto(STEPS));
        k.key("save_every", &mut self.save_every, None, Auto(STEPS));
        k.key("save_seconds", &mut self.save_seconds, 300.0, FACTOR);
    }
}

impl Policy {
    /// The `[train]` keys that only some policies read.
    pub(super) fn all_keys() -> Vec<String> {
        let mut k = Keys::new(None, "");
        Self::iter().for_each(|mut policy| policy.keys(&mut k, 0));
        BTreeSet::from_iter(k.written.into_iter().map(|written| written.key)).into_iter().collect()
    }

    fn keys(&mut self, k: &mut Keys, total: u64) {
        k.key("policy", self, Self::Cosine { final_share: 0.01 }, Named);
        match self {
            Self::Constant => {}
            Self::Cosine { final_share } => k.key("final_share", final_share, 0.01, SHARE),
            Self::Steps { steps, scales } => {
                let most = limits::STEPS as i64;
                let late = [8, 9].map(|tenths| total as i64 * tenths / 10);
                k.key("milestones", steps, late.into(), List(-most..=most));
                k.key("scales", scales, vec![0.1; steps.len()], List(FACTOR));
                k.ensure(scales.len() == steps.len(), "scales", || {
                    format!("{} scales for {} steps; expected one each", scales.len(), steps.len())
                });
            }
            Self::Step { step, scale } => {
                k.key("step", step, 1, PERIOD);
                k.key("scale", scale, 1.0, FACTOR);
            }
            Self::Poly { power } => k.key("power", power, 4.0, FACTOR),
            Self::Exp { gamma } => k.key("gamma", gamma, 1.0, FACTOR),
            Self::Sigmoid { gamma, step } => {
                k.key("gamma", gamma, 1.0, -1e6..=1e6);
                k.key("step", step, 1, STEPS);
            }
            Self::Sgdr { min, cycle, mult } => {
                k.key("min_rate", min, 1e-5, FACTOR);
                k.key("cycle", cycle, total.max(1), PERIOD);
                k.key("cycle_mult", mult, 2, 1..=1000);
            }
        }
    }
}

impl Augment {
    pub(super) fn keys(&mut self, k: &mut Keys) {
        k.key("enabled", &mut self.enabled, true, Flag);
        k.key("flip", &mut self.flip, true, Flag);
        k.key("flip_vertical", &mut self.flip_vertical, false, Flag);
        k.key("hue", &mut self.hue, 0.1, SHARE);
        k.key("saturation", &mut self.saturation, 1.5, RATIO);
        k.key("exposure", &mut self.exposure, 1.5, RATIO);
        k.key("jitter", &mut self.jitter, 0.2, 0.0..=0.5);
        k.key("resize", &mut self.resize, 1.0, RATIO);
        k.key("mosaic", &mut self.mosaic, 0.0, SHARE);
        k.key("mosaic_off", &mut self.mosaic_off, 0.1, SHARE);
        k.key("multi_scale", &mut self.multi_scale, 1.0, 1.0..=4.0);
        k.key("resize_step", &mut self.resize_step, 32, SIDE);
        k.key("max_boxes", &mut self.max_boxes, None, Auto(1..=1_000_000));
        k.key("min_visible", &mut self.min_visible, 0.0, SHARE);
        k.key("angle", &mut self.angle, 0.0, 0.0..=360.0);
        k.key("aspect", &mut self.aspect, 1.0, RATIO);
        k.key("min_crop", &mut self.min_crop, None, Auto(SIDE));
        k.key("max_crop", &mut self.max_crop, None, Auto(SIDE));
    }
}

impl Kernels {
    pub(super) fn keys(&mut self, k: &mut Keys) {
        k.key("portable", &mut self.portable, false, Flag);
        k.key("precision", &mut self.precision, None, Auto(Named));
        k.key("reduce", &mut self.reduce, None, Auto(Text));
        self.layers.keys(k, "");
    }
}

impl LayerKernels {
    pub(super) fn keys(&mut self, k: &mut Keys, prefix: &str) {
        k.key(&format!("{prefix}conv"), &mut self.conv, None, Auto(Text));
        k.key(&format!("{prefix}connected"), &mut self.connected, None, Auto(Text));
        k.key(&format!("{prefix}batchnorm"), &mut self.batchnorm, None, Auto(Text));
        k.key(&format!("{prefix}tuning"), &mut self.tuning, None, Auto(TuningRule));
        k.key(&format!("{prefix}groups"), &mut self.groups, None, Auto(1..=65_536));
    }
}

impl Net {
    pub(super) fn keys(&mut self, k: &mut Keys) {
        k.key("width", &mut self.width, 416, SIDE);
        k.key("height", &mut self.height, 416, SIDE);
        k.key("channels", &mut self.channels, 3, 1..=limits::CHANNELS);
        k.key("letterbox", &mut self.letterbox, false, Flag);
    }
}
