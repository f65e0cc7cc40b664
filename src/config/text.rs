//! Reading text files, and hints for misspelt names.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, ensure};

/// Reads a file of at most `limit_mib`. An error does not name it.
pub fn read_bytes(path: &Path, limit_mib: u64) -> Result<Vec<u8>> {
    let (file, mut bytes, limit) = (File::open(path)?, Vec::new(), limit_mib << 20);
    let size = file.metadata()?.len();
    if size <= limit {
        bytes.reserve(size as usize + 1);
        file.take(limit + 1).read_to_end(&mut bytes)?;
    }
    ensure!(size.max(bytes.len() as u64) <= limit, "it is over the limit of {limit_mib} MiB");
    Ok(bytes)
}

/// Reads a file of at most `limit_mib` as UTF-8, or as whatever its byte-order mark says.
pub fn read_text(path: &Path, limit_mib: u64) -> Result<String> {
    let text = read_bytes(path, limit_mib).map(|bytes| encoding_rs::UTF_8.decode(&bytes).0.into());
    text.with_context(|| format!("cannot read {}", path.display()))
}

/// The name that `found` is most likely a misspelling of.
pub fn closest<'a>(found: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let found = found.to_lowercase();
    let scored = names.into_iter().map(|name| (strsim::jaro(&found, &name.to_lowercase()), name));
    scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|best| best.1)
}

/// What to say after an unknown name: the likely one, and all that are valid.
pub fn expected_one_of(found: &str, names: &[&str]) -> String {
    let hint = closest(found, names.iter().copied()).map(|name| format!("did you mean `{name}`? "));
    let verb = if hint.is_some() { "Expected" } else { "expected" };
    format!("{}{verb} one of: {}", hint.unwrap_or_default(), names.join(", "))
}

/// Whether the file's name ends in `.extension`, in any case.
pub fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

pub fn has_any_extension(path: &Path, extensions: &[&str]) -> bool {
    extensions.iter().any(|extension| has_extension(path, extension))
}
