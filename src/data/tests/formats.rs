//! Each layout of one data set: a dog to train on and a cat to validate.

use super::*;

const SPLIT_INSIDE: &str =
    "images/train/a.png|labels/train/a.txt|images/val/b.png|labels/val/b.txt";
const SPLIT_OUTSIDE: &str =
    "train/images/a.png|train/labels/a.txt|valid/images/b.png|valid/labels/b.txt";
const LISTED: &str = "images/a.png|labels/a.txt|images/b.png|labels/b.txt|\
                      train.txt:./images/a.png\n|val.txt:images\\b.png\n";
const VOC: &str = "JPEGImages/a.jpg|JPEGImages/b.JPG|Annotations/a.xml|Annotations/b.XML";

/// Each is two sets of files, and then the paths that must all read them.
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

/// Each layout's files, and the paths that read them.
pub(super) fn layouts() -> Vec<(String, Vec<&'static str>)> {
    LAYOUTS.map(|[some, more, paths]| (format!("{some}|{more}"), paths.split('|').collect())).into()
}

#[track_caller]
pub(super) fn assert_pets(folder: &Folder, path: &str) {
    let dataset = folder.clean(path);
    assert_eq!(dataset.classes, ["cat", "dog"], "{path}");
    assert_eq!(objects(&dataset.train), [[(1, BOX)]], "{path}");
    assert_eq!(objects(&dataset.valid), [[(0, BOX)]], "{path}");
    assert_eq!(folder.scored(path), Dataset { train: Vec::new(), ..dataset });
}

#[test]
fn every_layout_gives_the_same_data_whatever_junk_lies_about() {
    for (files, paths) in layouts() {
        let folder = Folder::of(&files);
        for (name, _) in texts(&files) {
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
    let valid = folder.scored("x.data").valid;
    let marks = |sample: &Sample| Vec::from_iter(sample.objects.iter().map(|o| o.difficult));
    assert_eq!([marks(&valid[0]), marks(&valid[1])], [vec![false], vec![false, true]]);
}

#[test]
fn coco_keeps_its_ids_crowds_and_nameless_categories() {
    let (folder, crowd) = (Folder::of("a.png"), "\"iscrowd\": 1, \"bbox\"");
    folder.file("val.json", coco("a.png", 17).replace("\"bbox\"", crowd));
    let dataset = folder.scored("val.json");
    assert_eq!((dataset.category_ids, dataset.valid[0].id), (Some(vec![3, 17]), Some(42)));
    assert!(dataset.valid[0].objects[0].crowd);
    folder.file("x.json", coco("a.png", 17).replace("dog", "").replace("\"cat\"", "\" \""));
    assert_eq!(folder.clean("x.json").classes, ["3", "17"]);
}

#[test]
fn exported_detections_are_no_part_of_a_data_set() {
    let folder = Folder::of("b.png|annotations/instances.json");
    let before = folder.clean("");
    assert_eq!(folder.file("annotations/detections.json", "[\n]\n").clean(""), before);
    assert_eq!(folder.file("found/b.txt", DOG).file("found/results.jsonl", "").clean(""), before);
    let adopted = Folder::of("a.png|a.txt|results.jsonl:|metadata.json:{}");
    assert_eq!(objects(&adopted.clean("").train), [[(1, BOX)]]);
}

fn named(train: Option<&str>, valid: Option<&str>) -> Data {
    let [train_split, valid_split] = [train, valid].map(|name| name.map(Into::into));
    Data { train_split, valid_split, ..Data::default() }
}

#[test]
fn voc_years_merge_and_an_unlabelled_test_list_is_passed_over() {
    let folder = Folder::of("");
    for (year, lists) in [("VOC2007", "a b a\nb c"), ("VOC2012", "d e d\ne f")] {
        for (split, ids) in ["train", "val", "trainval", "test"].into_iter().zip(lists.split(' ')) {
            folder.file(&format!("VOCdevkit/{year}/ImageSets/Main/{split}.txt"), ids);
            for id in ids.lines() {
                folder.file(&format!("VOCdevkit/{year}/JPEGImages/{id}.jpg"), picture(id));
                folder.file(&format!("VOCdevkit/{year}/Annotations/{id}.xml"), xml("cat"));
            }
        }
    }
    folder.remove("VOCdevkit/VOC2012/Annotations/f.xml");
    for (path, data, expected) in [
        ("", Data::default(), ["abde", "c"]),
        ("VOCdevkit/VOC2012", Data::default(), ["d", "e"]),
        ("VOCdevkit/VOC2007", named(None, Some("val")), ["a", "b"]),
        ("VOCdevkit/VOC2007", named(Some("val"), Some("test")), ["b", "c"]),
    ] {
        let Dataset { train, valid, .. } = folder.check_with(path, data, BOTH).accept().unwrap();
        let stems =
            [train, valid].map(|split| split.iter().map(|s| files::stem(&s.image)).join(""));
        assert_eq!(stems, expected);
    }
    let error = folder.check_with("", named(None, Some("tset")), BOTH).accept().unwrap_err();
    let expected = "no split `tset`; its splits: test, train, trainval, val";
    assert!(error.to_string().ends_with(expected), "{error}");
}

/// The class of each of a classifier's images.
#[track_caller]
fn classes(samples: &[Sample]) -> Vec<usize> {
    let objects = objects(samples).into_iter().map(|all| all.into_iter().exactly_one().unwrap());
    objects.inspect(|one| assert_eq!(one.1, Bounds::WHOLE)).map(|one| one.0).collect()
}

#[test]
fn class_folders_classify_under_any_usual_names_of_splits() {
    for [train, valid] in [
        ["train", "val"],
        ["training_set", "test_set"],
        ["train/train", "test/test"],
        ["seg_train/seg_train", "seg_test/seg_test"],
    ] {
        let files = format!("{train}/dog/1.jpg|{train}/cat/x/1.jpg|{valid}/dog/1.jpg");
        for (more, scored) in [(String::new(), &[1][..]), (format!("|{valid}/cat/1.jpg"), &[0, 1])]
        {
            let dataset = Folder::of(&(files.clone() + &more)).clean("");
            assert_eq!(dataset.classes, ["cat", "dog"]);
            assert_eq!([classes(&dataset.train), classes(&dataset.valid)], [&[0, 1], scored]);
        }
    }
    assert_eq!(Folder::of("train/1.jpg|truck/2.jpg").clean("").classes, ["train", "truck"]);
    let folder = Folder::of("train_station/images/1.jpg|test_tube/images/2.jpg");
    assert_eq!(folder.clean("").classes, ["test_tube", "train_station"]);

    let folder = Folder::of("may/dog/1.jpg|may/cat/1.jpg|may/cat/2.jpg|june/cat/1.jpg");
    let held_out = |request| folder.check_with("", named(Some("may"), None), request).dataset.valid;
    assert_eq!(held_out(Request { train: false, ..BOTH }), held_out(BOTH));
    let dataset = folder.check_with("", named(Some("may"), Some("june")), BOTH).accept().unwrap();
    assert_eq!((dataset.train.len(), classes(&dataset.valid)), (3, vec![0]));
}

#[test]
fn a_darknet_classifier_takes_the_class_from_the_path() {
    let images = ["cat-dog/dog/1.png", "dog/2_cat.png", "dog/cat10.png", "cat-dog.png", "x.png"];
    let folder = Folder::of(&images.join("|"));
    folder.file("x.names", "cat\ndog\ncat10").file("x.data", "train=all.list\nlabels=x.names");
    folder.file("all.list", images[..3].join("\n"));
    assert_eq!(classes(&folder.clean("x.data").train), [1, 0, 2]);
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
    assert_eq!(folder.scored("").valid, dataset.valid);
    assert_eq!(folder.check_with("", named(None, Some("all")), VALID).dataset.valid.len(), 30);
}

#[test]
fn holding_out_leaves_a_rare_class_a_training_image_and_scores_one_that_can_spare_it() {
    for (rare, first) in itertools::iproduct!([1, 2, 5], 0..9) {
        let mut labels = [CAT; 13];
        labels[first..][..rare].fill(DOG);
        let Dataset { train, valid, .. } = project(&labels).remove("x.data").clean("");
        let dogs = |split: &[Sample]| split.iter().filter(|s| s.objects[0].class == 1).count();
        assert!(dogs(&train) > 0 && (rare < 5 || dogs(&valid) > 0), "{rare} from image {first}");
        assert!(valid.len() == 2 || rare == 5 && valid.len() == 3, "{rare} from image {first}");
    }
    assert!(!project(&[CAT, DOG]).remove("x.data").check("").held_out);
}
