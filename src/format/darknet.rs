//! Darknet's `.weights` files: a header, then f32 arrays with no names or sizes.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::{BATCH_NORM_EPSILON, LayerWeights, Loaded, Model, Weights, write_atomically};
use crate::config::{Config, LayerKind, Network, Node};

/// The order of a layer's arrays in the file, as indices into [`LayerWeights::arrays`].
fn order(node: &Node) -> [usize; 5] {
    match node.layer.kind {
        LayerKind::Connected(_) => [0, 4, 1, 2, 3],
        _ => [0, 1, 2, 3, 4],
    }
}

fn bytes(node: &Node) -> u64 {
    let values: usize = LayerWeights::lengths(node.filters()).iter().sum();
    if node.layer.dont_load { 0 } else { 4 * values as u64 }
}

fn total_bytes(network: &Network) -> u64 {
    network.nodes.iter().map(bytes).sum()
}

/// A `.weights` file whose header has been read.
pub struct WeightsFile {
    path: PathBuf,
    reader: BufReader<File>,
    header: u64,
    /// The bytes after the header.
    body: u64,
    /// The number of images trained on.
    pub seen: u64,
    /// Whether connected layers are stored as `[inputs][outputs]`.
    transposed: bool,
}

impl WeightsFile {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let file = File::open(path)?;
            let (size, mut reader) = (file.metadata()?.len(), BufReader::new(file));
            ensure!(size >= 20, "it has only {size} bytes");
            let mut version = [0u32; 3];
            reader.read_exact(bytemuck::cast_slice_mut(&mut version))?;
            let [major, minor, _] = version;
            ensure!(major.max(minor) < 1 << 16, "its header is not that of a .weights file");
            let mut seen = [0; 8];
            let counter = if 10 * major + minor >= 2 { 8 } else { 4 };
            reader.read_exact(&mut seen[..counter])?;
            let (header, seen) = (12 + counter as u64, u64::from_le_bytes(seen));
            let transposed = major.max(minor) > 1000;
            Ok(Self { path: path.into(), reader, header, body: size - header, seen, transposed })
        };
        open().with_context(|| format!("cannot read {}", path.display()))
    }

    /// How many layers the file holds, if it ends where one of `network`'s layers does.
    pub fn layers_in(&self, network: &Network) -> Option<usize> {
        let (count, end) = self.whole_layers(network);
        let skips = count == network.nodes.len() && network.nodes.iter().any(|n| n.layer.dont_load);
        (end > 0 && (end == self.body || skips)).then_some(count)
    }

    /// The number of leading layers that the file has room for, and their bytes.
    fn whole_layers(&self, network: &Network) -> (usize, u64) {
        let ends = network.nodes.iter().scan(0, |end, node| {
            *end += bytes(node);
            Some(*end)
        });
        (1..).zip(ends).take_while(|&(_, end)| end <= self.body).last().unwrap_or((0, 0))
    }

    /// `config` with the class count that makes it exactly as large as the file, if there is one.
    pub fn resized(&self, config: &Config) -> Option<Config> {
        let with = |classes: u64| {
            let mut config = config.clone();
            config.forget_classes();
            config.set_classes(classes.try_into().ok()?).ok()?;
            Some((total_bytes(&config.network().ok()?), config))
        };
        let one = with(1)?.0;
        let more = self.body.checked_sub(one)?.checked_div(with(2)?.0 - one)?;
        with(1 + more).filter(|found| found.0 == self.body).map(|found| found.1)
    }

    /// Reads the file's layers, which may be only the first few; the rest are drawn from `seed`.
    pub fn read(mut self, config: &Config, seed: u64) -> Result<Loaded> {
        let network = config.network()?;
        if let Some(count) = self.layers_in(&network) {
            return self.read_first(count, &network, seed);
        }
        let (count, end) = self.whole_layers(&network);
        let feeder = (0..network.nodes.len()).find(|&index| config.head_fed_by(index).is_some());
        let name = |index: usize| {
            let (kind, at) = (config.layers[index].kind.name(), format!("layers.{index}"));
            format!("layer {index} ({kind}, {})", config.locate(&at))
        };
        let cause = if let Some((other, feeder)) = self.resized(config).zip(feeder) {
            let (theirs, ours) = (other.classes().unwrap_or(0), network.classes);
            let layer = name(feeder);
            format!("It is for {theirs} classes, not {ours}: {layer} is the first to differ")
        } else if let Some(index) = self.fill(count, &network, &mut Weights::zeros(&network))? {
            let layer = name(index);
            format!("It stops making sense at {layer}: that layer or an earlier one differs")
        } else if count < network.nodes.len() {
            let (has, needs) = (self.body - end, bytes(&network.nodes[count]));
            format!("It ends inside {}, with {has} of that layer's {needs} bytes", name(count))
        } else {
            format!("It has {} bytes left over after {}", self.body - end, name(count - 1))
        };
        bail!("{}. {cause}", self.sizes(&network))
    }

    fn sizes(&self, network: &Network) -> String {
        let (has, needs) = (self.header + self.body, self.header + total_bytes(network));
        format!("{} has {has} bytes, and this network takes {needs}", self.path.display())
    }

    /// Reads a file that must hold every layer.
    pub fn read_whole(self, config: &Config) -> Result<Loaded> {
        let network = config.network()?;
        let (sizes, loaded) = (self.sizes(&network), self.read(config, 0)?);
        for (index, node) in network.nodes.iter().enumerate() {
            let is_held = loaded.loaded[index] || node.filters().is_none();
            ensure!(is_held, "{sizes}. It lacks layer {index}, so it can only start a training");
        }
        Ok(loaded)
    }

    /// Reads the first `count` layers, whatever follows them.
    pub fn read_first(mut self, count: usize, network: &Network, seed: u64) -> Result<Loaded> {
        let (held, sizes) = (self.whole_layers(network).0, self.sizes(network));
        ensure!(count <= held, "{sizes}. That is enough for {held} layers, not {count}");
        let is_whole =
            count == network.nodes.len() && !network.nodes.iter().any(|n| n.layer.dont_load);
        let mut weights =
            if is_whole { Weights::zeros(network) } else { Weights::random(network, seed) };
        if let Some(index) = self.fill(count, network, &mut weights)? {
            bail!(
                "{}: layer {index} holds a negative variance or a value that is not finite; \
                 the file is damaged, or is for another network",
                self.path.display()
            );
        }
        let nodes = network.nodes.iter().enumerate();
        let loaded = nodes.map(|(index, node)| index < count && bytes(node) > 0).collect();
        Ok(Loaded { weights, seen: self.seen, loaded })
    }

    /// Returns the first layer whose values are impossible, if any.
    fn fill(
        &mut self,
        count: usize,
        network: &Network,
        into: &mut Weights,
    ) -> Result<Option<usize>> {
        let layers = network.nodes.iter().zip(&mut into.layers).enumerate().take(count);
        for (index, (node, layer)) in layers.filter(|(_, (node, _))| bytes(node) > 0) {
            for array in order(node) {
                let read =
                    self.reader.read_exact(bytemuck::cast_slice_mut(layer.arrays_mut()[array]));
                read.with_context(|| format!("cannot read {}", self.path.display()))?;
            }
            if self.transposed && matches!(node.layer.kind, LayerKind::Connected(_)) {
                let (stored, outputs) = (&layer.weights, layer.biases.len());
                let rows = (0..outputs).flat_map(|output| stored[output..].iter().step_by(outputs));
                layer.weights = rows.copied().collect();
            }
            if !layer.is_finite()
                || layer.rolling_variance.iter().any(|&v| v <= -BATCH_NORM_EPSILON)
            {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }
}

/// Reads a whole or partial file that fits `config`. Layers past its end are drawn from `seed`.
pub fn read(path: &Path, config: &Config, seed: u64) -> Result<Loaded> {
    WeightsFile::open(path)?.read(config, seed)
}

/// Writes a version 0.2.5 file; `seen` is the number of images trained on.
pub fn write(path: &Path, network: &Network, weights: &Weights, seen: u64) -> Result<()> {
    write_atomically(path, |file| {
        file.write_all(bytemuck::cast_slice(&[0u32, 2, 5]))?;
        file.write_all(&seen.to_le_bytes())?;
        for (node, layer) in network.nodes.iter().zip(&weights.layers) {
            for array in order(node) {
                file.write_all(bytemuck::cast_slice(layer.arrays()[array]))?;
            }
        }
        Ok(())
    })
}

/// Whether `path` has `model`'s weights and its count of images.
pub fn holds(path: &Path, model: &Model) -> bool {
    let read = WeightsFile::open(path).and_then(|file| file.read_whole(&model.config));
    read.is_ok_and(|read| read.seen == model.seen && read.weights == model.weights)
}
