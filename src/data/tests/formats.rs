//! Each layout of one data set: a dog to train on and a cat to validate.

use super::*;

const SPLIT_INSIDE: &str =
    "images/train/a.png|labels/train/a.txt|images/val/b.png|labels/val/b.txt";
const SPLIT_OUTSIDE: &str =
    "train/images/a.png|train/labels/a.txt|valid/images/b.png|valid/labels/b.txt";
const LISTED: &str = "images/a.png|labels/a.txt|images/b.png|labels/b.txt|\
                      train.txt:./images/a.png\n|val.txt:images\\b.png\n";
const VOC: &str = "JPEGImages/a.jpg|JPEGImages/b.JPG|Annotations/a.xml|Annotations/b.XML";

/// Each is two sets of files, as `NAME|NAME:TEXT|…`, and then the paths that must all read them.
#[rustfmt::skip]
const LAYOUTS: [[&str; 3]; 15] = [
    [VOC, "ImageSets/Main/train.txt:a\n|ImageSets/Main/val.txt:b\n", ""],
    [VOC, "ImageSets/Main/trainval.txt:a\n|ImageSets/Main/test.txt:b\n", ""],
    ["train/a.png|val/b.png", "train/a.xml|val/b.xml", ""],
    [SPLIT_INSIDE, "labels/train/classes.txt", ""],
    ["train/a.png|train/a.txt|test/b.png|test/b.TXT", "obj.names", ""],
    [LISTED, "classes.txt", ""],
    [SPLIT_INSIDE, "data.yaml:path: /gone\ntrain: images/train\nval: [images/val]\ntest:\n\
                    names:\n  1: dog\n  0: cat\n", "|data.yaml"],
    [SPLIT_OUTSIDE, "pets.yml:train: ../train/images\nval: ../valid/images\nnc: 2\n\
                     names: ['cat', 'dog']\n", "|pets.yml"],
    [LISTED, "cfg/x.yaml:path: ..\ntrain: train.txt\nval: val.txt\nnames: [cat, dog]\n", "cfg/x.yaml"],
    ["data/my café/a b.PNG|data/my café/a b.txt|data/JPEGImages/b.c.jpg|data/labels/b.c.txt",
     "data/t.txt:data\\my café\\a b.PNG\n|data/v.txt:JPEGImages/b.c.jpg\n|data/x.names|\
      data/x.data:# pets\nclasses= 2\ntrain  = data\\t.txt\nvalid=v.txt\nnames = data/x.names\n",
     "data/x.data|data"],
    ["obj_train_data/a.png|obj_train_data/a.txt|obj_valid_data/b.png|obj_valid_data/b.txt",
     "train.txt:data/obj_train_data/a.png\n|valid.txt:data/obj_valid_data/b.png\n|obj.names|\
      obj.data:classes = 2\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names\n",
     "|obj.data"],
    ["images/Train/a.png|labels/Train/a.txt|images/Validation/b.png|labels/Validation/b.txt",
     "Train.txt:data/images/Train/a.png\n|Validation.txt:data/images/Validation/b.png\n|\
      data.yaml:Train: Train.txt\nValidation: Validation.txt\npath: .\nnames: [cat, dog]\n", ""],
    ["train2017/a.png|val2017/b.png",
     "annotations/instances_train2017.json|annotations/instances_val2017.json",
     "|annotations/instances_train2017.json|annotations/instances_val2017.json"],
    ["train/a.png|valid/b.png", "train/_annotations.coco.json|valid/_annotations.coco.json",
     "|train/_annotations.coco.json"],
    ["images/a.png|images/b.png", "train.json|test.json", "|train.json"],
];

/// Files with their texts, which are empty for images, and the paths that read them.
type Layout = (Vec<(&'static str, String)>, Vec<&'static str>);

/// Where no text is given, the name tells it: image `a` shows the dog.
pub(super) fn layouts() -> Vec<Layout> {
    let file = |entry: &'static str| {
        let name = files::name(entry.as_ref());
        let is_dog = name.starts_with('a');
        let text = match name.rsplit('.').next().unwrap() {
            "png" | "jpg" => String::new(),
            "xml" => xml(if is_dog { "dog" } else { "cat" }),
            "json" if entry.contains("train") => coco("a.png", 17),
            "json" => coco("b.png", 3),
            kind if kind == "names" || name == "classes.txt" => "cat\ndog\n".into(),
            _ => if is_dog { DOG } else { CAT }.into(),
        };
        entry.split_once(':').map_or((entry, text), |(name, text)| (name, text.into()))
    };
    let layout = |[some, more, paths]: [&'static str; 3]| {
        (some.split('|').chain(more.split('|')).map(file).collect(), paths.split('|').collect())
    };
    LAYOUTS.map(layout).into()
}

/// Writes the files, each text through `save`.
pub(super) fn build(files: &[(&str, String)], save: impl Fn(&str, &str) -> Vec<u8>) -> Folder {
    let folder = Folder::new();
    for (name, text) in files {
        _ = if text.is_empty() { folder.image(name) } else { folder.file(name, save(name, text)) };
    }
    folder
}

#[track_caller]
pub(super) fn assert_pets(folder: &Folder, path: &str) {
    let dataset = folder.clean(path);
    assert_eq!(dataset.classes, ["cat", "dog"], "{path}");
    assert_eq!(objects(&dataset.train), [[(1, BOX)]], "{path}");
    assert_eq!(objects(&dataset.valid), [[(0, BOX)]], "{path}");
    let alone = folder.check_with(path, Data::default(), VALID).accept().unwrap();
    assert_eq!(alone, Dataset { train: Vec::new(), ..dataset });
}

#[test]
fn every_layout_gives_the_same_data_whatever_junk_lies_about() {
    for (files, paths) in layouts() {
        let folder = build(&files, |_, text| text.into());
        for (name, _) in &files {
            let (parent, name) = name.rsplit_once('/').unwrap_or((".", name));
            let (fork, zipped) = (format!("._{name}"), format!("__MACOSX/{name}"));
            for junk in [".DS_Store", "Thumbs.db", &fork, &zipped] {
                folder.file(&format!("{parent}/{junk}"), [0, 5, 22, 7, 0xff]);
            }
        }
        let before = walkdir::WalkDir::new(folder.path("")).into_iter().count();
        paths.iter().for_each(|path| assert_pets(&folder, path));
        assert_eq!(walkdir::WalkDir::new(folder.path("")).into_iter().count(), before);
    }
}

#[test]
fn darknets_difficult_list_marks_validation_objects() {
    let folder = project(&["0 0.5 0.5 0.2 0.2"; 2]);
    folder.file("x.data", "valid=all.list\nnames=x.names\ndifficult=hard.list");
    folder.file("hard.list", "hard_0.png\nhard_1.png").file("hard_1.txt", "1 0.2 0.2 0.1 0.1");
    let valid = folder.check_with("x.data", Data::default(), VALID).accept().unwrap().valid;
    let marks = |sample: &Sample| Vec::from_iter(sample.objects.iter().map(|o| o.difficult));
    assert_eq!([marks(&valid[0]), marks(&valid[1])], [vec![false], vec![false, true]]);
}

#[test]
fn coco_keeps_its_ids_and_crowds() {
    let (folder, crowd) = (Folder::new(), "\"iscrowd\": 1, \"bbox\"");
    folder.image("a.png").file("val.json", coco("a.png", 17).replace("\"bbox\"", crowd));
    let dataset = folder.check_with("val.json", Data::default(), VALID).accept().unwrap();
    assert_eq!((dataset.category_ids, dataset.valid[0].id), (Some(vec![3, 17]), Some(42)));
    assert!(dataset.valid[0].objects[0].crowd);
}

#[test]
fn voc_years_merge_and_an_unlabelled_test_list_is_passed_over() {
    let folder = Folder::new();
    for (year, lists) in [("VOC2007", "a b a\nb c"), ("VOC2012", "d e d\ne f")] {
        for (split, ids) in ["train", "val", "trainval", "test"].into_iter().zip(lists.split(' ')) {
            folder.file(&format!("VOCdevkit/{year}/ImageSets/Main/{split}.txt"), ids);
            for id in ids.lines() {
                folder.image(&format!("VOCdevkit/{year}/JPEGImages/{id}.jpg"));
                if id != "f" {
                    folder.file(&format!("VOCdevkit/{year}/Annotations/{id}.xml"), xml("cat"));
                }
            }
        }
    }
    let stems = |path: &str, data: Data| {
        let dataset = folder.check_with(path, data, BOTH).accept().unwrap();
        [dataset.train, dataset.valid].map(|split| {
            String::from_iter(split.iter().map(|s| s.image.file_stem().unwrap().to_str().unwrap()))
        })
    };
    assert_eq!(stems("", Data::default()), ["abde", "c"]);
    assert_eq!(stems("VOCdevkit/VOC2012", Data::default()), ["d", "e"]);
    let named = |train: Option<&str>, valid: &str| Data {
        train_split: train.map(Into::into),
        valid_split: Some(valid.into()),
        ..Data::default()
    };
    assert_eq!(stems("VOCdevkit/VOC2007", named(None, "val")), ["a", "b"]);
    assert_eq!(stems("VOCdevkit/VOC2007", named(Some("val"), "test")), ["b", "c"]);
    let error = folder.check_with("", named(None, "tset"), BOTH).accept().unwrap_err();
    let expected = "no split `tset`; its splits: test, train, trainval, val";
    assert!(error.to_string().ends_with(expected), "{error}");
}

#[test]
fn class_folders_classify() {
    let folder = Folder::new();
    folder.image("a/train/dog/1.jpg").image("a/train/cat/x/1.jpg").image("a/val/dog/1.jpg");
    let dataset = folder.clean("a");
    assert_eq!(dataset.classes, ["cat", "dog"]);
    assert_eq!(objects(&dataset.train), [[(0, Bounds::WHOLE)], [(1, Bounds::WHOLE)]]);
    assert_eq!(objects(&dataset.valid), [[(1, Bounds::WHOLE)]]);
    folder.image("b/train/1.jpg").image("b/truck/2.jpg");
    assert_eq!(folder.clean("b").classes, ["train", "truck"]);
}

#[test]
fn class_folders_have_splits_under_longer_names_too() {
    for [train, valid] in [
        ["training_set", "test_set"],
        ["train/train", "test/test"],
        ["seg_train/seg_train", "seg_test/seg_test"],
    ] {
        let folder = Folder::new();
        for (split, class) in [train, valid].iter().cartesian_product(["cat", "dog"]) {
            folder.image(&format!("{split}/{class}/1.jpg"));
        }
        let (dataset, both) = (folder.clean(""), [0, 1].map(|class| [(class, Bounds::WHOLE)]));
        assert_eq!(dataset.classes, ["cat", "dog"]);
        assert_eq!([objects(&dataset.train), objects(&dataset.valid)], [both; 2]);
    }
    let folder = Folder::new();
    folder.image("a/train_station/images/1.jpg").image("a/test_tube/images/2.jpg");
    assert_eq!(folder.clean("a").classes, ["test_tube", "train_station"]);

    folder.image("b/may/dog/1.jpg").image("b/may/cat/1.jpg").image("b/june/cat/1.jpg");
    folder.image("b/may/cat/2.jpg");
    let named = Data { train_split: Some("may".into()), ..Data::default() };
    let held_out = |request| folder.check_with("b", named.clone(), request).dataset.valid;
    assert_eq!(held_out(Request { train: false, ..BOTH }), held_out(BOTH));
    let named = Data { valid_split: Some("june".into()), ..named };
    let dataset = folder.check_with("b", named, BOTH).accept().unwrap();
    assert_eq!((dataset.train.len(), objects(&dataset.valid)), (3, vec![vec![(0, Bounds::WHOLE)]]));
}

#[test]
fn a_darknet_classifier_takes_the_class_from_the_path() {
    let folder = Folder::new();
    let images = ["cat-dog/dog/1.png", "dog/2_cat.png", "dog/cat10.png", "cat-dog.png", "x.png"];
    images.iter().for_each(|image| _ = folder.image(image));
    folder.file("x.names", "cat\ndog\ncat10").file("x.data", "train=all.list\nlabels=x.names");
    folder.file("all.list", images[..3].join("\n"));
    let expected = [1, 0, 2].map(|class| [(class, Bounds::WHOLE)]);
    assert_eq!(objects(&folder.clean("x.data").train), expected);
    folder.file("all.list", images[..4].join("\n"));
    assert!(folder.check("x.data").problems[0].to_string().contains("all.list:4: "));
}

#[test]
fn a_tenth_is_held_out_but_never_from_a_darknet_project() {
    let folder = project(&[CAT; 30]);
    let Report { dataset, held_out, .. } = folder.check("x.data");
    assert_eq!((dataset.train.len(), dataset.valid.len(), held_out), (30, 0, false));
    let Report { dataset, held_out, .. } = folder.remove("x.data").check("");
    assert_eq!((dataset.train.len(), dataset.valid.len(), held_out), (27, 3, true));
    assert!(dataset.valid.iter().all(|sample| !dataset.train.contains(sample)));
    assert_eq!(folder.check_with("", Data::default(), VALID).dataset.valid, dataset.valid);
    let all = Data { valid_split: Some("all".into()), ..Data::default() };
    assert_eq!(folder.check_with("", all, VALID).dataset.valid.len(), 30);
}

#[test]
fn holding_out_puts_a_rare_class_on_both_sides_or_else_in_training() {
    for (rare, expected) in [(1, [1, 0]), (2, [1, 1])] {
        for first in 0..12 {
            let mut labels = [CAT; 13];
            labels[first..][..rare].fill(DOG);
            let Dataset { train, valid, .. } = project(&labels).remove("x.data").clean("");
            let dogs = |split: &[Sample]| split.iter().filter(|s| s.objects[0].class == 1).count();
            assert_eq!([dogs(&train), dogs(&valid)], expected, "from image {first}");
            assert!((2..=3).contains(&valid.len()));
        }
    }
    assert!(!project(&[CAT, DOG]).remove("x.data").check("").held_out);
}
