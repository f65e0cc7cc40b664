//! What a user sees: tables, curves and pictures.

pub mod curves;
pub mod pictures;
mod scores;
mod table;
pub mod watch;

pub use scores::scores;
pub use table::table;

/// A class or file name without the control characters that a terminal or an SVG file would act on.
pub fn printable(name: &str) -> String {
    name.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), "\u{fffd}")
}
