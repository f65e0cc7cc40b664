//! One file per operation: its variants and their launches.
//!
//! An operation adds launches to a [`Plan`], which is plain data. A [`Replay`] binds a plan to
//! memory once and then enqueues it at every step. Backward passes carry δ, the negative gradient
//! summed over images, as Darknet does.

pub mod activation;
mod addresses;
mod aside;
pub mod batchnorm;
mod binding;
pub mod channels;
mod clock;
pub mod conv;
pub mod dropout;
pub mod head;
mod memory;
mod names;
mod plan;
pub mod pool;
pub mod reduce;
mod replay;
pub mod resample;
pub mod sample;
pub mod shortcut;
pub mod stem;
mod sum_parts;
mod target;
mod tensor;
pub mod update;
mod variant;
pub mod walk;

pub use addresses::Guard;
pub use clock::Clock;
pub use memory::{Memory, Pool};
pub use names::check_names;
pub use plan::{Arg, Launch, Phase, Plan, Step};
pub use replay::Replay;
pub use sum_parts::sum_parts;
pub use target::Target;
pub use tensor::{Batch, BufferId, Partials, Slice, Tensor, Truth, Truths, padded, padded_input};
pub use variant::{Choice, Chosen, Tiling, Variant};

use crate::config::Activation;
use crate::opencl::Source;

impl Source {
    /// Selects what `ACTIVATE` and `SLOPE` compute.
    #[must_use]
    pub fn activation(self, activation: Activation) -> Self {
        self.define("ACTIVATION", activation.prefix())
    }
}
