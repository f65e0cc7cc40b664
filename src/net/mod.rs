//! Turns a network into launch lists: where tensors lie, what is fused, and in which order.

mod backward;
mod deltas;
mod export;
mod forward;
mod layers;
mod layout;
mod learner;
mod parameters;
mod wiring;

pub use export::write_onnx;
pub use forward::Inference;
pub use layout::Layout;
pub use learner::{Learner, RING_LEN, Setup};
pub use parameters::{Arena, Folded, Parameters};
