//! Model files: Darknet `.weights`, safetensors checkpoints and ONNX.

mod weights;

pub use weights::*;
