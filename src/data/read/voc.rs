//! Pascal VOC: an XML file per image, with boxes in pixels and classes by name.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use roxmltree::{Document, Node};

use super::{Entry, Label, Query, Source, Unit, between};
use crate::config::has_extension;
use crate::data::Problem;
use crate::data::files::{self, SMALL_FILE};
use crate::data::problem::quote;

/// An entry, with the class name of each of its labels.
type Named = (Entry, Vec<String>);

/// Files by their path below a folder, without the extension.
type ByStem = HashMap<OsString, PathBuf>;

/// A folder that holds `Annotations`, `JPEGImages` and perhaps `ImageSets`.
pub(super) struct Root {
    annotations: PathBuf,
    images: PathBuf,
    lists: Vec<PathBuf>,
}

impl Root {
    /// `folder` itself, or else the years in it, as in `VOCdevkit`.
    pub fn all_in(folder: &Path) -> Vec<Self> {
        Self::at(folder).map(|root| vec![root]).unwrap_or_else(|| {
            let inner = child(folder, &["vocdevkit"]).unwrap_or_else(|| folder.into());
            let mut years = files::folders_in(&inner);
            years.retain(|year| !super::is_split(&files::name(year)));
            years.iter().filter_map(|year| Self::at(year)).collect()
        })
    }

    fn at(folder: &Path) -> Option<Self> {
        let annotations = child(folder, &["annotations"])?;
        let images = child(folder, &["jpegimages", "images"])?;
        let sets = child(folder, &["imagesets"]).map(|s| child(&s, &["main"]).unwrap_or(s));
        // Without lists, the layout is that of any folder of images and labels.
        let mut lists = files::files_in(&sets?);
        lists.retain(|list| has_extension(list, "txt"));
        (!lists.is_empty()).then_some(Self { annotations, images, lists })
    }
}

fn child(folder: &Path, names: &[&str]) -> Option<PathBuf> {
    let folders = files::folders_in(folder);
    names.iter().find_map(|name| folders.iter().find(|f| files::name(f) == *name).cloned())
}

fn by_stem(folder: &Path, keep: impl Fn(&Path) -> bool) -> Result<ByStem, Problem> {
    let stem = |file: &Path| file.strip_prefix(folder).unwrap_or(file).with_extension("");
    let files = files::files_below(folder)?.into_iter().rev().filter(|file| keep(file));
    Ok(files.map(|file| (stem(&file).to_string_lossy().replace('\\', "/").into(), file)).collect())
}

/// A root's images and annotations.
struct Index<'a> {
    root: &'a Root,
    images: ByStem,
    annotations: ByStem,
}

impl Index<'_> {
    /// The entries that the list for `split` names; none if this root has no such list.
    fn split(&self, split: &str) -> Result<Vec<Named>, Problem> {
        let Some(list) = self.root.lists.iter().find(|list| files::stem(list) == split) else {
            return Ok(Vec::new());
        };
        let text = files::read_text(list, files::LARGE_FILE)?;
        let lines: Vec<_> = files::lines(&text).collect();
        Ok(lines.into_par_iter().map(|(line, id)| self.entry(list, line, id)).collect())
    }

    fn entry(&self, list: &Path, line: usize, id: &str) -> Named {
        // A line is a stem, or else a file name, or else a path that ends in one.
        let path = files::portable(id);
        let stems = [path.clone().into(), path.with_extension("").into()];
        let mut stems = stems.into_iter().chain(path.file_stem().map(OsString::from));
        let Some(stem) = stems.find(|stem| self.images.contains_key(stem)) else {
            let message = format!("{} has no image {}", self.root.images.display(), quote(id));
            return (Entry::absent(path, Problem::error(list, Some(line), message)), Vec::new());
        };
        let image = self.images[&stem].clone();
        match self.annotations.get(&stem) {
            Some(file) => entry(image, file),
            None => {
                let tried = self.root.annotations.join(format!("{}.xml", stem.display()));
                (Entry::unlabelled(image, &[tried]), Vec::new())
            }
        }
    }
}

pub(super) fn read(path: &Path, roots: &[Root], query: Query) -> Result<Source, Problem> {
    let mut indexes = Vec::new();
    for root in roots {
        let images = by_stem(&root.images, files::is_image)?;
        let annotations = by_stem(&root.annotations, |f| has_extension(f, "xml"))?;
        indexes.push(Index { root, images, annotations });
    }
    let names: BTreeSet<_> = roots.iter().flat_map(|r| &r.lists).map(|l| files::stem(l)).collect();
    // The official sets also have a list per class, such as `cat_train`.
    let per_class = |name: &str| name.split_once('_').is_some_and(|(_, end)| names.contains(end));
    let splits: Vec<_> =
        names.iter().map(|n| &**n).filter(|n| query.names(n) || !per_class(n)).collect();
    let read = |split: &str| -> Result<Vec<Named>, Problem> {
        let parts = indexes.iter().map(|index| index.split(split));
        Ok(parts.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
    };

    // The official test lists come without labels in most years.
    let mut test = Vec::new();
    if splits.contains(&"trainval") && query.valid_split.is_none_or(|split| split == "test") {
        for index in &indexes {
            let part = index.split("test")?;
            if 2 * part.iter().filter(|(entry, _)| !entry.labels.is_empty()).count() > part.len() {
                test.extend(part);
            }
        }
    }
    let trainval = (!test.is_empty()).then_some("trainval");
    let query = Query { train: true, train_split: query.train_split.or(trainval), ..query };
    let [train, valid] = query.choose(path, &splits)?.map(|at| at.map(|at| splits[at]));
    let valid = match valid {
        _ if !test.is_empty() => Some(test),
        Some(split) => Some(read(split)?),
        None => None,
    };
    let labelled =
        |split: &Vec<Named>| split.iter().any(|(entry, _)| !entry.file.as_os_str().is_empty());
    let valid = valid.filter(|split| query.valid_split.is_some() || labelled(split));
    let only = (splits.len() == 1 && valid.is_none()).then(|| splits[0]);
    let train = train.or(only).map(read).transpose()?.unwrap_or_default();
    let names = super::folder::names_in(&files::files_in(path))?;
    Ok(number_classes(train, valid, names))
}

/// Reads the XML file that belongs to `image`.
pub(super) fn entry(image: PathBuf, file: &Path) -> Named {
    let mut entry = Entry { image, file: file.into(), ..Entry::default() };
    let names = parse(&mut entry).unwrap_or_else(|problem| {
        entry.problems.push(problem);
        Vec::new()
    });
    (entry, names)
}

fn elements<'a, 'b>(node: Node<'a, 'b>, tag: &str) -> impl Iterator<Item = Node<'a, 'b>> {
    node.children().filter(move |child| child.tag_name().name().eq_ignore_ascii_case(tag))
}

fn text<'a>(node: Node<'a, '_>, tag: &str) -> Option<&'a str> {
    elements(node, tag).next()?.text().map(str::trim).filter(|text| !text.is_empty())
}

fn parse(entry: &mut Entry) -> Result<Vec<String>, Problem> {
    /// The parser recurses, and real files are under ten levels deep.
    const MOST_LEVELS: isize = 100;
    let (file, whole) = (&entry.file, files::read_lossy(&entry.file, SMALL_FILE)?);
    let xml = whole.trim_start();
    if xml.is_empty() {
        return Ok(Vec::new());
    }
    let (skipped, mut depth) = (whole.len() - xml.len(), 0);
    for tag in
        xml.split('<').skip(1).filter(|tag| !tag.starts_with(['?', '!']) && !tag.contains("/>"))
    {
        depth += if tag.starts_with('/') { -1 } else { 1 };
        if depth > MOST_LEVELS {
            return Err(Problem::error(
                file,
                None,
                format!("nests over {MOST_LEVELS} levels deep"),
            ));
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
        return Err(Problem::error(
            file,
            Some(line_at(root.range().start)),
            "expected <annotation>",
        ));
    }
    let side = |tag| text(elements(root, "size").next()?, tag).and_then(files::number);
    let size = side("width").zip(side("height")).filter(|&(w, h)| w > 0.0 && h > 0.0);
    entry.unit = Unit::Pixels(size.map(Into::into));
    let mut names = Vec::new();
    let is_object = |node: &Node| node.tag_name().name().eq_ignore_ascii_case("object");
    for object in root.descendants().filter(is_object) {
        let line = Some(line_at(object.range().start));
        match parse_object(object) {
            Ok((label, name)) => {
                entry.labels.push(Label { line, ..label });
                names.push(files::class_name(name));
            }
            Err(message) => entry.problems.push(Problem::error(file, line, message)),
        }
    }
    Ok(names)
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
    train: Vec<Named>,
    valid: Option<Vec<Named>>,
    listed: Vec<String>,
) -> Source {
    let all = train.iter().chain(valid.iter().flatten());
    let mut others: BTreeSet<_> = all.flat_map(|(_, names)| names).collect();
    listed.iter().for_each(|name| _ = others.remove(name));
    let classes: Vec<_> = listed.iter().chain(others).cloned().collect();
    let by_name: HashMap<_, _> = classes.iter().zip(0..).collect();
    let number = |split: Vec<Named>| -> Vec<Entry> {
        let numbered = split.into_iter().map(|(mut entry, names)| {
            entry.labels.iter_mut().zip(&names).for_each(|(label, n)| label.class = by_name[n]);
            entry
        });
        numbered.collect()
    };
    let (train, valid) = (number(train), valid.map(number));
    Source { format: "Pascal VOC", classes, train, valid, ..Source::default() }
}
