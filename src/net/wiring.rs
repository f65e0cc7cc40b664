//! Decides which layers' outputs are views of others, so that routes cost no copies.

use crate::config::{Activation, LayerKind, Network, Node};
use crate::ops::dropout::Dropout;
use crate::ops::{Plan, Tensor};

/// Where a layer's output lies. Its δ lies in the same way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Home {
    Own,
    /// Within the output of another layer, from this channel on.
    Within {
        layer: usize,
        first: usize,
    },
}

/// The channels that a route takes from one source.
#[derive(Clone, Copy, Debug)]
pub(super) struct Part {
    pub source: usize,
    /// The first channel in the source, and in the route.
    pub from: usize,
    pub to: usize,
    pub count: usize,
}

pub(super) struct Wiring<'a> {
    pub network: &'a Network,
    pub homes: Vec<Home>,
    /// For each layer, how many times others read it.
    pub readers: Vec<usize>,
    /// For each route, the parts that are not in place already.
    pub copies: Vec<Vec<Part>>,
    /// For each route that is never formed, the parts that the max pool after it takes one by one.
    pub split: Vec<Vec<Part>>,
}

fn parts(network: &Network, node: &Node) -> Vec<Part> {
    let LayerKind::Route { groups, group_id, .. } = node.layer.kind else { return Vec::new() };
    let mut end = 0;
    let part = |&source: &usize| {
        let count = network.nodes[source].output.channels / groups;
        end += count;
        Part { source, from: group_id * count, to: end - count, count }
    };
    node.sources.iter().map(part).collect()
}

impl<'a> Wiring<'a> {
    /// A route that feeds only a max pool is split, so that its sources can pool.
    pub fn new(network: &'a Network) -> Self {
        let count = network.nodes.len();
        let (homes, mut readers, copies) =
            (vec![Home::Own; count], vec![0; count], vec![Vec::new(); count]);
        network
            .nodes
            .iter()
            .flat_map(|node| &node.sources)
            .for_each(|&source| readers[source] += 1);
        let mut wiring = Self { network, homes, readers, split: copies.clone(), copies };
        for (layer, node) in network.nodes.iter().enumerate() {
            let parts = parts(network, node);
            let whole = |part: &Part| part.count == network.nodes[part.source].output.channels;
            let fits = |first, count, whole: usize| {
                Tensor::is_view(first, count, network.nodes[whole].output.channels)
            };
            match (&node.layer.kind, parts.as_slice(), node.sources.as_slice()) {
                // Dropout works in place, but must not reach through a route to its sources.
                (LayerKind::Dropout { .. }, _, &[source])
                    if !matches!(network.nodes[source].layer.kind, LayerKind::Route { .. }) =>
                {
                    wiring.homes[layer] = Home::Within { layer: source, first: 0 };
                }
                (_, [part], _) if fits(part.from, part.count, part.source) => {
                    wiring.homes[layer] = Home::Within { layer: part.source, first: part.from };
                }
                (_, [_, _, ..], _)
                    if wiring.readers[layer] == 1
                        && wiring.precedes_pool(layer)
                        && parts
                            .iter()
                            .all(|part| whole(part) && fits(part.to, part.count, layer)) =>
                {
                    wiring.split[layer] = parts;
                }
                _ => {
                    for part in parts {
                        match wiring.owner(part.source) {
                            Some(owner)
                                if whole(&part)
                                    && fits(part.to, part.count, layer)
                                    && owner != layer =>
                            {
                                wiring.homes[owner] = Home::Within { layer, first: part.to };
                            }
                            _ => wiring.copies[layer].push(part),
                        }
                    }
                }
            }
        }
        wiring
    }

    /// The layer whose own tensor holds this layer's output.
    pub fn host(&self, layer: usize) -> usize {
        match self.homes[layer] {
            Home::Own => layer,
            Home::Within { layer, .. } => self.host(layer),
        }
    }

    /// The layer whose own tensor is exactly this layer's output, if there is one.
    pub fn owner(&self, layer: usize) -> Option<usize> {
        let channels = |layer: usize| self.network.nodes[layer].output.channels;
        Some(self.host(layer)).filter(|&host| channels(host) == channels(layer))
    }

    /// The dropout at `layer`, if nothing sees it but a shortcut that can apply it while adding.
    pub fn dropout_into_shortcut(&self, layer: usize) -> Option<Dropout> {
        let [source, node, next] =
            self.network.nodes.get(layer.checked_sub(1)?..)?.first_chunk()?;
        let LayerKind::Dropout { probability } = node.layer.kind else { return None };
        let fuses = source.filters().is_some()
            && self.readers[layer - 1..=layer] == [1, 1]
            && matches!(next.layer.kind, LayerKind::Shortcut { .. })
            && self.network.nodes[next.sources[1]].output == node.output;
        fuses.then_some(Dropout { layer, probability })
    }

    /// If `layer` feeds only the shortcut after it, whose other term has the same shape: that term,
    /// and the shortcut's activation.
    pub fn only_shortcut(&self, layer: usize) -> Option<(usize, Activation)> {
        let nodes = &self.network.nodes;
        let next = nodes.get(layer + 1).filter(|_| self.readers[layer] == 1)?;
        let LayerKind::Shortcut { activation, .. } = next.layer.kind else { return None };
        (nodes[next.sources[1]].output == next.output).then_some((next.sources[1], activation))
    }

    /// If `layer` feeds a 2x2 max pool: that pool, and its first channel there.
    pub fn pool_of(&self, layer: usize) -> Option<(usize, usize)> {
        if self.precedes_pool(layer) {
            return Some((layer + 1, 0));
        }
        self.split.iter().enumerate().find_map(|(route, parts)| {
            Some((route + 1, parts.iter().find(|part| part.source == layer)?.to))
        })
    }

    /// [`Self::pool_of`], if nothing else reads `layer`.
    pub fn only_pool(&self, layer: usize) -> Option<(usize, usize)> {
        self.pool_of(layer).filter(|_| self.readers[layer] == 1)
    }

    /// What the max pool at `layer` reads. Nothing, if that is the image.
    pub fn pooled_parts(&self, layer: usize) -> Vec<Part> {
        let Some(&source) = self.network.nodes[layer].sources.first() else { return Vec::new() };
        let whole =
            Part { source, from: 0, to: 0, count: self.network.nodes[layer].input.channels };
        if self.split[source].is_empty() { vec![whole] } else { self.split[source].clone() }
    }

    /// Whether the next layer is a 2x2 max pool that tiles `layer` exactly.
    fn precedes_pool(&self, layer: usize) -> bool {
        let output = self.network.nodes[layer].output;
        let pools = |next: &Node| matches!(next.layer.kind, LayerKind::MaxPool(p) if p.size == 2 && p.stride == 2 && p.padding < 2);
        output.width.is_multiple_of(2)
            && output.height.is_multiple_of(2)
            && self.network.nodes.get(layer + 1).is_some_and(pools)
    }
}

/// A tensor for each layer, made on first use.
pub(super) struct Tensors {
    batch: usize,
    pub own: Vec<Option<Tensor>>,
}

impl Tensors {
    pub fn new(wiring: &Wiring, batch: usize) -> Self {
        Self { batch, own: vec![None; wiring.homes.len()] }
    }

    pub fn get(&mut self, plan: &mut Plan, wiring: &Wiring, layer: usize) -> Tensor {
        let shape = wiring.network.nodes[layer].output;
        match wiring.homes[layer] {
            Home::Own => *self.own[layer].get_or_insert_with(|| plan.tensor(self.batch, shape)),
            Home::Within { layer, first } => {
                self.get(plan, wiring, layer).view(first, shape.channels)
            }
        }
    }
}
