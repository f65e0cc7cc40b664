//! A `[[layers]]` entry, and the keys that every type of layer has.

use super::{Activation, Config, Document, LayerKernels, LayerKind, keys::Keys, limits, rule::*};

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
    /// Its keys other than `type`. The arguments are those of [`LayerKind::keys`].
    pub(super) fn keys(
        &mut self,
        k: &mut Keys,
        for_head: Option<Activation>,
        anchors: Option<&[[f32; 2]]>,
    ) {
        self.kind.keys(k, for_head, anchors);
        k.omits_defaults = true;
        k.key("learning_rate", &mut self.learning_rate, 1.0, FACTOR).cfg("learning_rate");
        k.key("stop_backward", &mut self.stop_backward, false, flag()).cfg("stopbackward");
        k.key("frozen_until", &mut self.frozen_until, 0, 0..=limits::STEPS);
        k.key("dont_load", &mut self.dont_load, false, flag()).cfg("dontload");
        k.prefix = "kernels.";
        self.kernels.keys(k);
    }
}

impl Config {
    pub(super) fn layer_keys<'a>(
        &mut self,
        index: usize,
        source: Option<&'a Document>,
    ) -> Keys<'a> {
        let for_head = self.head_fed_by(index).map(|head| match &self.layers[head].kind {
            LayerKind::Yolo(yolo) if yolo.new_coords => Activation::Logistic,
            _ => Activation::Linear,
        });
        let (before, rest) = self.layers.split_at_mut(index);
        let anchors = before.iter().rev().find_map(|layer| match &layer.kind {
            LayerKind::Yolo(yolo) => Some(yolo.anchors.as_slice()),
            _ => None,
        });
        let (layer, mut k) = (&mut rest[0], Keys::new(source, format!("layers.{index}")));
        k.required("type", &mut layer.kind, named());
        if k.is_sound() {
            layer.keys(&mut k, for_head, anchors);
        }
        k
    }
}
