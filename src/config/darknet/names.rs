//! Darknet's `.cfg` keys: what each is called here, and its default where ours differs.

use Type::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Type {
    Int,
    Float,
    Word,
    Ints,
    Floats,
}

/// Darknet's name, our name, the type, and Darknet's default (empty if ours is the same).
/// A key with no name here is translated by hand.
pub type Key = (&'static str, &'static str, Type, &'static str);

pub const NET: &[Key] = &[
    ("width", "net.width", Int, ""),
    ("height", "net.height", Int, ""),
    ("channels", "net.channels", Int, ""),
    ("letter_box", "net.letterbox", Int, ""),
    ("batch", "train.batch", Int, "1"),
    ("subdivisions", "train.subdivisions", Int, "1"),
    ("max_batches", "train.steps", Int, "0"),
    ("learning_rate", "train.learning_rate", Float, ""),
    ("momentum", "train.momentum", Float, ""),
    ("decay", "train.decay", Float, ".0001"),
    ("burn_in", "train.warmup", Int, "0"),
    ("power", "train.warmup_power", Float, "4"),
    ("policy", "train.policy", Word, "constant"),
    ("steps", "train.milestones", Ints, ""),
    ("scales", "train.scales", Floats, ""),
    ("step", "train.step", Int, ""),
    ("scale", "train.scale", Float, ""),
    ("gamma", "train.gamma", Float, ""),
    ("learning_rate_min", "train.min_rate", Float, ""),
    ("sgdr_cycle", "train.cycle", Int, ""),
    ("sgdr_mult", "train.cycle_mult", Int, ""),
    ("ema_alpha", "train.ema", Float, ""),
    ("adam", "", Int, ""),
    ("B1", "train.beta1", Float, ""),
    ("B2", "train.beta2", Float, ""),
    ("eps", "train.epsilon", Float, ".000001"),
    ("label_smooth_eps", "", Float, ""),
    ("flip", "augment.flip", Int, ""),
    ("hue", "augment.hue", Float, "0"),
    ("saturation", "augment.saturation", Float, "1"),
    ("exposure", "augment.exposure", Float, "1"),
    ("mosaic", "", Int, ""),
    ("resize_step", "augment.resize_step", Int, ""),
    ("angle", "augment.angle", Float, ""),
    ("aspect", "augment.aspect", Float, ""),
    ("min_crop", "augment.min_crop", Int, ""),
    ("max_crop", "augment.max_crop", Int, ""),
];

/// The `[net]` keys that Darknet reads for classifiers only, with the value that does nothing.
pub const CLASSIFIER_ONLY: [(&str, f64); 5] = [
    ("angle", 0.0),
    ("aspect", 1.0),
    ("min_crop", 0.0),
    ("max_crop", 0.0),
    ("label_smooth_eps", 0.0),
];

pub const ADAM_ONLY: [&str; 3] = ["B1", "B2", "eps"];

pub const ANY_LAYER: &[Key] = &[
    ("learning_rate", "learning_rate", Float, ""),
    ("stopbackward", "stop_backward", Int, ""),
    ("dontload", "dont_load", Int, ""),
];

/// Written in every detection head, and read from the last.
pub const LAST_HEAD: &[Key] = &[
    ("jitter", "augment.jitter", Float, ""),
    ("resize", "augment.resize", Float, ""),
    ("max", "augment.max_boxes", Int, ""),
    ("random", "", Float, ""),
];

/// Our layer type, Darknet's names for the section, and its keys.
pub type LayerType = (&'static str, &'static [&'static str], &'static [Key]);

pub const LAYERS: &[LayerType] = &[
    ("conv", &["convolutional", "conv"], CONV),
    ("connected", &["connected", "conn"], CONNECTED),
    ("maxpool", &["maxpool", "max"], MAXPOOL),
    ("avgpool", &["avgpool", "avg"], &[]),
    ("dropout", &["dropout"], &[("probability", "probability", Float, "")]),
    ("route", &["route"], ROUTE),
    (
        "shortcut",
        &["shortcut"],
        &[("from", "from", Int, ""), ("activation", "activation", Word, "")],
    ),
    ("upsample", &["upsample"], &[("stride", "stride", Int, ""), ("scale", "scale", Float, "")]),
    ("reorg", &["reorg"], &[("stride", "stride", Int, "1")]),
    ("softmax", &["softmax", "soft"], SOFTMAX),
    ("region", &["region"], REGION),
    ("yolo", &["yolo"], YOLO),
];

const CONV: &[Key] = &[
    ("batch_normalize", "batch_norm", Int, "0"),
    ("filters", "filters", Int, "1"),
    ("size", "size", Int, "1"),
    ("stride", "stride", Int, ""),
    ("pad", "", Int, ""),
    ("padding", "padding", Int, "0"),
    ("groups", "groups", Int, ""),
    ("dilation", "dilation", Int, ""),
    ("activation", "activation", Word, "logistic"),
];

const CONNECTED: &[Key] = &[
    ("batch_normalize", "batch_norm", Int, ""),
    ("output", "outputs", Int, "1"),
    ("activation", "activation", Word, "logistic"),
];

const MAXPOOL: &[Key] =
    &[("size", "size", Int, ""), ("stride", "stride", Int, "1"), ("padding", "padding", Int, "")];

const ROUTE: &[Key] = &[
    ("layers", "layers", Ints, ""),
    ("groups", "groups", Int, ""),
    ("group_id", "group_id", Int, ""),
];

const SOFTMAX: &[Key] = &[("groups", "groups", Int, ""), ("temperature", "temperature", Float, "")];

const REGION: &[Key] = &[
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

const YOLO: &[Key] = &[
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

/// Keys that change no result in Darknet, by our name for the section.
pub const NO_EFFECT: &[(&str, &str)] = &[
    ("net", "max_chart_loss"),
    ("net", "show_receptive_field"),
    ("net", "workspace_size_limit_MB"),
    ("region", "absolute"),
    ("yolo", "absolute"),
];

/// Darknet features that are missing here. Each is accepted only with the value that turns it off.
pub const UNSUPPORTED: &[(&str, &[&str], &str)] = &[
    ("net", &["mixup", "cutmix", "mosaic_bound", "blur", "gaussian_noise", "attention"], "0"),
    ("net", &["adversarial_lr", "contrastive", "unsupervised", "track", "dynamic_minibatch"], "0"),
    ("net", &["weights_reject_freq", "equidistant_point", "num_sigmas_reject_badlabels"], "0"),
    ("net", &["badlabels_rejection_percentage", "optimized_memory", "use_cuda_graph"], "0"),
    ("net", &["time_steps", "loss_scale"], "1"),
    ("conv", &["binary", "xnor", "bin_output", "antialiasing", "assisted_excitation"], "0"),
    ("conv", &["flipped", "sway", "rotate", "stretch", "stretch_sway", "coordconv", "cbn"], "0"),
    ("maxpool", &["maxpool_depth", "antialiasing"], "0"),
    ("dropout", &["dropblock"], "0"),
    ("shortcut", &["weights_type", "weights_normalization"], "none"),
    ("softmax", &["spatial", "noloss"], "0"),
    ("region", &["coords"], "4"),
    ("region", &["log", "sqrt", "focal_loss", "classfix"], "0"),
    ("yolo", &["focal_loss"], "0"),
    ("yolo", &["iou_thresh_kind"], "iou"),
];
