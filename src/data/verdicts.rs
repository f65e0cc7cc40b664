//! Remembers which images decoded, by size and modification time, in the user's cache folder.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};
use xxhash_rust::xxh3::xxh3_64;

use super::decode::{self, Encoded};
use super::files;
use crate::cache;

/// An image that decodes.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Verdict {
    /// A hash of the absolute path.
    path: u64,
    /// A hash of the size and modification time.
    stamp: u64,
    /// A hash of the bytes.
    pub content: u64,
    pub width: u32,
    pub height: u32,
    /// 1 if little of it is left in 8 bits.
    pub faint: u64,
}

/// One data set's verdicts. The file holds them one after another.
pub(super) struct Verdicts {
    file: Option<PathBuf>,
    working_folder: PathBuf,
    known: HashMap<u64, Verdict>,
    changed: bool,
    /// Whether a sound header is enough. Such verdicts are not saved.
    pub trusts_headers: bool,
}

impl Verdicts {
    /// Starts from nothing if there is no sound file for `dataset` in `folder`.
    pub fn open(folder: Option<&Path>, dataset: &Path) -> Self {
        let dataset = dunce::canonicalize(dataset).unwrap_or_else(|_| dataset.into());
        let (version, size) = (env!("CARGO_PKG_VERSION"), size_of::<Verdict>());
        let name = format!("{version}-{size}-{:016x}", hash_path(&dataset));
        let file = folder.map(|folder| folder.join(name));
        let bytes = file.as_deref().and_then(cache::load).unwrap_or_default();
        let records = bytes.chunks_exact(size);
        let known = records.map(bytemuck::pod_read_unaligned::<Verdict>).map(|v| (v.path, v));
        let working_folder = std::env::current_dir().unwrap_or_default();
        Self { file, working_folder, known: known.collect(), changed: false, trusts_headers: false }
    }

    /// Decodes `image`, unless it is unchanged since it last decoded.
    pub fn examine(&self, image: &Path) -> Result<Verdict> {
        let metadata = fs::metadata(image).context("cannot open the image")?;
        let modified = metadata.modified()?.duration_since(std::time::UNIX_EPOCH);
        let nanoseconds = modified.unwrap_or_default().as_nanos() as u64;
        let stamp = xxh3_64(bytemuck::bytes_of(&[metadata.len(), nanoseconds]));
        let path = hash_path(&self.working_folder.join(image));
        if let Some(known) = self.known.get(&path).filter(|known| known.stamp == stamp) {
            return Ok(*known);
        }
        let bytes = decode::read(image)?;
        ensure!(!files::is_marked(&bytes), "has results drawn on it; use the original image");
        let encoded = Encoded::new(&bytes)?;
        let [width, height] = encoded.size();
        let faint = (!self.trusts_headers && encoded.verify()?).into();
        Ok(Verdict { path, stamp, content: xxh3_64(&bytes), width, height, faint })
    }

    pub fn remember(&mut self, verdict: Verdict) {
        self.changed |= self.known.insert(verdict.path, verdict) != Some(verdict);
    }

    pub fn save(&self) -> Result<()> {
        let Some(file) = self.file.as_ref().filter(|_| self.changed && !self.trusts_headers) else {
            return Ok(());
        };
        cache::store(file, bytemuck::cast_slice(&Vec::from_iter(self.known.values().copied())))
    }
}

fn hash_path(path: &Path) -> u64 {
    xxh3_64(path.as_os_str().as_encoded_bytes())
}
