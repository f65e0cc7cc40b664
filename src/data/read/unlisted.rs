//! Finds the images that a data set's lists miss, as one added after them is.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::{Source, VALID_NAMES, coco, folder, without_year, yolo};
use crate::config::{has_any_extension, has_extension};
use crate::data::{Problem, files};

/// A warning of the images that lie beside `source`'s and that no split names.
pub fn unlisted(source: &Source) -> Option<Problem> {
    let mut images = if source.lists.is_empty() { Vec::new() } else { neighbours(source) };
    let stems: HashSet<_> = images.iter().map(|image| files::stem(image)).collect();
    let (mut found, mut unplaced) = (HashSet::new(), HashSet::new());
    for list in lists(source).take_while(|_| !stems.is_empty()) {
        let is_coco = has_extension(&list, "json");
        let bases = if is_coco { coco::image_folders(&list) } else { yolo::bases(&list) };
        for line in spelt_in(&list) {
            // VOC's lists leave the extension out.
            let names = [files::stem, files::name].map(|part| part(&files::portable(&line)));
            if names.iter().any(|name| stems.contains(name)) {
                // The formats that have text lists try these bases in different orders.
                let others = files::readings(&line, &bases).take_while(|_| !is_coco);
                match files::locate_from(&list, &line, &bases).filter(|file| file.is_file()) {
                    Some(file) => found.extend(others.chain([file]).map(|file| identity(&file))),
                    None => unplaced.extend(names),
                }
            }
        }
    }
    images.retain(|it| !unplaced.contains(&files::stem(it)) && !found.contains(&identity(it)));
    folder::left_out(&images, "in no split's list")
}

/// Two lists may spell one folder differently.
fn real(folder: &Path) -> Option<PathBuf> {
    folder.join(".").canonicalize().ok()
}

fn identity(image: &Path) -> (Option<PathBuf>, String) {
    (real(files::parent(image)), files::stem(image))
}

/// The other images in the folders of `source`'s.
fn neighbours(source: &Source) -> Vec<PathBuf> {
    let images = source.entries().filter(|entry| !entry.absent).map(|entry| &entry.image);
    let mut folders = BTreeMap::<_, (&Path, HashSet<_>)>::new();
    for (folder, images) in images.into_group_map_by(|image| files::parent(image)) {
        let stems = images.into_iter().map(|image| files::stem(image));
        folders.entry(real(folder)).or_insert((folder, HashSet::new())).1.extend(stems);
    }
    let others = folders.values().flat_map(|(folder, stems)| {
        let is_other = |file: &_| files::is_image(file) && !stems.contains(&files::stem(file));
        files::files_in(folder).into_iter().filter(move |file| is_other(file))
    });
    others.filter(|image| !files::is_drawn(image)).collect()
}

/// `source`'s lists and those for scoring that lie beside them, less any that it has labels from.
fn lists(source: &Source) -> impl Iterator<Item = PathBuf> {
    let folders = source.lists.iter().map(|list| files::parent(list)).unique();
    let beside = folders.flat_map(files::files_in).filter(|file| {
        has_any_extension(file, &["txt", "list", "json"])
            && VALID_NAMES.contains(&without_year(&files::stem(file)))
    });
    let all = source.lists.iter().cloned().chain(beside).unique();
    all.filter(|list| source.entries().all(|entry| entry.file != *list))
}

/// The image paths in `list`.
fn spelt_in(list: &Path) -> Vec<String> {
    let text = files::read_text(list, files::LARGE_FILE).unwrap_or_default();
    match has_extension(list, "json") {
        true => coco::images_in(&text),
        false => files::lines(&text).map(|(_, line)| line.into()).collect(),
    }
}
