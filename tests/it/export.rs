//! `trainer export`, and Darknet's own files going in and out.

use std::fs;

use trainer::config::Config;
use trainer::format::{Weights, darknet};

use crate::common::{Folder, Run, repository, shared};

#[test]
fn weights_survive_a_checkpoint_byte_for_byte() {
    let golden =
        ["classifier", "depthwise"].map(|case| repository(&format!("tests/golden/{case}")));
    let golden = golden.map(|case| (case.join("net.cfg"), case.join("before.weights")));
    let pretrained = shared("pretrained/yolo-fastest-1.1.cfg");
    let pretrained = pretrained.map(|cfg| (cfg.clone(), cfg.with_extension("weights")));
    for (cfg, weights) in golden.into_iter().chain(pretrained) {
        let folder = Folder::new();
        folder.run("export --to a.safetensors --weights").args([&weights, &cfg]).succeeds();
        folder.run("export a.safetensors --to new/b.weights").succeeds();
        assert!(folder.read("new/b.weights")[12..] == folder.read(weights)[12..]);
        assert_eq!(folder.config("new/b.cfg"), Config::load(&cfg, &[]).unwrap());
    }
}

#[test]
fn resizing_is_assumed_only_where_nothing_states_it() {
    let folder = Folder::golden("region");
    let assumes = |words| folder.run(words).succeeds().stderr.contains("were stretched");
    assert!(assumes("export net.cfg --weights before.weights --to a.weights"));
    assert!(!assumes("export a.cfg --weights a.weights --to a.onnx"));
    assert!(!assumes("export net.cfg --weights a.weights --to a.onnx --set net.letterbox=false"));
}

#[test]
fn export_replaces_only_its_own_files() {
    let folder = Folder::golden("region");
    let model = "net.cfg --weights before.weights --names x.names";
    let export = |to: &str| folder.run(&format!("export {model} --to {to}"));
    let original = folder.read("net.cfg");
    export("./before.weights").fails_with("is an input");
    export("net.weights").succeeds();
    export("net.weights").succeeds();
    assert!(!folder.path("net.1.weights").exists());
    assert_eq!(folder.read("net.cfg"), original);
    assert_eq!(folder.read("net.names"), folder.read("x.names"));

    folder.write("mine.cfg", "# notes");
    export("mine.weights").fails_with("mine.cfg is not from an export");
    assert!(!folder.path("mine.weights").exists());
    folder.write("config.toml", "");
    export("last.safetensors").fails_with("belongs to a run");
    export("mine.cfg/a.onnx").fails_with("cannot create mine.cfg");
    export("out.pt").exits(2);

    export("out.weights").succeeds();
    folder.write("out.names", "edited");
    export("out.weights --set net.width=64").succeeds();
    assert_eq!(folder.text("out.1.names"), "edited");
    assert_eq!(folder.config("out.cfg").net.width, 64);
    export("out.weights --set train.optimizer=adamw --set train.decay=0.3").succeeds();
    assert_eq!(folder.config("out.cfg").train.decay, 0.0005);
    folder.run("export net.cfg --to a.onnx").fails_with("add --weights FILE");
    folder.run("export out.weights --to a.onnx").fails_with("name its .cfg");
}

#[test]
fn stock_networks_load_and_are_as_large_as_darknets_files() {
    let Some(nets) = shared("nets") else { return };
    let mut configs = std::collections::HashMap::new();
    for file in fs::read_dir(nets).unwrap().map(|entry| entry.unwrap().path()) {
        let config = Config::load(&file, &[]).unwrap();
        assert!(config.source.warnings.iter().all(|warning| warning.contains("has no effect")));
        assert_eq!(Config::parse(&config.to_toml(), "a.toml", &[]).unwrap(), config);
        configs.insert(file.file_stem().unwrap().to_str().unwrap().to_owned(), config);
    }
    let folder = Folder::new();
    let file = folder.path("zeros.weights");
    for (name, preset, bytes) in [
        ("darknet19", None, 83_427_124),
        ("yolov2-tiny-voc", Some("yolov2-tiny"), 63_471_560),
        ("yolov2-voc", Some("yolov2-voc"), 202_704_264),
        ("yolov3-tiny", None, 35_434_956),
        ("yolov4-tiny", Some("yolov4-tiny"), 24_251_276),
        ("yolov4", None, 257_717_640),
    ] {
        let network = configs[name].network().unwrap();
        darknet::write(&file, &network, &Weights::default(), 0).unwrap();
        fs::File::options().write(true).open(&file).unwrap().set_len(bytes).unwrap();
        let layers = darknet::WeightsFile::open(&file).unwrap().layers_in(&network);
        assert_eq!(layers, Some(network.nodes.len()), "{name}");
        let Some(preset) = preset else { continue };
        let classes = [format!("net.classes={}", network.classes)];
        let preset = Config::load(&repository(&format!("cfg/{preset}.toml")), &classes).unwrap();
        for (ours, stock) in preset.network().unwrap().nodes.iter().zip(&network.nodes) {
            assert!(ours == stock || (ours.is_head() && ours.input == stock.input), "{ours:?}");
        }
    }
}

#[test]
fn a_model_that_is_not_from_an_export_is_kept_under_another_name() {
    let folder = Folder::golden("region");
    let model = "net.cfg --weights before.weights";
    let export = |kind| folder.run(&format!("export {model} --to mine.{kind}")).succeeds();
    for kind in ["weights", "safetensors", "onnx"] {
        folder.write(format!("mine.{kind}"), "a week of training");
        export(kind);
        export(kind);
        assert_eq!(folder.text(format!("mine.1.{kind}")), "a week of training");
        assert!(!folder.path(format!("mine.2.{kind}")).exists());
    }
    let mut trained_on = folder.read("mine.weights");
    trained_on[20] ^= 1;
    folder.write("mine.weights", &trained_on);
    export("weights");
    assert_eq!(folder.read("mine.2.weights"), trained_on);
}
