//! Works out every layer's shape, and says why layers do not fit together.

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::{document::absolute_index, *};

const NO_CLASSES: &str = "needs the class count: give a data set, or `--set net.classes=N`";

impl Config {
    /// The layers with their shapes, at the nominal input size.
    pub fn network(&self) -> Result<Network> {
        self.network_at(self.net.width, self.net.height)
    }

    /// The layers with their shapes, for an input of another size.
    pub fn network_at(&self, width: usize, height: usize) -> Result<Network> {
        self.infer(width, height).map_err(|error| match self.nearest_size(width, height) {
            Some((w, h)) => anyhow!("{error}; the nearest input size that works is {w}x{h}"),
            None => error,
        })
    }

    /// [`Self::network_at`], if it has anything to train.
    pub fn trainable_at(&self, Shape { width, height, .. }: Shape) -> Result<Network> {
        let network = self.network_at(width, height)?;
        let mut free = network.nodes.iter().skip(network.frozen(&self.train));
        let learns = free.any(|node| node.filters().is_some());
        ensure!(learns, "{}: no layer is left to learn", self.locate("train.freeze"));
        Ok(network)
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

    fn infer(&self, width: usize, height: usize) -> Result<Network> {
        use limits::{TENSOR, WEIGHTS};
        let input = Shape { width, height, channels: self.net.channels };
        let mut network = Network { input, classes: 0, nodes: Vec::new() };
        ensure!(
            input.values() <= TENSOR,
            "{}: an input of {input} is over the limit of {TENSOR} values",
            self.locate("net.width")
        );
        let mut weights = 0u64;
        for index in 0..self.layers.len() {
            let layer = Place { config: self, index };
            let node = layer.node(&network)?;
            let output = node.output;
            ensure!(
                output.values() <= TENSOR,
                "{} gives {output}, over the limit of {TENSOR} values",
                layer.at("filters")
            );
            let count =
                |filters: Filters| (filters.fan_in() as u64).saturating_mul(filters.filters as u64);
            weights = weights.saturating_add(node.filters().map_or(0, count));
            ensure!(
                weights <= WEIGHTS,
                "{} takes the network over the limit of {WEIGHTS} weights",
                layer.at("filters")
            );
            if node.is_head() {
                network.classes = layer.classes(&node, network.classes)?;
            }
            network.nodes.push(node);
        }
        Ok(network)
    }
}

/// One layer of a config.
pub(super) struct Place<'a> {
    config: &'a Config,
    index: usize,
}

impl Place<'_> {
    /// Starts a message that blames the layer's `key`.
    pub fn at(&self, key: &str) -> String {
        format!("{}: {}", self.config.locate(&format!("layers.{}.{key}", self.index)), self.name())
    }

    fn name(&self) -> String {
        format!("layer {} ({})", self.index, self.config.layers[self.index].kind.name())
    }

    fn sources(&self) -> Result<Vec<usize>> {
        let Some((key, listed)) = self.config.layers[self.index].kind.sources() else {
            return Ok(self.index.checked_sub(1).into_iter().collect());
        };
        let resolve = |source| {
            absolute_index(source, self.index).with_context(|| {
                let at = self.at(key);
                format!("{at} reads layer {source}; expected one of the layers before it")
            })
        };
        listed.into_iter().map(resolve).collect()
    }

    /// Checks that the second of two layers is `factor` times as wide and as high as the first.
    pub fn join(&self, key: &str, layers: [(usize, Shape); 2], factor: usize) -> Result<()> {
        let [(first, a), (second, b)] = layers;
        ensure!(
            (a.width * factor, a.height * factor) == (b.width, b.height),
            "{} joins layer {first} ({a}) and layer {second} ({b}), whose sizes differ",
            self.at(key)
        );
        Ok(())
    }

    fn node(&self, network: &Network) -> Result<Node> {
        let layer = &self.config.layers[self.index];
        let sources = self.sources()?;
        let input = sources.first().map_or(network.input, |&first| network.nodes[first].output);
        let shapes = sources.iter().map(|&source| (source, network.nodes[source].output));
        let output = layer.kind.output(self, input, &Vec::from_iter(shapes))?;
        Ok(Node { layer: layer.clone(), sources, input, output })
    }

    /// What a window gives as it slides over `input`. `padding` is the total over both sides.
    pub fn slide(
        &self,
        input: Shape,
        size: usize,
        stride: usize,
        padding: usize,
        channels: usize,
    ) -> Result<Shape> {
        ensure!(
            input.width.min(input.height) + padding >= size,
            "{} has a {size}x{size} window, larger than its input of {input}",
            self.at("size")
        );
        let along = |side: usize| (side + padding - size) / stride + 1;
        Ok(Shape { width: along(input.width), height: along(input.height), channels })
    }

    pub fn stated(&self, filters: Option<usize>, key: &str) -> Result<usize> {
        filters.with_context(|| match self.config.head_fed_by(self.index) {
            Some(_) => format!("{} {NO_CLASSES}", self.at(key)),
            None => format!("{} needs `{key}`: it does not feed a head", self.at(key)),
        })
    }

    /// One group's share of `channels`.
    pub fn share(&self, groups: usize, channels: usize, what: &str) -> Result<usize> {
        ensure!(
            channels.is_multiple_of(groups),
            "{} has {groups} groups, which must divide its {channels} {what}",
            self.at("groups")
        );
        Ok(channels / groups)
    }

    /// A head's class count, checked against its input and the count of any `earlier` heads.
    fn classes(&self, node: &Node, earlier: usize) -> Result<usize> {
        let (kind, input) = (&node.layer.kind, node.input);
        let Some(anchors) = kind.anchors_per_cell() else {
            let (at, is_last) = (self.at("type"), self.index + 1 == self.config.layers.len());
            ensure!(earlier == 0 && is_last, "{at} must be the last layer and the only head");
            let is_point = input.width * input.height == 1;
            ensure!(is_point, "{at} reads {input}; expected 1x1, so put an avgpool before it");
            return Ok(input.channels);
        };
        let at = self.at("classes");
        let classes = kind.classes().with_context(|| format!("{at} {NO_CLASSES}"))?;
        let agrees = |count: usize| count == 0 || count == classes;
        ensure!(
            agrees(earlier),
            "{at} has {classes} classes, but the head before it has {earlier}"
        );
        if let LayerKind::Yolo(yolo) = kind {
            let (at, count) = (self.at("counters_per_class"), yolo.counters_per_class.len());
            ensure!(agrees(count), "{at} has {count} counters for {classes} classes");
        }
        let (found, wanted) = (input.channels, kind.head_channels(classes));
        if found != wanted {
            let feeder = self.config.feeders().into_iter().find(|&(_, head)| head == self.index);
            let blamed = feeder.map_or(self.index, |(feeder, _)| feeder);
            bail!(
                "{}: {} reads {found} channels; expected filters={wanted} before it, for \
                 {anchors} anchors x (5 + {classes} classes)",
                self.config.locate(&format!("layers.{blamed}.filters")),
                self.name()
            );
        }
        Ok(classes)
    }
}
