//! Where each parameter lies in the arenas.

use std::ops::Range;

use anyhow::{Result, ensure};
use rayon::prelude::*;

use crate::config::{Filters, LayerKind, Network, Node, Shape};
use crate::format::{LayerWeights, Weights};
use crate::ops::conv::ConvShape;
use crate::ops::update::{ALIGNMENT, Role, Segment};
use crate::ops::{padded, padded_input};

/// The convolution that a layer runs. For a connected layer it is 1x1, on an image of one pixel
/// whose channels are all the input's values, padding included.
pub fn conv_shape(node: &Node, batch: usize) -> Option<ConvShape> {
    let (input, filters) = (node.input, node.output.channels);
    match &node.layer.kind {
        LayerKind::Conv(conv) => Some(ConvShape {
            size: conv.size,
            stride: conv.stride,
            padding: conv.padding * conv.dilation,
            dilation: conv.dilation,
            groups: conv.groups,
            ..ConvShape::pointwise(batch, input, padded_channels(node), filters)
        }),
        LayerKind::Connected(_) => {
            let channels = input.height * input.width * padded_channels(node);
            let input = Shape { width: 1, height: 1, channels };
            Some(ConvShape::pointwise(batch, input, channels, filters))
        }
        _ => None,
    }
}

/// The padded channels of a layer's input. Only a dense convolution reads the image as it comes.
pub(super) fn padded_channels(node: &Node) -> usize {
    match &node.layer.kind {
        LayerKind::Conv(conv) if node.sources.is_empty() && conv.groups == 1 => {
            padded_input(node.input.channels)
        }
        _ => padded(node.input.channels),
    }
}

/// The places of one layer's arrays.
#[derive(Clone, Debug)]
pub(super) struct Places {
    filters: Filters,
    shape: ConvShape,
    padded_channels: usize,
    /// In the order of [`LayerWeights::arrays`]. Those of batch norm are empty without it.
    ranges: [Range<usize>; 5],
}

impl Places {
    /// Biases, scales, rolling mean, rolling variance and weights.
    pub fn ranges(&self) -> [Range<usize>; 5] {
        self.ranges.clone()
    }

    /// Calls `visit` with each weight's index in file order and its index on the device.
    fn each_weight(&self, mut visit: impl FnMut(usize, usize)) {
        let Filters { filters, channels, height, width, .. } = self.filters;
        // A connected layer's taps are folded into its channels, with the same result as here.
        let tap_step = if self.shape.groups == 1 {
            self.padded_channels
        } else {
            self.shape.weight_place(0, 1, 0)
        };
        let mut index = 0;
        for filter in 0..filters {
            for channel in 0..channels {
                let first = self.shape.weight_place(filter, 0, channel);
                for tap in 0..height * width {
                    visit(index, first + tap * tap_step);
                    index += 1;
                }
            }
        }
    }
}

/// The one layout of every arena: the loss, then each layer's arrays in layer order.
#[derive(Clone, Debug)]
pub struct Layout {
    pub(super) layers: Vec<Option<Places>>,
    /// In values.
    pub len: usize,
}

impl Layout {
    /// With `folded`, leaves out batch norm.
    pub fn new(network: &Network, folded: bool) -> Self {
        let mut len = ALIGNMENT;
        let mut place = |node: &Node| {
            let (filters, shape) = (node.filters()?, conv_shape(node, 1)?);
            let vector = shape.padded_filters();
            let norm = if filters.batch_norm && !folded { vector } else { 0 };
            let ranges = [vector, norm, norm, norm, shape.weights_len()].map(|count| {
                let start = len;
                len += count.next_multiple_of(ALIGNMENT);
                start..start + count
            });
            Some(Places { filters, shape, padded_channels: padded_channels(node), ranges })
        };
        Self { layers: network.nodes.iter().map(&mut place).collect(), len }
    }

    /// The part of an arena that a layer takes, if it has parameters.
    pub fn range(&self, layer: usize) -> Option<Range<usize>> {
        let ranges = &self.layers[layer].as_ref()?.ranges;
        Some(ranges[0].start..ranges[4].end.next_multiple_of(ALIGNMENT))
    }

    /// What an update changes when the first `frozen` layers do not learn.
    pub(super) fn segments(
        &self,
        network: &Network,
        frozen: usize,
        fresh: &[bool],
    ) -> Vec<Segment> {
        let mut segments = Vec::new();
        for (layer, places) in self.layers.iter().enumerate() {
            let thaw = network.nodes[layer..].iter().map(|node| node.layer.frozen_until).max();
            let rolling = Role::Rolling { fresh: fresh[layer] };
            let roles = [Role::Vector, Role::Vector, rolling, rolling, Role::Weights];
            for (range, role) in places.iter().flat_map(Places::ranges).zip(roles) {
                if !range.is_empty() && (layer >= frozen || role == rolling) {
                    let (offset, len) = (range.start, range.len().next_multiple_of(ALIGNMENT));
                    let rate = network.nodes[layer].layer.learning_rate;
                    let first_step = thaw.filter(|_| role != rolling).unwrap_or(0) as u32;
                    segments.push(Segment { layer, offset, len, role, rate, first_step });
                }
            }
        }
        segments
    }

    /// An arena's contents from arrays in file order.
    pub fn pack(&self, weights: &Weights) -> Result<Vec<f32>> {
        ensure!(weights.layers.len() == self.layers.len(), "the weights are for another network");
        let mut arena = vec![0.0; self.len];
        for (layer, (places, source)) in self.layers.iter().zip(&weights.layers).enumerate() {
            let Some(places) = places else { continue };
            let misfit = || format!("the weights of layer {layer} are for another network");
            let ([vectors @ .., matrix], filters) = (places.ranges(), places.filters);
            for (range, values) in
                vectors.into_iter().zip(source.arrays()).filter(|(r, _)| !r.is_empty())
            {
                ensure!(values.len() == filters.filters, misfit());
                arena[range][..values.len()].copy_from_slice(values);
            }
            ensure!(source.weights.len() == filters.filters * filters.fan_in(), misfit());
            let (from, to) = (source.weights.as_slice(), &mut arena[matrix]);
            places.each_weight(|index, place| to[place] = from[index]);
        }
        Ok(arena)
    }

    /// Arrays in file order from an arena's contents.
    pub fn unpack(&self, arena: &[f32]) -> Weights {
        let unpack = |places: &Places| {
            let ([vectors @ .., matrix], filters) = (places.ranges(), places.filters);
            let [biases, scales, rolling_mean, rolling_variance] =
                vectors.map(|range| arena[range].iter().take(filters.filters).copied().collect());
            let mut weights = vec![0.0; filters.filters * filters.fan_in()];
            let (from, to) = (&arena[matrix], weights.as_mut_slice());
            places.each_weight(|index, place| to[index] = from[place]);
            LayerWeights { biases, scales, rolling_mean, rolling_variance, weights }
        };
        let layers =
            self.layers.par_iter().map(|places| places.as_ref().map(unpack).unwrap_or_default());
        Weights { layers: layers.collect() }
    }
}
