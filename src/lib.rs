//! A minimal Darknet-style neural-network trainer on OpenCL.
//!
//! A module uses only those below it: `cli`; `train`; `eval`, `report`, `tune`;
//! `verify`, `net`, `feed`; `ops`, `format`;
//! `opencl`, `data`; `config`.

pub mod cli;
pub mod config;
pub mod data;
pub mod eval;
pub mod feed;
pub mod format;
pub mod net;
pub mod opencl;
pub mod ops;
pub mod report;
pub mod train;
pub mod tune;
pub mod verify;
