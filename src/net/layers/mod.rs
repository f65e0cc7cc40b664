//! What each type of layer does: its forward pass, its backward pass and its ONNX form.
//!
//! Passes that do other layers' work as well have files of their own. `at` is the layer's index.

mod conv;
mod pool;
mod shortcut;

use anyhow::Result;
pub(super) use conv::After;

use super::backward::Backward;
use super::forward::{Forward, Trace};
use super::wiring::Home;
use crate::config::{LayerKind::*, Node, Shape};
use crate::format::LayerWeights;
use crate::format::onnx::{Graph, int, ints, text};
use crate::ops::resample::Resample;
use crate::ops::{Plan, Tensor, channels, dropout, head};

/// Writes the layer's output. `x` is that of its first source, or the images.
pub(super) fn forward(pass: &mut Forward, plan: &mut Plan, at: usize, x: Tensor) -> Result<Trace> {
    let (node, y) = (&pass.wiring.network.nodes[at], pass.output(plan, at));
    match node.layer.kind {
        Conv(ref conv) => return pass.conv(plan, at, x, conv.activation),
        Connected(ref connected) => {
            return conv::connected(pass, plan, at, x, connected.activation);
        }
        MaxPool(window) => return Ok(pool::forward(pass, plan, at, x, window)),
        Shortcut { activation, .. } => return Ok(shortcut::forward(pass, plan, at, x, activation)),
        AvgPool => Resample::AvgPool.forward(plan, x, y),
        Upsample { .. } if pass.is_written(at) => {}
        Upsample { stride, scale } => Resample::Upsample { stride, scale }.forward(plan, x, y),
        Reorg { stride } => Resample::Reorg { stride }.forward(plan, x, y),
        Dropout { .. } if pass.wiring.dropout_into_shortcut(at).is_some() => {
            return Ok(Trace::Fused);
        }
        Dropout { probability } if pass.training.is_some() => {
            dropout::Dropout { layer: at, probability }.apply(plan, x, None, y);
        }
        Dropout { .. } if x == y => {}
        Dropout { .. } => channels::copy(plan, (x, 0), (y, 0), x.channels, false),
        Route { .. } => {
            for part in pass.wiring.copies[at].clone() {
                let source = pass.output(plan, part.source);
                channels::copy(plan, (source, part.from), (y, part.to), part.count, false);
            }
        }
        // The losses of all heads are planned together. Only other layers need a head's output.
        Softmax(_) | Region(_) | Yolo(_) => {
            pass.heads.push((at, x));
            if pass.wiring.readers[at] > 0 || pass.wiring.homes[at] != Home::Own {
                head::activate(plan, pass.wiring.network, at, x, y);
            }
        }
    }
    Ok(Trace::Nothing)
}

/// Hands `dy`, the δ of the layer's output, on to those of its sources that want one.
pub(super) fn backward(pass: &mut Backward, plan: &mut Plan, at: usize, dy: Tensor) -> Result<()> {
    let Forward { wiring, traces, .. } = pass.forward;
    // Has `write` give the first source its δ, or add to what is there.
    let mut to_source = |write: &dyn Fn(&mut Plan, Tensor, bool)| {
        if let Some(source) = pass.source(at) {
            let (dx, accumulate) = pass.deltas.claim(plan, source);
            write(plan, dx, accumulate);
        }
    };
    let mut resample = |how: Resample| to_source(&|plan, dx, add| how.backward(plan, dy, dx, add));
    match wiring.network.nodes[at].layer.kind {
        Conv(_) | Connected(_) => conv::backward(pass, plan, at, dy)?,
        MaxPool(window) => pool::backward(pass, plan, at, dy, window),
        Shortcut { activation, .. } => shortcut::backward(pass, plan, at, dy, activation),
        AvgPool => resample(Resample::AvgPool),
        Upsample { stride, scale } => resample(Resample::Upsample { stride, scale }),
        Reorg { stride } => resample(Resample::Reorg { stride }),
        Dropout { probability } => {
            if let Some(source) = pass.source(at).filter(|_| !matches!(traces[at], Trace::Fused)) {
                dropout::Dropout { layer: at, probability }.apply(plan, dy, None, dy);
                if pass.deltas.of(plan, source) != dy {
                    pass.deltas.add(plan, (dy, 0), source, 0, dy.channels);
                }
            }
        }
        Route { .. } => {
            for part in wiring.copies[at].iter().filter(|part| pass.wanted[part.source]) {
                pass.deltas.add(plan, (dy, part.to), part.source, part.from, part.count);
            }
        }
        // A head hands on its readers' δ as it is.
        Softmax(_) | Region(_) | Yolo(_) => {
            to_source(&|plan, dx, add| channels::copy(plan, (dy, 0), (dx, 0), dy.channels, add));
        }
    }
    Ok(())
}

/// Adds the layer to `graph` and returns the name of its output. `weights` have batch norm folded.
pub(super) fn onnx(
    graph: &mut Graph,
    node: &Node,
    sources: &[(&str, Shape)],
    weights: &LayerWeights,
) -> String {
    let (x, Shape { width, height, channels }) = sources[0];
    match &node.layer.kind {
        Conv(conv) => {
            let attributes = vec![
                ints("strides", &[conv.stride; 2]),
                ints("pads", &[conv.padding * conv.dilation; 4]),
                ints("dilations", &[conv.dilation; 2]),
                int("group", conv.groups),
            ];
            let y = graph.conv(x, node, weights, attributes);
            graph.activate(&y, conv.activation)
        }
        Connected(connected) => {
            let y = graph.conv(x, node, weights, vec![]);
            graph.activate(&y, connected.activation)
        }
        MaxPool(pool) => {
            let (before, after) = (pool.padding / 2, pool.padding.div_ceil(2));
            let attributes = vec![
                ints("kernel_shape", &[pool.size; 2]),
                ints("strides", &[pool.stride; 2]),
                ints("pads", &[before, before, after, after]),
            ];
            graph.op("MaxPool", &[x], attributes)
        }
        AvgPool => graph.op("GlobalAveragePool", &[x], vec![]),
        &Route { groups, group_id, .. } => {
            let slices = sources.iter().map(|&(x, shape)| match shape.channels / groups {
                _ if groups == 1 => x.into(),
                share => graph.slice(x, 1, group_id * share..(group_id + 1) * share),
            });
            let slices: Vec<_> = slices.collect();
            graph.concat(&slices, 1)
        }
        Shortcut { activation, .. } => {
            let (other, theirs) = (sources[1].0, sources[1].1.channels);
            let step = sources[1].1.width / width;
            let window = vec![ints("kernel_shape", &[1, 1]), ints("strides", &[step, step])];
            let sampled = (step > 1).then(|| graph.op("MaxPool", &[other], window));
            let other = sampled.as_deref().unwrap_or(other);
            let other = if theirs > channels {
                graph.slice(other, 1, 0..channels)
            } else if theirs < channels {
                let pads = graph.indices(&[0, 0, 0, 0, 0, channels - theirs, 0, 0]);
                graph.op("Pad", &[other, &pads], vec![])
            } else {
                other.into()
            };
            let sum = graph.op("Add", &[x, &other], vec![]);
            graph.activate(&sum, *activation)
        }
        &Upsample { stride, scale } => {
            let scales = graph.floats(&[4], &[1.0, 1.0, stride as f32, stride as f32]);
            let attributes = vec![
                text("mode", "nearest"),
                text("coordinate_transformation_mode", "asymmetric"),
                text("nearest_mode", "floor"),
            ];
            let y = graph.op("Resize", &[x, "", &scales], attributes);
            if scale == 1.0 { y } else { graph.with(&y, "Mul", &[], &[scale]) }
        }
        &Reorg { stride } => {
            let from = [channels / (stride * stride), height, stride, width, stride];
            let to = [node.output.channels, node.output.height, node.output.width];
            graph.permute(x, &from, &[0, 3, 5, 1, 2, 4], &to)
        }
        Softmax(softmax) => {
            let x = graph.reshape(x, &[softmax.groups, channels / softmax.groups]);
            let x = graph.with(&x, "Div", &[], &[softmax.temperature]);
            let y = graph.op("Softmax", &[&x], vec![int("axis", 2)]);
            graph.reshape(&y, &[channels])
        }
        Dropout { .. } | Region(_) | Yolo(_) => x.into(),
    }
}
