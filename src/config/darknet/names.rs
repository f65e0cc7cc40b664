//! Darknet's `.cfg` keys: what each is called here, and its default where ours differs.
//! Those of single types of layer are in the table of layer types.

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
