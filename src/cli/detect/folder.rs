//! The folder that `--out` names, in which nothing but earlier results is replaced.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::data::{Bounds, RESULTS, is_drawn};
use crate::eval::Detection;
use crate::report::{self, pictures};

/// Holds the [`checksum`] of each label file that we wrote, to tell it from one that was corrected.
const CHECKSUMS: &str = ".checksums";

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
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
}

impl<'a> Folder<'a> {
    pub fn create(path: &'a Path, images: &'a [PathBuf], outputs: &'a [Output]) -> Result<Self> {
        const ADVICE: &str = "choose another folder for --out";
        let folder = Self { path, images, stems: distinct_stems(images), outputs };
        if let Ok(real) = fs::canonicalize(path) {
            let written = fs::read(path.join(CHECKSUMS)).unwrap_or_default();
            let (written, path) = (HashSet::<_>::from_iter(written.as_chunks().0), path.display());
            for (index, image) in images.iter().enumerate() {
                let holds = fs::canonicalize(image).is_ok_and(|full| full.parent() == Some(&real));
                ensure!(!holds, "{path} holds the input {}; {ADVICE}", image.display());
                for &output in outputs {
                    let file = folder.file(index, output);
                    let is_ours = || match output {
                        Output::Pictures => is_drawn(&file),
                        Output::Labels => fs::read(&file)
                            .is_ok_and(|labels| written.contains(&checksum(&file, &labels))),
                    };
                    let is_free = !file.exists() || is_ours();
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
        self.outputs.iter().try_for_each(|&output| {
            let file = self.file(index, output);
            // An earlier one might be a link to another file.
            _ = fs::remove_file(&file);
            if output == Output::Labels {
                let labels: String = found.iter().filter_map(label).collect();
                let list =
                    File::options().append(true).create(true).open(self.path.join(CHECKSUMS));
                list.and_then(|mut list| list.write_all(&checksum(&file, labels.as_bytes())))
                    .with_context(|| format!("cannot write to {}", self.path.display()))?;
                return report::write(&file, labels);
            }
            pictures::annotated(&self.images[index], found, names, &file)
        })
    }

    fn file(&self, index: usize, output: Output) -> PathBuf {
        let mut name = self.stems[index].clone();
        name.push(if output == Output::Pictures { ".jpg" } else { ".txt" });
        self.path.join(name)
    }
}

fn checksum(file: &Path, content: &[u8]) -> [u8; 8] {
    let name = xxh3_64(file.file_name().unwrap_or_default().as_encoded_bytes());
    xxh3_64_with_seed(content, name).to_le_bytes()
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
