//! The folder that `--out` names, in which nothing but earlier results is replaced.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_64;

use crate::data::{Bounds, RESULTS, first_bytes, is_drawn};
use crate::eval::Detection;
use crate::format::PARTIAL;
use crate::report::{self, pictures};

/// Gains a [`checksum`] for each label file that we write, to tell it from one that was corrected.
const CHECKSUMS: &str = ".checksums";

#[derive(clap::ValueEnum, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Output {
    /// NAME.jpg, with what was found drawn on it
    Pictures,
    /// NAME.txt, in YOLO's format
    Labels,
}

pub struct Folder<'a> {
    path: &'a Path,
    images: &'a [PathBuf],
    stems: Vec<OsString>,
    outputs: &'a [Output],
    /// The last [`checksum`] of each label file that an earlier run wrote.
    written: HashMap<[u8; 8], [u8; 8]>,
}

impl<'a> Folder<'a> {
    pub fn create(path: &'a Path, images: &'a [PathBuf], outputs: &'a [Output]) -> Result<Self> {
        const ADVICE: &str = "choose another folder for --out";
        let sums = fs::read(path.join(CHECKSUMS)).unwrap_or_default();
        let written = sums.as_chunks().0.iter().tuples().map(|(&name, &sum)| (name, sum)).collect();
        let folder = Self { path, images, stems: distinct_stems(images), outputs, written };
        if let Ok(real) = fs::canonicalize(path) {
            let results = path.join(RESULTS);
            let is_free = b"{\"image\":".starts_with(&first_bytes(&results, 9)?);
            ensure!(is_free, "{} would be overwritten; {ADVICE}", results.display());
            let path = path.display();
            for (index, image) in images.iter().enumerate() {
                let holds = fs::canonicalize(image).is_ok_and(|full| full.parent() == Some(&real));
                ensure!(!holds, "{path} holds the input {}; {ADVICE}", image.display());
                for &output in outputs {
                    let file = folder.file(index, output);
                    let is_free = folder.may_write(&file, output);
                    ensure!(is_free, "{} would be overwritten; {ADVICE}", file.display());
                }
            }
        }
        report::create_folder(path).map(|()| folder)
    }

    pub fn results(&self) -> Result<BufWriter<File>> {
        let path = self.path.join(RESULTS);
        let file = File::create(&path).with_context(|| format!("cannot write {}", path.display()));
        file.map(BufWriter::new)
    }

    /// Writes the files of the image at `index`.
    pub fn save(&self, index: usize, found: &[Detection], names: &[String]) -> Result<()> {
        self.outputs.iter().unique().try_for_each(|&output| {
            let file = self.file(index, output);
            if !self.may_write(&file, output) {
                log::warn!("{} has changed during the run, and is kept", file.display());
                return Ok(());
            }
            // An earlier one might be a link to another file.
            _ = fs::remove_file(&file);
            if output == Output::Pictures {
                return pictures::annotated(&self.images[index], found, names, &file);
            }
            let labels: String = found.iter().filter_map(label).collect();
            self.write_labels(index, &file, labels.as_bytes())
                .with_context(|| format!("cannot write {}", file.display()))
        })
    }

    /// An interrupt must not leave an empty file, which would pass for a correction.
    fn write_labels(&self, index: usize, file: &Path, labels: &[u8]) -> io::Result<()> {
        let partial = self.path.join(format!("{PARTIAL}{index}"));
        let mut list = File::options().append(true).create(true).open(self.path.join(CHECKSUMS))?;
        list.write_all(checksum(file, labels).as_flattened())?;
        fs::write(&partial, labels).and_then(|()| fs::rename(&partial, file))
    }

    fn file(&self, index: usize, output: Output) -> PathBuf {
        let mut name = self.stems[index].clone();
        name.push(if output == Output::Pictures { ".jpg" } else { ".txt" });
        self.path.join(name)
    }

    /// Whether `file` is missing, or as we wrote it.
    fn may_write(&self, file: &Path, output: Output) -> bool {
        let Ok(metadata) = fs::metadata(file) else { return true };
        match output {
            // An interrupt may leave a picture empty.
            Output::Pictures => metadata.len() == 0 || is_drawn(file),
            Output::Labels => {
                let found = fs::read(file).map(|labels| checksum(file, &labels));
                found.is_ok_and(|[name, sum]| self.written.get(&name) == Some(&sum))
            }
        }
    }
}

/// Hashes of a file's name and of its content.
fn checksum(file: &Path, content: &[u8]) -> [[u8; 8]; 2] {
    let name = file.file_name().unwrap_or_default().as_encoded_bytes();
    [name, content].map(|bytes| xxh3_64(bytes).to_le_bytes())
}

/// A line of a YOLO label file, for the part of the box that is in the image.
fn label(found: &Detection) -> Option<String> {
    let Bounds { x, y, w, h } = found.bounds.clipped();
    (w.min(h) >= 1e-6).then(|| format!("{} {x:.6} {y:.6} {w:.6} {h:.6}\n", found.class))
}

/// Each file's stem, numbered from its second use. Case counts for nothing, as on some systems.
fn distinct_stems(images: &[PathBuf]) -> Vec<OsString> {
    let stems = images.iter().map(|image| image.file_stem().unwrap_or_default().to_owned());
    let key = |stem: &OsString| stem.to_string_lossy().to_lowercase();
    let plain: HashSet<_> = stems.clone().map(|stem| key(&stem)).collect();
    let mut uses = HashMap::<_, usize>::new();
    let distinct = |mut stem: OsString| {
        let key = key(&stem);
        let number = uses.entry(key.clone()).or_default();
        *number += 1;
        if *number > 1 {
            while plain.contains(&format!("{key}-{number}")) {
                *number += 1;
            }
            stem.push(format!("-{number}"));
        }
        stem
    };
    stems.map(distinct).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_that_is_corrected_during_a_run_is_kept() {
        let (out, images) = (tempfile::tempdir().unwrap(), ["a.png".into()]);
        let start = || Folder::create(out.path(), &images, &[Output::Labels]).unwrap();
        start().save(0, &[], &[]).unwrap();
        let (again, file) = (start(), out.path().join("a.txt"));
        fs::write(&file, "0 0.5 0.5 0.1 0.1").unwrap();
        again.save(0, &[], &[]).unwrap();
        assert_eq!(fs::read_to_string(file).unwrap(), "0 0.5 0.5 0.1 0.1");
    }
}
