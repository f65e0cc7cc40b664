use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const TOML: &str = r#"[train]
batch = 8

[net]
width = 64
height = 64

[[layers]]
type = "conv"
filters = 16

[[layers]]
type = "maxpool"

[[layers]]
type = "conv"

[[layers]]
type = "yolo"
anchors = [[4, 6], [10, 12]]
"#;

const CFG: &str = "[net]
width=64
height=64
channels=3
batch=4
[convolutional]
filters=8
size=3
pad=1
[maxpool]
stride=2
[upsample]
[route]
layers=-1,0
[convolutional]
filters=16
activation=linear
[yolo]
classes=3
num=3
mask=0,2
anchors=4,6, 10,12, 20,22
";

fn parse(text: &str, overrides: &str) -> Result<Config> {
    let name =
        if text.contains("[yolo]") || text.contains("[softmax]") { "a.cfg" } else { "a.toml" };
    Config::parse(text, name, &overrides.split_whitespace().map(String::from).collect::<Vec<_>>())
}

fn golden_configs() -> impl Iterator<Item = Config> {
    let cases = std::fs::read_dir("tests/golden").unwrap().map(|case| case.unwrap().path());
    cases.filter(|case| case.is_dir()).map(|case| Config::load(&case.join("net.cfg"), &[]).unwrap())
}

fn conv(config: &Config, index: usize) -> Conv {
    let LayerKind::Conv(conv) = &config.layers[index].kind else { panic!("not a convolution") };
    conv.clone()
}

#[test]
fn a_head_takes_its_classes_from_the_data() {
    let mut config = parse(TOML, "").unwrap();
    assert_eq!(config.classes(), None);
    assert!(config.network().unwrap_err().to_string().contains("net.classes=N"));
    config.set_classes(7).unwrap();
    assert_eq!(config.network().unwrap().nodes[3].input.to_string(), "32x32x24");
    let summary = |c: Conv| (c.size, c.padding, c.batch_norm, c.activation);
    assert_eq!(summary(conv(&config, 0)), (3, 1, true, Activation::Leaky));
    assert_eq!(summary(conv(&config, 2)), (1, 0, false, Activation::Linear));
    let error = config.set_classes(8).unwrap_err().to_string();
    assert!(error.contains("has 7 classes and the data has 8"), "{error}");
}

#[test]
fn a_cfg_has_darknets_defaults() {
    let config = parse(CFG, "").unwrap();
    let (Conv { padding, batch_norm, activation, .. }, train) = (conv(&config, 0), &config.train);
    assert_eq!((padding, batch_norm, activation), (1, false, Activation::Logistic));
    assert_eq!((train.decay, train.warmup, train.warmup_power), (0.0001, 0, 4.0));
    assert_eq!((&train.policy, train.subdivisions), (&Policy::Constant, Some(1)));
    assert_eq!((config.augment.hue, config.augment.jitter), (0.0, 0.2));
    let LayerKind::Yolo(yolo) = &config.layers[5].kind else { panic!() };
    assert_eq!((yolo.iou_loss, yolo.iou_normalizer, yolo.ignore_thresh), (IouLoss::Mse, 0.75, 0.5));
    assert_eq!(config.source.warnings, [""; 0]);
}

#[test]
fn cfg_oddities_are_read_as_darknet_reads_them() {
    let net = "batch=64 # big\nbatch=2\nsubdivisions=24\npolicy=steps\nsteps=-1,100,\nscales=.1,10\n\
               burn_in=1.5\ngamma=3\nangle=7\nmosaic=1\ncutmix=0\n; note";
    let config = parse(&(CFG.replace("batch=4", net) + "random=1\nmax=30\n"), "").unwrap();
    assert_eq!((config.train.batch, config.train.warmup), (48, 1));
    let policy = Policy::Steps { steps: vec![-1, 100], scales: vec![0.1, 10.0] };
    assert_eq!(config.train.policy, policy);
    let Augment { angle, mosaic, multi_scale, max_boxes, .. } = config.augment;
    assert_eq!((angle, mosaic, multi_scale, max_boxes), (0.0, 0.5, 1.4, Some(30)));
    let warnings = &config.source.warnings;
    let starts = ["6: `batch`", "11: `burn_in`", "7: `subdivisions`", "13: `angle`", "12: `gamma`"];
    assert_eq!(warnings.len(), starts.len(), "{warnings:#?}");
    for (warning, start) in warnings.iter().zip(starts) {
        assert!(warning.starts_with(&format!("a.cfg:{start}")), "{warning}");
    }
}

#[test]
fn stopbackward_over_1_is_the_step_at_which_layers_thaw() {
    for (value, frozen) in [(0, (false, 0)), (1, (true, 0)), (800, (false, 800))] {
        let config =
            parse(&CFG.replace("pad=1", &format!("pad=1\nstopbackward={value}")), "").unwrap();
        assert_eq!((config.layers[0].stop_backward, config.layers[0].frozen_until), frozen);
        assert_eq!(parse(&config.to_cfg(), "").unwrap(), config);
    }
}

#[test]
fn fine_tuning_changes_only_what_the_user_left_unsaid() {
    for (overrides, expected) in [
        ("", (0.01, 0.05)),
        ("train.steps=9000", (0.01, 0.01)),
        ("train.rolling_rate=0.01 layers.5.initial_objectness=0.5", (0.5, 0.01)),
    ] {
        let mut config = parse(&CFG.replace("batch=4", "max_batches=400"), overrides).unwrap();
        config.suit_fine_tuning();
        let LayerKind::Yolo(yolo) = &config.layers[5].kind else { panic!() };
        assert_eq!(yolo.max_delta, 5.0);
        assert_eq!((yolo.initial_objectness, config.train.rolling_rate), expected);
    }
}

#[test]
fn overrides_reach_any_key_of_either_dialect() {
    for text in [TOML, CFG] {
        let overrides = "train.learning_rate=.5 train.policy=steps train.milestones=1,2 \
            data.valid_split=2017 augment.enabled=false kernels.tuning=filters/4 layers.0.size=5 \
            layers.0.kernels.conv=naive layers.-1.scale_x_y=2 net.classes=1";
        let config = parse(text, overrides).unwrap();
        assert_eq!(config.train.learning_rate, 0.5);
        assert_eq!(config.train.policy, Policy::Steps { steps: vec![1, 2], scales: vec![0.1; 2] });
        assert_eq!(config.data.valid_split.as_deref(), Some("2017"));
        assert!(!config.augment.enabled);
        assert_eq!(config.kernels.layers.tuning, Some(Tuning::QuarterOfFilters));
        assert_eq!(conv(&config, 0).padding, 2);
        assert_eq!(config.layers[0].kernels.conv.as_deref(), Some("naive"));
        assert_eq!(config.locate("layers.0.kernels.conv"), "--set layers.0.kernels.conv=naive");
        assert_eq!(config.network().unwrap().nodes.last().unwrap().input.channels, 12);
        assert_round_trips(&config);
    }
}

#[test]
fn a_data_path_starts_from_its_file_unless_it_is_an_override() {
    let text = format!("[data]\npath = '..\\shapes'\n{TOML}");
    let path = |set: &[String]| Config::parse(&text, "cfg/a.toml", set).unwrap().data.path.unwrap();
    assert_eq!(path(&[]), Path::new("cfg/../shapes"));
    assert_eq!(path(&["data.path=2012".into()]), Path::new("2012"));
}

#[test]
fn errors_give_the_line_the_value_and_what_was_expected() {
    #[rustfmt::skip]
    let cases = [
        (TOML, "filters", "filtres", "a.toml:10: unknown key `filtres`; did you mean `filters`?"),
        (TOML, "= 16", "= 0", "a.toml:10: `filters` is 0; expected a whole number from 1 to"),
        (TOML, "= 16", "= \"many\"", "a.toml:10: `filters` is \"many\"; expected a whole number"),
        (TOML, "filters = 16", "", "a.toml:8: layer 0 (conv) needs `filters`"),
        (TOML, "filters = 16", "batch_normalize = 1", "did you mean `batch_norm`?"),
        (TOML, "filters = 16", "batchnorm = 'fast'", "did you mean `kernels.batchnorm`?"),
        (TOML, "\"maxpool\"", "\"maxpol\"", "a.toml:13: `type` is \"maxpol\"; did you mean `maxpool`?"),
        (TOML, "type = \"maxpool\"", "size = 2", "a.toml:12: `type` is missing"),
        (TOML, "[train]", "[trian]", "a.toml:2: unknown section `trian`; did you mean `train`?"),
        (TOML, "[train]", "", "a.toml:2: `batch` belongs in a section"),
        (TOML, "batch = 8", "batch = ", "a.toml:2: "),
        (TOML, "batch = 8", "learning_rate = nan", "a.toml:2: `learning_rate` is nan; expected"),
        (TOML, "batch = 8", "subdivisions = 5", "a.toml:2: 5 subdivisions do not divide a batch of 32"),
        (TOML, "batch = 8", "burn_in = 8", "did you mean `train.warmup`?"),
        (TOML, "width", "max_batches", "did you mean `train.steps`?"),
        (TOML, "[10, 12]", "[10]", "a.toml:20: `anchors` is [[4, 6], [10]]; expected 1 to 256 pairs"),
        (TOML, "= 16", "= 1000000", "a.toml:10: layer 0 (conv) gives 64x64x1000000, over the limit"),
        (TOML, "= 16", "= 16\ngroups = 2", "a.toml:11: layer 0 (conv) has 2 groups, which must divide"),
        (TOML, "height = 64", "preset = 'classifier'", "a.toml:6: give a preset or layers, not both"),
        (CFG, "filters=8", "filtres=8", "a.cfg:7: unknown or unsupported key `filtres` in [convolutional]; did you mean `filters`?"),
        (CFG, "filters=8", "filters=x", "a.cfg:7: `filters` is `x`; expected one whole number"),
        (CFG, "filters=16", "filters=255", "a.cfg:16: layer 5 (yolo) reads 255 channels; expected filters=16"),
        (CFG, "=linear", "=liner", "a.cfg:17: `activation` is \"liner\"; did you mean `linear`?"),
        (CFG, "batch=4", "momentum=0,9", "a.cfg:5: `momentum` is `0,9`; expected one number, with a point"),
        (CFG, "batch=4", "cutmix=1", "a.cfg:5: `cutmix=1` is not supported"),
        (CFG, "batch=4", "policy=steps", "a.cfg:1: [net] needs `steps`"),
        (CFG, "batch=4", "max_batches=-5", "a.cfg:5: `max_batches` is -5; expected a whole number from 0"),
        (CFG, "[upsample]", "[sam]", "a.cfg:12: unknown or unsupported section [sam]"),
        (CFG, "[upsample]", "[cost]", "a.cfg:12: unknown or unsupported section [cost]; delete it"),
        (CFG, "-1,0", "-1,3", "a.cfg:14: layer 3 (route) reads layer 3; expected one of the layers before"),
        (CFG, "mask=0,2", "mask=0,3", "a.cfg:21: `mask` is [0, 3]; expected a list, each entry a whole number from 0 to 2"),
        (CFG, "width=64", "width=99", "(99x64x8), whose sizes differ; the nearest input size that works is 96x64"),
        (CFG, "pad=1", "dilation=2", "a.cfg:9: dilation needs an odd size and a padding"),
    ];
    for (text, from, to, expected) in cases {
        let error = parse(&text.replacen(from, to, 1), "").unwrap_err().to_string();
        assert!(error.contains(expected), "{to}: {error}");
    }
    let error = parse(TOML, "layers.4.size=3").unwrap_err().to_string();
    assert_eq!(error, "--set layers.4.size=3: expected layers.N.key=value, with N below 4");
    let error = parse(&(CFG.to_owned() + &"[dropout]\n".repeat(limits::LAYERS)), "").unwrap_err();
    assert!(error.to_string().contains("over the limit of 2000 layers"), "{error}");
}

#[test]
fn files_as_windows_saves_them_read_the_same() {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [("a.toml", TOML), ("A.CFG", CFG)] {
        let path = folder.path().join(name);
        let saved = format!("\u{feff}{}", text.replace('\n', " \t\r\n"));
        for bytes in [saved.encode_utf16().flat_map(u16::to_le_bytes).collect(), saved.into_bytes()]
        {
            std::fs::write(&path, bytes).unwrap();
            assert_eq!(Config::load(&path, &[]).unwrap(), parse(text, "").unwrap());
        }
        std::fs::File::create(&path).unwrap().set_len((limits::CONFIG_MIB << 20) + 1).unwrap();
        assert!(format!("{:#}", Config::load(&path, &[]).unwrap_err()).contains("limit of 2 MiB"));
    }
}

#[test]
fn toml_and_cfg_both_say_whatever_a_cfg_says() {
    for config in golden_configs() {
        assert_eq!(Config::parse(&config.to_toml(), "b.toml", &[]).unwrap(), config);
        let exported = Config::parse(&config.to_cfg(), "b.cfg", &[]).unwrap();
        assert_eq!(exported, config);
        assert_eq!(exported.source.warnings, [""; 0]);
    }
}

#[test]
fn a_policy_with_no_milestones_is_exported_as_constant() {
    let config = parse(TOML, "net.classes=1 train.policy=steps train.milestones=[]").unwrap();
    assert_eq!(parse(&config.to_cfg(), "").unwrap().train.policy, Policy::Constant);
}

#[test]
fn a_preset_stands_for_its_layers_and_takes_anchors_in_pixels() {
    for (name, text) in presets::PRESETS {
        let named = parse(&format!("[net]\npreset = '{name}'"), "net.classes=4").unwrap();
        assert_eq!(named.layers, parse(text, "net.classes=4").unwrap().layers);
        assert_round_trips(&named);
    }
    let text = "[net]\npreset = 'yolov2-tiny'\nanchors = [[32, 16], [64, 96]]\nclasses = 1";
    let config = parse(text, "layers.0.filters=8").unwrap();
    let LayerKind::Region(region) = &config.layers[15].kind else { panic!() };
    assert_eq!(region.anchors, [[1.0, 0.5], [2.0, 3.0]]);
    assert_eq!((conv(&config, 0).filters, conv(&config, 14).filters), (Some(8), Some(12)));
}

#[test]
fn the_reference_lists_every_key() {
    let reference = include_str!("../../docs/config.md");
    let apart = [("net", "preset"), ("net", "classes"), ("net", "anchors"), ("conv", "type")];
    let mut keys = Vec::from(apart.map(|(section, key)| (section, key.to_owned())));
    let sections = SECTIONS.into_iter().zip(Config::default().section_keys(None));
    let nothing = Document::default();
    let layers = <LayerKind as strum::IntoEnumIterator>::iter().map(|kind| {
        let (name, mut pass) = (kind.name(), Keys::new(Some(&nothing), ""));
        Layer { kind, ..Layer::default() }.keys(&mut pass, None, None);
        (name, pass)
    });
    for (section, pass) in sections.chain(layers) {
        keys.extend(pass.listed.into_iter().map(|key| (section, key.name)));
    }
    for (section, key) in keys.into_iter().filter(|(_, key)| !key.starts_with("kernels.")) {
        let titles = [format!("`[{section}]`"), format!("`{section}`"), "Every layer".into()];
        let titles = &titles[..if SECTIONS.contains(&section) { 1 } else { 3 }];
        let is_about =
            |part: &&str| titles.iter().any(|title| part.lines().next().unwrap().contains(title));
        let is_listed =
            reference.split("\n#").filter(is_about).any(|part| part.contains(&format!("`{key}`")));
        assert!(is_listed, "docs/config.md lacks `{key}` under `{section}`");
    }
}

/// TOML keeps everything, and a `.cfg` at least the shapes, once the classes are known.
fn assert_round_trips(config: &Config) {
    assert_eq!(&Config::parse(&config.to_toml(), "b.toml", &[]).unwrap(), config);
    let Ok(network) = config.network() else { return };
    let exported = Config::parse(&config.to_cfg(), "b.cfg", &[]).unwrap().network().unwrap();
    let shapes = |node: &Node| (node.output, node.filters());
    assert!(exported.nodes.iter().map(shapes).eq(network.nodes.iter().map(shapes)));
}

/// Settings under which a property test tries the same cases each time.
pub fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..Default::default() }
}

/// Replaces values, and swaps, drops and cuts lines.
fn mutated(text: &str, edits: &[(usize, usize, u8)]) -> String {
    let values =
        r#"|0|1|2|3|-1|-7|1024|16384|1048576|9223372036854775807|1e39|nan|0.5|[]|"auto"|1,2|é"#;
    let values: Vec<_> = values.split('|').collect();
    let mut lines: Vec<String> = text.lines().map(String::from).collect();
    for &(at, other, kind) in edits {
        let (at, count) = (at % lines.len(), lines.len());
        let key = lines[at].split('=').next().unwrap_or_default();
        match kind {
            0 => lines.swap(at, other % count),
            1 => lines[at].clear(),
            2 => lines[at] = lines[at].chars().take(other % 12).collect(),
            _ => lines[at] = format!("{key}={}", values[other % values.len()]),
        }
    }
    lines.join("\n")
}

#[test]
fn mutated_configs_give_an_error_or_a_config_that_round_trips() {
    let sources: Vec<_> =
        golden_configs().flat_map(|c| [(c.to_cfg(), "a.cfg"), (c.to_toml(), "a.toml")]).collect();
    let edits = prop::collection::vec((0..9999usize, 0..9999usize, 0..9u8), 1..4);
    proptest!(seeded(600), |((text, name) in prop::sample::select(sources), edits in edits)| {
        match Config::parse(&mutated(&text, &edits), name, &[]) {
            Ok(config) => assert_round_trips(&config),
            Err(error) => prop_assert!(error.to_string().starts_with(name), "{error}"),
        }
    });
}
