//! TOML and Darknet `.cfg` files as plain structs. Knows nothing of OpenCL.

mod kernels;
mod layer;
mod network;
mod recipe;

pub use kernels::*;
pub use layer::*;
pub use network::*;
pub use recipe::*;

/// Everything that describes a training run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub data: Data,
    pub train: Train,
    pub augment: Augment,
    pub kernels: Kernels,
    pub net: Net,
    pub layers: Vec<Layer>,
}

impl Config {
    /// Reads a TOML or `.cfg` file and applies `section.key=value` overrides.
    pub fn load(_path: &std::path::Path, _overrides: &[String]) -> anyhow::Result<Self> {
        todo!()
    }

    /// Gives each head its class count, or checks the one that it states.
    pub fn set_classes(&mut self, _classes: usize) -> anyhow::Result<()> {
        todo!()
    }

    /// The layers with their shapes, at the nominal input size.
    pub fn network(&self) -> anyhow::Result<Network> {
        self.network_at(self.net.width, self.net.height)
    }

    /// The layers with their shapes, for an input of another size.
    pub fn network_at(&self, _width: usize, _height: usize) -> anyhow::Result<Network> {
        todo!()
    }
}
