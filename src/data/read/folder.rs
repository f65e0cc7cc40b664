//! Tells a folder's format from what lies in it, and reads those that are only a folder.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use itertools::Itertools;
use rayon::prelude::*;

use super::{Entry, Query, Source, classes, coco, is_split, ultralytics, voc, yolo};
use crate::config::{has_any_extension, has_extension};
use crate::data::files;
use crate::data::{Problem, Task};

pub(super) fn read(root: &Path, query: Query) -> Result<Source> {
    let top = files::files_in(root);
    let detects = query.task != Some(Task::Classify);
    let voc_roots = if detects { voc::Root::all_in(root)? } else { Vec::new() };
    if !voc_roots.is_empty() {
        return voc::read(root, &voc_roots, query);
    }
    let is_yaml =
        |file: &&PathBuf| has_any_extension(file, &["yaml", "yml"]) && ultralytics::is_one(file);
    let data = top.iter().filter(|file| has_extension(file, "data")).exactly_one().ok();
    if let Some(file) = top.iter().find(is_yaml).filter(|_| detects).or(data) {
        return Ok(super::read(file, query)?);
    }

    let all = files::files_below(root)?;
    let (images, others): (Vec<_>, Vec<_>) = all.into_iter().partition(|f| files::is_image(f));
    ensure!(!images.is_empty(), "holds no images");
    if !detects {
        return classes::read(root, images, query);
    }
    let stems: HashSet<_> = images.iter().filter_map(|image| image.file_stem()).collect();
    let paired = |file: &Path| {
        let bare = file.with_extension("");
        [bare.file_name(), bare.file_stem()].iter().flatten().any(|stem| stems.contains(stem))
    };
    let labels = |kind| others.iter().filter(move |f| has_extension(f, kind) && paired(f));
    let xmls = labels("xml").count();
    let mut jsons: Vec<_> = others.iter().filter(|f| has_extension(f, "json")).cloned().collect();
    jsons.retain(|file| !paired(file));
    if jsons.len() > 1 || query.task.is_none() {
        jsons.retain(|file| coco::is_one(file));
    }
    // What `detect` predicted counts only where nothing else is labelled.
    let results = others.iter().filter(|file| file.ends_with(files::RESULTS));
    let mut predicted: HashSet<_> = results.map(|file| files::parent(file)).collect();
    if !predicted.is_empty() && xmls == 0 && !jsons.iter().any(|f| coco::has_annotations(f)) {
        predicted.clear();
    }
    let texts = labels("txt").filter(|file| !predicted.contains(files::parent(file))).count();
    if xmls > texts {
        xml_files(root, images, &others, query)
    } else if texts == 0 && !jsons.is_empty() {
        coco::read(&jsons, query)
    } else if texts == 0 && query.task.is_none() {
        classes::read(root, images, query)
    } else {
        text_files(root, images, &others, query)
    }
}

/// The folders between `root` and `file`.
pub(super) fn folders_to<'a>(root: &Path, file: &'a Path) -> impl Iterator<Item = String> + 'a {
    let below = files::parent(file.strip_prefix(root).unwrap_or(file));
    below.iter().map(|part| part.to_string_lossy().into_owned())
}

/// The training images, those for validation, and a warning of any in neither.
type Splits = (Vec<PathBuf>, Option<Vec<PathBuf>>, Vec<Problem>);

/// A warning that `images` are left out, as they are `why`.
pub(super) fn left_out(images: &[PathBuf], why: &str) -> Option<Problem> {
    let message = format!("{} such images are {why} and are left out", images.len());
    Some(Problem::warning(images.first()?, None, message))
}

/// Divides `images` by the folders above them that are named as splits are.
pub(super) fn divide(root: &Path, images: Vec<PathBuf>, query: Query) -> Result<Splits> {
    let (mut groups, mut loose) = (BTreeMap::<String, Vec<PathBuf>>::new(), Vec::new());
    for image in images {
        let split =
            folders_to(root, &image).find(|f| query.names(f) || is_split(&f.to_lowercase()));
        match split {
            Some(split) => groups.entry(split.to_lowercase()).or_default().push(image),
            None => loose.push(image),
        }
    }
    let groups = Vec::from_iter(groups);
    let [train, valid] =
        query.choose(&groups, |group| group.0.clone())?.map(|g| Some(g?.1.clone()));
    let Some(train) = train else { return Ok((loose, valid, Vec::new())) };
    let unused = left_out(&loose, "in no split's folder").filter(|_| query.train);
    Ok((train, valid, Vec::from_iter(unused)))
}

/// Images with YOLO labels, divided by folders or by lists such as `train.txt`.
fn text_files(
    root: &Path,
    images: Vec<PathBuf>,
    others: &[PathBuf],
    query: Query,
) -> Result<Source> {
    let classes = files::agreed_names_in(others)?;
    let source = Source { format: "YOLO", classes, ..Source::default() };
    // Classes without names are counted over both splits.
    let skips_train = |has_valid: bool| has_valid && !query.train && !source.classes.is_empty();
    let mut lists = files::files_in(root);
    lists.retain(|list| has_extension(list, "txt") && is_split(&files::stem(list)));
    if let Ok([Some(train), valid]) = query.choose(&lists, |list| files::stem(list)) {
        let bases = yolo::bases(train);
        let read = |list: &PathBuf| yolo::listed_entries(list, &bases);
        let train = if skips_train(valid.is_some()) { Vec::new() } else { read(train)? };
        return Ok(Source { train, valid: valid.map(read).transpose()?, lists, ..source });
    }
    let (train, valid, problems) = divide(root, images, query)?;
    let train = if skips_train(valid.is_some()) { Vec::new() } else { yolo::entries(train) };
    Ok(Source { train, valid: valid.map(yolo::entries), problems, ..source })
}

/// Images with VOC's XML files, beside them or in a folder of their own.
fn xml_files(
    root: &Path,
    images: Vec<PathBuf>,
    others: &[PathBuf],
    query: Query,
) -> Result<Source> {
    // An image and its file differ only in their extensions and in folders named for their kind.
    let key = |file: &Path| {
        let kinds = ["images", "jpegimages", "img", "imgs", "annotations", "labels", "xml", "xmls"];
        let folders = folders_to(root, file).filter(|f| !kinds.contains(&&*f.to_lowercase()));
        folders.collect::<PathBuf>().join(file.file_stem().unwrap_or_default())
    };
    let xmls = others.iter().filter(|file| voc::is_xml(file));
    let by_key: HashMap<_, _> = xmls.clone().map(|file| (key(file), file)).collect();
    let stem = |file: &PathBuf| file.file_stem().map(ToOwned::to_owned);
    let (by_stem, uses) =
        (xmls.into_group_map_by(|file| stem(file)), images.iter().counts_by(stem));
    let entry = |image: PathBuf| {
        // Elsewhere than that, a file must be the only one of its name, and the image too.
        let stem = stem(&image);
        let anywhere = by_stem.get(&stem).filter(|files| files.len() == 1 && uses[&stem] == 1);
        match by_key.get(&key(&image)).or(anywhere.map(|files| &files[0])) {
            Some(file) => voc::entry(image, file),
            None => {
                let beside = image.with_extension("xml");
                let apart = root.join("Annotations").join(beside.file_name().unwrap_or_default());
                Entry::unlabelled(image, &[beside, apart])
            }
        }
    };
    let read = |images: Vec<PathBuf>| images.into_par_iter().map(entry).collect();
    let (train, valid, problems) = divide(root, images, query)?;
    let source = voc::number_classes(read(train), valid.map(read), files::names_in(others)?);
    Ok(Source { problems, ..source })
}
