//! The class count, which sets the width of each head and of the layer that feeds it.

use anyhow::{Result, ensure};

use super::{Config, LayerKind, Network, limits};

impl LayerKind {
    pub fn is_head(&self) -> bool {
        matches!(self, Self::Softmax(_) | Self::Region(_) | Self::Yolo(_))
    }

    /// The anchors that a detection head predicts in each cell.
    pub fn anchors_per_cell(&self) -> Option<usize> {
        match self {
            Self::Region(region) => Some(region.anchors.len()),
            Self::Yolo(yolo) => Some(yolo.mask.len()),
            _ => None,
        }
    }

    /// The channels that a head reads.
    pub(super) fn head_channels(&self, classes: usize) -> usize {
        self.anchors_per_cell().map_or(classes, |anchors| anchors * (5 + classes))
    }

    pub(super) fn classes(&self) -> Option<usize> {
        match self {
            Self::Region(region) => region.classes,
            Self::Yolo(yolo) => yolo.classes,
            _ => None,
        }
    }
}

impl Config {
    pub fn is_classifier(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer.kind, LayerKind::Softmax(_)))
    }

    /// The head whose channels are this layer's filters.
    pub fn head_fed_by(&self, index: usize) -> Option<usize> {
        use LayerKind::*;
        if !matches!(self.layers[index].kind, Conv(_) | Connected(_)) {
            return None;
        }
        let passes = |kind: &LayerKind| matches!(kind, AvgPool | MaxPool(_) | Dropout { .. });
        let next = (index + 1..self.layers.len()).find(|&next| !passes(&self.layers[next].kind))?;
        self.layers[next].kind.is_head().then_some(next)
    }

    /// Each layer that feeds a head, with that head.
    pub(super) fn feeders(&self) -> Vec<(usize, usize)> {
        (0..self.layers.len()).filter_map(|index| Some((index, self.head_fed_by(index)?))).collect()
    }

    /// The class count, unless it is left to the data.
    pub fn classes(&self) -> Option<usize> {
        let stated = self.layers.iter().find_map(|layer| layer.kind.classes());
        stated.or_else(|| self.is_classifier().then(|| self.implied_classes())?)
    }

    /// The class count that the filters before the first head imply.
    fn implied_classes(&self) -> Option<usize> {
        let &(feeder, head) = self.feeders().first()?;
        let filters = match &self.layers[feeder].kind {
            LayerKind::Conv(conv) => conv.filters?,
            LayerKind::Connected(connected) => connected.outputs?,
            _ => return None,
        };
        let anchors = self.layers[head].kind.anchors_per_cell();
        Some(anchors.map_or(filters, |anchors| (filters / anchors).max(6) - 5))
    }

    /// The shapes under a stand-in class count, to check them before the data is read.
    pub(super) fn trial_network(&self) -> Result<Network> {
        let mut trial = self.clone();
        trial.set_classes(self.classes().or_else(|| self.implied_classes()).unwrap_or(1))?;
        trial.network()
    }

    /// Gives each head its class count, or checks the one that it states.
    pub fn set_classes(&mut self, classes: usize) -> Result<()> {
        let most = limits::CLASSES;
        let file = self.locate("");
        ensure!(
            (1..=most).contains(&classes),
            "{file}: found {classes} classes; expected 1 to {most}"
        );
        if let Some(stated) = self.classes() {
            let key = match self.feeders().first() {
                Some((_, head)) if !self.is_classifier() => format!("layers.{head}.classes"),
                Some((feeder, _)) => format!("layers.{feeder}.filters"),
                None => String::new(),
            };
            ensure!(
                stated == classes,
                "{}: the network has {stated} classes and the data has {classes}; \
                 `--set net.classes=auto` resizes the heads to fit the data",
                self.locate(&key)
            );
        }
        self.visit_counts(classes, |count, value| _ = count.get_or_insert(value));
        Ok(())
    }

    /// Leaves the class count to the next `set_classes`, whatever the file said.
    pub fn forget_classes(&mut self) {
        self.visit_counts(0, |count, _| *count = None);
    }

    /// Visits each number that depends on the class count, with its value for `classes`.
    fn visit_counts(&mut self, classes: usize, visit: fn(&mut Option<usize>, usize)) {
        for index in 0..self.layers.len() {
            let head = self.head_fed_by(index).map(|head| &self.layers[head].kind);
            match (head.map(|head| head.head_channels(classes)), &mut self.layers[index].kind) {
                (_, LayerKind::Region(region)) => visit(&mut region.classes, classes),
                (_, LayerKind::Yolo(yolo)) => visit(&mut yolo.classes, classes),
                (Some(fed), LayerKind::Conv(conv)) => visit(&mut conv.filters, fed),
                (Some(fed), LayerKind::Connected(connected)) => visit(&mut connected.outputs, fed),
                _ => {}
            }
        }
    }
}
