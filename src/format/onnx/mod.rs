//! Builds and writes an ONNX graph, whose values are channels first, with a free batch axis.

mod proto;

use std::{ops::Range, path::Path};

use anyhow::{Result, ensure};
use prost::Message;
use proto::{Attribute, batched, float, wide};
pub use proto::{Graph, int, ints, text};

use super::{LayerWeights, write_atomically};
use crate::config::{Activation, Node, Shape};
use crate::data::first_bytes;

/// Old enough for most runtimes, and new enough for a softmax along one axis.
const OPSET: i64 = 13;
const IR_VERSION: i64 = 7;

/// The fields that each of our files starts with.
fn signature() -> proto::Model {
    proto::Model { ir_version: IR_VERSION, producer_name: "trainer".into(), ..Default::default() }
}

impl Graph {
    pub fn new(input: &str, Shape { width, height, channels }: Shape) -> Self {
        let input = vec![batched(input, &[channels, height, width])];
        Self { name: "network".into(), input, ..Self::default() }
    }

    pub fn write(self, path: &Path, metadata: Vec<(&str, String)>) -> Result<()> {
        let properties =
            metadata.into_iter().map(|(key, value)| proto::Property { key: key.into(), value });
        let message = proto::Model {
            producer_version: env!("CARGO_PKG_VERSION").into(),
            graph: Some(self),
            opset_import: vec![proto::OperatorSet { version: OPSET }],
            metadata_props: properties.collect(),
            ..signature()
        };
        ensure!(message.encoded_len() < 1 << 31, "the model is over ONNX's limit of 2 GiB");
        write_atomically(path, |file| Ok(file.write_all(&message.encode_to_vec())?))
    }
}

/// Each method adds nodes and returns the name of their result.
impl Graph {
    pub fn op(&mut self, op: &str, inputs: &[&str], attribute: Vec<Attribute>) -> String {
        let name = format!("{}_{}", op.to_lowercase(), self.node.len());
        let input = inputs.iter().map(|&input| input.into()).collect();
        let (output, op_type) = (vec![name.clone()], op.into());
        self.node.push(proto::Node { input, output, name: name.clone(), op_type, attribute });
        name
    }

    /// Makes the newest node's result an output of the graph.
    pub fn publish(&mut self, value: &str, name: &str, sides: &[usize]) {
        let node = self.node.iter_mut().rfind(|node| node.name == value);
        node.expect("an output is computed by a node").output = vec![name.into()];
        self.output.push(batched(name, sides));
    }

    fn constant(&mut self, data_type: i32, sides: &[usize], bytes: &[u8]) -> String {
        let name = format!("constant_{}", self.initializer.len());
        let (dims, raw_data) = (wide(sides), bytes.into());
        self.initializer.push(proto::Tensor { dims, data_type, name: name.clone(), raw_data });
        name
    }

    pub fn floats(&mut self, sides: &[usize], values: &[f32]) -> String {
        self.constant(proto::FLOAT, sides, bytemuck::cast_slice(values))
    }

    pub fn indices(&mut self, values: &[usize]) -> String {
        self.constant(proto::INT64, &[values.len()], bytemuck::cast_slice(&wide(values)))
    }

    /// `x op values`, the values being broadcast.
    pub fn with(&mut self, x: &str, op: &str, sides: &[usize], values: &[f32]) -> String {
        let operand = self.floats(sides, values);
        self.op(op, &[x, &operand], vec![])
    }

    /// Reshapes each image.
    pub fn reshape(&mut self, x: &str, sides: &[usize]) -> String {
        let shape = self.indices(&[&[0], sides].concat());
        self.op("Reshape", &[x, &shape], vec![])
    }

    /// Views each image as `from`, orders the axes (the batch being 0), and views it as `to`.
    pub fn permute(&mut self, x: &str, from: &[usize], order: &[usize], to: &[usize]) -> String {
        let x = self.reshape(x, from);
        let x = self.op("Transpose", &[&x], vec![ints("perm", order)]);
        self.reshape(&x, to)
    }

    pub fn slice(&mut self, x: &str, axis: usize, range: Range<usize>) -> String {
        let [start, end, axis] = [range.start, range.end, axis].map(|value| self.indices(&[value]));
        self.op("Slice", &[x, &start, &end, &axis], vec![])
    }

    pub fn concat(&mut self, parts: &[String], axis: usize) -> String {
        match Vec::from_iter(parts.iter().map(String::as_str))[..] {
            [only] => only.into(),
            ref parts => self.op("Concat", parts, vec![int("axis", axis)]),
        }
    }

    pub fn activate(&mut self, x: &str, activation: Activation) -> String {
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
    pub fn conv(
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
}

/// Whether the file at `path` names us as its producer.
pub fn is_ours(path: &Path) -> bool {
    let start = signature().encode_to_vec();
    first_bytes(path, start.len()).is_ok_and(|found| found == start)
}
