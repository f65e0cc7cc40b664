//! `detect`, `classify` and `eval`.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::common::{Folder, Run, list, shared, trainer};

/// Runs `command` on a golden case's network.
fn golden(folder: &Folder, command: &str, rest: &str) -> Command {
    let model = "net.cfg --weights before.weights --set kernels.precision=f32";
    folder.run(&format!("{command} {model} {rest}"))
}

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn gap(a: &Value, b: &Value) -> f64 {
    (a.as_f64().unwrap() - b.as_f64().unwrap()).abs()
}

#[test]
fn detections_are_darknets() {
    for case in ["region", "reorg", "yolo-mse", "yolo-ciou", "new-coords"] {
        let folder = Folder::golden(case);
        let expected = folder.json("expected.json");
        let flags =
            format!("images --json --nms 1 --threshold {}", expected["detection_threshold"]);
        let images = lines(&golden(&folder, "detect", &flags).succeeds().stdout);
        let (ours, theirs) = (list(&images[0]["detections"]), list(&expected["detections"]));
        assert_eq!(ours.len().min(20), theirs.len(), "{case}");
        for (ours, theirs) in ours.iter().zip(theirs) {
            for key in ["class", "score", "x", "y", "w", "h"] {
                let tolerance = 1e-4 * theirs[key].as_f64().unwrap().abs().max(1.0);
                assert!(gap(&ours[key], &theirs[key]) <= tolerance, "{case}: {ours} {theirs}");
            }
        }
    }
}

#[test]
fn probabilities_are_darknets_and_eval_counts_them() {
    let folder = Folder::golden("classifier");
    let expected = folder.json("expected.json");
    let expected = list(&expected["probabilities"]);
    let flags = "images --json --top 99 --names x.names";
    let images = lines(&golden(&folder, "classify", flags).succeeds().stdout);
    assert_eq!(list(&images[0]["top"]).len(), expected.len());
    for guess in list(&images[0]["top"]) {
        assert!(gap(&guess["score"], &expected[guess["class"].as_u64().unwrap() as usize]) < 1e-4);
    }

    let accuracy = |top: usize| {
        let is_right = |image: &&Value| {
            let mut names = list(&image["top"]).iter().take(top).map(|guess| &guess["name"]);
            names.any(|name| image["image"].as_str().unwrap().contains(name.as_str().unwrap()))
        };
        images.iter().filter(is_right).count() as f64 / images.len() as f64
    };
    let scores = golden(&folder, "eval", "--data x.data --json").succeeds().json();
    assert_eq!([&scores["top1"], &scores["top5"]], [&accuracy(1), &accuracy(5)]);
    golden(&folder, "detect", "images").fails_with("trainer classify");
    golden(&Folder::golden("region"), "classify", "images").fails_with("trainer detect");
}

#[test]
fn a_pretrained_detector_finds_what_darknet_does() {
    let Some(folder) = shared("pretrained") else { return };
    let words = "detect yolo-fastest-1.1.cfg --weights yolo-fastest-1.1.weights --names coco.names";
    let expected: Value =
        fs::read_to_string(folder.join("expected.json")).unwrap().parse().unwrap();
    for (file, theirs) in expected.as_object().unwrap() {
        let image = trainer(&folder, words).args([file, "--json"]).succeeds().json();
        let ours = list(&image["detections"]);
        assert_eq!(ours.len(), list(theirs).len(), "{file}");
        for theirs in list(theirs) {
            let is_close = |ours: &Value| {
                ours["name"] == theirs["name"]
                    && gap(&ours["score"], &theirs["score"]) <= 0.03
                    && ["x", "y", "w", "h"].iter().all(|key| gap(&ours[key], &theirs[key]) <= 0.01)
            };
            assert!(ours.iter().any(is_close), "{file}: no {theirs} in {image}");
        }
    }
}

#[test]
fn detect_saves_every_image_apart_and_overwrites_no_input() {
    let (folder, image) = (Folder::golden("region"), "images/0.png");
    ["in/a-2.png", "in/a.jpg", "in/deeper/a.png"].iter().for_each(|name| folder.copy(image, name));
    folder.write("in/a0-broken.png", "not an image");
    let (out, flags) = (folder.path("out"), "in --json --threshold 0.1 --out");
    let detect = |out, failure| golden(&folder, "detect", flags).arg(out).fails_with(failure);
    for _earlier_results_may_be_replaced in 0..2 {
        let output = detect("out", "1 of 4 images could not be read").logs("a0-broken.png");
        assert_eq!(folder.text("out/results.jsonl"), output.stdout);
        let images = lines(&output.stdout);
        assert_eq!((images.len(), fs::read_dir(&out).unwrap().count()), (3, 8));
        for (stem, image) in ["a-2", "a", "a-3"].iter().zip(&images) {
            assert_eq!(image["detections"], images[0]["detections"]);
            let labels = folder.text(format!("out/{stem}.txt")).lines().count();
            assert!(labels == list(&image["detections"]).len() && labels > 0);
            assert_eq!(image::image_dimensions(out.join(format!("{stem}.jpg"))).unwrap(), (32, 32));
        }
    }

    detect("in", "holds the input");
    folder.write("mine/results.jsonl", "{}");
    detect("mine", "results.jsonl would be overwritten");
    // A correction counts even if an earlier run gave the same.
    let predicted = folder.text("out/a.txt");
    golden(&folder, "detect", "in/a.jpg --threshold 1 --out out").succeeds();
    folder.write("out/a.txt", &predicted);
    detect("out", "a.txt would be overwritten");
    assert_eq!(folder.text("out/a.txt"), predicted);
    folder.write("out/a.txt", "");
    folder.write("out/a.jpg", "");
    detect("out", "1 of 4 images could not be read");
    folder.copy(image, "out/a.jpg");
    detect("out", "a.jpg would be overwritten");
    assert_eq!(folder.read("in/a.jpg"), folder.read(image));
}

#[test]
fn a_closed_pipe_does_not_cut_the_saved_results_short() {
    let (folder, (reader, writer)) = (Folder::golden("region"), std::io::pipe().unwrap());
    drop(reader);
    golden(&folder, "detect", "images --out out").stdout(writer).succeeds();
    assert_eq!(lines(&folder.text("out/results.jsonl")).len(), 4);
}

#[test]
fn a_model_scores_full_marks_on_its_own_labels() {
    let folder = Folder::golden("region");
    // Tiny anchors keep the boxes inside the image, where labels are not clipped.
    let small = "--set layers.10.anchors=[[0.1,0.1],[0.1,0.2],[0.2,0.1]] --threshold 0.1";
    let words = format!("images {small} --save labels,labels --out data");
    let output = golden(&folder, "detect", &words).succeeds();
    assert!(!output.stderr.contains("has changed"));
    (0..4).for_each(|at| folder.copy(format!("images/{at}.png"), format!("data/{at}.png")));
    folder.write("data/classes.txt", "<a>&\n../b\n\"c\"\n");
    let flags = format!("{small} --split all --json --data data --out report --coco");
    let eval = |file: &str| golden(&folder, "eval", &format!("{flags} data/{file}"));
    let scores = eval("results.out").succeeds().json();
    assert_eq!([&scores["map50"], &scores["voc07"], &scores["voc_area"]], [&1.0; 3], "{scores}");
    let labels: u64 =
        list(&scores["per_class"]).iter().map(|c| c["labels"].as_u64().unwrap()).sum();
    assert!(labels > 0);
    for chart in ["confusion.svg", "precision_recall.svg"] {
        let svg = folder.text(format!("report/{chart}"));
        let document = roxmltree::Document::parse(&svg).unwrap();
        assert!(document.descendants().any(|node| node.text().is_some_and(|t| t.contains("<a>&"))));
    }
    for sheet in ["detections.jpg", "worst.jpg"] {
        image::open(folder.path("report").join(sheet)).unwrap();
    }
    assert!(list(&folder.json("data/results.out")).len() as u64 >= labels);
    eval("0.txt").fails_with("would be overwritten");
}

#[test]
fn classes_that_are_digits_match_by_name() {
    let folder = Folder::golden("region");
    folder.write("x.names", "0\n1\n2\n");
    folder.run("export net.cfg --weights before.weights --to m.safetensors").succeeds();
    let labels = || {
        let scores = folder.run("eval m.safetensors --data x.data --json").succeeds().json();
        let classes = list(&scores["per_class"]).iter();
        Vec::from_iter(classes.map(|class| (class["name"].to_string(), class["labels"].clone())))
    };
    let mut expected = labels();
    assert_ne!(expected[0].1, expected[2].1);
    (expected[0].1, expected[2].1) = (expected[2].1.clone(), expected[0].1.clone());
    folder.write("x.names", "2\n1\n0\n");
    assert_eq!(labels(), expected);
}

#[test]
fn a_letterbox_has_no_detections_in_its_padding() {
    let folder = Folder::golden("yolo-mse");
    image::RgbImage::new(400, 20).save(folder.path("strip.png")).unwrap();
    let words = "detect net.cfg --weights before.weights strip.png --json --threshold 0 --set net.letterbox=true";
    let found = folder.run(words).succeeds().json();
    assert!(!list(&found["detections"]).is_empty());
    for one in list(&found["detections"]) {
        assert!(gap(&one["y"], &0.5.into()) <= 0.501 + one["h"].as_f64().unwrap() / 2.0, "{one}");
    }
}
