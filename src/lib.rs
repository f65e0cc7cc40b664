//! A minimal Darknet-style neural-network trainer on OpenCL.
//!
//! `docs/architecture.md` lists the modules. Each uses only those after it there.

mod cache;
pub mod cli;
pub mod config;
pub mod data;
pub mod eval;
pub mod feed;
pub mod format;
pub mod net;
pub mod opencl;
pub mod ops;
mod progress;
pub mod report;
mod threads;
pub mod train;
pub mod tune;
pub mod verify;
