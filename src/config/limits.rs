//! The most that a config may ask for. Each is far above real use, and is checked before anything
//! of that size is allocated.

pub const CONFIG_MIB: u64 = 2;
pub const LAYERS: usize = 2_000;
/// Pixels along one side of the input.
pub const SIDE: usize = 16_384;
pub const CHANNELS: usize = 1 << 20;
pub const CLASSES: usize = 100_000;
pub const ANCHORS: usize = 256;
pub const BATCH: usize = 65_536;
pub const STEPS: u64 = 2_000_000_000;
/// Values in one image's output of one layer.
pub const TENSOR: u64 = 1 << 29;
/// Weights in the whole network.
pub const WEIGHTS: u64 = 1 << 30;
/// Layers that one route joins.
pub const ROUTED: usize = 64;
