//! Darknet's names that are not simply the `.cfg` spelling of one of our keys.

use crate::config::keys::Key;
use crate::config::rule::Type::{self, *};

/// Darknet's short names for sections, with our type of layer.
pub const SHORT_NAMES: [(&str, &str); 4] =
    [("conn", "connected"), ("max", "maxpool"), ("avg", "avgpool"), ("soft", "softmax")];

/// The keys that are translated by hand, by our name for the section.
pub fn by_hand(section: &str) -> impl Iterator<Item = Key> {
    let keys: &[(&str, Type)] = match section {
        "net" => &[("adam", Int), ("mosaic", Int), ("label_smooth_eps", Float), ("random", Float)],
        "conv" => &[("pad", Int)],
        "region" | "yolo" => &[("num", Int)],
        _ => &[],
    };
    keys.iter().map(|&(darknet, kind)| Key { darknet, kind, ..Key::default() })
}

/// The `[net]` keys that Darknet reads for classifiers only, with the value that does nothing.
pub const CLASSIFIER_ONLY: [(&str, f64); 5] = [
    ("angle", 0.0),
    ("aspect", 1.0),
    ("min_crop", 0.0),
    ("max_crop", 0.0),
    ("label_smooth_eps", 0.0),
];

pub const ADAM_ONLY: [&str; 3] = ["B1", "B2", "eps"];

/// The keys of the recipe that are written in every detection head, and read from the last.
pub const LAST_HEAD: [&str; 4] = ["jitter", "resize", "max", "random"];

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
