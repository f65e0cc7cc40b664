//! What lies in a folder.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rayon::prelude::*;
use walkdir::WalkDir;

use super::{name, parent};
use crate::config;
use crate::data::Problem;

const IMAGE_EXTENSIONS: [&str; 11] =
    ["jpg", "jpeg", "jfif", "png", "bmp", "tif", "tiff", "webp", "ppm", "pgm", "gif"];

pub fn is_image(path: &Path) -> bool {
    config::has_any_extension(path, &IMAGE_EXTENSIONS)
}

/// What operating systems and editors leave lying about.
pub fn is_junk(path: &Path) -> bool {
    let name = name(path);
    name.starts_with('.') || ["thumbs.db", "desktop.ini", "__macosx", "@eadir"].contains(&&*name)
}

/// The folders, or else the files, down to `depth` levels below `folder`, in order and without junk.
fn sorted(folder: &Path, depth: usize, folders: bool) -> Result<Vec<PathBuf>, Problem> {
    let start = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
    let walk = WalkDir::new(start).min_depth(1).max_depth(depth).follow_links(true);
    let mut paths = Vec::new();
    for entry in walk.into_iter().filter_entry(|entry| !is_junk(entry.path())) {
        match entry {
            Ok(entry) if entry.file_type().is_dir() == folders => paths.push(entry.into_path()),
            Err(error) if error.loop_ancestor().is_none() => {
                // A broken link is reported by whatever tries to read it.
                let link = error.path().filter(|path| path.is_symlink());
                let link = link.ok_or_else(|| Problem::error(start, None, &error))?;
                paths.extend((!folders).then(|| link.to_owned()));
            }
            _ => {}
        }
    }
    paths.par_sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
    Ok(paths)
}

/// Holds `detect`'s line of JSON for each image.
pub const RESULTS: &str = "results.jsonl";

/// Stands near the start of each picture that we draw.
pub const DRAWN: &[u8] = b"drawn by trainer";

/// Up to `count` bytes from the start of a file, and none if it cannot be opened.
pub fn first_bytes(path: &Path, count: usize) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    if let Ok(file) = File::open(path) {
        file.take(count as u64).read_to_end(&mut start)?;
    }
    Ok(start)
}

/// Whether an image's `bytes` have the mark [`DRAWN`].
pub fn is_marked(bytes: &[u8]) -> bool {
    bytes.windows(DRAWN.len()).take(64).any(|bytes| bytes == DRAWN)
}

pub fn is_drawn(image: &Path) -> bool {
    first_bytes(image, 64).is_ok_and(|start| is_marked(&start))
}

/// The files at any depth below `folder`, but for the pictures that we drew.
pub fn files_below(folder: &Path) -> Result<Vec<PathBuf>, Problem> {
    /// What `detect`, `train` and `eval` leave beside them. Only images there need opening.
    const SIGNS: [&str; 3] = [RESULTS, "last.safetensors", "confusion.svg"];
    let mut files = sorted(folder, usize::MAX, false)?;
    let signs = files.iter().filter(|file| SIGNS.iter().any(|sign| file.ends_with(sign)));
    let outputs: HashSet<_> = signs.map(|sign| parent(sign).to_owned()).collect();
    let is_ours =
        |file: &mut PathBuf| outputs.contains(parent(file)) && is_image(file) && is_drawn(file);
    let ours: Vec<_> = files.extract_if(.., is_ours).collect();
    if let Some(first) = ours.first() {
        log::info!("passing over {} pictures of results, such as {}", ours.len(), first.display());
    }
    pass_over_originals(&mut files);
    Ok(files)
}

/// Drops the files that have a converted copy beside them, and counts the rest that we cannot decode.
fn pass_over_originals(files: &mut Vec<PathBuf>) {
    let kinds = ["heic", "heif", "avif", "gif", "jxl", "jp2", "dng", "dcm"];
    let is_original = |file: &PathBuf| config::has_any_extension(file, &kinds);
    if files.iter().any(is_original) {
        let copies = files.iter().filter(|file| is_image(file) && !is_original(file));
        let converted: HashSet<_> = copies.map(|copy| copy.with_extension("")).collect();
        files.retain(|file| !is_original(file) || !converted.contains(&file.with_extension("")));
    }
    let mut foreign = files.iter().filter(|file| is_original(file) && !is_image(file));
    if let Some(first) = foreign.next() {
        let (count, first) = (1 + foreign.count(), first.display());
        log::warn!(
            "images such as {first} are left out ({count} in all); convert them to JPEG or PNG"
        );
    }
}

/// The images at any depth below `folder`.
pub fn images_below(folder: &Path) -> Result<Vec<PathBuf>, Problem> {
    Ok(files_below(folder)?.into_iter().filter(|file| is_image(file)).collect())
}

/// The files directly in `folder`; none if it cannot be read.
pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    sorted(folder, 1, false).unwrap_or_default()
}

/// The folders directly in `folder`; none if it cannot be read.
pub fn folders_in(folder: &Path) -> Vec<PathBuf> {
    sorted(folder, 1, true).unwrap_or_default()
}

/// Replaces each folder among `inputs` with the images below it, in order of name.
pub fn find_images(inputs: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut images = Vec::new();
    for input in inputs {
        let found = if input.is_dir() { images_below(input)? } else { vec![input.clone()] };
        ensure!(!found.is_empty(), "{}: holds no images", input.display());
        images.extend(found);
    }
    Ok(images)
}
