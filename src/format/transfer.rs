//! Starts one network from another's weights, for fine-tuning.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use itertools::Itertools;

use super::model::{is_ours, names_beside};
use super::{Loaded, Model, Weights, darknet::WeightsFile};
use crate::config::{Config, Network};
use crate::data::is_numbered;

/// Where the starting weights are.
#[derive(Clone, Debug, Default)]
pub struct Source {
    /// A run folder, a checkpoint or a `.weights` file.
    pub path: PathBuf,
    /// The config of a `.weights` file, which has no shapes of its own.
    pub config: Option<PathBuf>,
    /// Takes only this many layers from the start.
    pub layers: Option<usize>,
}

/// Weights for `config`, whose classes are `names`. A layer is kept if the source's layer of that
/// index has the same shape, unless it feeds a head and the classes differ; the others are drawn
/// from `seed`. Logs which are which. `seen` is the source's.
pub fn transfer(source: &Source, config: &Config, names: &[String], seed: u64) -> Result<Loaded> {
    let network = config.network()?;
    let (theirs, mut found, their_names) = if is_ours(&source.path) {
        let Model { config, names, weights, seen } = Model::from_checkpoint(&source.path, &[])?;
        let (loaded, names) = (vec![true; weights.layers.len()], Some(names));
        (config.network()?, Loaded { weights, seen, loaded }, names.filter(|n| !is_numbered(n)))
    } else {
        let (theirs, found) = read_darknet(source, config, seed)?;
        let their_names =
            names_beside(&source.path, theirs.classes).filter(|_| !is_numbered(names));
        (theirs, found, their_names)
    };
    let same_classes = theirs.classes == network.classes && their_names.is_none_or(|n| n == names);
    let mut weights = Weights::random(&network, seed);
    let mut loaded = vec![false; network.nodes.len()];
    let weighted = Vec::from_iter(network.nodes.iter().positions(|node| node.filters().is_some()));
    for &index in &weighted {
        let node = &network.nodes[index];
        if theirs.nodes.get(index).is_some_and(|other| other.filters() == node.filters())
            && found.loaded[index]
            && !node.layer.dont_load
            && source.layers.is_none_or(|count| index < count)
            && (same_classes || config.head_fed_by(index).is_none())
        {
            weights.layers[index] = std::mem::take(&mut found.weights.layers[index]);
            loaded[index] = true;
        }
    }
    let path = source.path.display();
    ensure!(loaded.contains(&true), "none of the layers in {path} fits this network");
    let [kept, fresh] = [true, false].map(|is_kept| {
        let runs = weighted.chunk_by(|&a, &b| loaded[a] == loaded[b]);
        let runs = runs.filter(|run| loaded[run[0]] == is_kept);
        runs.map(|run| [run[0], run[run.len() - 1]].iter().dedup().join("-")).join(", ")
    });
    let fresh = if fresh.is_empty() { "none" } else { &fresh };
    let why = if same_classes { "" } else { " (the classes differ)" };
    log::info!("from {path}: kept layers {kept}; fresh layers{why}: {fresh}");
    Ok(Loaded { weights, seen: found.seen, loaded })
}

/// Finds the network that a `.weights` file belongs to, and reads it.
fn read_darknet(source: &Source, config: &Config, seed: u64) -> Result<(Network, Loaded)> {
    let (file, network) = (WeightsFile::open(&source.path)?, config.network()?);
    let fitted = |config: Config| match config.network() {
        Ok(network) if file.layers_in(&network).is_some() => Some(config),
        _ => file.resized(&config),
    };
    let theirs = match (&source.config, source.layers) {
        (Some(path), _) => {
            let stated = Config::load(path, &[])?;
            fitted(stated.clone()).unwrap_or(stated)
        }
        (None, Some(count)) => {
            return Ok((network.clone(), file.read_first(count, &network, seed)?));
        }
        (None, None) => {
            let shares_a_layer = |theirs: &Config| {
                let nodes = theirs.network().map_or(vec![], |theirs| theirs.nodes);
                let mut pairs = nodes.iter().zip(&network.nodes);
                pairs.any(|(a, b)| a.filters().is_some() && a.filters() == b.filters())
            };
            let cfg = source.path.with_extension("cfg");
            let beside = || fitted(Config::load(&cfg, &[]).ok()?).filter(shares_a_layer);
            fitted(config.clone()).or_else(beside).unwrap_or_else(|| config.clone())
        }
    };
    let advice = "to fine-tune from another network, add --weights-cfg FILE or --weights-layers N";
    let found = file.read(&theirs, seed).map_err(|error| anyhow!("{error:#}; {advice}"))?;
    Ok((theirs.network()?, found))
}
