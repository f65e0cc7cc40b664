//! The `[kernels]` section: which variant runs each operation.

use strum::{EnumIter, IntoStaticStr};

use super::{keys::*, rule::*};

/// How activations are stored. Sums, statistics and master weights are always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Precision {
    F32,
    Bf16,
}

impl Precision {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The size of one stored value.
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 => 2,
        }
    }
}

/// The `[kernels]` section. `None` is `"auto"`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Kernels {
    /// Plain OpenCL C in f32 only.
    pub portable: bool,
    pub precision: Option<Precision>,
    pub reduce: Option<String>,
    /// The keys that a layer can override.
    pub layers: LayerKernels,
}

keys! {
    /// The kernel choices that can differ from layer to layer. `None` is `"auto"`.
    struct LayerKernels(k) {
        conv: Option<String> = key(None, auto(word()));
        connected: Option<String> = key(None, auto(word()));
        batchnorm: Option<String> = key(None, auto(word()));
        tuning: Option<Tuning> = key(None, auto(work_items()));
        /// Work-groups that share a channel in `fast_mean` and `fast_variance`.
        groups: Option<usize> = key(None, auto(1..=65_536));
    }
}

/// Work-items per channel in `fast_mean` and `fast_variance`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tuning {
    Items(usize),
    /// `"filters/4"`
    QuarterOfFilters,
}

impl Kernels {
    pub(super) fn keys(&mut self, k: &mut Keys) {
        k.key("portable", &mut self.portable, false, flag());
        k.key("precision", &mut self.precision, None, auto(named()));
        k.key("reduce", &mut self.reduce, None, auto(word()));
        self.layers.keys(k);
    }
}
