use std::{fs, path::Path};

use proptest::prelude::*;

use super::*;
use crate::config::{Config, tests::seeded};

const NET: &str = r#"
layers = [
    { type = "conv", filters = 4 },
    { type = "maxpool" },
    { type = "conv", filters = 5, size = 1 },
    { type = "conv" },
    { type = "yolo", anchors = [3, 4] },
]
net = { width = 8, height = 8 }
"#;
/// The bytes of `NET`'s header and first layer.
const FIRST_LAYER_ENDS: usize = 20 + 4 * (4 * 4 + 4 * 27);

fn config(classes: usize, overrides: &[&str]) -> Config {
    let overrides: Vec<_> = overrides.iter().map(|&text| text.into()).collect();
    let mut config = Config::parse(NET, "net.toml", &overrides).unwrap();
    config.set_classes(classes).unwrap();
    config
}

/// Weights whose values count up from `first`.
fn counting(config: &Config, first: u16) -> Weights {
    let mut weights = Weights::zeros(&config.network().unwrap());
    weights.arrays_mut().flatten().zip(first..).for_each(|(value, count)| *value = count.into());
    weights
}

fn checkpoint() -> Checkpoint {
    let config = config(2, &[]);
    let state = TrainState {
        step: 7,
        best_score: Some(0.1 + 0.2),
        mini_batch: 8,
        fresh: vec![true, false, true, true, false],
        moments: vec![counting(&config, 1000), counting(&config, 2000)],
        average: Some(counting(&config, 3000)),
        extra: serde_json::Value::Null,
    };
    let names = vec!["cat".into(), "\"dög\"".into()];
    Checkpoint { model: Model { weights: counting(&config, 0), config, names, seen: 224 }, state }
}

/// The bytes that `write` puts at the path that it is given.
fn written(write: impl FnOnce(&Path) -> anyhow::Result<()>) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    write(&folder.path().join("file")).unwrap();
    fs::read(folder.path().join("file")).unwrap()
}

/// What `read` makes of a file with these bytes.
fn with_file<T>(bytes: &[u8], read: impl FnOnce(&Path) -> T) -> T {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("file"), bytes).unwrap();
    read(&folder.path().join("file"))
}

/// `checkpoint()`'s weights as a `.weights` file.
fn darknet_file() -> Vec<u8> {
    let Model { config, weights, seen, .. } = checkpoint().model;
    written(|path| darknet::write(path, &config.network()?, &weights, seen))
}

fn read_darknet(bytes: &[u8], config: &Config) -> anyhow::Result<Loaded> {
    with_file(bytes, |path| darknet::read(path, config, 1))
}

#[track_caller]
fn refused<T>(result: anyhow::Result<T>, expected: &str) {
    let message = format!("{:#}", result.err().expect("should be refused"));
    assert!(message.contains(expected), "{message}");
}

#[test]
fn fresh_weights_are_seeded_and_scaled() {
    let network = config(2, &["layers.0.filters=64"]).network().unwrap();
    let weights = Weights::random(&network, 1);
    assert_eq!(weights, Weights::random(&network, 1));
    assert_ne!(weights, Weights::random(&network, 2));
    let (first, bound) = (&weights.layers[0].weights, (2.0f32 / 27.0).sqrt());
    for sign in [-1.0, 1.0] {
        let furthest = first.iter().fold(0.0f32, |most, weight| most.max(sign * weight));
        assert!((0.98 * bound..=bound).contains(&furthest));
    }
    assert!((weights.layers[3].biases[4] + 99f32.ln()).abs() < 1e-5, "an objectness of 0.01");
}

#[test]
fn folding_applies_batch_norm_to_the_weights() {
    let layer = LayerWeights {
        biases: vec![1.0],
        scales: vec![3.0],
        rolling_mean: vec![2.0],
        rolling_variance: vec![4.0 - BATCH_NORM_EPSILON],
        weights: vec![2.0, -4.0],
    };
    let folded =
        LayerWeights { biases: vec![-2.0], weights: vec![3.0, -6.0], ..Default::default() };
    assert_eq!(Weights { layers: vec![layer] }.folded().layers, [folded]);
}

#[test]
fn weights_files_have_either_header_and_may_be_partial() {
    let (bytes, Model { config, weights, .. }) = (darknet_file(), checkpoint().model);
    let old_header = bytemuck::cast_slice(&[0u32, 1, 0, 224]);
    for file in [&bytes, &[old_header, &bytes[20..]].concat()] {
        let read = read_darknet(file, &config).unwrap();
        assert_eq!((&read.weights, read.seen), (&weights, 224));
    }
    let (part, fresh) =
        (&bytes[..FIRST_LAYER_ENDS], Weights::random(&config.network().unwrap(), 1));
    let read = read_darknet(part, &config).unwrap();
    assert_eq!(read.loaded, [true, false, false, false, false]);
    assert_eq!(read.weights.layers[0], weights.layers[0]);
    assert_eq!(read.weights.layers[2], fresh.layers[2]);
    let whole = with_file(part, |path| darknet::WeightsFile::open(path)?.read_whole(&config));
    refused(whole, "lacks layer 2");
}

#[test]
fn a_connected_layer_stores_batch_norm_last_and_may_be_transposed() {
    let text = "net = { width = 1, height = 1 }\n\
                layers = [{ type = 'connected', outputs = 2, batch_norm = true }]";
    let config = Config::parse(text, "a.toml", &[]).unwrap();
    for (minor, expected) in [(2, [2., 3., 4., 5., 6., 7.]), (1001, [2., 4., 6., 3., 5., 7.])] {
        let body = (0..14u8).map(|value| f32::from(value).to_bits());
        let words: Vec<u32> = [0, minor, 0, 0, 0].into_iter().chain(body).collect();
        let mut read = read_darknet(bytemuck::cast_slice(&words), &config).unwrap();
        let layer = read.weights.layers.remove(0);
        assert_eq!((layer.weights, layer.scales), (expected.into(), vec![8.0, 9.0]));
    }
}

#[test]
fn weights_that_do_not_fit_are_refused_with_the_cause() {
    let bytes = darknet_file();
    let sizes = "has 844 bytes, and this network takes 868. It is for 2 classes, not 3: layer 3";
    refused(read_darknet(&bytes, &config(3, &[])), sizes);
    let mut not_finite = bytes.clone();
    not_finite[FIRST_LAYER_ENDS..][..4].copy_from_slice(&f32::NAN.to_le_bytes());
    for (file, expected) in [
        (bytes[..FIRST_LAYER_ENDS + 8].into(), "ends inside layer 2 (conv, net.toml:5), with 8 of"),
        ([&bytes[..], &[0; 4]].concat(), "4 bytes left over"),
        (bytes[..9].into(), "only 9 bytes"),
        (b"<!DOCTYPE html><html>Not found".to_vec(), "not that of a .weights file"),
        (not_finite, "layer 2 holds a negative variance or a value that is not finite"),
    ] {
        refused(read_darknet(&file, &config(2, &[])), expected);
    }
}

#[test]
fn a_checkpoint_comes_back_exactly_and_a_run_gives_its_best_average() {
    let folder = tempfile::tempdir().unwrap();
    let (last, mut saved) = (folder.path().join(LAST), checkpoint());
    saved.model.config.kernels.layers.conv = Some("tensor".into());
    saved.save(&last).unwrap();
    assert_eq!(Checkpoint::load(&last, &[]).unwrap(), saved);
    saved.save(&folder.path().join(BEST)).unwrap();
    assert_eq!(fs::read(&last).unwrap(), fs::read(folder.path().join(BEST)).unwrap());
    fs::write(&last, "damaged").unwrap();
    let options = ModelOptions { overrides: vec!["net.width=16".into()], ..Default::default() };
    let model = Model::load(folder.path(), &options).unwrap();
    assert_eq!((Some(model.weights), model.config.net.width), (saved.state.average, 16));
    assert_eq!(model.config.kernels.layers.conv, None);
}

#[test]
fn a_checkpoint_of_format_version_1_still_loads() {
    let read = Checkpoint::load(Path::new("tests/fixtures/version-1.safetensors"), &[]).unwrap();
    let Checkpoint { model, state } = checkpoint();
    assert_eq!((read.state, read.model.weights), (state, model.weights));
    assert_eq!((read.model.names, read.model.seen), (model.names, model.seen));
}

#[test]
fn truncated_altered_and_newer_checkpoints_are_refused_by_name() {
    let bytes = written(|path| checkpoint().save(path));
    let replaced = |from: &[u8], to: &[u8]| {
        let at = bytes.windows(from.len()).position(|window| window == from).unwrap();
        [&bytes[..at], to, &bytes[at + from.len()..]].concat()
    };
    for (file, expected) in [
        (vec![], "file: it is truncated"),
        (bytes[..100].into(), "truncated"),
        (bytes[..bytes.len() - 1].into(), "truncated"),
        (replaced(&1005f32.to_le_bytes(), &[0; 4]), "altered"),
        (replaced(b"cat", b"rat"), "altered"),
        (replaced(b"version\":\"1", b"version\":\"2"), "version 2 is newer"),
        (b"step,loss\n1,0.5\n".to_vec(), "not a checkpoint"),
    ] {
        refused(with_file(&file, |path| Checkpoint::load(path, &[])), expected);
    }
}

#[test]
fn a_failed_write_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    fs::write(&path, "old").unwrap();
    let fail = |file: &mut (dyn std::io::Write + Send)| -> anyhow::Result<()> {
        file.write_all(&[0; 100_000])?;
        anyhow::bail!("the disk is full")
    };
    refused(write_atomically(&path, fail), "file: the disk is full");
    assert_eq!(fs::read(&path).unwrap(), b"old");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn fine_tuning_keeps_the_layers_that_fit() {
    let folder = tempfile::tempdir().unwrap();
    let [ours, theirs, toml] = [LAST, "a.weights", "net.toml"].map(|name| folder.path().join(name));
    let saved = Checkpoint { state: TrainState::default(), ..checkpoint() };
    saved.save(&ours).unwrap();
    fs::write(&theirs, darknet_file()).unwrap();
    fs::write(&toml, NET).unwrap();
    let kept = |source: &Source, config: &Config, names: &str| {
        let names: Vec<_> = names.split_whitespace().map(String::from).collect();
        let found = transfer(source, config, &names, 1)?;
        let fresh = Weights::random(&config.network()?, 1);
        for (index, &loaded) in found.loaded.iter().enumerate() {
            let expected = if loaded { &saved.model.weights } else { &fresh };
            assert_eq!(found.weights.layers[index], expected.layers[index]);
        }
        anyhow::Ok((0..5).filter(|&index| found.loaded[index]).collect::<Vec<_>>())
    };
    let [ours, theirs] = [ours, theirs].map(|path| Source { path, ..Source::default() });
    let described = Source { config: Some(toml), ..theirs.clone() };
    let cut = Source { layers: Some(2), ..theirs.clone() };
    let (same, wider, names) = (config(2, &[]), config(2, &["layers.2.filters=6"]), "cat \"dög\"");
    for (source, config, names, expected) in [
        (&ours, &same, names, &[0, 2, 3][..]),
        (&ours, &same, "a b", &[0, 2]),
        (&ours, &wider, names, &[0]),
        (&theirs, &same, names, &[0, 2, 3]),
        (&theirs, &config(9, &[]), "", &[0, 2]),
        (&described, &wider, names, &[0]),
        (&cut, &wider, names, &[0]),
    ] {
        assert_eq!(kept(source, config, names).unwrap(), expected, "{source:?} {names}");
    }
    refused(kept(&theirs, &wider, names), "--weights-cfg FILE or --weights-layers N");
    fs::write(theirs.path.with_extension("names"), "a\nb\n").unwrap();
    assert_eq!(kept(&theirs, &same, "a b").unwrap(), [0, 2, 3]);
    assert_eq!(kept(&theirs, &same, "a c").unwrap(), [0, 2]);
}

#[test]
fn mutated_files_give_an_error_or_sound_weights() {
    let saved = checkpoint();
    let files = [written(|path| saved.save(path)), darknet_file()];
    let edits = prop::collection::vec((any::<usize>(), any::<u8>()), 0..4);
    proptest!(seeded(500), |(edits in edits, length in prop::option::weighted(0.3, any::<usize>()))| {
        for file in &files {
            let mut bytes = file.clone();
            edits.iter().for_each(|&(at, byte)| bytes[at % file.len()] = byte);
            bytes.resize(length.map_or(file.len(), |length| length % (file.len() + 50)), 0);
            if let Ok(read) = with_file(&bytes, |path| Checkpoint::load(path, &[])) {
                prop_assert_eq!(&read, &saved);
            }
            if let Ok(read) = read_darknet(&bytes, &saved.model.config) {
                prop_assert!(read.weights.layers.iter().all(LayerWeights::is_finite));
            }
        }
    });
}
