//! `check` and `init`.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;
use trainer::config::{Config, Data};
use trainer::data::{self, Dataset, Request, Sample};

use crate::common::{Run, repository, shared, trainer};

fn write(path: impl AsRef<Path>, text: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

/// Twenty images of 200×100 with a box each, in a YOLO folder.
fn pets(root: &Path) {
    write(root.join("classes.txt"), "cat\n\"dog\" # \\\n");
    for at in 0..20u8 {
        let image = image::RgbImage::from_pixel(200, 100, [at; 3].into());
        image.save(root.join(format!("{at}.bmp"))).unwrap();
        write(root.join(format!("{at}.txt")), format!("{} 0.5 0.5 0.{} 0.5", at % 2, 20 + 3 * at));
    }
}

#[test]
fn check_lists_problems_and_needs_no_device() {
    let folder = TempDir::new().unwrap();
    pets(&folder.path().join("pets"));
    let check = |more: &str| {
        let mut command = trainer(&folder, &format!("check --data pets {more}"));
        command.arg(repository("cfg/tiny.toml")).env("OCL_ICD_VENDORS", folder.path());
        command
    };
    let found = check("--json").succeeds().json();
    assert_eq!((&found["classes"][0], &found["problems"]), (&json!("cat"), &json!([])));
    assert_eq!([&found["train"]["images"], &found["valid"]["boxes"]], [18, 2]);

    write(folder.path().join("pets/3.txt"), "\n0 100 50 20 20");
    write(folder.path().join("pets/4.bmp"), "");
    let problems = &check("--json").fails_with("found 2 errors").json()["problems"];
    assert_eq!((&problems[0]["level"], &problems[0]["line"]), (&json!("error"), &json!(2)));
    assert!(problems[1]["file"].as_str().unwrap().ends_with("4.bmp"));
    assert!(check("--set data.skip_bad=true").succeeds().stdout.ends_with("No errors.\n"));
    let wrong = check("--set data.skip_bad=true --set net.classes=5").exits(1);
    assert!(wrong.stdout.contains("the network has 5 classes and the data has 2"));
}

#[test]
fn check_gives_a_configs_errors_as_json_with_their_lines() {
    let folder = TempDir::new().unwrap();
    let layer = "[[layers]]\ntype = 'conv'\nfilters = 4\n";
    for (more, line, text) in [
        ("strdie = 2", 4, "did you mean `stride`?"),
        ("kernels.conv = 'tilde'", 4, "did you mean `tiled`?"),
        ("[kernels]\nreduce = 'tre'", 5, "did you mean `tree`?"),
        ("[train]\nlearning_rate = -1", 5, "a finite number from 0 up"),
    ] {
        write(folder.path().join("net.toml"), format!("{layer}{more}"));
        let found = trainer(&folder, "check net.toml --json").exits(1).json();
        let problem = &found["problems"][0];
        assert_eq!((&problem["level"], &problem["line"]), (&json!("error"), &json!(line)));
        assert!(problem["message"].as_str().unwrap().contains(text), "{problem}");
    }
}

#[test]
fn data_or_a_model_in_place_of_a_config_gets_advice() {
    let folder = TempDir::new().unwrap();
    for file in ["pets/data.yaml", "run/metrics.csv", "run/last.safetensors"] {
        write(folder.path().join(file), "");
    }
    for (words, advice) in [
        ("check pets", "trainer init"),
        ("train pets/data.yaml", "trainer init"),
        ("train run", "--resume"),
        ("train run/last.safetensors", "--resume"),
    ] {
        trainer(&folder, words).fails_with(advice);
    }
}

#[test]
fn init_writes_a_config_that_fits_the_data_and_overwrites_nothing() {
    let folder = TempDir::new().unwrap();
    pets(&folder.path().join("my # pets"));
    let init = |more: &str| {
        let mut command = trainer(&folder, &format!("init {more}"));
        command.arg("my # pets");
        command
    };
    init("").succeeds();
    let file = folder.path().join("cfg/my # pets.toml");
    let config = Config::load(&file, &[]).unwrap();
    assert_eq!([config.net.width, config.net.height], [192, 96]);
    let text: toml::Table = fs::read_to_string(&file).unwrap().parse().unwrap();
    assert_eq!(text["data"]["path"].as_str(), Some("../my # pets"));
    assert!(text["net"]["anchors"].as_array().unwrap().iter().all(|size| size[1] == 48.into()));
    trainer(".", "check").arg(&file).succeeds();
    init("").succeeds();
    assert!(init("--set train.steps=7").succeeds().stdout.contains("pets-2.toml"));
    assert_eq!(Config::load(&file, &[]).unwrap().train, config.train);

    init("--out a/b.toml --set train.steps=7 --set kernels.precision=f32 --set augment.hue=.2")
        .succeeds();
    init("--out a/b.toml").fails_with("exists");
    let changed = Config::load(&folder.path().join("a/b.toml"), &[]).unwrap();
    assert_eq!(changed.augment.hue, 0.2);
    assert!(changed.train.steps == 7 && changed.kernels.precision.is_some());
}

#[test]
fn init_knows_class_folders_and_the_toy_set() {
    let folder = TempDir::new().unwrap();
    for class in ["a", "b"] {
        pets(&folder.path().join("set").join(class));
        (0..20).for_each(|at| {
            fs::remove_file(folder.path().join(format!("set/{class}/{at}.txt"))).unwrap()
        });
    }
    trainer(&folder, "init set").succeeds();
    assert!(Config::load(&folder.path().join("cfg/set.toml"), &[]).unwrap().is_classifier());
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("set", folder.path().join("link")).unwrap();
        assert!(trainer(&folder, "init link").succeeds().stdout.starts_with("cfg/link.toml"));
    }
    trainer(&folder, "init --set kernels.conv=nope").fails_with("unknown variant");
    trainer(&folder, "init").succeeds();
    let written = fs::read(folder.path().join("cfg/tiny.toml")).unwrap();
    assert_eq!(written, fs::read(repository("cfg/tiny.toml")).unwrap());
}

/// Writes `dataset` under `root` as YOLO labels with lists, a `.data` and a `data.yaml`, and as COCO.
fn rewrite(dataset: &Dataset, root: &Path) {
    let classes = &dataset.classes;
    for (split, samples) in [("train", &dataset.train), ("val", &dataset.valid)] {
        let (mut list, mut images, mut annotations) = (String::new(), Vec::new(), Vec::new());
        for (id, Sample { image, width, height, objects, .. }) in samples.iter().enumerate() {
            let name = format!("images/{split}/{id:04}.jpg");
            write(root.join(&name), fs::read(image).unwrap());
            list += &format!("{name}\n");
            images.push(json!({"id": id, "file_name": name, "width": width, "height": height}));
            let mut lines = String::new();
            for data::Object { class, bounds: b, .. } in objects {
                lines += &format!("{class} {} {} {} {}\n", b.x, b.y, b.w, b.h);
                let (w, h) = (*width as f32, *height as f32);
                let bbox =
                    [b.corners()[0] * w, b.corners()[1] * h, b.w * w, b.h * h].map(f32::round);
                annotations
                    .push(json!({"image_id": id, "category_id": 5 * class + 1, "bbox": bbox}));
            }
            write(root.join(format!("labels/{split}/{id:04}.txt")), lines);
        }
        let categories =
            classes.iter().enumerate().map(|(at, name)| json!({"id": 5 * at + 1, "name": name}));
        let coco = json!({"images": images, "annotations": annotations, "categories": Value::from_iter(categories)});
        write(root.join(format!("sets/{split}.json")), coco.to_string());
        write(root.join(format!("sets/{split}.list")), list);
    }
    write(root.join("classes.txt"), classes.join("\n"));
    write(root.join("sets/x.data"), "train = train.list\nvalid = val.list\nnames = classes.txt");
    write(
        root.join("sets/x.yaml"),
        format!("path: ..\ntrain: images/train\nval: images/val\nnames: {classes:?}"),
    );
}

#[test]
fn bccd_is_the_same_in_every_format() {
    let Some(bccd) = shared("data/bccd") else { return };
    let found = trainer(".", "check cfg/bccd.toml --json --data").arg(&bccd).succeeds().json();
    assert_eq!([&found["train"]["images"], &found["valid"]["images"]], [292, 72]);
    let no_area = found["problems"].as_array().unwrap().iter().filter(|p| p["repair"] == "no_area");
    assert_eq!(no_area.count(), 2);

    let load = |path: &Path| {
        let data = Data { path: Some(path.into()), ..Data::default() };
        data::load(&data, Request { task: None, train: true }).unwrap()
    };
    let labels = |set: Dataset| {
        (
            set.classes,
            [set.train, set.valid].map(|s| Vec::from_iter(s.into_iter().map(|s| s.objects))),
        )
    };
    let (voc, folder) = (load(&bccd), TempDir::new().unwrap());
    rewrite(&voc, folder.path());
    let runs = TempDir::new().unwrap();
    let mut train = trainer(".", "train cfg/tiny.toml --set train.steps=60 --data");
    train.arg(&bccd).arg("--out").arg(runs.path().join("run")).succeeds();
    let score = |data: &Path| {
        let scores = trainer(&runs, "eval run --json --data").arg(data).succeeds().json();
        ["map50", "map50_95", "voc07"].map(|key| scores[key].as_f64().unwrap())
    };
    let scores = score(&bccd);
    assert!(scores[0] > 0.01, "{scores:?}");
    for path in ["", "sets/x.data", "sets/x.yaml", "sets/train.json"] {
        assert!(labels(load(&folder.path().join(path))) == labels(voc.clone()), "{path}");
        assert_eq!(score(&folder.path().join(path)), scores, "{path}");
    }
}
