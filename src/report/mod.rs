//! What a user sees: tables, curves and pictures.

pub mod curves;
pub mod pictures;
mod tables;
pub mod watch;

use std::path::Path;

use anyhow::{Context, Result};
pub use tables::{scores, table};

/// A class or file name without the control characters that a terminal or an SVG file would act on.
pub fn printable(name: &str) -> String {
    name.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), "\u{fffd}")
}

pub fn create_folder(path: &Path) -> Result<()> {
    std::fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))
}

/// Writes a file that can be made again, and so does not wait for the disk.
pub fn write(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    std::fs::write(path, bytes).with_context(|| format!("cannot write {}", path.display()))
}
