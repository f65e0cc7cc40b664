//! What is repaired, what gets a warning, and what stops training.

use super::*;

#[test]
fn repairs_are_made_and_counted() {
    let folder =
        project(&[&format!("{DOG}0 0.5 0.5 0 0.2\n{DOG}{CAT}"), "1 0.875 0.5 0.5 0.5", ""]);
    let report = folder.remove("2.txt").check("x.data");
    let expected = [
        "1 box with no area dropped",
        "1 box clipped to the image",
        "1 box dropped as duplicate",
        "1 image with no label file taken as background",
    ];
    assert_eq!(report.repairs(), expected);
    let lines: Vec<_> = report.problems.iter().map(|problem| problem.line).collect();
    assert_eq!(lines, [Some(2), Some(3), Some(1), None]);
    let tried = format!("tried {}", folder.path("2.txt").display());
    assert!(report.problems[3].message.contains(&tried));
    let clipped = Bounds::from_corners([0.625, 0.25, 1.0, 0.75]);
    let repaired = [vec![(1, BOX), (0, BOX)], vec![(1, clipped)], vec![]];
    assert_eq!(objects(&report.accept().unwrap().train), repaired);
}

#[test]
fn every_bad_line_is_listed_at_once_and_its_image_can_be_skipped() {
    let faults = [
        ("2 0.5 0.5 0.1 0.1", "class 2 is out of range; expected 0 to 1"),
        ("-1 0.5 0.5 0.1 0.1", "expected a whole number"),
        ("0.5 0.5 0.1 0.1 1", "expected a whole number"),
        ("dog 0.5 0.5 0.1 0.1", "`dog` is not a number"),
        ("0 20 10 8 4", "in pixels"),
        ("0 0.5 0.5 0.1", "has 4 numbers"),
        ("0 0,5 0,5 0,1", "has 4 numbers"),
        ("0 0.5 0.5 0.1 0.1 0.9", "has 6 numbers"),
        ("0,0,5,0,5,0,1,0,1", "reads two ways"),
        ("0 nan 0.5 0.1 0.1", "`nan` is not a number"),
        ("0 1.2 0.5 0.1 0.1", "centre is outside"),
        ("0 0.5 0.5 -0.1 0.1", "negative"),
        ("0 0.5 0.5 0.1 0.1\0", "not UTF-8"),
    ];
    let texts: Vec<_> =
        faults.iter().map(|(line, _)| format!("{CAT}\n{line}")).chain([DOG.into()]).collect();
    let folder = project(&texts);
    let report = folder.check("x.data");
    assert_eq!(report.errors(), faults.len());
    for (index, (_, message)) in faults.iter().enumerate() {
        let problem =
            report.problems.iter().find(|p| p.file.ends_with(format!("{index}.txt"))).unwrap();
        assert!(problem.line == Some(3) && problem.message.contains(message), "{problem}");
        assert!(!problem.message.contains("count from 1"));
    }
    assert!(report.accept().unwrap_err().to_string().ends_with("`--set data.skip_bad=true`"));
    let skipping = folder.check_with("x.data", Data { skip_bad: true, ..Data::default() }, BOTH);
    assert_eq!((skipping.bad_images, skipping.problems.len()), (faults.len(), faults.len()));
    assert_eq!(objects(&skipping.accept().unwrap().train), [[(1, BOX)]]);
}

#[track_caller]
fn assert_stops(folder: &Folder, path: &str, message: &str) {
    let error = folder.check(path).accept().unwrap_err().to_string();
    assert!(error.contains(message), "{error}");
}

#[test]
fn a_set_without_labels_or_boxes_stops() {
    assert_stops(&project(&["", ""]), "x.data", "no boxes at all");
    let folder = project(&[DOG; 4]);
    assert_eq!(folder.remove("0.txt").remove("1.txt").check("x.data").errors(), 0);
    assert_stops(folder.remove("2.txt"), "x.data", "3 of the 4 training images have no label file");
    assert_stops(&Folder::of("a.png"), "", "found images but no labels");
    assert_stops(&Folder::of(""), "", "holds no images");
    assert_stops(&Folder::of(""), "gone", "no such file or folder");
}

#[test]
fn missing_broken_and_huge_files_are_named_with_their_lines() {
    let stops = |file: &str, text: &[u8], message: &str| {
        let is_entry = file.ends_with("yaml") || file.ends_with("json");
        let path = if is_entry { file } else { "x.data" };
        assert_stops(project(&[DOG, CAT]).file(file, text), path, message);
    };
    stops("1.txt", b"2 0.5 0.5 0.1 0.1", "seem to count from 1");
    stops("1.txt", DOG.repeat(10_001).as_bytes(), "1.txt:10001: an image has 10001 boxes");
    stops("1.txt", &vec![0; 17 << 20], "over the limit of 16 MiB");
    stops("1.png", b"text", "1.png: cannot decode the image");
    stops("all.list", b"0.png\n\ngone.png", "all.list:3: cannot find the image `gone.png`");
    stops("x.names", b"cat\nb\xe4r", "x.names:2: this is not UTF-8");
    stops("x.data", b"\ntrain = gone.txt", "x.data:2: cannot find `gone.txt`");
    stops("x.data", b"train all.list", "x.data:1: expected `key = value`");
    stops("x.data", b"classes = 4000000000", "expected 1 to 100000");
    stops("x.yaml", b"train: .\nnc: 3\nnames: [a]", "x.yaml:2: `nc` is 3");
    stops("x.json", coco("0.png", 4).as_bytes(), "annotation 7: no category has id 4");
    stops("x.json", coco("0.png", 3).replace("20, 5]", "20 5]").as_bytes(), "x.json:2: ");
    for (text, message) in [
        (xml("dog").replace(">30<", ">?<"), "a.xml:5: <xmax> is `?`"),
        (xml("dog").replace("</bndbox>", ""), "a.xml:6: cannot read the XML"),
        ("<a>".repeat(100_000), "levels deep"),
    ] {
        assert_stops(Folder::of("a.png").file("a.xml", text), "", message);
    }
}

/// The data set in a folder of `files`, which must have one problem, whose message holds `text`.
#[track_caller]
fn doubtful(files: &str, text: &str) -> Dataset {
    let Report { problems, dataset, .. } = Folder::of(files).check("");
    assert!(problems.len() == 1 && problems[0].message.contains(text), "{problems:?}");
    dataset
}

const SPLIT: &str = "train/a.png|train/a.txt|val/b.png|val/b.txt";

#[test]
fn lists_of_classes_in_several_folders_must_agree() {
    let files = |list: &str| format!("{SPLIT}|train/classes.txt|val/classes.txt:{list}");
    for list in ["cat\ndog\nbird", ""] {
        assert_eq!(Folder::of(&files(list)).clean("").classes, ["cat", "dog"]);
    }
    doubtful(&files("dog\ncat"), "class 0 is `dog` here and `cat` in");
}

#[test]
fn images_outside_the_splits_or_the_classes_are_counted() {
    let files = format!("{SPLIT}|test/c.png|test/c.txt|d.png|d.txt|more/e.png|more/e.txt");
    let dataset = doubtful(&files, "2 such images are in no split's folder");
    assert_eq!((dataset.train.len(), dataset.valid.len()), (1, 1));
    let listed = "a.png|a.txt|b.png|b.txt|train.txt:a.png|val.txt:./b.png";
    doubtful(&format!("{listed}|new.png|new.txt"), "1 such images are in no split's list");
    for unused in ["test.txt:c.png", "testing.txt:c.png|x.data:train=train.txt\nvalid=val.txt"] {
        Folder::of(&format!("{listed}|c.png|c.txt|{unused}")).clean("");
    }
    let second =
        format!("{listed}|c.png|c.txt|train2.txt:c.png|x.data:train=train.txt\nvalid=val.txt");
    doubtful(&second, "1 such images are in no split's list");
    let namesakes = "t/1.png|t/1.txt|t/2.png|t/2.txt|v/0.png|v/0.txt|v/1.png|v/2.png|v/3.png|x/2.png|\
                     train.txt:t/1.png\nt/2.png|val.txt:v/0.png|test.txt:x/2.png\nv/3.png";
    doubtful(namesakes, "2 such images are in no split's list");
    doubtful("a.png|b.png|a_train.json|b_train.json|val.json", "holds the same split");
    let unlabelled = r#"test.json:{"images": [{"id": 1, "file_name": "\u0063.png"}]}"#;
    let coco = format!("a.png|b.png|c.png|train.json|val.json|{unlabelled}");
    doubtful(&format!("{coco}|new.png"), "1 such images are in no split's list");
    let apart = "train/a.png|train/c.png|val/b.png|test/c.png|\
                 annotations/train.json|annotations/val.json";
    doubtful(&format!("{apart}|annotations/{unlabelled}"), "1 such images are in no split's list");
    let below = "images/a.png|images/a.txt|images/b.png|images/b.txt|images/c.png|c.png|\
                 train.txt:a.png|val.txt:b.png|test.txt:c.png";
    Folder::of(below).clean("");
    let voc = "ImageSets/train.txt:a|ImageSets/val.txt:b|ImageSets/spare.txt:c.1|images/a.png|\
               images/b.png|images/c.1.png|images/new.png|Annotations/a.xml|Annotations/b.xml";
    doubtful(voc, "1 such images are in no split's list");
    let yaml = "data.yaml:{nc: 2, train: train.txt, val: val.txt}";
    doubtful(&format!("{listed}|{yaml}|new.png|new.txt"), "1 such images are in no split's list");
    let files = "train/cat/1.jpg|train/dog/1.jpg|test/images/1.jpg";
    assert_eq!(doubtful(files, "in no class that is trained on").classes, ["cat", "dog"]);
    doubtful(&format!("{files}|test/dog/2.jpg"), "its class `images` has no training images");
}

#[test]
fn overlapping_splits_get_a_warning_even_under_other_names() {
    let report = Folder::of(SPLIT).file("val/b.png", picture("train/a.png")).check("");
    assert!(report.errors() == 0 && report.problems[0].message.contains("overlap"));
}

#[test]
fn each_fault_counts_once() {
    let folder = project(&["0 0.9 0.5 0.4 0.1"]);
    folder.file("x.data", "train=all.list\nvalid=all.list");
    assert_eq!(folder.check("x.data").repairs(), ["1 box clipped to the image"]);
    let object = "<object><name>a</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>1</xmax><ymax>1</ymax></bndbox></object>";
    let folder = Folder::of(&format!("a.png|a.xml:<annotation>{object}{object}</annotation>"));
    assert_eq!(folder.check("").repairs(), ["2 boxes with no area dropped"]);
}

#[test]
fn holding_out_an_unlabelled_image_stops_nothing() {
    for unlabelled in ["0.txt", "1.txt", "2.txt"] {
        assert_eq!(project(&[DOG; 3]).remove("x.data").remove(unlabelled).check("").errors(), 0);
    }
}
