//! ONNX export, with batch norm folded and boxes decoded.
//!
//! The input is `images[batch][channels][height][width]`, RGB from 0 to 1. A detector gives
//! `boxes[batch][n][4]` (centre and size, as fractions of the input) and `scores[batch][n][classes]`,
//! before NMS. A classifier gives `probabilities[batch][classes]`.

mod proto;

use std::{ops::Range, path::Path};

use anyhow::{Result, ensure};
use prost::Message;
use proto::{Attribute, Graph, batched, float, int, ints, text, wide};

use super::{LayerWeights, Model, write_atomically};
use crate::config::{Activation, LayerKind, Network, Node, Shape};

/// Old enough for most runtimes, and new enough for a softmax along one axis.
const OPSET: i64 = 13;
const IR_VERSION: i64 = 7;

pub fn write(path: &Path, model: &Model) -> Result<()> {
    let network = model.config.network()?;
    let resize = match (model.config.is_classifier(), model.config.net.letterbox) {
        (_, true) => "letterbox",
        (true, false) => "centre_crop",
        (false, false) => "stretch",
    };
    let mut metadata =
        vec![("names", serde_json::to_string(&model.names)?), ("resize", resize.into())];
    if let Some(LayerKind::Yolo(yolo)) =
        network.nodes.iter().rfind(|n| n.is_head()).map(|n| &n.layer.kind)
    {
        metadata.extend([
            ("nms_kind", <&str>::from(yolo.nms_kind).into()),
            ("beta_nms", yolo.beta_nms.to_string()),
        ]);
    }
    let properties =
        metadata.into_iter().map(|(key, value)| proto::Property { key: key.into(), value });
    let message = proto::Model {
        ir_version: IR_VERSION,
        producer_name: "trainer".into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        graph: Some(graph(&network, &model.weights.folded().layers)?),
        opset_import: vec![proto::OperatorSet { version: OPSET }],
        metadata_props: properties.collect(),
    };
    ensure!(message.encoded_len() < 1 << 31, "the model is over ONNX's limit of 2 GiB");
    write_atomically(path, |file| Ok(file.write_all(&message.encode_to_vec())?))
}

fn graph(network: &Network, weights: &[LayerWeights]) -> Result<Graph> {
    let Shape { width, height, channels } = network.input;
    let input = vec![batched("images", &[channels, height, width])];
    let mut graph = Graph { name: "network".into(), input, ..Graph::default() };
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
        let output = graph.layer(node, &sources, &weights[index]);
        if let Some(anchors) = node.layer.kind.anchors_per_cell() {
            let decoded = graph.decode(node, &output, network);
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
    ensure!(!graph.output.is_empty(), "the network has no head, so it has nothing to output");
    Ok(graph)
}

/// Each method adds nodes and returns the name of their result.
impl Graph {
    fn op(&mut self, op: &str, inputs: &[&str], attribute: Vec<Attribute>) -> String {
        let name = format!("{}_{}", op.to_lowercase(), self.node.len());
        let (input, output) =
            (inputs.iter().map(|&input| input.into()).collect(), vec![name.clone()]);
        self.node.push(proto::Node {
            input,
            output,
            name: name.clone(),
            op_type: op.into(),
            attribute,
        });
        name
    }

    /// Makes the newest node's result an output of the graph.
    fn publish(&mut self, value: &str, name: &str, sides: &[usize]) {
        let node = self.node.iter_mut().rfind(|node| node.name == value);
        node.expect("an output is computed by a node").output = vec![name.into()];
        self.output.push(batched(name, sides));
    }

    fn constant(&mut self, data_type: i32, sides: &[usize], bytes: &[u8]) -> String {
        let (name, dims) = (format!("constant_{}", self.initializer.len()), wide(sides));
        self.initializer.push(proto::Tensor {
            dims,
            data_type,
            name: name.clone(),
            raw_data: bytes.into(),
        });
        name
    }

    fn floats(&mut self, sides: &[usize], values: &[f32]) -> String {
        self.constant(proto::FLOAT, sides, bytemuck::cast_slice(values))
    }

    fn indices(&mut self, values: &[usize]) -> String {
        self.constant(proto::INT64, &[values.len()], bytemuck::cast_slice(&wide(values)))
    }

    /// `x op values`, the values being broadcast.
    fn with(&mut self, x: &str, op: &str, sides: &[usize], values: &[f32]) -> String {
        let operand = self.floats(sides, values);
        self.op(op, &[x, &operand], vec![])
    }

    /// Reshapes each image.
    fn reshape(&mut self, x: &str, sides: &[usize]) -> String {
        let shape = self.indices(&[&[0], sides].concat());
        self.op("Reshape", &[x, &shape], vec![])
    }

    /// Views each image as `from`, orders the axes (the batch being 0), and views it as `to`.
    fn permute(&mut self, x: &str, from: &[usize], order: &[usize], to: &[usize]) -> String {
        let x = self.reshape(x, from);
        let x = self.op("Transpose", &[&x], vec![ints("perm", order)]);
        self.reshape(&x, to)
    }

    fn slice(&mut self, x: &str, axis: usize, range: Range<usize>) -> String {
        let [start, end, axis] = [range.start, range.end, axis].map(|value| self.indices(&[value]));
        self.op("Slice", &[x, &start, &end, &axis], vec![])
    }

    fn concat(&mut self, parts: &[String], axis: usize) -> String {
        match parts {
            [only] => only.clone(),
            _ => self.op(
                "Concat",
                &parts.iter().map(String::as_str).collect::<Vec<_>>(),
                vec![int("axis", axis)],
            ),
        }
    }

    fn activate(&mut self, x: &str, activation: Activation) -> String {
        let gate = match activation {
            Activation::Linear => return x.into(),
            Activation::Leaky => return self.op("LeakyRelu", &[x], vec![float("alpha", 0.1)]),
            Activation::Relu => return self.op("Relu", &[x], vec![]),
            Activation::Logistic => return self.op("Sigmoid", &[x], vec![]),
            Activation::Swish => self.op("Sigmoid", &[x], vec![]),
            Activation::Mish => {
                let soft = self.op("Softplus", &[x], vec![]);
                self.op("Tanh", &[&soft], vec![])
            }
        };
        self.op("Mul", &[x, &gate], vec![])
    }

    /// A convolution, or a connected layer as one whose filters cover its input.
    fn conv(
        &mut self,
        x: &str,
        node: &Node,
        weights: &LayerWeights,
        mut attributes: Vec<Attribute>,
    ) -> String {
        let f = node.filters().expect("the layer has weights");
        let filters = self.floats(&[f.filters, f.channels, f.height, f.width], &weights.weights);
        let biases = self.floats(&[f.filters], &weights.biases);
        attributes.push(ints("kernel_shape", &[f.height, f.width]));
        self.op("Conv", &[x, &filters, &biases], attributes)
    }

    fn layer(&mut self, node: &Node, sources: &[(&str, Shape)], weights: &LayerWeights) -> String {
        let (x, Shape { width, height, channels }) = sources[0];
        match &node.layer.kind {
            LayerKind::Conv(conv) => {
                let attributes = vec![
                    ints("strides", &[conv.stride; 2]),
                    ints("pads", &[conv.padding * conv.dilation; 4]),
                    ints("dilations", &[conv.dilation; 2]),
                    int("group", conv.groups),
                ];
                let y = self.conv(x, node, weights, attributes);
                self.activate(&y, conv.activation)
            }
            LayerKind::Connected(connected) => {
                let y = self.conv(x, node, weights, vec![]);
                self.activate(&y, connected.activation)
            }
            LayerKind::MaxPool(pool) => {
                let (before, after) = (pool.padding / 2, pool.padding.div_ceil(2));
                let attributes = vec![
                    ints("kernel_shape", &[pool.size; 2]),
                    ints("strides", &[pool.stride; 2]),
                    ints("pads", &[before, before, after, after]),
                ];
                self.op("MaxPool", &[x], attributes)
            }
            LayerKind::AvgPool => self.op("GlobalAveragePool", &[x], vec![]),
            &LayerKind::Route { groups, group_id, .. } => {
                let slices = sources.iter().map(|&(x, shape)| match shape.channels / groups {
                    _ if groups == 1 => x.into(),
                    share => self.slice(x, 1, group_id * share..(group_id + 1) * share),
                });
                let slices: Vec<_> = slices.collect();
                self.concat(&slices, 1)
            }
            LayerKind::Shortcut { activation, .. } => {
                let (other, theirs) = (sources[1].0, sources[1].1.channels);
                let step = sources[1].1.width / width;
                let window = vec![ints("kernel_shape", &[1, 1]), ints("strides", &[step, step])];
                let sampled = (step > 1).then(|| self.op("MaxPool", &[other], window));
                let other = sampled.as_deref().unwrap_or(other);
                let other = if theirs > channels {
                    self.slice(other, 1, 0..channels)
                } else if theirs < channels {
                    let pads = self.indices(&[0, 0, 0, 0, 0, channels - theirs, 0, 0]);
                    self.op("Pad", &[other, &pads], vec![])
                } else {
                    other.into()
                };
                let sum = self.op("Add", &[x, &other], vec![]);
                self.activate(&sum, *activation)
            }
            &LayerKind::Upsample { stride, scale } => {
                let scales = self.floats(&[4], &[1.0, 1.0, stride as f32, stride as f32]);
                let attributes = vec![
                    text("mode", "nearest"),
                    text("coordinate_transformation_mode", "asymmetric"),
                    text("nearest_mode", "floor"),
                ];
                let y = self.op("Resize", &[x, "", &scales], attributes);
                if scale == 1.0 { y } else { self.with(&y, "Mul", &[], &[scale]) }
            }
            &LayerKind::Reorg { stride } => {
                let from = [channels / (stride * stride), height, stride, width, stride];
                let to = [node.output.channels, node.output.height, node.output.width];
                self.permute(x, &from, &[0, 3, 5, 1, 2, 4], &to)
            }
            LayerKind::Softmax(softmax) => {
                let x = self.reshape(x, &[softmax.groups, channels / softmax.groups]);
                let x = self.with(&x, "Div", &[], &[softmax.temperature]);
                let y = self.op("Softmax", &[&x], vec![int("axis", 2)]);
                self.reshape(&y, &[channels])
            }
            LayerKind::Dropout { .. } | LayerKind::Region(_) | LayerKind::Yolo(_) => x.into(),
        }
    }

    /// A detection head's boxes and scores, ordered by anchor, then row, then column.
    fn decode(&mut self, node: &Node, x: &str, network: &Network) -> (String, String) {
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
        let x = self.permute(x, &[anchors.len(), entries, cells], &[0, 1, 3, 2], &[count, entries]);
        let [centre, size, object, class] =
            [0..2, 2..4, 4..5, 5..entries].map(|part| self.slice(&x, 2, part));
        let table = |value: &dyn Fn(usize, usize) -> f32| -> Vec<f32> {
            (0..2 * count).map(|at| value(at / 2, at % 2)).collect()
        };

        let corners = table(&|row, axis| {
            ([row % width, row % cells / width][axis] as f32 - (stretch - 1.0) / 2.0) / grid[axis]
        });
        let centre = self.activate(&centre, squash);
        let centre = self.with(&centre, "Mul", &[2], &grid.map(|side| stretch / side));
        let centre = self.with(&centre, "Add", &[count, 2], &corners);

        let (size, factor) = match squash {
            Linear => (self.op("Mul", &[&size, &size], vec![]), 4.0),
            _ => (self.op("Exp", &[&size], vec![]), 1.0),
        };
        let priors = table(&|row, axis| factor * anchors[row / cells][axis] / unit[axis]);
        let size = self.with(&size, "Mul", &[count, 2], &priors);

        let object = self.activate(&object, squash);
        let class = match &node.layer.kind {
            LayerKind::Region(region) if region.softmax => {
                self.op("Softmax", &[&class], vec![int("axis", 2)])
            }
            LayerKind::Region(_) => class,
            _ => self.activate(&class, squash),
        };
        (self.concat(&[centre, size], 2), self.op("Mul", &[&object, &class], vec![]))
    }
}
