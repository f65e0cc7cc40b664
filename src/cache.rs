//! The folder for things that can be made again, and its files.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xxhash_rust::xxh3::xxh3_128;

pub fn folder() -> Option<PathBuf> {
    let standard =
        || directories::ProjectDirs::from("", "", "trainer").map(|d| d.cache_dir().into());
    let named = std::env::var_os("TRAINER_CACHE").filter(|name| !name.is_empty());
    named.map(PathBuf::from).or_else(standard)
}

/// What [`store`] wrote, unless it is missing or damaged. A damaged binary can crash a driver.
pub fn load(path: &Path) -> Option<Vec<u8>> {
    let file = std::fs::read(path).ok()?;
    let (checksum, bytes) = file.split_first_chunk()?;
    (xxh3_128(bytes).to_le_bytes() == *checksum).then(|| bytes.to_vec())
}

/// Replaces `path` with a checksum and then `bytes`. Other processes see the old file or the new.
pub fn store(path: &Path, bytes: &[u8]) -> Result<()> {
    let folder = path.parent().context("no folder")?;
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&xxh3_128(bytes).to_le_bytes())?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_file_counts_as_missing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kind").join("file");
        store(&path, b"binary").unwrap();
        assert_eq!(load(&path).unwrap(), b"binary");
        let whole = std::fs::read(&path).unwrap();
        for len in 0..whole.len() {
            std::fs::write(&path, &whole[..len]).unwrap();
            assert_eq!(load(&path), None);
        }
    }
}
