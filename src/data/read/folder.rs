//! Tells a folder's format from what lies in it, and reads those that are only a folder.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::{Entry, Query, Source, coco, darknet, is_split, ultralytics, voc, yolo};
use crate::config::{has_any_extension, has_extension};
use crate::data::files;
use crate::data::{Problem, Task};

pub(super) fn read(root: &Path, query: Query) -> Result<Source, Problem> {
    let top = files::files_in(root);
    let detects = query.task != Some(Task::Classify);
    let voc_roots = voc::Root::all_in(root);
    if detects && !voc_roots.is_empty() {
        return voc::read(root, &voc_roots, query);
    }
    let is_yaml =
        |file: &&PathBuf| has_any_extension(file, &["yaml", "yml"]) && ultralytics::is_one(file);
    if let Some(yaml) = top.iter().find(is_yaml).filter(|_| detects) {
        return ultralytics::read(yaml, query);
    }
    if let [data] = &top.iter().filter(|file| has_extension(file, "data")).collect::<Vec<_>>()[..] {
        return darknet::read(data, query);
    }

    let all = files::files_below(root)?;
    let (images, others): (Vec<_>, Vec<_>) = all.into_iter().partition(|f| files::is_image(f));
    if images.is_empty() {
        return Err(Problem::error(root, None, "holds no images"));
    }
    if !detects {
        return class_folders(root, images, query);
    }
    let stems: HashSet<_> = images.iter().filter_map(|image| image.file_stem()).collect();
    let paired = |file: &Path| {
        let bare = file.with_extension("");
        [bare.file_name(), bare.file_stem()].iter().flatten().any(|stem| stems.contains(stem))
    };
    let count = |kind| others.iter().filter(|f| has_extension(f, kind) && paired(f)).count();
    let (texts, xmls) = (count("txt"), count("xml"));
    let mut jsons: Vec<_> = others.iter().filter(|f| has_extension(f, "json")).cloned().collect();
    jsons.retain(|file| !paired(file));
    if jsons.len() > 1 || query.task.is_none() {
        jsons.retain(|file| coco::is_one(file));
    }
    if xmls > texts {
        xml_files(root, images, &others, query)
    } else if texts == 0 && !jsons.is_empty() {
        coco::read(root, &jsons, query)
    } else if texts == 0 && query.task.is_none() {
        class_folders(root, images, query)
    } else {
        text_files(root, images, &others, query)
    }
}

/// The class names in the first of `files` that is named as such a list is.
pub(super) fn names_in(files: &[PathBuf]) -> Result<Vec<String>, Problem> {
    let usual = ["classes.txt", "labels.txt", "names.txt", "_darknet.labels"];
    let names =
        |file: &&PathBuf| has_extension(file, "names") || usual.contains(&&*files::name(file));
    let nearest = files.iter().filter(names).min_by_key(|file| file.components().count());
    Ok(nearest.map(|file| files::read_names(file)).transpose()?.unwrap_or_default())
}

/// The folders between `root` and `file`.
fn folders_to<'a>(root: &Path, file: &'a Path) -> impl Iterator<Item = String> + 'a {
    let below = files::parent(file.strip_prefix(root).unwrap_or(file));
    below.iter().map(|part| part.to_string_lossy().into_owned())
}

type Splits = (Vec<PathBuf>, Option<Vec<PathBuf>>);

/// Divides `images` by the folders above them that are named as splits are.
fn divide(root: &Path, images: Vec<PathBuf>, query: Query) -> Result<Splits, Problem> {
    let (mut groups, mut loose) = (BTreeMap::<String, Vec<PathBuf>>::new(), Vec::new());
    for image in images {
        let split =
            folders_to(root, &image).find(|f| query.names(f) || is_split(&f.to_lowercase()));
        match split {
            Some(split) => groups.entry(split.to_lowercase()).or_default().push(image),
            None => loose.push(image),
        }
    }
    let splits: Vec<_> = groups.keys().collect();
    let [train, valid] =
        query.choose(root, &splits)?.map(|at| at.map(|at| groups[splits[at]].clone()));
    Ok((train.unwrap_or(loose), valid))
}

/// Images with YOLO labels, divided by folders or by lists such as `train.txt`.
fn text_files(
    root: &Path,
    images: Vec<PathBuf>,
    others: &[PathBuf],
    query: Query,
) -> Result<Source, Problem> {
    let source = Source { format: "YOLO", classes: names_in(others)?, ..Source::default() };
    // Classes without names are counted over both splits.
    let skips_train = |has_valid: bool| has_valid && !query.train && !source.classes.is_empty();
    let mut lists = files::files_in(root);
    lists.retain(|list| has_extension(list, "txt") && is_split(&files::stem(list)));
    let splits: Vec<_> = lists.iter().map(|list| files::stem(list)).collect();
    if let Ok([Some(train), valid]) = query.choose(root, &splits) {
        let bases = [root.into(), root.join("images"), PathBuf::new(), root.join("..")];
        let read = |at: usize| yolo::listed_entries(&lists[at], &bases);
        let train = if skips_train(valid.is_some()) { Vec::new() } else { read(train)? };
        return Ok(Source { train, valid: valid.map(read).transpose()?, ..source });
    }
    let (train, valid) = divide(root, images, query)?;
    let train = if skips_train(valid.is_some()) { Vec::new() } else { yolo::entries(train) };
    Ok(Source { train, valid: valid.map(yolo::entries), ..source })
}

/// Images with VOC's XML files, beside them or in a folder of their own.
fn xml_files(
    root: &Path,
    images: Vec<PathBuf>,
    others: &[PathBuf],
    query: Query,
) -> Result<Source, Problem> {
    // An image and its file differ only in their extensions and in folders named for their kind.
    let key = |file: &Path| {
        let kinds = ["images", "jpegimages", "img", "imgs", "annotations", "labels", "xml", "xmls"];
        let folders = folders_to(root, file).filter(|f| !kinds.contains(&&*f.to_lowercase()));
        folders.collect::<PathBuf>().join(file.file_stem().unwrap_or_default())
    };
    let xmls = || others.iter().filter(|file| has_extension(file, "xml"));
    let by_key: HashMap<_, _> = xmls().map(|file| (key(file), file)).collect();
    let mut by_stem = HashMap::new();
    for file in xmls() {
        by_stem.entry(file.file_stem()).and_modify(|only| *only = None).or_insert(Some(file));
    }
    let mut seen = HashMap::new();
    images.iter().for_each(|i| *seen.entry(i.file_stem().map(ToOwned::to_owned)).or_insert(0) += 1);
    let entry = |image: PathBuf| {
        // Elsewhere than that, a file must be the only one of its name, and the image too.
        let unique = seen[&image.file_stem().map(ToOwned::to_owned)] == 1;
        let anywhere = by_stem.get(&image.file_stem()).copied().flatten().filter(|_| unique);
        match by_key.get(&key(&image)).copied().or(anywhere) {
            Some(file) => voc::entry(image, file),
            None => {
                let beside = image.with_extension("xml");
                let apart = root.join("Annotations").join(beside.file_name().unwrap_or_default());
                (Entry::unlabelled(image, &[beside, apart]), Vec::new())
            }
        }
    };
    let read = |images: Vec<PathBuf>| images.into_par_iter().map(entry).collect();
    let (train, valid) = divide(root, images, query)?;
    Ok(voc::number_classes(read(train), valid.map(read), names_in(others)?))
}

/// A folder per class, perhaps inside a folder per split.
fn class_folders(root: &Path, images: Vec<PathBuf>, query: Query) -> Result<Source, Problem> {
    // A lone `train` among the folders is a class: a split has folders of its own.
    let has_splits = images.iter().any(|image| {
        let folders: Vec<_> = folders_to(root, image).collect();
        folders.len() > 1 && is_split(&folders[0].to_lowercase())
    });
    let class = |image: &Path| folders_to(root, image).nth(usize::from(has_splits));
    let (images, strays): (Vec<_>, Vec<_>) = images.into_iter().partition(|i| class(i).is_some());
    let (train, valid) = match has_splits {
        true => divide(root, images, query)?,
        false => (query.choose(root, &[""; 0]).map(|_| images)?, None),
    };
    let all = train.iter().chain(valid.iter().flatten());
    let classes = Vec::from_iter(all.filter_map(|image| class(image)).collect::<BTreeSet<_>>());
    if classes.len() < 2 {
        let message = match query.task {
            Some(_) => "a classifier needs a folder of images for each of two or more classes",
            None => "found images but no labels: no YOLO, VOC or COCO files, and no class folders",
        };
        return Err(Problem::error(root, None, message));
    }
    let entry = |image: PathBuf| {
        let class = classes.partition_point(|name| Some(name) < class(&image).as_ref());
        Entry::of_class(image, class)
    };
    let read = |images: Vec<PathBuf>| images.into_iter().map(entry).collect();
    let (train, valid) = (read(train), valid.map(read));
    let message = format!("{} such images are in no class's folder and are left out", strays.len());
    let problems =
        Vec::from_iter(strays.first().map(|image| Problem::warning(image, None, message)));
    let format = "class folders";
    Ok(Source { format, classifies: true, classes, train, valid, problems, ..Source::default() })
}
