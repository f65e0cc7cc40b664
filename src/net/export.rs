//! A network as an ONNX graph, with batch norm folded and boxes decoded.
//!
//! The input is `images[batch][channels][height][width]`, RGB from 0 to 1. A detector gives
//! `boxes[batch][n][4]` (centre and size, as fractions of the input) and `scores[batch][n][classes]`,
//! before NMS. A classifier gives `probabilities[batch][classes]`.

use std::path::Path;

use anyhow::{Result, ensure};

use super::layers;
use crate::config::{Activation, LayerKind, Network, Node};
use crate::format::onnx::{Graph, int};
use crate::format::{LayerWeights, Model};

pub fn write_onnx(path: &Path, model: &Model) -> Result<()> {
    let network = model.config.network()?;
    let resize = match (model.config.is_classifier(), model.config.net.letterbox) {
        (_, true) => "letterbox",
        (true, false) => "centre_crop",
        (false, false) => "stretch",
    };
    let mut metadata =
        vec![("names", serde_json::to_string(&model.names)?), ("resize", resize.into())];
    if let Some(LayerKind::Yolo(yolo)) = network.last_head() {
        metadata.extend([
            ("nms_kind", <&str>::from(yolo.nms_kind).into()),
            ("beta_nms", yolo.beta_nms.to_string()),
        ]);
    }
    graph(&network, &model.weights.folded().layers)?.write(path, metadata)
}

fn graph(network: &Network, weights: &[LayerWeights]) -> Result<Graph> {
    let mut graph = Graph::new("images", network.input);
    let (mut outputs, mut boxes, mut scores) = (Vec::<String>::new(), Vec::new(), Vec::new());
    let mut predictions = 0;
    for (index, node) in network.nodes.iter().enumerate() {
        let reads_head = node.sources.iter().any(|&source| network.nodes[source].is_head());
        ensure!(
            !reads_head,
            "layer {index} reads a head's output, which cannot be exported to ONNX"
        );
        let mut sources: Vec<_> = node
            .sources
            .iter()
            .map(|&at| (outputs[at].as_str(), network.nodes[at].output))
            .collect();
        if sources.is_empty() {
            sources.push(("images", network.input));
        }
        let output = layers::onnx(&mut graph, node, &sources, &weights[index]);
        if let Some(anchors) = node.layer.kind.anchors_per_cell() {
            let decoded = decode(&mut graph, node, &output, network);
            boxes.push(decoded.0);
            scores.push(decoded.1);
            predictions += anchors * node.input.width * node.input.height;
        } else if node.is_head() {
            graph.publish(&output, "probabilities", &[network.classes]);
        }
        outputs.push(output);
    }
    if predictions > 0 {
        for (parts, name, length) in [(boxes, "boxes", 4), (scores, "scores", network.classes)] {
            let joined = graph.concat(&parts, 1);
            graph.publish(&joined, name, &[predictions, length]);
        }
    }
    ensure!(
        network.nodes.iter().any(Node::is_head),
        "the network has no head, so it has nothing to output"
    );
    Ok(graph)
}

/// A detection head's boxes and scores, ordered by anchor, then row, then column.
fn decode(graph: &mut Graph, node: &Node, x: &str, network: &Network) -> (String, String) {
    use Activation::{Linear, Logistic};
    let (width, height) = (node.input.width, node.input.height);
    let grid = [width as f32, height as f32];
    let input = [network.input.width as f32, network.input.height as f32];
    let (anchors, unit, stretch, squash) = match &node.layer.kind {
        LayerKind::Region(region) => (region.anchors.clone(), grid, 1.0, Logistic),
        LayerKind::Yolo(yolo) => {
            let anchors = yolo.mask.iter().map(|&anchor| yolo.anchors[anchor]).collect();
            (anchors, input, yolo.scale_x_y, if yolo.new_coords { Linear } else { Logistic })
        }
        _ => unreachable!("only detection heads have anchors"),
    };
    let (cells, entries) = (width * height, 5 + network.classes);
    let count = anchors.len() * cells;
    let x = graph.permute(x, &[anchors.len(), entries, cells], &[0, 1, 3, 2], &[count, entries]);
    let [centre, size, object, class] =
        [0..2, 2..4, 4..5, 5..entries].map(|part| graph.slice(&x, 2, part));
    let table = |value: &dyn Fn(usize, usize) -> f32| -> Vec<f32> {
        (0..2 * count).map(|at| value(at / 2, at % 2)).collect()
    };

    let corners = table(&|row, axis| {
        ([row % width, row % cells / width][axis] as f32 - (stretch - 1.0) / 2.0) / grid[axis]
    });
    let centre = graph.activate(&centre, squash);
    let centre = graph.with(&centre, "Mul", &[2], &grid.map(|side| stretch / side));
    let centre = graph.with(&centre, "Add", &[count, 2], &corners);

    let (size, factor) = match squash {
        Linear => (graph.op("Mul", &[&size, &size], vec![]), 4.0),
        _ => (graph.op("Exp", &[&size], vec![]), 1.0),
    };
    let priors = table(&|row, axis| factor * anchors[row / cells][axis] / unit[axis]);
    let size = graph.with(&size, "Mul", &[count, 2], &priors);

    let object = graph.activate(&object, squash);
    let class = match &node.layer.kind {
        LayerKind::Region(region) if region.softmax => {
            graph.op("Softmax", &[&class], vec![int("axis", 2)])
        }
        LayerKind::Region(_) => class,
        _ => graph.activate(&class, squash),
    };
    (graph.concat(&[centre, size], 2), graph.op("Mul", &[&object, &class], vec![]))
}
