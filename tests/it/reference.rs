//! A whole network's forward pass in float64, on the host.

use trainer::config::{Activation, LayerKind, Network, Node, Shape};
use trainer::format::BATCH_NORM_EPSILON;
use trainer::ops::Clock;
use trainer::ops::dropout::Dropout;
use trainer::ops::resample::Resample;
use trainer::verify::activate;
use trainer::verify::layers::{Operation, index, place};

/// Each layer's arrays.
pub type Parameters = Vec<[Vec<f64>; 5]>;

pub fn clock() -> Clock {
    Clock { seed: 3, step: 2, first_sample: 5, ..Clock::default() }
}

/// Channels-last values from NCHW ones.
pub fn channels_last(values: &[f32], shape: Shape) -> Vec<f64> {
    let value = |at| {
        let [image, row, column, channel] = place(shape, at);
        values[((image * shape.channels + channel) * shape.height + row) * shape.width + column]
    };
    (0..values.len()).map(|at| value(at).into()).collect()
}

/// A convolution or connected layer, before its activation.
fn convolve(node: &Node, arrays: &[Vec<f64>; 5], x: &[f64], training: bool) -> Vec<f64> {
    let [biases, scales, means, variances, weights] = arrays;
    let (shape, input, output) = (node.filters().unwrap(), node.input, node.output);
    let (stride, padding, dilation, groups) = match &node.layer.kind {
        LayerKind::Conv(conv) => (conv.stride, conv.padding, conv.dilation, conv.groups),
        _ => (1, 0, 1, 1),
    };
    let tapped = |place: usize, tap: usize, side: usize| {
        (place * stride + tap * dilation).checked_sub(padding * dilation).filter(|&at| at < side)
    };
    let (taps, fan_in) = (shape.height * shape.width, shape.fan_in());
    let mut z = vec![0.0; x.len() / input.values() as usize * output.values() as usize];
    for (pixel, z) in z.chunks_mut(shape.filters).enumerate() {
        let [image, row, column, _] = place(output, pixel * shape.filters);
        for tap in 0..taps {
            let row = tapped(row, tap / shape.width, input.height);
            let Some((row, column)) = row.zip(tapped(column, tap % shape.width, input.width))
            else {
                continue;
            };
            let x = &x[index(input, [image, row, column, 0])..];
            for (filter, z) in z.iter_mut().enumerate() {
                let x = &x[filter / (shape.filters / groups) * shape.channels..];
                let weights = &weights[filter * fan_in + tap..];
                (0..shape.channels).for_each(|channel| *z += x[channel] * weights[channel * taps]);
            }
        }
    }
    for (filter, bias) in biases.iter().enumerate() {
        let own: Vec<_> = z[filter..].iter_mut().step_by(shape.filters).collect();
        let (mut mean, mut factor, count) = (0.0, 1.0, own.len() as f64);
        if shape.batch_norm {
            mean = own.iter().map(|z| **z).sum::<f64>() / count;
            let mut variance = own.iter().map(|z| (**z - mean).powi(2)).sum::<f64>() / count;
            if !training {
                (mean, variance) = (means[filter], variances[filter]);
            }
            factor = scales[filter] / (variance + f64::from(BATCH_NORM_EPSILON)).sqrt();
        }
        own.into_iter().for_each(|z| *z = (*z - mean) * factor + bias);
    }
    z
}

/// The heads' inputs.
pub fn forward(
    network: &Network,
    parameters: &Parameters,
    images: &[f64],
    training: bool,
) -> Vec<Vec<f64>> {
    let (mut outputs, mut heads) = (Vec::<Vec<f64>>::new(), Vec::new());
    let batch = images.len() / network.input.values() as usize;
    for (layer, node) in network.nodes.iter().enumerate() {
        let x = node.sources.first().map_or(images, |&source| &outputs[source]);
        let mut y = vec![0.0; batch * node.output.values() as usize];
        let mut add = |operation: Operation, term: usize| {
            let (x, shape) = match node.sources.get(term) {
                Some(&source) => (&outputs[source][..], network.nodes[source].output),
                None => (images, network.input),
            };
            let links = operation.links(x, shape, node.output);
            links.into_iter().for_each(|link| y[link.output] += link.weight * x[link.input]);
        };
        match node.layer.kind {
            LayerKind::Conv(_) | LayerKind::Connected(_) => {
                y = convolve(node, &parameters[layer], x, training)
            }
            LayerKind::MaxPool(pool) => add(Operation::MaxPool(pool), 0),
            LayerKind::AvgPool => add(Operation::Resample(Resample::AvgPool), 0),
            LayerKind::Reorg { stride } => add(Operation::Resample(Resample::Reorg { stride }), 0),
            LayerKind::Upsample { stride, scale } => {
                add(Operation::Resample(Resample::Upsample { stride, scale }), 0);
            }
            LayerKind::Dropout { .. } if !training => y = x.to_vec(),
            LayerKind::Dropout { probability } => {
                add(Operation::Dropout(Dropout { layer, probability }, clock()), 0);
            }
            LayerKind::Shortcut { .. } => (0..2).for_each(|term| add(Operation::Shortcut, term)),
            LayerKind::Route { groups, group_id, .. } => {
                let mut to = 0;
                for (term, &source) in node.sources.iter().enumerate() {
                    let count = network.nodes[source].output.channels / groups;
                    add(Operation::Copy { from: group_id * count, to, count }, term);
                    to += count;
                }
            }
            _ if node.is_head() => heads.push(x.to_vec()),
            _ => panic!("{} has no reference", node.layer.kind.name()),
        }
        let activation = match &node.layer.kind {
            LayerKind::Conv(conv) => conv.activation,
            LayerKind::Connected(connected) => connected.activation,
            LayerKind::Shortcut { activation, .. } => *activation,
            _ => Activation::Linear,
        };
        y.iter_mut().for_each(|y| *y = activate(activation, *y).0);
        // Dropout works in place, unless it follows a route.
        for before in (0..layer).rev() {
            let [source, reader] = [before, before + 1].map(|at| &network.nodes[at].layer.kind);
            if !matches!(reader, LayerKind::Dropout { .. })
                || matches!(source, LayerKind::Route { .. })
            {
                break;
            }
            outputs[before].clone_from(&y);
        }
        outputs.push(y);
    }
    heads
}
