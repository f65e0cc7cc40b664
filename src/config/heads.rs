//! The heads' fields and keys.

use std::ops::RangeInclusive;

use strum::{EnumIter, IntoStaticStr};

use super::{keys::*, limits, rule::*};

const PRIOR: RangeInclusive<f32> = 0.000_001..=0.999_999;
pub(super) const CLASSES: RangeInclusive<usize> = 1..=limits::CLASSES;

/// Indices into `anchors`. If those are missing, that is the error to report.
fn indices(anchors: &[[f32; 2]]) -> Rule<Vec<usize>> {
    list(0..=anchors.len().checked_sub(1).unwrap_or(limits::ANCHORS))
}

keys! {
    struct Softmax(k) {
        groups: usize = key(1, 1..=limits::CHANNELS).cfg("groups");
        temperature: f32 = key(1.0, 0.001..=1000.0).cfg("temperature");
        label_smoothing: f32 = key(0.0, SHARE);
    }
}

keys! {
    /// The YOLOv2 head.
    struct Region(k) {
        classes: Option<usize> = key(None, auto(CLASSES)).cfg("classes=20");
        /// Width and height in grid cells.
        anchors: Vec<[f32; 2]> = required(sizes()).cfg("anchors");
        softmax: bool = key(true, flag()).cfg("softmax=0");
        bias_match: bool = key(true, flag()).cfg("bias_match=0");
        rescore: bool = key(true, flag()).cfg("rescore=0");
        thresh: f32 = key(0.6, SHARE).cfg("thresh=.5");
        object_scale: f32 = key(5.0, FACTOR).cfg("object_scale=1");
        noobject_scale: f32 = key(1.0, FACTOR).cfg("noobject_scale");
        class_scale: f32 = key(1.0, FACTOR).cfg("class_scale");
        coord_scale: f32 = key(1.0, FACTOR).cfg("coord_scale");
        /// The objectness that fresh weights predict.
        initial_objectness: f32 = key(0.01, PRIOR);
    }
}

keys! {
    /// The head of YOLOv3 and later.
    struct Yolo(k, earlier_anchors: Option<&[[f32; 2]]>) {
        classes: Option<usize> = key(None, auto(CLASSES)).cfg("classes=20");
        /// Width and height in input pixels, for all heads.
        anchors: Vec<[f32; 2]> = inherited(earlier_anchors.map(Vec::from), sizes()).cfg("anchors");
        /// The anchors that this head predicts.
        mask: Vec<usize> = key((0..anchors.len()).collect(), indices(anchors)).cfg("mask");
        ignore_thresh: f32 = key(0.7, FACTOR).cfg("ignore_thresh=.5");
        truth_thresh: f32 = key(1.0, FACTOR).cfg("truth_thresh");
        iou_thresh: f32 = key(1.0, FACTOR).cfg("iou_thresh");
        iou_loss: IouLoss = key(IouLoss::Ciou, named()).cfg("iou_loss=mse");
        iou_normalizer: f32 = key(if *iou_loss == IouLoss::Mse { 0.75 } else { 0.07 }, FACTOR)
            .cfg("iou_normalizer=.75");
        obj_normalizer: f32 = key(1.0, FACTOR).cfg("obj_normalizer");
        cls_normalizer: f32 = key(1.0, FACTOR).cfg("cls_normalizer");
        max_delta: f32 = key(f32::INFINITY, 0.0..=f32::INFINITY).cfg("max_delta");
        scale_x_y: f32 = key(1.0, 0.01..=100.0).cfg("scale_x_y");
        new_coords: bool = key(false, flag()).cfg("new_coords");
        objectness_smooth: bool = key(false, flag()).cfg("objectness_smooth");
        /// A positive learns its best IoU as objectness, in place of 1.
        rescore: bool = key(false, flag());
        /// The two cells nearest to a box's centre answer for it as well as its own.
        neighbours: bool = key(false, flag());
        label_smoothing: f32 = key(0.0, SHARE).cfg("label_smooth_eps");
        /// Empty, or one box count per class.
        counters_per_class: Vec<u32> = key(vec![], list(0..=u32::MAX)).cfg("counters_per_class");
        nms_kind: NmsKind = key(NmsKind::Default, named()).cfg("nms_kind");
        beta_nms: f32 = key(0.6, FACTOR).cfg("beta_nms");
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
