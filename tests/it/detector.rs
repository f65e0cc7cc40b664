//! Darknet's spelling of the commands, on a copy of a golden case.

use std::collections::BTreeSet;
use std::fs::File;
use std::process::Command;

use trainer::config::Config;
use trainer::format::{LayerWeights, Weights, darknet};

use crate::common::{Folder, Run, list, repository};

fn run(folder: &Folder, action: &str, rest: &str) -> Command {
    folder.run(&format!("detector {action} x.data net.cfg before.weights {rest}"))
}

#[cfg(unix)]
#[test]
fn backup_files_follow_a_project_whose_runs_lie_elsewhere() {
    let (scratch, old, new) = (Folder::new(), Folder::golden("no-bn"), Folder::golden("no-bn"));
    for project in [&old, &new] {
        std::os::unix::fs::symlink(scratch.path(""), project.path("runs")).unwrap();
    }
    old.run("detector train x.data net.cfg --set train.steps=1").succeeds();
    std::fs::rename(old.path("backup"), new.path("backup")).unwrap();
    // Another project takes the old place, and a third lies above a link of its own.
    let third = Folder::new();
    std::os::unix::fs::symlink(scratch.path(""), third.path("runs")).unwrap();
    let last = "backup/net_last.weights";
    [&old, &third].iter().for_each(|other| other.copy(old.path("before.weights"), last));
    for (steps, way) in [(2u64, &new), (3, &third)] {
        let mut resume = new.run(&format!("train --set train.steps={steps} --resume"));
        resume.arg(way.path("runs/net")).succeeds();
        assert_eq!(new.read(last)[12..20], (4 * steps).to_le_bytes());
    }
    for other in [&old, &third] {
        assert!(other.read(last) == old.read("before.weights"));
    }
}

#[test]
fn train_writes_and_continues_darknets_backup_files() {
    let folder = Folder::golden("no-bn");
    let train = |words: &str| folder.run(&format!("detector train x.data net.cfg {words}"));
    let read = |name: &str| folder.read(format!("backup/{name}"));
    let step = |name: &str| u64::from_le_bytes(read(name)[12..20].try_into().unwrap()) / 4;
    train("-dont_show -map -i 0 --set train.steps=3").succeeds();
    assert_eq!(["last", "best", "final"].map(|end| step(&format!("net_{end}.weights"))), [3; 3]);
    let first = read("net_final.weights");
    train("backup/net_last.weights --set train.steps=3").fails_with("-clear");
    train("backup/net_last.weights --set train.steps=5").succeeds();
    assert_eq!(step("net_final.weights"), 5);
    let resume = |words: &str| folder.run(&format!("train --resume {words}"));
    resume("net --set train.steps=6").current_dir(folder.path("runs")).succeeds();
    resume("runs/net --set train.steps=7 --out fork").succeeds();
    assert_eq!(step("net_last.weights"), 6);
    let rename = |from, to| std::fs::rename(folder.path(from), folder.path(to)).unwrap();
    rename("backup", "away");
    resume("runs/net --set train.steps=7").succeeds().logs("its folder is gone");
    rename("away", "backup");
    #[cfg(unix)]
    std::os::unix::fs::symlink("runs/net", folder.path("latest")).unwrap();
    let other_path = if cfg!(unix) { "latest" } else { "runs/net" };
    resume(&format!("{other_path} --set train.steps=8")).succeeds();
    assert_eq!(step("net_last.weights"), 8);
    train("backup/net_last.weights -clear --set train.steps=2").succeeds();
    assert_eq!(step("net_final.weights"), 2);
    assert_eq!(read("net_final.1.weights"), first, "an earlier run's file is kept");
    let layers = folder.config("net.cfg").network().unwrap();
    let values: usize = LayerWeights::lengths(layers.nodes[0].filters()).iter().sum();
    folder.write("cut.weights", &first[..20 + 4 * values]);
    let output = train("cut.weights -mjpeg_port 8090 --set train.steps=4").succeeds();
    output.logs("cut.weights lacks layer");
    folder.copy(repository("tests/golden/classifier/before.weights"), "other.weights");
    folder.copy(repository("tests/golden/classifier/net.cfg"), "other.cfg");
    train("other.weights -clear --set layers.0.filters=3 --set layers.2.filters=3")
        .fails_with("bytes, and this network takes");
    train("before.weights -clear --set net.classes=80").fails_with("80 classes and the data has 3");
}

#[test]
fn map_gives_evals_figure_under_darknets_protocol() {
    let folder = Folder::golden("no-bn");
    let ours = "eval net.cfg --weights before.weights --data x.data --iou 0.1 --points 11 --json";
    let mean = folder.run(ours).succeeds().json()["darknet"].as_f64().unwrap();
    let output = run(&folder, "map", "-iou_thresh 0.1 -points 11").succeeds();
    assert!(mean > 0.0 && output.stdout.contains(&format!("(mAP@0.10) = {mean:.6}")));
    folder.run("detector map x.data net.cfg").exits(2);
    run(&folder, "map", "-tresh 0.1").exits(2);
}

#[test]
fn test_and_valid_report_darknets_detections_in_its_layouts() {
    let folder = Folder::golden("no-bn");
    let best = folder.json("expected.json")["detections"][0].clone();
    let [score, x, w] = ["score", "x", "w"].map(|key| best[key].as_f64().unwrap());
    let (name, left) = (format!("kind0{}", best["class"]), 32.0 * (x - w / 2.0));

    let mut test = run(&folder, "test", "-ext_output -thresh 0.1 -out r.json");
    let printed = test.stdin(File::open(folder.path("all.list")).unwrap()).succeeds();
    printed.prints(&format!("{name}: {:.0}%\t(left_x: {left:4.0}", 100.0 * score));
    let frames = folder.json("r.json");
    assert_eq!(frames[3]["frame_id"], 4);
    let found = frames[0]["objects"][0]["relative_coordinates"]["center_x"].as_f64().unwrap();
    assert!((found - x).abs() < 1e-3 && folder.path("predictions.jpg").exists());
    run(&folder, "test", "images/0.png -out x.data").fails_with("overwritten");

    let names = folder.text("x.names");
    folder.write("x.names", names.replace(&name, "../up"));
    run(&folder, "valid", "").succeeds();
    let text = folder.text("results/comp4_det_test____up.txt");
    let row: Vec<f64> = text.split_whitespace().take(3).map(|word| word.parse().unwrap()).collect();
    assert!(row[0] == 0.0 && (row[1] - score).abs() < 1e-3);
    assert!((row[2] - left.max(0.0) - 1.0).abs() < 0.05);
}

#[test]
fn a_line_of_standard_input_that_is_not_utf8_hides_no_later_image() {
    let folder = Folder::golden("no-bn");
    folder.write("list", b"\xef\xbb\xbfimages/0.png\r\n\ncaf\xe9.png\nimages/1.png");
    let mut test = run(&folder, "test", "");
    let output = test.stdin(File::open(folder.path("list")).unwrap()).fails_with("1 of 3 images");
    output.logs("caf\u{fffd}.png").prints("images/0.png").prints("images/1.png");
}

#[test]
fn valid_writes_cocos_own_ids_and_needs_no_labels() {
    let folder = Folder::golden("no-bn");
    let config = Config::load(&folder.path("net.cfg"), &["net.classes=80".into()]).unwrap();
    let network = config.network().unwrap();
    darknet::write(&folder.path("80.weights"), &network, &Weights::zeros(&network), 0).unwrap();
    folder.copy("images/0.png", "COCO_val2014_000000000042.png");
    folder.write("test.list", "COCO_val2014_000000000042.png");
    folder.write("coco.data", "valid = test.list\neval = coco");
    folder.run("detector valid coco.data net.cfg 80.weights --set net.classes=80").succeeds();
    let results = folder.json("results/coco_results.json");
    let ids = |key: &str| {
        BTreeSet::from_iter(list(&results).iter().map(|one| one[key].as_u64().unwrap()))
    };
    let categories = Vec::from_iter(ids("category_id"));
    assert_eq!(ids("image_id"), [42].into());
    assert_eq!([0, 11, 24, 60, 79].map(|class| categories[class]), [1, 13, 27, 67, 90]);
}

#[test]
fn calc_anchors_finds_the_sizes_that_the_boxes_have() {
    let folder = Folder::golden("no-bn");
    for (image, place) in itertools::iproduct!(0..4, ["images", "labels"]) {
        folder.write(format!("{place}/{image}.txt"), "0 .5 .5 .1 .2\n1 .5 .5 .6 .4\n");
    }
    let command = "detector calc_anchors x.data -num_of_clusters 2 -width 200 -height 100";
    assert_eq!(folder.run(command).succeeds().stdout, "anchors = 20,20, 120,40\n");
    assert_eq!(folder.text("anchors.txt"), "20,20, 120,40\n");
}
