//! A `[[layers]]` entry, and the keys that every type of layer has.

use super::{LayerKernels, LayerKind, Surroundings, keys::Keys, limits, rule::*};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layer {
    pub kind: LayerKind,
    /// Multiplies the learning rate.
    pub learning_rate: f32,
    /// Freezes this layer and every layer before it.
    pub stop_backward: bool,
    /// Freezes them only until this step.
    pub frozen_until: u64,
    /// A `.weights` file holds nothing for this layer.
    pub dont_load: bool,
    pub kernels: LayerKernels,
}

impl Layer {
    /// The keys that every layer has, which are written out only when they are set.
    pub(super) const COMMON_KEYS: [&str; 5] =
        ["learning_rate", "stop_backward", "frozen_until", "dont_load", "kernels."];

    pub(super) fn keys(&mut self, k: &mut Keys, around: &Surroundings) {
        if !k.required("type", &mut self.kind, Named) {
            return;
        }
        self.kind.keys(k, around);
        k.key("learning_rate", &mut self.learning_rate, 1.0, FACTOR);
        k.key("stop_backward", &mut self.stop_backward, false, Flag);
        k.key("frozen_until", &mut self.frozen_until, 0, 0..=limits::STEPS);
        k.key("dont_load", &mut self.dont_load, false, Flag);
        self.kernels.keys(k, "kernels.");
    }
}
