//! Writes a config as a `.cfg` that Darknet and OpenCV read.

use std::fmt::Write;

use itertools::Itertools;
use toml::Value;

use super::{names, recipe_keys, section_name};
use crate::config::{Config, LayerKind, Optimizer, Policy, keys::Key};

impl Config {
    /// The network exactly, and as much of the recipe as a `.cfg` can say. Needs the classes set.
    pub fn to_cfg(&self) -> String {
        let mut config = self.clone();
        let train = &mut config.train;
        // Darknet adds decay to the gradient, where one of AdamW's size would swamp it.
        if train.optimizer == Optimizer::AdamW {
            train.decay = train.decay.min(0.0005);
        }
        match train.policy {
            Policy::Cosine { final_share } => {
                let (min, cycle) = (final_share * train.learning_rate, train.steps.max(1));
                train.policy = Policy::Sgdr { min, cycle, mult: 2 };
            }
            // Darknet has one `power` for the warm-up and the policy.
            Policy::Poly { power } => train.warmup_power = power,
            Policy::Steps { ref steps, .. } if steps.is_empty() => train.policy = Policy::Constant,
            _ => {}
        }
        let (mut net_keys, head_keys) = recipe_keys(&mut config);
        let is_detector = !self.is_classifier();
        let is_adam = self.train.optimizer != Optimizer::Sgd;
        net_keys.retain(|key| {
            (is_adam || !names::ADAM_ONLY.contains(&key.darknet))
                && !(is_detector && names::CLASSIFIER_ONLY.iter().any(|only| only.0 == key.darknet))
        });
        let mut text = format!("[net]\n{}", lines(&net_keys));
        text += if is_adam { "adam=1\n" } else { "" };
        text += if is_detector && self.augment.mosaic > 0.0 { "mosaic=1\n" } else { "" };
        if let Some(LayerKind::Softmax(softmax)) = self.layers.last().map(|layer| &layer.kind) {
            _ = writeln!(text, "label_smooth_eps={}", softmax.label_smoothing);
        }
        for (index, layer) in self.layers.iter().enumerate() {
            let mut keys = config.layer_keys(index, None).listed;
            _ = writeln!(text, "\n[{}]", section_name(&layer.kind));
            let anchors = match &layer.kind {
                LayerKind::Conv(conv) if conv.padding == conv.size / 2 => {
                    keys.retain(|key| key.name != "padding");
                    text += "pad=1\n";
                    None
                }
                LayerKind::Region(region) => {
                    text += "coords=4\n";
                    Some(region.anchors.len())
                }
                LayerKind::Yolo(yolo) => Some(yolo.anchors.len()),
                _ => None,
            };
            keys.retain(|key| key.name != "dont_load");
            text += &lines(&keys);
            if layer.frozen_until > 1 && !layer.stop_backward {
                _ = writeln!(text, "stopbackward={}", layer.frozen_until);
            }
            if let Some(count) = anchors {
                let random = Some(self.augment.multi_scale).filter(|&factor| factor > 1.0);
                let random = random.map_or(0.0, |factor| if factor == 1.4 { 1.0 } else { factor });
                _ = writeln!(text, "num={count}\nrandom={random}");
                text += &lines(&head_keys);
            }
        }
        text
    }
}

/// A line for each key that Darknet has, if it can take the value.
fn lines(keys: &[Key]) -> String {
    let line = |key: &Key| {
        let value = spell(key.value.as_ref().filter(|_| !key.darknet.is_empty())?);
        (!["", "auto", "inf"].contains(&&*value)).then(|| format!("{}={value}\n", key.darknet))
    };
    keys.iter().filter_map(line).collect()
}

fn spell(value: &Value) -> String {
    match value {
        Value::String(word) => word.clone(),
        Value::Boolean(flag) => u8::from(*flag).to_string(),
        Value::Array(items) => items.iter().map(spell).join(","),
        number => number.to_string(),
    }
}
