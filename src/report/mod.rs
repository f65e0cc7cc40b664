//! What a user sees: tables, progress, curves and pictures.

pub mod curves;
pub mod pictures;
pub mod progress;
mod table;
pub mod watch;

pub use table::table;
