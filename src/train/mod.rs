//! The training loop, its schedule, checkpoints and the gradient exchange.
