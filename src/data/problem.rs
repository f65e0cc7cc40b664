//! What a check finds.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// Stops training.
    Error,
    Warning,
}

/// A fault that is put right in memory, never in the files. It is displayed after a count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum Repair {
    #[strum(to_string = "with no area dropped")]
    NoArea,
    #[strum(to_string = "clipped to the image")]
    Overhang,
    #[strum(to_string = "dropped as duplicate")]
    Duplicate,
    #[strum(to_string = "with no label file taken as background")]
    NoLabels,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, thiserror::Error)]
#[error("{}{}: {message}", file.display(), line.map_or(String::new(), |line| format!(":{line}")))]
pub struct Problem {
    pub level: Level,
    #[serde(serialize_with = "lossy")]
    pub file: PathBuf,
    /// From 1. `None` is the file as a whole.
    pub line: Option<usize>,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repair: Option<Repair>,
}

fn lossy<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

impl Problem {
    pub fn error(file: &Path, line: Option<usize>, message: impl Display) -> Self {
        let message = format!("{message:#}");
        Self { level: Level::Error, file: file.into(), line, message, repair: None }
    }

    pub fn warning(file: &Path, line: Option<usize>, message: impl Display) -> Self {
        Self { level: Level::Warning, ..Self::error(file, line, message) }
    }

    /// `error` as a problem with `file` as a whole, unless it knows its own place.
    pub(super) fn about(file: &Path, error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::error(file, None, error))
    }

    pub(super) fn repaired(self, repair: Repair) -> Self {
        Self { repair: Some(repair), ..self }
    }

    pub fn is_error(&self) -> bool {
        self.level == Level::Error
    }
}

/// Quotes a user's text in a message, cut short and with control characters blanked.
pub(super) fn quote(text: &str) -> String {
    let start: String = text.chars().take(60).collect();
    let more = if start.len() < text.len() { "…" } else { "" };
    format!("`{}{more}`", start.replace(char::is_control, " "))
}
