//! Checkpoints: safetensors files that describe themselves.
//!
//! Tensors are named `layers.3.weights`, `average.layers.3.weights` and `moment0.layers.3.weights`.
//! The metadata holds `format_version`, `config` (TOML), `names`, `seen` and `state` (JSON), perhaps
//! `way_to_data`, and a `checksum` of all the rest.

use std::{collections::BTreeMap, fs::File, io::Read, path::Path};

use anyhow::{Context, Result, bail, ensure};
use safetensors::tensor::{Dtype, Metadata, SafeTensorError, SafeTensors, TensorInfo};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::{LayerWeights, Model, Weights, write_atomically};
use crate::config::{Config, Network};
use crate::data::{plain, relative};

/// The names of a run folder's checkpoints.
pub const LAST: &str = "last.safetensors";
pub const BEST: &str = "best.safetensors";

const FORMAT_VERSION: u64 = 1;

/// The optional key of the path from a checkpoint's folder to its data.
const WAY: &str = "way_to_data";

#[derive(Clone, Debug, PartialEq)]
pub struct Checkpoint {
    /// With the weights being trained, not their average.
    pub model: Model,
    pub state: TrainState,
}

/// What continuing a run needs besides the model. An exported model has the default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TrainState {
    pub step: u64,
    pub best_score: Option<f64>,
    /// The images that batch norm sees at once.
    pub mini_batch: usize,
    /// Per layer: whether its rolling statistics began with this run.
    pub fresh: Vec<bool>,
    /// The optimiser's buffers. Any of their arrays may be empty.
    #[serde(skip)]
    pub moments: Vec<Weights>,
    /// The weight average. An empty array stands for the model's own.
    #[serde(skip)]
    pub average: Option<Weights>,
    /// Whatever else the training loop keeps.
    pub extra: serde_json::Value,
}

/// Each tensor's shape and bytes, by name.
type Tensors<'a> = BTreeMap<String, (Vec<usize>, &'a [u8])>;

fn checksum(metadata: &BTreeMap<String, String>, tensors: &Tensors) -> String {
    let mut hash = Xxh3::new();
    for (key, value) in metadata.iter().filter(|(key, _)| *key != "checksum") {
        hash.update(format!("{key}\0{value}\0").as_bytes());
    }
    for (name, (shape, bytes)) in tensors {
        hash.update(name.as_bytes());
        shape.iter().for_each(|&side| hash.update(&(side as u64).to_le_bytes()));
        hash.update(bytes);
    }
    format!("{:032x}", hash.digest128())
}

/// The name and shape of every layer's arrays, one after another.
fn describe(prefix: &str, network: &Network) -> impl Iterator<Item = (String, Vec<usize>)> {
    network.nodes.iter().enumerate().flat_map(move |(index, node)| {
        let arrays = LayerWeights::NAMES.into_iter().zip(LayerWeights::lengths(node.filters()));
        arrays.map(move |(name, length)| {
            let filters = node.filters().filter(|_| name == "weights");
            let shape = filters.map(|f| vec![f.filters, f.channels, f.height, f.width]);
            (format!("{prefix}layers.{index}.{name}"), shape.unwrap_or(vec![length]))
        })
    })
}

impl Checkpoint {
    /// Replaces `path` atomically. The same checkpoint in the same place gives the same bytes.
    pub fn save(&self, path: &Path) -> Result<()> {
        let Self { model, state } = self;
        let network = model.config.network()?;
        let moments = state.moments.iter().zip(0..).map(|(set, n)| (set, format!("moment{n}.")));
        let average = state.average.iter().map(|set| (set, "average.".into()));
        let mut tensors = Tensors::new();
        for (set, prefix) in moments.chain(average).chain([(&model.weights, String::new())]) {
            let arrays = set.layers.iter().flat_map(LayerWeights::arrays);
            let held = describe(&prefix, &network).zip(arrays).filter(|array| !array.1.is_empty());
            for ((name, shape), values) in held {
                tensors.insert(name, (shape, bytemuck::cast_slice(values)));
            }
        }
        let mut metadata = BTreeMap::from([
            ("format_version".into(), FORMAT_VERSION.to_string()),
            ("config".into(), model.config.to_toml()),
            ("names".into(), serde_json::to_string(&model.names)?),
            ("seen".into(), model.seen.to_string()),
            ("state".into(), serde_json::to_string(state)?),
        ]);
        // An export travels without its data.
        let data = model.config.data.path.as_deref().filter(|_| *state != TrainState::default());
        let way = data.and_then(|data| relative(data, &path.with_file_name("")).ok());
        metadata.extend(way.map(|way| (WAY.into(), way)));
        metadata.insert("checksum".into(), checksum(&metadata, &tensors));
        write_atomically(path, |file| {
            file.write_all(&header(metadata, &tensors)?)?;
            Ok(tensors.values().try_for_each(|(_, bytes)| file.write_all(bytes))?)
        })
    }

    /// Reads and verifies a checkpoint; `overrides` apply to its config.
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self> {
        Self::read(path, overrides).with_context(|| format!("cannot load {}", path.display()))
    }

    fn read(path: &Path, overrides: &[String]) -> Result<Self> {
        let (mut file, mut bytes) = (File::open(path)?, Vec::new());
        file.by_ref().take(9).read_to_end(&mut bytes)?;
        ensure!(bytes.get(8).is_none_or(|&first| first == b'{'), "it is not a checkpoint");
        file.read_to_end(&mut bytes)?;
        let (metadata, tensors) = verify(&bytes)?;
        let text = |key: &str| metadata.get(key).with_context(|| format!("it has no `{key}`"));
        let mut config =
            Config::parse(text("config")?, path.with_extension("safetensors"), overrides)?;
        // Data that is gone may have moved with its run.
        let is_set = config.source.overrides().any(|(key, _)| key == "data.path");
        if let Some(old) = config.data.path.as_mut().filter(|old| !is_set && !old.exists())
            && let Some(way) = metadata.get(WAY)
            && let moved = plain(&path.with_file_name(way))
            && moved.exists()
            && moved.file_name() == plain(old).file_name()
        {
            let (from, to) = (old.display(), moved.display());
            log::warn!("the data at {from} is gone, so it is taken to be {to}");
            *old = moved;
        }
        let network = config.network()?;
        let names: Vec<String> = serde_json::from_str(text("names")?)?;
        let mut state: TrainState = serde_json::from_str(text("state")?)?;
        let (count, asked) = (names.len(), network.classes);
        ensure!(
            count == asked,
            "it has {count} classes, not {asked}; for others, fine-tune it with --weights"
        );
        let optional = |prefix: &str| {
            let is_held = tensors.keys().any(|name| name.starts_with(prefix));
            is_held.then(|| extract(&tensors, prefix, &network))
        };
        state.average = optional("average.").transpose()?;
        state.moments =
            (0..).map_while(|n| optional(&format!("moment{n}."))).collect::<Result<_>>()?;
        let weights = extract(&tensors, "", &network)?;
        Ok(Self { model: Model { config, names, weights, seen: text("seen")?.parse()? }, state })
    }

    /// The model to run: the weight average where there is one.
    pub fn into_model(self) -> Model {
        let (mut model, mut average) = (self.model, self.state.average.unwrap_or_default());
        for (own, averaged) in model.weights.arrays_mut().zip(average.arrays_mut()) {
            if !averaged.is_empty() {
                std::mem::swap(own, averaged);
            }
        }
        model
    }
}

/// The length and JSON that open the file. Made here so that the tensors need no second copy.
fn header(metadata: BTreeMap<String, String>, tensors: &Tensors) -> Result<Vec<u8>> {
    let mut end = 0;
    let infos = tensors.iter().map(|(name, (shape, bytes))| {
        let data_offsets = (end, end + bytes.len());
        end = data_offsets.1;
        (name.clone(), TensorInfo { dtype: Dtype::F32, shape: shape.clone(), data_offsets })
    });
    let header = Metadata::new(Some(metadata.into_iter().collect()), infos.collect())?;
    let mut header = serde_json::to_value(header)?;
    header.sort_all_objects();
    let mut json = serde_json::to_vec(&header)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([&(json.len() as u64).to_le_bytes(), &json[..]].concat())
}

fn verify(bytes: &[u8]) -> Result<(BTreeMap<String, String>, Tensors<'_>)> {
    use SafeTensorError::*;
    let (length, header) = match SafeTensors::read_metadata(bytes) {
        Ok(read) => read,
        Err(HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer) => {
            bail!("it is truncated or damaged: its {} bytes are not what it declares", bytes.len())
        }
        Err(error) => bail!("it is damaged: {error}"),
    };
    let metadata: BTreeMap<_, _> = header.metadata().clone().into_iter().flatten().collect();
    let version = metadata.get("format_version").and_then(|text| text.parse::<u64>().ok());
    let version = version.context("it is a safetensors file, but not one of this program's")?;
    ensure!(
        version <= FORMAT_VERSION,
        "its format version {version} is newer than this program's {FORMAT_VERSION}; upgrade trainer"
    );
    let mut tensors = Tensors::new();
    for (name, TensorInfo { dtype, shape, data_offsets: (start, end) }) in header.tensors() {
        ensure!(*dtype == Dtype::F32, "it has been altered or damaged: `{name}` is not f32");
        tensors.insert(name, (shape.clone(), &bytes[8 + length..][*start..*end]));
    }
    let is_intact = metadata.get("checksum") == Some(&checksum(&metadata, &tensors));
    ensure!(is_intact, "it has been altered or damaged: its checksum does not match");
    Ok((metadata, tensors))
}

/// The arrays under `prefix`. Only the model's own, which have none, must all be there.
fn extract(tensors: &Tensors, prefix: &str, network: &Network) -> Result<Weights> {
    let mut weights = Weights { layers: vec![LayerWeights::default(); network.nodes.len()] };
    for ((name, shape), values) in describe(prefix, network).zip(weights.arrays_mut()) {
        let Some((found, bytes)) = tensors.get(&name) else {
            ensure!(!prefix.is_empty() || shape == [0], "it has no `{name}`");
            continue;
        };
        ensure!(*found == shape, "`{name}` is {found:?}, and the network takes {shape:?}");
        *values = bytemuck::pod_collect_to_vec(bytes);
    }
    Ok(weights)
}
