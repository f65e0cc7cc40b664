//! The heads' fields, their keys with their defaults, and their `.cfg` spellings.

use std::ops::RangeInclusive;

use strum::{EnumIter, IntoStaticStr};

use super::darknet::{Key, Type::*};
use super::{keys::*, limits, rule::*};

const PRIOR: RangeInclusive<f32> = 0.000_001..=0.999_999;
pub(super) const CLASSES: Auto<RangeInclusive<usize>> = Auto(1..=limits::CLASSES);

/// Indices into `anchors`. If those are missing, that is the error to report.
fn indices(anchors: &[[f32; 2]]) -> List<RangeInclusive<usize>> {
    List(0..=anchors.len().checked_sub(1).unwrap_or(limits::ANCHORS))
}

keys! {
    struct Softmax(k) {
        groups: usize = key(1, 1..=limits::CHANNELS);
        temperature: f32 = key(1.0, 0.001..=1000.0);
        label_smoothing: f32 = key(0.0, SHARE);
    }
}

keys! {
    /// The YOLOv2 head.
    struct Region(k) {
        classes: Option<usize> = key(None, CLASSES);
        /// Width and height in grid cells.
        anchors: Vec<[f32; 2]> = required(Anchors);
        softmax: bool = key(true, Flag);
        bias_match: bool = key(true, Flag);
        rescore: bool = key(true, Flag);
        thresh: f32 = key(0.6, SHARE);
        object_scale: f32 = key(5.0, FACTOR);
        noobject_scale: f32 = key(1.0, FACTOR);
        class_scale: f32 = key(1.0, FACTOR);
        coord_scale: f32 = key(1.0, FACTOR);
        /// The objectness that fresh weights predict.
        initial_objectness: f32 = key(0.01, PRIOR);
    }
}

keys! {
    /// The head of YOLOv3 and later.
    struct Yolo(k, earlier_anchors: Option<&[[f32; 2]]>) {
        classes: Option<usize> = key(None, CLASSES);
        /// Width and height in input pixels, for all heads.
        anchors: Vec<[f32; 2]> = inherited(earlier_anchors.map(Vec::from), Anchors);
        /// The anchors that this head predicts.
        mask: Vec<usize> = key((0..anchors.len()).collect(), indices(anchors));
        ignore_thresh: f32 = key(0.7, FACTOR);
        truth_thresh: f32 = key(1.0, FACTOR);
        iou_thresh: f32 = key(1.0, FACTOR);
        iou_loss: IouLoss = key(IouLoss::Ciou, Named);
        iou_normalizer: f32 = key(if *iou_loss == IouLoss::Mse { 0.75 } else { 0.07 }, FACTOR);
        obj_normalizer: f32 = key(1.0, FACTOR);
        cls_normalizer: f32 = key(1.0, FACTOR);
        max_delta: f32 = key(f32::INFINITY, 0.0..=f32::INFINITY);
        scale_x_y: f32 = key(1.0, 0.01..=100.0);
        new_coords: bool = key(false, Flag);
        objectness_smooth: bool = key(false, Flag);
        /// A positive learns its best IoU as objectness, in place of 1.
        rescore: bool = key(false, Flag);
        /// The two cells nearest to a box's centre answer for it as well as its own.
        neighbours: bool = key(false, Flag);
        label_smoothing: f32 = key(0.0, SHARE);
        /// Empty, or one box count per class.
        counters_per_class: Vec<u32> = key(vec![], List(0..=u32::MAX));
        nms_kind: NmsKind = key(NmsKind::Default, Named);
        beta_nms: f32 = key(0.6, FACTOR);
        /// The objectness that fresh weights predict.
        initial_objectness: f32 = key(0.01, PRIOR);
    } then {
        k.ensure((1..=limits::ANCHORS).contains(&mask.len()), "mask", || {
            format!("`mask` takes 1 to {} anchors", limits::ANCHORS)
        });
        k.ensure(!*neighbours || *scale_x_y >= 2.0, "neighbours", || {
            "`neighbours` needs `scale_x_y = 2`, for a box to reach into the next cell".into()
        });
        counters_per_class.iter_mut().for_each(|count| *count = (*count).max(1));
    }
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
}
