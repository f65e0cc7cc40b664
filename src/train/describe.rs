//! What a run is about to do: the start-up table and the resolved config.

use std::fmt::Write;
use std::path::Path;

use anyhow::Result;
use itertools::Itertools;

use super::replica::Replica;
use crate::config::{LayerKernels, LayerKind, Node, Shape};
use crate::feed;
use crate::format::LayerWeights;
use crate::ops::Chosen;
use crate::report::table;

/// The kernels of the pass nearest to the nominal size.
fn chosen<'a>(replica: &'a Replica) -> &'a [Chosen] {
    let config = replica.start.config();
    let distance = |size: &Shape| size.width.abs_diff(config.net.width);
    let nearest = feed::sizes(config).into_iter().position_min_by_key(distance).unwrap_or(0);
    &replica.learner.passes[nearest].plan.chosen
}

fn family(chosen: &Chosen) -> &str {
    chosen.choice.variant.split('/').next().unwrap_or_default()
}

fn detail(node: &Node) -> String {
    match &node.layer.kind {
        LayerKind::Conv(conv) => {
            let groups = if conv.groups > 1 { format!(" g{}", conv.groups) } else { String::new() };
            let norm = if conv.batch_norm { " bn" } else { "" };
            format!("{0}x{0}/{1}{groups}{norm} {2}", conv.size, conv.stride, conv.activation.name())
        }
        LayerKind::MaxPool(pool) => format!("{0}x{0}/{1}", pool.size, pool.stride),
        LayerKind::Route { .. } | LayerKind::Shortcut { .. } => format!("{:?}", node.sources),
        kind => kind.anchors_per_cell().map_or(String::new(), |count| format!("{count} anchors")),
    }
}

pub fn summary(replica: &Replica, folder: &Path) -> Result<String> {
    let (config, dataset) = (replica.start.config(), &replica.start.dataset);
    let (network, chosen) = (config.network()?, chosen(replica));
    let weights = |node: &Node| LayerWeights::lengths(node.filters()).iter().sum::<usize>();
    let rows = network.nodes.iter().enumerate().map(|(layer, node)| {
        let in_layer = chosen.iter().filter(|chosen| chosen.layer == Some(layer));
        [
            layer.to_string(),
            format!("{} {}", node.layer.kind.name(), detail(node)),
            node.output.to_string(),
            node.filters().map_or(String::new(), |_| weights(node).to_string()),
            in_layer.map(|chosen| &chosen.choice.variant).unique().join(", "),
        ]
    });
    let mut text = table(["#", "layer", "output", "weights", "kernels"], rows);

    let (info, train, budget) = (replica.target.info(), &config.train, &replica.budget);
    let others = match replica.member.size {
        1 => String::new(),
        size => format!(", the first of {size}"),
    };
    let sizes = match &feed::sizes(config)[..] {
        [smallest, .., largest] => format!("{smallest} to {largest}"),
        _ => network.input.to_string(),
    };
    let (classes, images, valid) = (network.classes, dataset.train.len(), dataset.valid.len());
    let weights: usize = network.nodes.iter().map(weights).sum();
    let (precision, mib) = (replica.target.precision.name(), budget.bytes.div_ceil(1 << 20));
    let (first, steps, mini_batch) = (replica.step + 1, train.steps, budget.mini_batch);
    for (label, value) in [
        ("device", format!("{}: {}{others}", info.index, info.name)),
        ("network", format!("{sizes} input, {weights} weights, {precision}")),
        ("data", format!("{classes} classes, {images} images to train on and {valid} to validate")),
        ("from", config.data.path.iter().map(|path| path.display()).join("")),
        ("images", replica.feeder.description.clone()),
        ("memory", format!("{mib} of {} MiB", info.global_bytes >> 20)),
        ("steps", format!("{first} to {steps}, batch {}, mini-batch {mini_batch}", train.batch)),
        ("run", folder.display().to_string()),
    ] {
        write!(text, "\n{label:8}{value}")?;
    }
    Ok(text)
}

/// The config with `auto` replaced by what runs, and then each launch's variant and tiling.
pub fn resolved_config(replica: &Replica) -> String {
    let (chosen, mut config) = (chosen(replica), replica.start.config().clone());
    let (parts, devices) = (config.train.batch / replica.budget.mini_batch, replica.member.size);
    config.train.subdivisions = parts.is_multiple_of(devices).then_some(parts / devices);
    config.kernels.precision = Some(replica.target.precision);

    // A key can name one family only, so it stays `auto` where its launches differ.
    let sole = |key: &str, layer: Option<usize>| {
        let asked = chosen.iter().filter(|c| c.key == key && (layer.is_none() || c.layer == layer));
        asked.map(family).all_equal_value().ok().map(String::from)
    };
    let resolve = |LayerKernels { conv, connected, batchnorm, .. }: &mut LayerKernels, layer| {
        for (key, name) in [("conv", conv), ("connected", connected), ("batchnorm", batchnorm)] {
            let stated_above = Option::is_some(&layer) && sole(key, None).is_some();
            *name = name.take().or(sole(key, layer).filter(|_| !stated_above));
        }
    };
    config.kernels.reduce = config.kernels.reduce.take().or(sole("reduce", None));
    resolve(&mut config.kernels.layers, None);
    config.layers.iter_mut().zip(0..).for_each(|(layer, at)| resolve(&mut layer.kernels, Some(at)));

    let mut text =
        format!("{}\n# The kernels on {:?}:\n", config.to_toml(), replica.target.info().name);
    for Chosen { layer, problem, choice, .. } in chosen {
        let layer = layer.map_or(String::new(), |layer| format!("layer {layer}, "));
        _ = writeln!(text, "# {layer}{problem}: {} {}", choice.variant, choice.tiling);
    }
    text
}
