//! The networks under `cfg/`, which `net.preset` names, and `net.anchors`, which fits them to data.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{Config, Document, LayerKind, document::Origin, expected_one_of};

/// Each preset's name and TOML.
pub const PRESETS: &[(&str, &str)] = &[
    ("yolov2-voc", include_str!("../../cfg/yolov2-voc.toml")),
    ("yolov2-tiny", include_str!("../../cfg/yolov2-tiny.toml")),
    ("yolov4-tiny", include_str!("../../cfg/yolov4-tiny.toml")),
    ("detector", include_str!("../../cfg/detector.toml")),
    ("classifier", include_str!("../../cfg/classifier.toml")),
];

impl Document {
    /// Takes the layers, and nothing else, from the preset that `net.preset` names.
    pub(super) fn expand_preset(&mut self) -> Result<()> {
        let Some(entry) = self.entries.get("net.preset") else { return Ok(()) };
        let (at, name) = (self.locate("net.preset"), entry.value.as_str().unwrap_or_default());
        let (_, text) = PRESETS.iter().find(|preset| preset.0 == name).with_context(|| {
            let names: Vec<_> = PRESETS.iter().map(|preset| preset.0).collect();
            format!("{at}: `preset` is {}; {}", entry.value, expected_one_of(name, &names))
        })?;
        ensure!(self.layers.is_empty(), "{at}: give a preset or layers, not both");
        let line = if let Origin::Line(line) = entry.origin { line } else { 1 };
        let preset = Self::from_toml(text, Path::new(name))?;
        self.layers = vec![line; preset.layers.len()];
        for (key, mut entry) in preset.entries.into_iter().filter(|e| e.0.starts_with("layers.")) {
            entry.origin = Origin::Implied(line);
            self.entries.insert(key, entry);
        }
        Ok(())
    }
}

impl Config {
    /// Gives every head these anchors, which are in input pixels.
    pub(super) fn set_anchors(&mut self, anchors: &[[f32; 2]]) -> Result<()> {
        let (network, at) = (self.trial_network()?, self.locate("net.anchors"));
        ensure!(!self.is_classifier(), "{at}: a classifier has no anchors");
        for (layer, node) in self.layers.iter_mut().zip(&network.nodes) {
            match &mut layer.kind {
                LayerKind::Yolo(yolo) => {
                    let (found, wanted) = (anchors.len(), yolo.anchors.len());
                    ensure!(
                        found == wanted,
                        "{at}: found {found} anchors; the heads take {wanted}"
                    );
                    yolo.anchors = anchors.into();
                }
                LayerKind::Region(region) => {
                    let across = node.input.width as f32 / network.input.width as f32;
                    let down = node.input.height as f32 / network.input.height as f32;
                    region.anchors = anchors.iter().map(|[w, h]| [w * across, h * down]).collect();
                }
                _ => {}
            }
        }
        Ok(())
    }
}
