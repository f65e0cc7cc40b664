//! What a user sees: tables, progress, curves and pictures.

pub mod pictures;
pub mod progress;
mod table;

pub use table::table;
