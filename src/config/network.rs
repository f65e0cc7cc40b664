//! A network with every shape worked out.

use super::{Layer, LayerKind};

/// The size of one image's activations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shape {
    pub width: usize,
    pub height: usize,
    pub channels: usize,
}

impl Shape {
    pub fn values(self) -> u64 {
        let sides = [self.width, self.height, self.channels];
        sides.into_iter().fold(1, |product, side| product.saturating_mul(side as u64))
    }
}

impl std::fmt::Display for Shape {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.pad(&format!("{}x{}x{}", self.width, self.height, self.channels))
    }
}

/// Layers whose shapes are known to fit together.
#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    pub input: Shape,
    pub classes: usize,
    pub nodes: Vec<Node>,
}

impl Network {
    /// The number of layers, from the first, that do not learn.
    pub fn frozen(&self, train: &super::Train) -> usize {
        let stopped = self.nodes.iter().rposition(|node| node.layer.stop_backward);
        stopped.map_or(0, |layer| layer + 1).max(train.freeze)
    }

    /// The head whose settings hold for all, such as those of NMS.
    pub fn last_head(&self) -> Option<&LayerKind> {
        self.nodes.iter().map(|node| &node.layer.kind).rfind(|kind| kind.is_head())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub layer: Layer,
    /// The layers read, by absolute index: a route's list, a shortcut's previous layer and then its
    /// `from`, or else the previous layer. Empty for layer 0, which reads the image.
    pub sources: Vec<usize>,
    /// The shape of the first source.
    pub input: Shape,
    pub output: Shape,
}

/// The shape of a layer's weights in files: `[filters][channels][height][width]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filters {
    pub filters: usize,
    /// Input channels that one filter sees.
    pub channels: usize,
    pub height: usize,
    pub width: usize,
    pub batch_norm: bool,
}

impl Filters {
    pub fn fan_in(&self) -> usize {
        self.channels * self.height * self.width
    }
}

impl Node {
    /// The layer's weights, if it has any. A connected layer's filters cover its whole input.
    pub fn filters(&self) -> Option<Filters> {
        let (filters, Shape { width, height, channels }) = (self.output.channels, self.input);
        match &self.layer.kind {
            LayerKind::Conv(conv) => Some(Filters {
                filters,
                channels: channels / conv.groups,
                height: conv.size,
                width: conv.size,
                batch_norm: conv.batch_norm,
            }),
            LayerKind::Connected(connected) => {
                Some(Filters { filters, channels, height, width, batch_norm: connected.batch_norm })
            }
            _ => None,
        }
    }

    pub fn is_head(&self) -> bool {
        self.layer.kind.is_head()
    }
}
