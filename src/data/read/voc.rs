//! Pascal VOC: an XML file per image, with boxes in pixels and classes by name.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::mem::take;
use std::path::{Path, PathBuf};

use anyhow::Result;
use itertools::Itertools;
use rayon::prelude::*;
use roxmltree::{Document, Node};

use super::{Entry, Label, Query, Source, Unit, between};
use crate::config::has_extension;
use crate::data::Problem;
use crate::data::files::{self, SMALL_FILE};
use crate::data::problem::quote;

/// Files by their path below a folder, without the extension.
type ByStem = HashMap<OsString, PathBuf>;

/// A folder that holds `Annotations`, `JPEGImages` and `ImageSets`.
pub(super) struct Root {
    /// Each with the files in it.
    images: (PathBuf, ByStem),
    annotations: (PathBuf, ByStem),
    lists: Vec<PathBuf>,
}

impl Root {
    /// `folder` itself, or else the years in it, as in `VOCdevkit`.
    pub fn all_in(folder: &Path) -> Result<Vec<Self>> {
        if let Some(root) = Self::at(folder) {
            return Ok(vec![root?]);
        }
        let years = files::folders_in(&child(folder, &["vocdevkit"]).unwrap_or(folder.into()));
        let years = years.iter().filter(|year| !super::is_split(&files::name(year)));
        years.filter_map(|year| Self::at(year)).collect()
    }

    fn at(folder: &Path) -> Option<Result<Self>> {
        let annotations = child(folder, &["annotations"])?;
        let images = child(folder, &["jpegimages", "images"])?;
        let sets = child(folder, &["imagesets"]).map(|s| child(&s, &["main"]).unwrap_or(s));
        // Without lists, the layout is that of any folder of images and labels.
        let mut lists = files::files_in(&sets?);
        lists.retain(|list| has_extension(list, "txt"));
        (!lists.is_empty()).then(|| {
            let images = by_stem(images, files::is_image)?;
            Ok(Self { images, annotations: by_stem(annotations, is_xml)?, lists })
        })
    }

    /// The entries that the list for `split` names; none if this root has no such list.
    fn split(&self, split: &str) -> Result<Vec<Entry>> {
        let Some(list) = self.lists.iter().find(|list| files::stem(list) == split) else {
            return Ok(Vec::new());
        };
        let text = files::read_text(list, files::LARGE_FILE)?;
        let lines: Vec<_> = files::lines(&text).collect();
        Ok(lines.into_par_iter().map(|(line, id)| self.entry(list, line, id)).collect())
    }

    fn entry(&self, list: &Path, line: usize, id: &str) -> Entry {
        // A line is a stem, or else a file name, or else a path that ends in one.
        let ((folder, images), path) = (&self.images, files::portable(id));
        let bare = path.with_extension("");
        let stems = [path.as_os_str(), bare.as_os_str(), path.file_stem().unwrap_or_default()];
        let Some((stem, image)) = stems.into_iter().find_map(|s| images.get_key_value(s)) else {
            let fault = format!("{} has no image", folder.display());
            return Entry::absent(id, list, Some(line), &fault);
        };
        let (folder, annotations) = &self.annotations;
        match annotations.get(stem) {
            Some(file) => entry(image.clone(), file),
            None => {
                Entry::unlabelled(image.clone(), &[folder.join(format!("{}.xml", stem.display()))])
            }
        }
    }
}

pub(super) fn is_xml(file: &Path) -> bool {
    has_extension(file, "xml")
}

fn child(folder: &Path, names: &[&str]) -> Option<PathBuf> {
    let folders = files::folders_in(folder);
    names.iter().find_map(|name| folders.iter().find(|f| files::name(f) == *name).cloned())
}

fn by_stem(folder: PathBuf, keep: fn(&Path) -> bool) -> Result<(PathBuf, ByStem)> {
    let stem = |file: &Path| file.strip_prefix(&folder).unwrap_or(file).with_extension("");
    let key = |file: &Path| stem(file).to_string_lossy().replace('\\', "/").into();
    let files = files::files_below(&folder)?.into_iter().rev().filter(|file| keep(file));
    Ok((folder.clone(), files.map(|file| (key(&file), file)).collect()))
}

pub(super) fn read(path: &Path, roots: &[Root], query: Query) -> Result<Source> {
    let names: BTreeSet<_> = roots.iter().flat_map(|r| &r.lists).map(|l| files::stem(l)).collect();
    // The official sets also have a list per class, such as `cat_train`.
    let per_class = |name: &str| name.split_once('_').is_some_and(|(_, end)| names.contains(end));
    let splits: Vec<_> =
        names.iter().map(|n| &**n).filter(|n| query.names(n) || !per_class(n)).collect();
    let read = |split: &&str| roots.iter().map(|root| root.split(split)).flatten_ok().try_collect();

    // The official test lists come without labels in most years.
    let mut test = Vec::new();
    if splits.contains(&"trainval") && query.valid_split.is_none_or(|split| split == "test") {
        for root in roots {
            let part = root.split("test")?;
            if 2 * part.iter().filter(|entry| !entry.labels.is_empty()).count() > part.len() {
                test.extend(part);
            }
        }
    }
    let trainval = (!test.is_empty()).then_some("trainval");
    let (train_split, valid_split) =
        (query.train_split.or(trainval), trainval.and(Some("test")).or(query.valid_split));
    let query = Query { train: true, train_split, valid_split, ..query };
    let [train, valid] = query.choose(&splits, <&str>::to_string)?;
    let valid = if test.is_empty() { valid.map(read).transpose()? } else { Some(test) };
    let labelled = |split: &[Entry]| split.iter().any(|entry| !entry.file.as_os_str().is_empty());
    let valid = valid.filter(|split| query.valid_split.is_some() || labelled(split));
    let only = (splits.len() == 1 && valid.is_none()).then(|| &splits[0]);
    let train = train.or(only).map(read).transpose()?.unwrap_or_default();
    let names = files::names_in(&files::files_in(path))?;
    let lists = roots.iter().flat_map(|root| &root.lists);
    let lists = lists.filter(|list| splits.contains(&&*files::stem(list))).cloned().collect();
    Ok(Source { lists, ..number_classes(train, valid, names) })
}

/// Reads the XML file that belongs to `image`.
pub(super) fn entry(image: PathBuf, file: &Path) -> Entry {
    let mut entry = Entry { image, file: file.into(), ..Entry::default() };
    parse(file, &mut entry).unwrap_or_else(|problem| entry.problems.push(problem));
    entry
}

fn elements<'a, 'b>(node: Node<'a, 'b>, tag: &str) -> impl Iterator<Item = Node<'a, 'b>> {
    node.children().filter(move |child| child.tag_name().name().eq_ignore_ascii_case(tag))
}

fn text<'a>(node: Node<'a, '_>, tag: &str) -> Option<&'a str> {
    elements(node, tag).next()?.text().map(str::trim).filter(|text| !text.is_empty())
}

fn parse(file: &Path, entry: &mut Entry) -> Result<(), Problem> {
    /// The parser recurses, and real files are under ten levels deep.
    const MOST_LEVELS: isize = 100;
    let whole = files::read_lossy(file, SMALL_FILE)?;
    let xml = whole.trim_start();
    if xml.is_empty() {
        return Ok(());
    }
    let (skipped, mut depth) = (whole.len() - xml.len(), 0);
    let tags = xml.split('<').skip(1);
    for tag in tags.filter(|tag| !tag.starts_with(['?', '!']) && !tag.contains("/>")) {
        depth += if tag.starts_with('/') { -1 } else { 1 };
        if depth > MOST_LEVELS {
            let message = format!("nests over {MOST_LEVELS} levels deep");
            return Err(Problem::error(file, None, message));
        }
    }
    let breaks: Vec<_> = whole.match_indices('\n').map(|(at, _)| at).collect();
    let line_at = |at: usize| breaks.partition_point(|end| *end < skipped + at) + 1;
    let document = Document::parse(xml).map_err(|error| {
        let line = line_at(0) - 1 + error.pos().row as usize;
        Problem::error(file, Some(line), format!("cannot read the XML: {error}"))
    })?;
    let root = document.root_element();
    if !root.tag_name().name().to_lowercase().starts_with("annotation") {
        let line = line_at(root.range().start);
        return Err(Problem::error(file, Some(line), "expected <annotation>"));
    }
    let side = |tag| text(elements(root, "size").next()?, tag).and_then(files::number);
    let size = side("width").zip(side("height")).filter(|&(w, h)| w > 0.0 && h > 0.0);
    entry.unit = Unit::Pixels(size.map(Into::into));
    let is_object = |node: &Node| node.tag_name().name().eq_ignore_ascii_case("object");
    for object in root.descendants().filter(is_object) {
        let line = Some(line_at(object.range().start));
        match parse_object(object) {
            Ok((label, name)) => {
                entry.labels.push(Label { line, ..label });
                entry.names.push(files::class_name(name));
            }
            Err(message) => entry.problems.push(Problem::error(file, line, message)),
        }
    }
    Ok(())
}

fn parse_object<'a>(object: Node<'a, '_>) -> Result<(Label, &'a str), String> {
    let name = text(object, "name").ok_or("the <object> has no <name>")?;
    // Elsewhere, as in the <path> from another machine, other encodings do no harm.
    if name.contains(char::REPLACEMENT_CHARACTER) {
        return Err(files::NOT_UTF8.into());
    }
    let bndbox = elements(object, "bndbox").next().ok_or("the <object> has no <bndbox>")?;
    let edge = |tag: &str| {
        let text = text(bndbox, tag).ok_or_else(|| format!("the <bndbox> has no <{tag}>"))?;
        files::number(text).ok_or_else(|| format!("<{tag}> is {}; expected a number", quote(text)))
    };
    let bounds = between([edge("xmin")?, edge("ymin")?, edge("xmax")?, edge("ymax")?]);
    let set = |flag: &str| flag.eq_ignore_ascii_case("true") || files::number(flag) == Some(1.0);
    let difficult = text(object, "difficult").is_some_and(set);
    Ok((Label { bounds, difficult, ..Label::default() }, name))
}

/// Numbers the classes as `listed` does, and any others after those in order of name.
pub(super) fn number_classes(
    mut train: Vec<Entry>,
    mut valid: Option<Vec<Entry>>,
    listed: Vec<String>,
) -> Source {
    let all = train.iter().chain(valid.iter().flatten());
    let mut others: BTreeSet<_> = all.flat_map(|entry| &entry.names).collect();
    listed.iter().for_each(|name| _ = others.remove(name));
    let classes: Vec<_> = listed.iter().chain(others).cloned().collect();
    let by_name: HashMap<_, _> = classes.iter().zip(0..).collect();
    for Entry { labels, names, .. } in train.iter_mut().chain(valid.iter_mut().flatten()) {
        labels.iter_mut().zip(take(names)).for_each(|(label, name)| label.class = by_name[&name]);
    }
    Source { format: "Pascal VOC", classes, train, valid, ..Source::default() }
}
