//! Works out every layer's shape, and says why layers do not fit together.

use anyhow::{Result, anyhow};

use super::{document::absolute_index, *};

/// Why a layer does not fit.
struct Misfit {
    /// The dotted key to blame.
    key: String,
    message: String,
    /// Whether another input size might cure it.
    from_size: bool,
}

impl Config {
    /// The layers with their shapes, at the nominal input size.
    pub fn network(&self) -> Result<Network> {
        self.network_at(self.net.width, self.net.height)
    }

    /// The layers with their shapes, for an input of another size.
    pub fn network_at(&self, width: usize, height: usize) -> Result<Network> {
        self.infer(width, height).map_err(|Misfit { key, message, from_size }| {
            let cure = from_size.then(|| self.nearest_size(width, height)).flatten();
            let cure = cure.map(|(w, h)| format!("; the nearest input size that works is {w}x{h}"));
            anyhow!("{}: {message}{}", self.locate(&key), cure.unwrap_or_default())
        })
    }

    /// Tries multiples of 32 first, which are what people expect, then any size close by.
    fn nearest_size(&self, width: usize, height: usize) -> Option<(usize, usize)> {
        let nearest = |side: usize| {
            let around = |step: usize| {
                let sides = (side / step).saturating_sub(8).max(1)..=side / step + 8;
                let mut sides: Vec<usize> = sides.map(|multiple| multiple * step).collect();
                sides.sort_by_key(|other| other.abs_diff(side));
                sides
            };
            let mut sides = [vec![side], around(32), around(1)].into_iter().flatten();
            sides.find(|&side| self.infer(side, side).is_ok())
        };
        Some((nearest(width)?, nearest(height)?)).filter(|&(w, h)| self.infer(w, h).is_ok())
    }

    fn infer(&self, width: usize, height: usize) -> Result<Network, Misfit> {
        let input = Shape { width, height, channels: self.net.channels };
        let mut network = Network { input, classes: 0, nodes: Vec::new() };
        if input.values() > limits::TENSOR {
            let message =
                format!("an input of {input} is over the limit of {} values", limits::TENSOR);
            return Err(Misfit { key: "net.width".into(), message, from_size: false });
        }
        let mut weights = 0u64;
        for index in 0..self.layers.len() {
            let layer = Place { config: self, index };
            let node = layer.node(&network)?;
            layer.ensure(node.output.values() <= limits::TENSOR, "filters", || {
                format!("gives {}, over the limit of {} values", node.output, limits::TENSOR)
            })?;
            let count =
                |filters: Filters| (filters.fan_in() as u64).saturating_mul(filters.filters as u64);
            weights = weights.saturating_add(node.filters().map_or(0, count));
            layer.ensure(weights <= limits::WEIGHTS, "filters", || {
                format!("takes the network over the limit of {} weights", limits::WEIGHTS)
            })?;
            if node.is_head() {
                network.classes = layer.classes(&node, &network)?;
            }
            network.nodes.push(node);
        }
        Ok(network)
    }
}

/// One layer of a config.
struct Place<'a> {
    config: &'a Config,
    index: usize,
}

impl Place<'_> {
    fn misfit(&self, key: &str, message: String) -> Misfit {
        let (index, name) = (self.index, self.config.layers[self.index].kind.name());
        let message = format!("layer {index} ({name}) {message}");
        Misfit { key: format!("layers.{index}.{key}"), message, from_size: false }
    }

    fn ensure(
        &self,
        holds: bool,
        key: &str,
        message: impl FnOnce() -> String,
    ) -> Result<(), Misfit> {
        if holds { Ok(()) } else { Err(self.misfit(key, message())) }
    }

    fn ensure_size(
        &self,
        holds: bool,
        key: &str,
        message: impl FnOnce() -> String,
    ) -> Result<(), Misfit> {
        self.ensure(holds, key, message).map_err(|misfit| Misfit { from_size: true, ..misfit })
    }

    /// The layers read, which must all be as wide and as high as each other. Only a shortcut's
    /// `from` may be a whole number of times larger, as in a ResNet.
    fn sources(&self, network: &Network) -> Result<Vec<usize>, Misfit> {
        let (key, listed) = match &self.config.layers[self.index].kind {
            LayerKind::Route { layers, .. } => ("layers", layers.clone()),
            LayerKind::Shortcut { from, .. } => ("from", vec![*from, -1]),
            _ => return Ok(self.index.checked_sub(1).into_iter().collect()),
        };
        let resolve = |&source: &isize| {
            let message = || format!("reads layer {source}; expected one of the layers before it");
            absolute_index(source, self.index).ok_or_else(|| self.misfit(key, message()))
        };
        let mut sources = listed.iter().map(resolve).collect::<Result<Vec<_>, _>>()?;
        if key == "from" {
            sources.reverse();
        }
        for pair in sources.windows(2) {
            let [a, b] = [0, 1].map(|side| network.nodes[pair[side]].output);
            let step = if key == "from" { (b.width / a.width).max(1) } else { 1 };
            self.ensure_size(
                (a.width * step, a.height * step) == (b.width, b.height),
                key,
                || {
                    format!(
                        "joins layer {} ({a}) and layer {} ({b}), whose sizes differ",
                        pair[0], pair[1]
                    )
                },
            )?;
        }
        Ok(sources)
    }

    fn node(&self, network: &Network) -> Result<Node, Misfit> {
        let layer = &self.config.layers[self.index];
        let sources = self.sources(network)?;
        let input = sources.first().map_or(network.input, |&first| network.nodes[first].output);
        let Shape { width, height, channels } = input;
        let slide = |size: usize, stride: usize, padding: usize, channels: usize| {
            self.ensure_size(width.min(height) + padding >= size, "size", || {
                format!("has a {size}x{size} window, larger than its input of {input}")
            })?;
            let [width, height] = [width, height].map(|side| (side + padding - size) / stride + 1);
            Ok(Shape { width, height, channels })
        };
        let stated = |filters: Option<usize>, key: &str| {
            filters.ok_or_else(|| match self.config.head_fed_by(self.index) {
                Some(_) => self.misfit(key, format!("needs the class count: {CLASSES_ADVICE}")),
                None => self.misfit(key, format!("needs `{key}`: it does not feed a head")),
            })
        };
        let output = match &layer.kind {
            LayerKind::Conv(conv) => {
                let (filters, groups) = (stated(conv.filters, "filters")?, conv.groups);
                self.ensure(channels % groups == 0 && filters % groups == 0, "groups", || {
                    format!("has {groups} groups, which must divide its {channels} input channels and its {filters} filters")
                })?;
                slide(conv.size, conv.stride, 2 * conv.padding, filters)?
            }
            LayerKind::Connected(connected) => {
                Shape { width: 1, height: 1, channels: stated(connected.outputs, "outputs")? }
            }
            LayerKind::MaxPool(pool) => slide(pool.size, pool.stride, pool.padding, channels)?,
            LayerKind::AvgPool => Shape { width: 1, height: 1, channels },
            &LayerKind::Route { groups, .. } => {
                let mut total = 0;
                for &source in &sources {
                    let channels = network.nodes[source].output.channels;
                    self.ensure(channels.is_multiple_of(groups), "groups", || {
                        format!("has {groups} groups, which must divide layer {source}'s {channels} channels")
                    })?;
                    total += channels / groups;
                }
                Shape { channels: total, ..input }
            }
            &LayerKind::Upsample { stride, .. } => {
                Shape { width: width * stride, height: height * stride, channels }
            }
            &LayerKind::Reorg { stride } => {
                let area = stride * stride;
                self.ensure_size(width % stride + height % stride + channels % area == 0, "stride", || {
                    format!("reads {input}; expected sides that {stride} divides and channels that {area} divides")
                })?;
                Shape { width: width / stride, height: height / stride, channels: channels * area }
            }
            LayerKind::Dropout { .. }
            | LayerKind::Shortcut { .. }
            | LayerKind::Softmax(_)
            | LayerKind::Region(_)
            | LayerKind::Yolo(_) => input,
        };
        Ok(Node { layer: layer.clone(), sources, input, output })
    }

    /// Checks a head against its input and the heads before it, and returns its class count.
    fn classes(&self, node: &Node, network: &Network) -> Result<usize, Misfit> {
        let (kind, input) = (&node.layer.kind, node.input);
        if let LayerKind::Softmax(Softmax { groups, .. }) = kind {
            let is_alone = network.classes == 0 && self.index + 1 == self.config.layers.len();
            self.ensure(is_alone, "type", || "must be the last layer and the only head".into())?;
            self.ensure(input.width * input.height == 1, "type", || {
                format!("reads {input}; expected 1x1, so put an avgpool before it")
            })?;
            self.ensure(input.channels.is_multiple_of(*groups), "groups", || {
                format!("has {groups} groups, which must divide its {} classes", input.channels)
            })?;
            return Ok(input.channels);
        }
        let unknown = || self.misfit("classes", format!("needs the class count: {CLASSES_ADVICE}"));
        let classes = kind.classes().ok_or_else(unknown)?;
        self.ensure([0, classes].contains(&network.classes), "classes", || {
            format!("has {classes} classes, but the head before it has {}", network.classes)
        })?;
        if let LayerKind::Yolo(Yolo { counters_per_class: counters, .. }) = kind {
            self.ensure([0, classes].contains(&counters.len()), "counters_per_class", || {
                format!("has {} counters for {classes} classes", counters.len())
            })?;
        }
        let (wanted, anchors) = (kind.head_channels(classes), kind.anchors_per_cell().unwrap_or(0));
        let feeder = || self.config.feeders().into_iter().find(|&(_, head)| head == self.index);
        self.ensure(input.channels == wanted, "type", || {
            format!(
                "reads {} channels; expected filters={wanted} before it, for {anchors} anchors x (5 + {classes} classes)",
                input.channels
            )
        })
        .map_err(|misfit| match feeder() {
            Some((feeder, _)) => Misfit { key: format!("layers.{feeder}.filters"), ..misfit },
            None => misfit,
        })?;
        Ok(classes)
    }
}

const CLASSES_ADVICE: &str = "give a data set, or `--set net.classes=N`";
