//! Every key of the layers, with its default and its range.

use std::ops::RangeInclusive;

use super::{
    keys::Keys,
    rule::*,
    schema::{BELOW_ONE, FACTOR, SHARE},
    *,
};

const CHANNELS: RangeInclusive<usize> = 1..=limits::CHANNELS;
const WINDOW: RangeInclusive<usize> = 1..=1024;
const PADDING: RangeInclusive<usize> = 0..=1024;
const INDEX: RangeInclusive<isize> = -(limits::LAYERS as isize)..=limits::LAYERS as isize;
const PRIOR: RangeInclusive<f32> = 0.000_001..=0.999_999;
pub(super) const CLASSES: Auto<RangeInclusive<usize>> = Auto(1..=limits::CLASSES);

/// What a layer's defaults depend on.
pub(super) struct Surroundings<'a> {
    /// The activation that the head wants, if this layer makes a head's input.
    pub for_head: Option<Activation>,
    /// The anchors of the yolo head before this one.
    pub anchors: Option<&'a [[f32; 2]]>,
}

impl Layer {
    /// The keys that every layer has, which are written out only when they are set.
    pub(super) const COMMON_KEYS: [&str; 5] =
        ["learning_rate", "stop_backward", "frozen_until", "dont_load", "kernels."];

    pub(super) fn keys(&mut self, k: &mut Keys, around: &Surroundings) {
        if !k.required("type", &mut self.kind, Named) {
            return;
        }
        let hidden = around.for_head.is_none();
        let activation = around.for_head.unwrap_or(Activation::Leaky);
        match &mut self.kind {
            LayerKind::Conv(conv) => {
                k.key("filters", &mut conv.filters, None, Auto(CHANNELS));
                k.key("size", &mut conv.size, if hidden { 3 } else { 1 }, WINDOW);
                k.key("stride", &mut conv.stride, 1, WINDOW);
                k.key("padding", &mut conv.padding, conv.size / 2, PADDING);
                k.key("groups", &mut conv.groups, 1, CHANNELS);
                k.key("dilation", &mut conv.dilation, 1, WINDOW);
                if conv.size == 1 {
                    conv.dilation = 1;
                }
                k.ensure(
                    conv.dilation == 1 || 2 * conv.padding + 1 == conv.size,
                    "dilation",
                    || "dilation needs an odd size and a padding of size / 2".into(),
                );
                k.key("batch_norm", &mut conv.batch_norm, hidden, Flag);
                k.key("activation", &mut conv.activation, activation, Named);
            }
            LayerKind::Connected(connected) => {
                k.key("outputs", &mut connected.outputs, None, Auto(CHANNELS));
                k.key("batch_norm", &mut connected.batch_norm, false, Flag);
                k.key("activation", &mut connected.activation, activation, Named);
            }
            LayerKind::MaxPool(pool) => {
                k.key("stride", &mut pool.stride, 2, WINDOW);
                k.key("size", &mut pool.size, pool.stride, WINDOW);
                let most = 2 * (pool.size - 1);
                k.key("padding", &mut pool.padding, pool.size - 1, 0..=most);
            }
            LayerKind::AvgPool => {}
            LayerKind::Dropout { probability } => k.key("probability", probability, 0.2, BELOW_ONE),
            LayerKind::Route { layers, groups, group_id } => {
                k.required("layers", layers, List(INDEX));
                k.ensure((1..=limits::ROUTED).contains(&layers.len()), "layers", || {
                    format!("a route takes 1 to {} layers", limits::ROUTED)
                });
                k.key("groups", groups, 1, CHANNELS);
                k.key("group_id", group_id, 0, 0..=*groups - 1);
            }
            LayerKind::Shortcut { from, activation } => {
                k.required("from", from, INDEX);
                k.key("activation", activation, Activation::Linear, Named);
            }
            LayerKind::Upsample { stride, scale } => {
                k.key("stride", stride, 2, WINDOW);
                k.key("scale", scale, 1.0, -1e6..=1e6);
            }
            LayerKind::Reorg { stride } => k.key("stride", stride, 2, WINDOW),
            LayerKind::Softmax(softmax) => {
                k.key("groups", &mut softmax.groups, 1, CHANNELS);
                k.key("temperature", &mut softmax.temperature, 1.0, 0.001..=1000.0);
                k.key("label_smoothing", &mut softmax.label_smoothing, 0.0, SHARE);
            }
            LayerKind::Region(region) => region.keys(k),
            LayerKind::Yolo(yolo) => yolo.keys(k, around.anchors),
        }
        k.key("learning_rate", &mut self.learning_rate, 1.0, FACTOR);
        k.key("stop_backward", &mut self.stop_backward, false, Flag);
        k.key("frozen_until", &mut self.frozen_until, 0, 0..=limits::STEPS);
        k.key("dont_load", &mut self.dont_load, false, Flag);
        self.kernels.keys(k, "kernels.");
    }
}

impl Region {
    fn keys(&mut self, k: &mut Keys) {
        k.key("classes", &mut self.classes, None, CLASSES);
        k.required("anchors", &mut self.anchors, Anchors);
        k.key("softmax", &mut self.softmax, true, Flag);
        k.key("bias_match", &mut self.bias_match, true, Flag);
        k.key("rescore", &mut self.rescore, true, Flag);
        k.key("thresh", &mut self.thresh, 0.6, SHARE);
        k.key("object_scale", &mut self.object_scale, 5.0, FACTOR);
        k.key("noobject_scale", &mut self.noobject_scale, 1.0, FACTOR);
        k.key("class_scale", &mut self.class_scale, 1.0, FACTOR);
        k.key("coord_scale", &mut self.coord_scale, 1.0, FACTOR);
        k.key("initial_objectness", &mut self.initial_objectness, 0.01, PRIOR);
    }
}

impl Yolo {
    fn keys(&mut self, k: &mut Keys, earlier_anchors: Option<&[[f32; 2]]>) {
        k.key("classes", &mut self.classes, None, CLASSES);
        match earlier_anchors {
            Some(earlier) => k.key("anchors", &mut self.anchors, earlier.into(), Anchors),
            None => _ = k.required("anchors", &mut self.anchors, Anchors),
        }
        let count = self.anchors.len();
        let last = count.checked_sub(1).unwrap_or(limits::ANCHORS);
        k.key("mask", &mut self.mask, (0..count).collect(), List(0..=last));
        k.ensure((1..=limits::ANCHORS).contains(&self.mask.len()), "mask", || {
            format!("`mask` takes 1 to {} anchors", limits::ANCHORS)
        });
        k.key("ignore_thresh", &mut self.ignore_thresh, 0.7, FACTOR);
        k.key("truth_thresh", &mut self.truth_thresh, 1.0, FACTOR);
        k.key("iou_thresh", &mut self.iou_thresh, 1.0, FACTOR);
        k.key("iou_loss", &mut self.iou_loss, IouLoss::Ciou, Named);
        let weight = if self.iou_loss == IouLoss::Mse { 0.75 } else { 0.07 };
        k.key("iou_normalizer", &mut self.iou_normalizer, weight, FACTOR);
        k.key("obj_normalizer", &mut self.obj_normalizer, 1.0, FACTOR);
        k.key("cls_normalizer", &mut self.cls_normalizer, 1.0, FACTOR);
        k.key("max_delta", &mut self.max_delta, f32::INFINITY, 0.0..=f32::INFINITY);
        k.key("scale_x_y", &mut self.scale_x_y, 1.0, 0.01..=100.0);
        k.key("new_coords", &mut self.new_coords, false, Flag);
        k.key("objectness_smooth", &mut self.objectness_smooth, false, Flag);
        k.key("rescore", &mut self.rescore, false, Flag);
        k.key("neighbours", &mut self.neighbours, false, Flag);
        k.ensure(!self.neighbours || self.scale_x_y >= 2.0, "neighbours", || {
            "`neighbours` needs `scale_x_y = 2`, for a box to reach into the next cell".into()
        });
        k.key("label_smoothing", &mut self.label_smoothing, 0.0, SHARE);
        k.key("counters_per_class", &mut self.counters_per_class, vec![], List(0..=u32::MAX));
        self.counters_per_class.iter_mut().for_each(|count| *count = (*count).max(1));
        k.key("nms_kind", &mut self.nms_kind, NmsKind::Default, Named);
        k.key("beta_nms", &mut self.beta_nms, 0.6, FACTOR);
        k.key("initial_objectness", &mut self.initial_objectness, 0.01, PRIOR);
    }
}
