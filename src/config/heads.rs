//! The heads' fields, their keys with their defaults, and their `.cfg` spellings.

use std::ops::RangeInclusive;

use strum::{EnumIter, IntoStaticStr};

use super::darknet::{Key, Type::*};
use super::schema::{FACTOR, SHARE};
use super::{keys::Keys, limits, rule::*};

const PRIOR: RangeInclusive<f32> = 0.000_001..=0.999_999;
pub(super) const CLASSES: Auto<RangeInclusive<usize>> = Auto(1..=limits::CLASSES);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Softmax {
    pub groups: usize,
    pub temperature: f32,
    pub label_smoothing: f32,
}

/// The YOLOv2 head.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Region {
    pub classes: Option<usize>,
    /// Width and height in grid cells.
    pub anchors: Vec<[f32; 2]>,
    pub softmax: bool,
    pub bias_match: bool,
    pub rescore: bool,
    pub thresh: f32,
    pub object_scale: f32,
    pub noobject_scale: f32,
    pub class_scale: f32,
    pub coord_scale: f32,
    /// The objectness that fresh weights predict.
    pub initial_objectness: f32,
}

/// The head of YOLOv3 and later.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Yolo {
    pub classes: Option<usize>,
    /// Width and height in input pixels, for all heads.
    pub anchors: Vec<[f32; 2]>,
    /// The anchors that this head predicts.
    pub mask: Vec<usize>,
    pub ignore_thresh: f32,
    pub truth_thresh: f32,
    pub iou_thresh: f32,
    pub iou_loss: IouLoss,
    pub iou_normalizer: f32,
    pub obj_normalizer: f32,
    pub cls_normalizer: f32,
    pub max_delta: f32,
    pub scale_x_y: f32,
    pub new_coords: bool,
    pub objectness_smooth: bool,
    /// A positive learns its best IoU as objectness, in place of 1.
    pub rescore: bool,
    /// The two cells nearest to a box's centre answer for it as well as its own.
    pub neighbours: bool,
    pub label_smoothing: f32,
    /// Empty, or one box count per class.
    pub counters_per_class: Vec<u32>,
    pub nms_kind: NmsKind,
    pub beta_nms: f32,
    /// The objectness that fresh weights predict.
    pub initial_objectness: f32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum IouLoss {
    #[default]
    Mse,
    Iou,
    Giou,
    Diou,
    Ciou,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum NmsKind {
    #[default]
    Default,
    #[strum(serialize = "greedynms")]
    Greedy,
    #[strum(serialize = "diounms")]
    Diou,
}

impl Softmax {
    pub(super) fn keys(&mut self, k: &mut Keys) {
        k.key("groups", &mut self.groups, 1, 1..=limits::CHANNELS);
        k.key("temperature", &mut self.temperature, 1.0, 0.001..=1000.0);
        k.key("label_smoothing", &mut self.label_smoothing, 0.0, SHARE);
    }
}

impl Region {
    pub(super) const DARKNET: &[Key] = &[
        ("classes", "classes", Int, "20"),
        ("num", "", Int, ""),
        ("anchors", "anchors", Floats, ""),
        ("softmax", "softmax", Int, "0"),
        ("bias_match", "bias_match", Int, "0"),
        ("rescore", "rescore", Int, "0"),
        ("thresh", "thresh", Float, ".5"),
        ("object_scale", "object_scale", Float, "1"),
        ("noobject_scale", "noobject_scale", Float, ""),
        ("class_scale", "class_scale", Float, ""),
        ("coord_scale", "coord_scale", Float, ""),
    ];

    pub(super) fn keys(&mut self, k: &mut Keys) {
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
    pub(super) const DARKNET: &[Key] = &[
        ("classes", "classes", Int, "20"),
        ("num", "", Int, ""),
        ("anchors", "anchors", Floats, ""),
        ("mask", "mask", Ints, ""),
        ("ignore_thresh", "ignore_thresh", Float, ".5"),
        ("truth_thresh", "truth_thresh", Float, ""),
        ("iou_thresh", "iou_thresh", Float, ""),
        ("iou_loss", "iou_loss", Word, "mse"),
        ("iou_normalizer", "iou_normalizer", Float, ".75"),
        ("obj_normalizer", "obj_normalizer", Float, ""),
        ("cls_normalizer", "cls_normalizer", Float, ""),
        ("max_delta", "max_delta", Float, ""),
        ("scale_x_y", "scale_x_y", Float, ""),
        ("new_coords", "new_coords", Int, ""),
        ("objectness_smooth", "objectness_smooth", Int, ""),
        ("label_smooth_eps", "label_smoothing", Float, ""),
        ("counters_per_class", "counters_per_class", Ints, ""),
        ("nms_kind", "nms_kind", Word, ""),
        ("beta_nms", "beta_nms", Float, ""),
    ];

    pub(super) fn keys(&mut self, k: &mut Keys, earlier_anchors: Option<&[[f32; 2]]>) {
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
