//! Replacing files without losing anything.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};

/// Starts the name of a file that is still being written.
pub const PARTIAL: &str = ".partial-";

/// Writes to a temporary file beside `path`, flushes it to the disk and renames it. After a failure
/// or a crash, `path` is as it was.
pub fn write_atomically<T>(
    path: &Path,
    fill: impl FnOnce(&mut (dyn Write + Send)) -> Result<T>,
) -> Result<T> {
    let write = || -> Result<T> {
        let folder = path.parent().filter(|folder| *folder != Path::new(""));
        // Opened as any other file is, so that it gets the usual permissions.
        let temporary = tempfile::Builder::new()
            .prefix(PARTIAL)
            .make_in(folder.unwrap_or(Path::new(".")), |path| File::create_new(path))?;
        let mut writer = BufWriter::new(temporary.as_file());
        let filled = fill(&mut writer)?;
        writer.into_inner().map_err(|error| error.into_error())?.sync_all()?;
        temporary.persist(path).map_err(|error| error.error)?;
        Ok(filled)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Renames a file that is about to be replaced, if there is one: `a.x` becomes `a.1.x`, and so on.
pub fn set_aside(path: &Path) -> Result<()> {
    if !path.is_file() {
        return Ok(());
    }
    let extension = path.extension().unwrap_or_default().display();
    let mut names = (1..).map(|number| path.with_extension(format!("{number}.{extension}")));
    let kept = names.find(|name| !name.exists()).expect("the numbers do not end");
    log::info!("keeping the earlier {} as {}", path.display(), kept.display());
    std::fs::rename(path, kept).with_context(|| format!("cannot rename {}", path.display()))
}
