//! Darknet's spelling of the commands, on a copy of a golden case.

use std::collections::BTreeSet;
use std::fs::{self, File};

use serde_json::Value;
use tempfile::{TempDir, tempdir};
use trainer::config::Config;
use trainer::format::{LayerWeights, Weights, darknet};

use crate::common::{Run, repository, trainer};

const MODEL: &str = "x.data net.cfg before.weights";

fn project() -> TempDir {
    let (folder, case) = (tempdir().unwrap(), repository("tests/golden/no-bn"));
    for entry in walkdir::WalkDir::new(&case).min_depth(1).into_iter().map(Result::unwrap) {
        let copy = folder.path().join(entry.path().strip_prefix(&case).unwrap());
        match entry.file_type().is_dir() {
            true => fs::create_dir(copy).unwrap(),
            false => fs::write(copy, fs::read(entry.path()).unwrap()).unwrap(),
        }
    }
    folder
}

#[test]
fn train_writes_and_continues_darknets_backup_files() {
    let folder = project();
    let train = |words: &str| trainer(&folder, &format!("detector train x.data net.cfg {words}"));
    let read = |name: &str| fs::read(folder.path().join("backup").join(name)).unwrap();
    let step = |name: &str| u64::from_le_bytes(read(name)[12..20].try_into().unwrap()) / 4;
    train("-dont_show -map -i 0 --set train.steps=3").succeeds();
    assert_eq!(["last", "best", "final"].map(|end| step(&format!("net_{end}.weights"))), [3; 3]);
    let first = read("net_final.weights");
    train("backup/net_last.weights --set train.steps=3").fails_with("-clear");
    train("backup/net_last.weights --set train.steps=5").succeeds();
    assert_eq!(step("net_final.weights"), 5);
    train("backup/net_last.weights -clear --set train.steps=2").succeeds();
    assert_eq!(step("net_final.weights"), 2);
    assert_eq!(read("net_final.1.weights"), first, "an earlier run's file is kept");
    let layers = Config::load(&folder.path().join("net.cfg"), &[]).unwrap().network().unwrap();
    let values: usize = LayerWeights::lengths(layers.nodes[0].filters()).iter().sum();
    fs::write(folder.path().join("cut.weights"), &first[..20 + 4 * values]).unwrap();
    let log = train("cut.weights -mjpeg_port 8090 --set train.steps=4").succeeds().stderr;
    assert!(log.contains("cut.weights lacks layer"), "{log}");
    let other = repository("tests/golden/classifier");
    for (from, to) in [("before.weights", "other.weights"), ("net.cfg", "other.cfg")] {
        fs::copy(other.join(from), folder.path().join(to)).unwrap();
    }
    train("other.weights -clear --set layers.0.filters=3 --set layers.2.filters=3")
        .fails_with("bytes, and this network takes");
    train("before.weights -clear --set net.classes=80").fails_with("80 classes and the data has 3");
}

#[test]
fn map_gives_evals_figure_under_darknets_protocol() {
    let folder = project();
    let ours = "eval net.cfg --weights before.weights --data x.data --iou 0.1 --points 11 --json";
    let mean = trainer(&folder, ours).succeeds().json()["darknet"].as_f64().unwrap();
    let output =
        trainer(&folder, &format!("detector map {MODEL} -iou_thresh 0.1 -points 11")).succeeds();
    assert!(mean > 0.0 && output.stdout.contains(&format!("(mAP@0.10) = {mean:.6}")));
    trainer(&folder, "detector map x.data net.cfg").exits(2);
    trainer(&folder, &format!("detector map {MODEL} -tresh 0.1")).exits(2);
}

#[test]
fn test_and_valid_report_darknets_detections_in_its_layouts() {
    let folder = project();
    let path = |name: &str| folder.path().join(name);
    let json =
        |name: &str| serde_json::from_slice::<Value>(&fs::read(path(name)).unwrap()).unwrap();
    let best = json("expected.json")["detections"][0].clone();
    let [score, x, w] = ["score", "x", "w"].map(|key| best[key].as_f64().unwrap());
    let (name, left) = (format!("kind0{}", best["class"]), 32.0 * (x - w / 2.0));

    let mut test =
        trainer(&folder, &format!("detector test {MODEL} -ext_output -thresh 0.1 -out r.json"));
    let printed = test.stdin(File::open(path("all.list")).unwrap()).succeeds().stdout;
    assert!(
        printed.contains(&format!("{name}: {:.0}%\t(left_x: {left:4.0}", 100.0 * score)),
        "{printed}"
    );
    let frames = json("r.json");
    assert_eq!(frames[3]["frame_id"], 4);
    let found = frames[0]["objects"][0]["relative_coordinates"]["center_x"].as_f64().unwrap();
    assert!((found - x).abs() < 1e-3 && path("predictions.jpg").exists());
    trainer(&folder, &format!("detector test {MODEL} images/0.png -out x.data"))
        .fails_with("overwritten");

    let names = fs::read_to_string(path("x.names")).unwrap();
    fs::write(path("x.names"), names.replace(&name, "../up")).unwrap();
    trainer(&folder, &format!("detector valid {MODEL}")).succeeds();
    let text = fs::read_to_string(path("results/comp4_det_test____up.txt")).unwrap();
    let row: Vec<f64> = text.split_whitespace().take(3).map(|word| word.parse().unwrap()).collect();
    assert!(
        row[0] == 0.0
            && (row[1] - score).abs() < 1e-3
            && (row[2] - left.max(0.0) - 1.0).abs() < 0.05
    );
}

#[test]
fn valid_writes_cocos_own_ids_and_needs_no_labels() {
    let folder = project();
    let path = |name: &str| folder.path().join(name);
    let config = Config::load(&path("net.cfg"), &["net.classes=80".into()]).unwrap();
    let network = config.network().unwrap();
    darknet::write(&path("80.weights"), &network, &Weights::zeros(&network), 0).unwrap();
    fs::copy(path("images/0.png"), path("COCO_val2014_000000000042.png")).unwrap();
    fs::write(path("test.list"), "COCO_val2014_000000000042.png").unwrap();
    fs::write(path("coco.data"), "valid = test.list\neval = coco").unwrap();
    trainer(&folder, "detector valid coco.data net.cfg 80.weights --set net.classes=80").succeeds();
    let results = fs::read(path("results/coco_results.json")).unwrap();
    let results: Vec<Value> = serde_json::from_slice(&results).unwrap();
    let ids = |key: &str| BTreeSet::from_iter(results.iter().map(|one| one[key].as_u64().unwrap()));
    let categories = Vec::from_iter(ids("category_id"));
    assert_eq!(ids("image_id"), [42].into());
    assert_eq!([0, 11, 24, 60, 79].map(|class| categories[class]), [1, 13, 27, 67, 90]);
}

#[test]
fn calc_anchors_finds_the_sizes_that_the_boxes_have() {
    let folder = project();
    for image in 0..4 {
        for place in ["images", "labels"] {
            let labels = "0 .5 .5 .1 .2\n1 .5 .5 .6 .4\n";
            fs::write(folder.path().join(format!("{place}/{image}.txt")), labels).unwrap();
        }
    }
    let command = "detector calc_anchors x.data -num_of_clusters 2 -width 200 -height 100";
    assert_eq!(trainer(&folder, command).succeeds().stdout, "anchors = 20,20, 120,40\n");
    assert_eq!(fs::read_to_string(folder.path().join("anchors.txt")).unwrap(), "20,20, 120,40\n");
}
