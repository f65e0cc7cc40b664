//! The `[[layers]]` entries.

use strum::{EnumIter, IntoStaticStr};

use super::{Activation, LayerKernels};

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

#[derive(Clone, Debug, Default, PartialEq, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum LayerKind {
    Conv(Conv),
    Connected(Connected),
    MaxPool(MaxPool),
    /// The mean of each channel over the whole image.
    #[default]
    AvgPool,
    Dropout {
        probability: f32,
    },
    /// Concatenates the `group_id`-th of `groups` equal slices of each source.
    Route {
        layers: Vec<isize>,
        groups: usize,
        group_id: usize,
    },
    Shortcut {
        from: isize,
        activation: Activation,
    },
    Upsample {
        stride: usize,
        scale: f32,
    },
    Reorg {
        stride: usize,
    },
    Softmax(Softmax),
    Region(Region),
    Yolo(Yolo),
}

impl LayerKind {
    /// The layer's `type`.
    pub fn name(&self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conv {
    /// `None` before a head, which determines it.
    pub filters: Option<usize>,
    pub size: usize,
    pub stride: usize,
    /// Zeros on each side, counted in taps: `padding * dilation` pixels.
    pub padding: usize,
    pub groups: usize,
    pub dilation: usize,
    pub batch_norm: bool,
    pub activation: Activation,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Connected {
    /// `None` before a head, which determines it.
    pub outputs: Option<usize>,
    pub batch_norm: bool,
    pub activation: Activation,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MaxPool {
    pub size: usize,
    pub stride: usize,
    /// The total over both sides.
    pub padding: usize,
}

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
