//! `check` and `init`.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use trainer::config::{Config, Data};
use trainer::data::{self, Dataset, Request, Sample};

use crate::common::{Folder, Run, list, repository, shared, trainer};

fn grey_image(folder: &Folder, file: &str, [width, height]: [u32; 2], level: u8) {
    folder.write(file, "");
    image::RgbImage::from_pixel(width, height, [level; 3].into()).save(folder.path(file)).unwrap();
}

/// What `check --json` finds in `data`, from the folder `from`.
fn checked(from: &Path, data: &str) -> Value {
    let mut command = trainer(from, &format!("check --json --data {data}"));
    command.arg(repository("cfg/tiny.toml")).succeeds().json()
}

/// Twenty images of 200×100 with a box each, in a YOLO folder.
fn pets(folder: &Folder, root: &str) {
    folder.write(format!("{root}/classes.txt"), "cat\n\"dog\" # \\\n");
    for at in 0..20u8 {
        grey_image(folder, &format!("{root}/{at}.bmp"), [200, 100], at);
        let label = format!("{} 0.5 0.5 0.{} 0.5", at % 2, 20 + 3 * at);
        folder.write(format!("{root}/{at}.txt"), label);
    }
}

#[test]
fn check_lists_problems_and_needs_no_device() {
    let folder = Folder::new();
    pets(&folder, "pets");
    let check = |more: &str| {
        let mut command = folder.run(&format!("check --data pets {more}"));
        command.arg(repository("cfg/tiny.toml")).env("OCL_ICD_VENDORS", folder.path(""));
        command
    };
    let found = check("--json").succeeds().json();
    assert_eq!((&found["classes"][0], &found["problems"]), (&json!("cat"), &json!([])));
    assert_eq!([&found["train"]["images"], &found["valid"]["boxes"]], [18, 2]);

    folder.write("pets/3.txt", "\n0 100 50 20 20");
    folder.write("pets/4.bmp", "");
    let problems = &check("--json").fails_with("found 2 errors").json()["problems"];
    assert_eq!((&problems[0]["level"], &problems[0]["line"]), (&json!("error"), &json!(2)));
    assert!(problems[1]["file"].as_str().unwrap().ends_with("4.bmp"));
    check("").stdout(std::io::pipe().unwrap().1).fails_with("found 2 errors");
    assert!(check("--set data.skip_bad=true").succeeds().stdout.ends_with("No errors.\n"));
    let wrong = check("--set data.skip_bad=true --set net.classes=5").exits(1);
    wrong.prints("the network has 5 classes and the data has 2");
}

#[test]
fn check_gives_a_configs_errors_as_json_with_their_lines() {
    let folder = Folder::new();
    let layer = "[[layers]]\ntype = 'conv'\nfilters = 4\n";
    for (more, line, text) in [
        ("strdie = 2", 4, "did you mean `stride`?"),
        ("kernels.conv = 'tilde'", 4, "did you mean `tiled`?"),
        ("[kernels]\nreduce = 'tre'", 5, "did you mean `tree`?"),
        ("[train]\nlearning_rate = -1", 5, "a finite number from 0 up"),
    ] {
        folder.write("net.toml", format!("{layer}{more}"));
        let found = folder.run("check net.toml --json").exits(1).json();
        let problem = &found["problems"][0];
        assert_eq!((&problem["level"], &problem["line"]), (&json!("error"), &json!(line)));
        assert!(problem["message"].as_str().unwrap().contains(text), "{problem}");
    }
}

#[test]
fn data_or_a_model_in_place_of_a_config_gets_advice() {
    let folder = Folder::new();
    for file in ["pets/data.yaml", "run/metrics.csv", "run/last.safetensors"] {
        folder.write(file, "");
    }
    for (words, advice) in [
        ("check pets", "trainer init"),
        ("train pets/data.yaml", "trainer init"),
        ("train run", "--resume"),
        ("train run/last.safetensors", "--resume"),
    ] {
        folder.run(words).fails_with(advice);
    }
}

#[test]
fn init_writes_a_config_that_fits_the_data_and_overwrites_nothing() {
    let folder = Folder::new();
    pets(&folder, "my # pets");
    let init = |more: &str, code| folder.run(&format!("init {more}")).arg("my # pets").exits(code);
    init("", 0);
    let file = "cfg/my # pets.toml";
    let config = folder.config(file);
    assert_eq!([config.net.width, config.net.height], [192, 96]);
    let text: toml::Table = folder.text(file).parse().unwrap();
    assert_eq!(text["data"]["path"].as_str(), Some("../my # pets"));
    assert!(text["net"]["anchors"].as_array().unwrap().iter().all(|size| size[1] == 48.into()));
    trainer(".", "check").arg(folder.path(file)).succeeds();
    init("", 0);
    init("--set train.steps=7", 0).prints("pets-2.toml");
    assert_eq!(folder.config(file).train, config.train);

    init("--out a/b.toml --set train.steps=7 --set kernels.precision=f32 --set augment.hue=.2", 0);
    init("--out a/b.toml", 1).logs("exists");
    init("--out a", 1).logs("a is a folder");
    init("--set net.preset=classifier", 1).logs("this data is for a detector");
    init("--set net.classes=5", 1).logs("5 classes and the data has 2");
    let changed = folder.config("a/b.toml");
    assert_eq!(changed.augment.hue, 0.2);
    assert!(changed.train.steps == 7 && changed.kernels.precision.is_some());
}

#[test]
fn init_knows_class_folders_and_the_toy_set() {
    let folder = Folder::new();
    (0..40).for_each(|at| grey_image(&folder, &format!("set/{}/{at}.bmp", at % 2), [200, 100], at));
    folder.run("init set --set net.preset=detector").fails_with("this data is for a classifier");
    folder.run("init set").succeeds();
    assert!(folder.config("cfg/set.toml").is_classifier());
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("set", folder.path("link")).unwrap();
        assert!(folder.run("init link").succeeds().stdout.starts_with("cfg/link.toml"));
    }
    folder.run("init --set kernels.conv=nope").fails_with("unknown variant");
    folder.run("init").succeeds();
    assert_eq!(folder.read("cfg/tiny.toml"), fs::read("cfg/tiny.toml").unwrap());
}

/// Writes `dataset` under `root` as YOLO labels with lists, a `.data` and a `data.yaml`, and as COCO.
fn rewrite(dataset: &Dataset, root: &Folder) {
    let classes = &dataset.classes;
    for (split, samples) in [("train", &dataset.train), ("val", &dataset.valid)] {
        let (mut list, mut images, mut annotations) = (String::new(), Vec::new(), Vec::new());
        for (id, Sample { image, width, height, objects, .. }) in samples.iter().enumerate() {
            let name = format!("images/{split}/{id:04}.jpg");
            root.copy(image, &name);
            list += &format!("{name}\n");
            images.push(json!({"id": id, "file_name": name, "width": width, "height": height}));
            let mut lines = String::new();
            for data::Object { class, bounds: b, .. } in objects {
                lines += &format!("{class} {} {} {} {}\n", b.x, b.y, b.w, b.h);
                let ([left, top, ..], w, h) = (b.corners(), *width as f32, *height as f32);
                let (bbox, class) =
                    ([left * w, top * h, b.w * w, b.h * h].map(f32::round), 5 * class + 1);
                annotations.push(json!({"image_id": id, "category_id": class, "bbox": bbox}));
            }
            root.write(format!("labels/{split}/{id:04}.txt"), lines);
        }
        let categories =
            classes.iter().enumerate().map(|(at, name)| json!({"id": 5 * at + 1, "name": name}));
        let coco = json!({"images": images, "annotations": annotations, "categories": Value::from_iter(categories)});
        root.write(format!("sets/{split}.json"), coco.to_string());
        root.write(format!("sets/{split}.list"), list);
    }
    root.write("classes.txt", classes.join("\n"));
    root.write("sets/x.data", "train = train.list\nvalid = val.list\nnames = classes.txt");
    let yaml = format!("path: ..\ntrain: images/train\nval: images/val\nnames: {classes:?}");
    root.write("sets/x.yaml", yaml);
}

#[test]
fn bccd_is_the_same_in_every_format() {
    let Some(bccd) = shared("data/bccd") else { return };
    let found = trainer(".", "check cfg/bccd.toml --json --data").arg(&bccd).succeeds().json();
    assert_eq!([&found["train"]["images"], &found["valid"]["images"]], [292, 72]);
    let no_area = list(&found["problems"]).iter().filter(|p| p["repair"] == "no_area");
    assert_eq!(no_area.count(), 2);

    let load = |path: &Path| {
        let data = Data { path: Some(path.into()), ..Data::default() };
        data::load(&data, Request { task: None, train: true }).unwrap()
    };
    let objects = |split: Vec<Sample>| Vec::from_iter(split.into_iter().map(|one| one.objects));
    let labels = |set: Dataset| (set.classes, objects(set.train), objects(set.valid));
    let (voc, folder) = (load(&bccd), Folder::new());
    rewrite(&voc, &folder);
    let runs = Folder::new();
    let mut train = trainer(".", "train cfg/tiny.toml --set train.steps=60 --data");
    train.arg(&bccd).arg("--out").arg(runs.path("run")).succeeds();
    let score = |data: &Path| {
        let scores = runs.run("eval run --json --data").arg(data).succeeds().json();
        ["map50", "map50_95", "voc07"].map(|key| scores[key].as_f64().unwrap())
    };
    let scores = score(&bccd);
    assert!(scores[0] > 0.01, "{scores:?}");
    for path in ["", "sets/x.data", "sets/x.yaml", "sets/train.json"] {
        assert!(labels(load(&folder.path(path))) == labels(voc.clone()), "{path}");
        assert_eq!(score(&folder.path(path)), scores, "{path}");
    }
}

#[test]
fn a_data_file_means_its_own_project_from_any_folder() {
    let folder = Folder::new();
    for (project, count) in [("small", 3), ("large", 7)] {
        pets(&folder, &format!("{project}/data/obj"));
        let image = |at| folder.path(format!("{project}/data/obj/{at}.bmp"));
        (count..20).for_each(|unlisted| fs::remove_file(image(unlisted)).unwrap());
        let list: String = (0..count).map(|at| format!("data/obj/{at}.bmp\n")).collect();
        folder.write(format!("{project}/data/train.txt"), list);
        folder.write(format!("{project}/data/obj.data"), "classes=2\ntrain=data/train.txt");
    }
    let check = |from: &str, data: &str| checked(&folder.path(from), data);
    assert_eq!(check("small", "data/obj.data")["train"]["images"], 3);
    assert_eq!(check("", "large/data/obj.data")["train"]["images"], 7);
    let found = check("small", "../large/data/obj.data");
    assert_eq!(found["train"]["images"], 7);
    assert!(found["problems"][0]["message"].as_str().unwrap().contains("is taken to be"));
}

#[test]
fn a_second_numbered_split_and_foreign_images_are_not_left_out_unsaid() {
    let folder = Folder::new();
    ["pets/train1", "pets/train2"].iter().for_each(|root| pets(&folder, root));
    for name in ["train1/0.HEIC", "new.HEIC", "other.avif"] {
        folder.write(format!("pets/{name}"), "");
    }
    let output = folder.run("init pets").succeeds();
    let output = output.logs("`train1` is used, and `train2` is left out");
    output.logs("images such as pets/new.HEIC are left out (2 in all)");
    std::fs::rename(folder.path("pets/train1"), folder.path("pets/train")).unwrap();
    folder.run("init pets").succeeds().logs("`train` is used, and `train2` is left out");
}

#[test]
fn no_warning_calls_a_voc_split_used_that_is_not() {
    let folder = Folder::new();
    let corners = "<xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax>";
    let xml = format!(
        "<annotation><object><name>a</name><bndbox>{corners}</bndbox></object></annotation>"
    );
    for (at, split) in (0..).zip(["trainval", "test", "val", "val2"]) {
        grey_image(&folder, &format!("voc/JPEGImages/{at}.bmp"), [20, 20], at);
        folder.write(format!("voc/Annotations/{at}.xml"), &xml);
        folder.write(format!("voc/ImageSets/Main/{split}.txt"), at.to_string());
    }
    let output = folder.run("check --data voc").arg(repository("cfg/tiny.toml")).succeeds();
    assert!(!output.stderr.contains("is used"), "{}", output.stderr);
}

#[test]
fn the_pictures_that_we_draw_are_no_part_of_a_data_set() {
    let folder = Folder::golden("region");
    pets(&folder, "pets");
    let images = || {
        let found = checked(&folder.path(""), "pets");
        found["train"]["images"].as_u64().unwrap() + found["valid"]["images"].as_u64().unwrap()
    };
    folder.run("train net.cfg --data x.data --stop-after 1 --out pets/run").succeeds();
    let model = "net.cfg --weights before.weights";
    folder.run(&format!("eval {model} --data x.data --out pets/report")).succeeds();
    for _ in 0..2 {
        folder.run(&format!("detect {model} pets --out pets/found")).succeeds();
    }
    assert_eq!(images(), 20);
    folder.run("init pets/found").fails_with("holds no images");
    // An image that is put beside its predicted labels counts.
    folder.copy("x.names", "pets/classes.txt");
    folder.copy("pets/0.bmp", "pets/found/0.jpg");
    assert_eq!(images(), 21);
    folder.copy("pets/found/1.jpg", "pets/copied.jpg");
    let output = folder.run("init pets").exits(1);
    assert!(format!("{}{}", output.stdout, output.stderr).contains("has results drawn on it"));
}

#[test]
fn a_classifier_sees_all_of_a_long_image_and_never_its_mirror() {
    let folder = Folder::new();
    let recipe = |name: &str, sizes: [[u32; 2]; 2]| {
        for at in 0..20u8 {
            let file = format!("{name}/{}/{at}.bmp", at % 2);
            grey_image(&folder, &file, sizes[usize::from(at / 10)], at);
        }
        folder.run(&format!("init {name}")).succeeds();
        let Config { net, augment, .. } = folder.config(&format!("cfg/{name}.toml"));
        assert!(!augment.flip && !augment.flip_vertical);
        (net.width, net.height, augment.min_crop.unwrap())
    };
    assert_eq!(recipe("long", [[192, 64]; 2]), (192, 64, 64));
    assert_eq!(recipe("photos", [[400, 300]; 2]), (128, 96, 96));
    assert_eq!(recipe("turned", [[400, 300], [300, 400]]), (128, 128, 128));
}
