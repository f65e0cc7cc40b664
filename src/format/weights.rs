//! A network's parameters on the host, in the order that files use.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use crate::config::{Filters, LayerKind, Network};

/// Added to the variance, inside the root, wherever batch norm is applied.
pub const BATCH_NORM_EPSILON: f32 = 1e-5;

/// One value for each parameter of a network: its weights, or optimiser state of the same shape.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Weights {
    /// One entry per layer; a layer without parameters has empty arrays.
    pub layers: Vec<LayerWeights>,
}

/// The batch-norm arrays are empty in a layer without batch norm.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LayerWeights {
    pub biases: Vec<f32>,
    pub scales: Vec<f32>,
    pub rolling_mean: Vec<f32>,
    pub rolling_variance: Vec<f32>,
    /// `[filters][channels / groups][height][width]`
    pub weights: Vec<f32>,
}

/// Weights of which some came from a file.
#[derive(Clone, Debug, PartialEq)]
pub struct Loaded {
    pub weights: Weights,
    /// The number of images that the file was trained on.
    pub seen: u64,
    /// Per layer: whether its weights are the file's.
    pub loaded: Vec<bool>,
}

impl LayerWeights {
    /// The arrays' names, in the order of [`Self::arrays`].
    pub const NAMES: [&str; 5] =
        ["biases", "scales", "rolling_mean", "rolling_variance", "weights"];

    pub fn arrays(&self) -> [&Vec<f32>; 5] {
        [&self.biases, &self.scales, &self.rolling_mean, &self.rolling_variance, &self.weights]
    }

    pub fn arrays_mut(&mut self) -> [&mut Vec<f32>; 5] {
        let Self { biases, scales, rolling_mean, rolling_variance, weights } = self;
        [biases, scales, rolling_mean, rolling_variance, weights]
    }

    /// The length of each array for a layer with these filters.
    pub fn lengths(filters: Option<Filters>) -> [usize; 5] {
        filters.map_or([0; 5], |shape| {
            let norm = if shape.batch_norm { shape.filters } else { 0 };
            [shape.filters, norm, norm, norm, shape.filters * shape.fan_in()]
        })
    }

    pub fn is_finite(&self) -> bool {
        let is_finite = |array: &Vec<f32>| array.iter().fold(true, |all, x| all & x.is_finite());
        self.arrays().into_iter().all(is_finite)
    }

    fn folded(&self) -> Self {
        let (mut biases, mut weights) = (self.biases.clone(), self.weights.clone());
        for (filter, scale) in self.scales.iter().enumerate() {
            let factor = scale / (self.rolling_variance[filter] + BATCH_NORM_EPSILON).sqrt();
            let fan_in = weights.len() / biases.len();
            biases[filter] -= factor * self.rolling_mean[filter];
            weights[filter * fan_in..][..fan_in].iter_mut().for_each(|weight| *weight *= factor);
        }
        Self { biases, weights, ..Self::default() }
    }
}

impl Weights {
    pub fn zeros(network: &Network) -> Self {
        let layers = network.nodes.iter().map(|node| {
            let [biases, scales, rolling_mean, rolling_variance, weights] =
                LayerWeights::lengths(node.filters()).map(|length| vec![0.0; length]);
            LayerWeights { biases, scales, rolling_mean, rolling_variance, weights }
        });
        Self { layers: layers.collect() }
    }

    /// Fresh weights for training, drawn as Darknet draws them. Each layer has its own stream.
    pub fn random(network: &Network, seed: u64) -> Self {
        let mut fresh = Self::zeros(network);
        fresh.layers.par_iter_mut().enumerate().for_each(|(index, layer)| {
            let Some(filters) = network.nodes[index].filters() else { return };
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            random.set_stream(index as u64);
            let mut draws = vec![0i32; layer.weights.len()];
            random.fill(&mut draws[..]);
            let scale = (2.0 / filters.fan_in() as f32).sqrt() / -(i32::MIN as f32);
            layer.weights = draws.into_iter().map(|draw| draw as f32 * scale).collect();
            layer.scales.fill(1.0);
            let objectness = match network.nodes.get(index + 1).map(|next| &next.layer.kind) {
                Some(LayerKind::Region(region)) => region.initial_objectness,
                Some(LayerKind::Yolo(yolo)) => yolo.initial_objectness,
                _ => return,
            };
            let logit = (objectness / (1.0 - objectness)).ln();
            layer.biases.chunks_mut(5 + network.classes).for_each(|anchor| anchor[4] = logit);
        });
        fresh
    }

    /// Every layer's arrays, one after another.
    pub(super) fn arrays_mut(&mut self) -> impl Iterator<Item = &mut Vec<f32>> {
        self.layers.iter_mut().flat_map(LayerWeights::arrays_mut)
    }

    /// The same function without batch norm: only `biases` and `weights` are filled.
    pub fn folded(&self) -> Self {
        Self { layers: self.layers.iter().map(LayerWeights::folded).collect() }
    }
}
