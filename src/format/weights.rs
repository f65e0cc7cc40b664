//! A network's parameters on the host, in the order that files use.

use crate::config::Network;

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

impl Weights {
    /// Fresh weights for training.
    pub fn random(_network: &Network, _seed: u64) -> Self {
        todo!()
    }

    /// The same function without batch norm: only `biases` and `weights` are filled.
    pub fn folded(&self) -> Self {
        todo!()
    }
}
