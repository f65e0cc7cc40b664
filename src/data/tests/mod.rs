mod faults;
mod formats;
mod images;
mod mutations;
mod spellings;

use std::fmt::Display;
use std::fs;
use std::path::PathBuf;

use image::{DynamicImage, ImageFormat, Rgb, RgbImage};
use itertools::Itertools;
use tempfile::TempDir;

use super::*;
use crate::config::{Data, Net};

/// The names and texts of `files`, which are given as `NAME|NAME:TEXT|…`. Where no text is given,
/// the name tells it: an image whose name starts with `a` shows the dog, and any other the cat.
fn texts(files: &str) -> impl Iterator<Item = (&str, String)> {
    files.split_terminator('|').map(|entry| {
        let name = files::name(entry.as_ref());
        let is_dog = name.starts_with('a');
        let text = match name.rsplit('.').next().unwrap() {
            "xml" => xml(if is_dog { "dog" } else { "cat" }),
            "json" if entry.contains("train") => coco("a.png", 17),
            "json" => coco("b.png", 3),
            kind if kind == "names" || name == "classes.txt" => "cat\ndog\n".into(),
            _ => if is_dog { DOG } else { CAT }.into(),
        };
        entry.split_once(':').map_or((entry, text), |(name, text)| (name, text.into()))
    })
}

/// A folder to build a data set in.
struct Folder(TempDir);

impl Folder {
    /// With the files that [`texts`] reads.
    fn of(files: &str) -> Self {
        Self::saved(files, |_, text| text.into())
    }

    /// With each text written through `save`, which is also given the file's name.
    fn saved(files: &str, save: impl Fn(&str, &str) -> Vec<u8>) -> Self {
        let folder = Self(TempDir::new().unwrap());
        for (name, text) in texts(files) {
            let is_image = files::is_image(name.as_ref());
            folder.file(name, if is_image { picture(name) } else { save(name, &text) });
        }
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn file(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        self
    }

    fn remove(&self, name: &str) -> &Self {
        fs::remove_file(self.path(name)).unwrap();
        self
    }

    fn check_with(&self, name: &str, data: Data, request: Request) -> Report {
        check(&Data { path: Some(self.path(name)), ..data }, request).unwrap()
    }

    fn check(&self, name: &str) -> Report {
        self.check_with(name, Data::default(), BOTH)
    }

    /// The data set as it is read for scoring.
    fn scored(&self, name: &str) -> Dataset {
        self.check_with(name, Data::default(), VALID).accept().unwrap()
    }

    /// The data set, which must have no problem at all.
    #[track_caller]
    fn clean(&self, name: &str) -> Dataset {
        let report = self.check(name);
        assert_eq!(report.problems, []);
        report.dataset
    }
}

/// A PNG of 40×20 pixels, unlike that of any other name.
fn picture(name: &str) -> Vec<u8> {
    let [r, g, b, ..] = xxhash_rust::xxh3::xxh3_64(name.as_bytes()).to_le_bytes();
    encode(RgbImage::from_pixel(40, 20, Rgb([r, g, b])), ImageFormat::Png)
}

fn encode(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = std::io::Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

const BOTH: Request = Request { task: None, train: true };
const VALID: Request = Request { task: Some(Task::Detect), train: false };

/// A Darknet project with the classes cat and dog, and an image `N.png` for each text of labels.
fn project(labels: &[impl Display]) -> Folder {
    let files =
        labels.iter().zip(0..).map(|(text, at)| format!("{at}.png|{at}.txt:{text}")).join("|");
    let list: String = (0..labels.len()).map(|at| format!("{at}.png\n")).collect();
    let data = "classes = 2\ntrain = all.list\nnames = x.names\n";
    Folder::of(&format!("{files}|all.list:{list}|x.names|x.data:{data}"))
}

/// The box that every format's tests spell: 10, 5 to 30, 10 in pixels.
const BOX: Bounds = Bounds { x: 0.5, y: 0.375, w: 0.5, h: 0.25 };
const DOG: &str = "1 0.5 0.375 0.5 0.25\n";
const CAT: &str = "0 0.5 0.375 0.5 0.25\n";

fn xml(class: &str) -> String {
    format!(
        "<?xml version=\"1.0\"?>\n<annotation>\n<filename>a.png</filename>\n\
         <size><width>40</width><height>20</height></size>\n\
         <object><name>{class}</name><difficult>0</difficult>\n\
         <bndbox><xmin>10</xmin><ymin>5</ymin><xmax>30</xmax><ymax>10</ymax></bndbox></object>\n\
         </annotation>\n"
    )
}

/// A COCO file of one image, in which cat has the id 3 and dog 17.
fn coco(image: &str, category: u64) -> String {
    format!(
        r#"{{"images": [{{"id": 42, "file_name": "{image}", "width": 40, "height": 20}}],
        "annotations": [{{"id": 7, "image_id": 42, "category_id": {category}, "bbox": [10, 5, 20, 5]}}],
        "categories": [{{"id": 17, "name": "dog"}}, {{"id": 3, "name": "cat"}}]}}"#
    )
}

fn objects(samples: &[Sample]) -> Vec<Vec<(usize, Bounds)>> {
    let pairs = |sample: &Sample| sample.objects.iter().map(|o| (o.class, o.bounds)).collect();
    samples.iter().map(pairs).collect()
}

#[test]
fn the_toy_set_is_generated_once_and_is_clean() {
    let folder = Folder::of("");
    let dataset = folder.clean("data/shapes");
    assert_eq!(dataset.classes, ["circle", "square", "triangle"]);
    assert_eq!([dataset.train.len(), dataset.valid.len()], [1600, 200]);
    let counts = dataset.train.iter().flat_map(|s| &s.objects).counts_by(|object| object.class);
    assert!((0..3).all(|class| (1300..1800).contains(&counts[&class])), "{counts:?}");
    // Triangles point up, and nothing else faces any way.
    assert_eq!(harmless_flips(&dataset.train), [true, false]);
    let mut rest = dataset.train.clone();
    rest.iter_mut().for_each(|sample| sample.objects.retain(|object| object.class != 2));
    assert_eq!([harmless_flips(&rest), harmless_flips(&rest[..2])], [[true, true], [true, false]]);
    assert_eq!(fs::read_dir(folder.path("data")).unwrap().count(), 1);
    let first = fs::read_to_string(folder.path("data/shapes/Annotations/0000.xml")).unwrap();
    assert!(first.contains(&toy::picture(0).1) && toy::picture(7) == toy::picture(7));
}

#[test]
fn anchors_find_the_clusters() {
    let sizes = [[0.1, 0.1], [0.2, 0.6], [0.8, 0.4]];
    let object = |at: usize| {
        let [w, h] = sizes[at % 3].map(|side| side * (0.96 + 0.02 * (at % 5) as f32));
        Object { bounds: Bounds { w, h, ..BOX }, ..Object::default() }
    };
    let objects = (0..90).map(object).collect();
    let samples = [Sample { width: 80, height: 20, objects, ..Sample::default() }];
    for (letterbox, height) in [(false, 100.0), (true, 50.0)] {
        let net = Net { width: 200, height: 100, letterbox, ..Net::default() };
        let fitted = anchors::fit(&samples, &net, 3, 1).unwrap();
        for (found, [w, h]) in fitted.sizes.iter().zip(sizes) {
            assert!((found[0] - 200.0 * w).abs() < 0.01 && (found[1] - height * h).abs() < 0.01);
        }
        assert!(fitted.mean_iou > 0.95);
        assert_eq!(anchors::fit(&samples, &net, 200, 1).unwrap().sizes.len(), 200);
        assert!(anchors::fit(&[], &net, 3, 1).is_err());
    }
}

#[test]
fn classes_align_with_a_model_by_name_or_else_by_position() {
    let dataset =
        Dataset { category_ids: Some(vec![3, 17]), ..project(&[CAT, DOG]).clean("x.data") };
    let align = |names: &str| {
        let mut dataset = dataset.clone();
        dataset.align_classes(&names.split(' ').map(String::from).collect::<Vec<_>>())?;
        let classes = Vec::from_iter(dataset.train.iter().map(|sample| sample.objects[0].class));
        anyhow::Ok((classes, dataset.category_ids.unwrap()))
    };
    assert_eq!(align("dog bird cat").unwrap(), (vec![2, 0], vec![17, 19, 3]));
    assert_eq!(align("0 1").unwrap(), (vec![0, 1], vec![3, 17]));
    assert!(align("dog bird fish").unwrap_err().to_string().contains("no `cat`"));
    assert_eq!(align("dog Cat").unwrap().0, [1, 0]);
    let mut twins = Dataset { classes: vec!["Cat".into(), "cat".into()], ..dataset.clone() };
    twins.align_classes(&["cat".into(), "dog".into()]).unwrap();
    assert_eq!(objects(&twins.train), [[(1, BOX)], [(0, BOX)]]);
    assert_eq!(align("dog kitten").unwrap().0, [1, 0]);

    // Roboflow lists the project's name as a category, which has no boxes.
    let mut parented = Dataset { category_ids: Some(vec![3, 17, 0]), ..dataset.clone() };
    parented.classes.push("pets".into());
    parented.align_classes(&dataset.classes).unwrap();
    assert_eq!(parented, dataset);
}

#[test]
fn multi_scale_follows_darknet() {
    let text = "[[layers]]\ntype = 'avgpool'";
    let config = Config::parse(text, "x.toml", &["augment.multi_scale=1.4".into()]).unwrap();
    let widths: Vec<_> = draw::sizes(&config).iter().map(|size| size.width).collect();
    assert_eq!(widths, [320, 352, 384, 416, 448, 480, 512, 544, 576, 608]);
    let drawn: Vec<_> = (1..=1000).map(|step| draw::size_at(&config, step).width).collect();
    assert!(drawn[..10].iter().chain(&drawn[900..]).all(|width| *width == 608));
    assert!(drawn.chunks(10).all(|block| block == [block[0]; 10]));
    assert!(widths[1..].iter().all(|width| drawn.contains(width)));
}

#[test]
fn a_letterboxed_classifier_trains_on_the_whole_image() {
    let window = |letterbox: bool| {
        let text = format!(
            "net = {{ width = 32, height = 32, letterbox = {letterbox}, classes = 3 }}\n\
             augment = {{ max_crop = 32 }}\nlayers = [{{ type = 'avgpool' }}, {{ type = 'softmax' }}]"
        );
        let config = Config::parse(&text, "x.toml", &[]).unwrap();
        let samples = [Sample { width: 256, height: 64, ..Sample::default() }];
        let scene = draw::Draw::new(&config, &samples).scene(1, 0, config.network().unwrap().input);
        scene.pieces[0].view.unwrap().window
    };
    assert_eq!([window(false), window(true)], [[0.25, 1.0], [1.0, 4.0]]);
}
