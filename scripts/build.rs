//! Cargo's build script: fingerprints `kernels/`, so that what was measured or verified with other
//! kernels is known to be stale.

use std::hash::{DefaultHasher, Hasher};
use std::path::Path;

fn add(path: &Path, hasher: &mut DefaultHasher) -> std::io::Result<()> {
    if path.is_file() {
        hasher.write(&std::fs::read(path)?);
        return Ok(());
    }
    let mut entries: Vec<_> = path.read_dir()?.collect::<Result<_, _>>()?;
    entries.sort_by_key(std::fs::DirEntry::path);
    entries.iter().try_for_each(|entry| add(&entry.path(), hasher))
}

fn main() -> std::io::Result<()> {
    let mut hasher = DefaultHasher::new();
    add(Path::new("kernels"), &mut hasher)?;
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rustc-env=KERNELS_FINGERPRINT={:016x}", hasher.finish());
    Ok(())
}
