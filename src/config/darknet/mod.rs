//! Translates a Darknet `.cfg` into our keys, with Darknet's defaults.

mod names;
mod syntax;
mod write;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use strum::IntoEnumIterator;
use syntax::Section;
use toml::Value;

use super::document::{Entry, Origin};
use super::keys::{Key, Keys};
use super::{Config, Document, Layer, LayerKind, expected_one_of, limits::ANCHORS, rule::Type};

/// The keys of `[net]`, and those of the recipe that a head has.
fn recipe_keys(config: &mut Config) -> (Vec<Key>, Vec<Key>) {
    let [_, train, augment, _, net] = config.section_keys(None);
    let ours = [net, train, augment].into_iter().flat_map(|keys| keys.listed);
    let all = ours.filter(|key| !key.darknet.is_empty()).chain(names::by_hand("net"));
    all.partition(|key| !names::LAST_HEAD.contains(&key.darknet))
}

/// Our name for a key of `[net]`.
pub(super) fn our_path(darknet: &str) -> Option<String> {
    let mut keys = recipe_keys(&mut Config::default()).0.into_iter();
    keys.find(|key| key.darknet == darknet && !key.path.is_empty()).map(|key| key.path)
}

fn section_name(kind: &LayerKind) -> &'static str {
    if matches!(kind, LayerKind::Conv(_)) { "convolutional" } else { kind.name() }
}

pub(super) fn read(text: &str, path: &Path) -> Result<Document> {
    let mut document = Document::new(path);
    let sections = syntax::sections(text, &mut document)?;
    let net = sections.first().filter(|first| ["net", "network"].contains(&first.name.as_str()));
    let line = sections.first().map_or(1, |first| first.line);
    let net = net.with_context(|| format!("{}: expected [net] first", document.at(line)))?;
    let is_head = |section: &&Section| ["region", "yolo"].contains(&section.name.as_str());
    let last_head = sections.iter().rfind(is_head);
    let (net_keys, head_keys) = recipe_keys(&mut Config::default());
    for section in &sections[1..] {
        Reader { document: &mut document, section }.layer(last_head, &head_keys)?;
    }
    Reader { document: &mut document, section: net }.net(&net_keys, last_head.is_some())?;
    Ok(document)
}

/// Moves one section's keys into the document.
struct Reader<'a> {
    document: &'a mut Document,
    section: &'a Section,
}

impl Reader<'_> {
    fn at(&self, key: &str) -> String {
        self.document.at(self.section.keys.get(key).map_or(self.section.line, |found| found.1))
    }

    fn warn(&mut self, key: &str, message: impl std::fmt::Display) {
        self.document.warnings.push(format!("{}: `{key}` {message}", self.at(key)));
    }

    /// The value of a numeric key that `copy` has checked.
    fn number(&self, key: &str) -> Option<f64> {
        syntax::value(&self.section.keys.get(key)?.0, Type::Float)?.0.as_float()
    }

    fn is_on(&self, key: &str) -> bool {
        self.number(key).is_some_and(|number| number != 0.0)
    }

    /// Sets our key `ours`, blaming Darknet's `key` for it.
    fn put(&mut self, ours: &str, key: &str, value: impl Into<Value>) {
        let origin = match self.section.keys.get(key) {
            Some(&(_, line)) => Origin::Line(line),
            None => Origin::Implied(self.section.line),
        };
        let entry = Entry { value: value.into(), origin, spelling: key.into() };
        self.document.entries.insert(ours.into(), entry);
    }

    /// Refuses keys that are not in `tables`, unless they change nothing.
    fn vet(&mut self, kind: &str, tables: &[&[Key]]) -> Result<()> {
        let known: Vec<&str> = tables.iter().copied().flatten().map(|key| key.darknet).collect();
        for (key, (text, _)) in &self.section.keys {
            let (key, at) = (key.as_str(), self.at(key));
            let missing =
                names::UNSUPPORTED.iter().find(|row| row.0 == kind && row.1.contains(&key));
            if let Some(&(_, _, off)) = missing {
                let is_off =
                    text == off || off.parse().is_ok_and(|off| self.number(key) == Some(off));
                ensure!(is_off, "{at}: `{key}={text}` is not supported; only {key}={off} is");
            } else if names::NO_EFFECT.contains(&(kind, key)) {
                self.warn(key, "has no effect on the results, here or in Darknet");
            } else if !known.contains(&key) {
                let (name, advice) = (&self.section.name, expected_one_of(key, &known));
                bail!("{at}: unknown or unsupported key `{key:.60}` in [{name}]; {advice}");
            }
        }
        Ok(())
    }

    fn copy(&mut self, table: &[Key]) -> Result<()> {
        for &Key { darknet: key, darknet_default: default, ref path, kind, .. } in table {
            let text = match self.section.keys.get(key) {
                Some((text, _)) => text,
                None if default.is_empty() => continue,
                None => default,
            };
            let Some((value, is_cut)) = syntax::value(text, kind) else {
                let expected = match kind {
                    Type::Int => "one whole number",
                    Type::Float => "one number, with a point for decimals",
                    _ => "numbers separated by commas",
                };
                bail!("{}: `{key}` is `{text:.80}`; expected {expected}", self.at(key));
            };
            if is_cut {
                self.warn(key, format!("is `{text:.80}`, which Darknet reads as {value}"));
            }
            if !path.is_empty() {
                self.put(path, key, value);
            }
        }
        Ok(())
    }

    fn net(&mut self, keys: &[Key], is_detector: bool) -> Result<()> {
        self.vet("net", &[keys])?;
        self.copy(keys)?;
        let stepped = self.section.keys.get("policy").is_some_and(|policy| policy.0 == "steps");
        let schedule: &[&str] = if stepped { &["steps", "scales"] } else { &[] };
        for key in [&["width", "height", "channels"], schedule].concat() {
            ensure!(self.section.keys.contains_key(key), "{}: [net] needs `{key}`", self.at(key));
        }
        let batch = self.number("batch").unwrap_or(1.0) as i64;
        let parts = self.number("subdivisions").unwrap_or(1.0) as i64;
        if batch > 0 && parts > 0 && batch % parts != 0 {
            let parts = parts.min(batch);
            let batch = batch / parts * parts;
            let message = format!("does not divide the batch: using {batch} in {parts}");
            self.warn("subdivisions", message);
            self.put("train.batch", "batch", batch);
            self.put("train.subdivisions", "subdivisions", parts);
        }
        self.put("train.power", "", self.number("power").unwrap_or(4.0));
        self.put("train.ema_swap", "", true);
        self.put("augment.mosaic_off", "", 0);
        if self.is_on("adam") {
            self.put("train.optimizer", "adam", "adam");
        }
        for key in names::ADAM_ONLY {
            if !self.is_on("adam") && self.section.keys.contains_key(key) {
                self.warn(key, "has no effect without adam=1");
            }
        }
        if self.is_on("mosaic") {
            let at = self.at("mosaic");
            ensure!(is_detector, "{at}: `mosaic` is not supported for classifiers");
            self.put("augment.mosaic", "mosaic", 0.5);
        }
        if is_detector {
            for (key, off) in names::CLASSIFIER_ONLY {
                if self.number(key).is_some_and(|value| value != off) {
                    self.warn(key, "has no effect in a detector's [net], here or in Darknet");
                }
                self.document.entries.remove(&format!("augment.{key}"));
            }
        } else if let Some(smoothing) = self.number("label_smooth_eps") {
            let last = self.document.layers.len().saturating_sub(1);
            self.put(&format!("layers.{last}.label_smoothing"), "label_smooth_eps", smoothing);
        }
        Ok(())
    }

    fn layer(&mut self, last_head: Option<&Section>, head_keys: &[Key]) -> Result<()> {
        let name = self.section.name.as_str();
        let is_named = |kind: &LayerKind| {
            [kind.name(), section_name(kind)].contains(&name)
                || names::SHORT_NAMES.contains(&(name, kind.name()))
        };
        let Some(kind) = LayerKind::iter().find(is_named) else {
            let known: Vec<&str> = LayerKind::iter().map(|kind| section_name(&kind)).collect();
            let advice = match name {
                "cost" => "delete it, as [softmax] has its own loss".into(),
                _ => expected_one_of(name, &known),
            };
            bail!("{}: unknown or unsupported section [{name:.60}]; {advice}", self.at(""));
        };
        let layer = format!("layers.{}", self.document.add_layer(self.section.line)?);
        let head = last_head.filter(|_| kind.anchors_per_cell().is_some());
        let (nothing, name) = (Document::default(), kind.name());
        let mut pass = Keys::new(Some(&nothing), &layer);
        Layer { kind, ..Layer::default() }.keys(&mut pass, None, None);
        let ours = pass.listed.into_iter().filter(|key| !key.darknet.is_empty());
        let keys: Vec<_> = ours.chain(names::by_hand(name)).collect();
        self.vet(name, &[&keys, head.map_or(&[], |_| head_keys)])?;
        self.put(&format!("{layer}.type"), "", name);
        self.copy(&keys)?;
        if let Some(step) = self.number("stopbackward").filter(|&step| step >= 2.0) {
            self.put(&format!("{layer}.stop_backward"), "stopbackward", false);
            self.put(&format!("{layer}.frozen_until"), "stopbackward", step as i64);
        }
        if self.is_on("pad") {
            self.document.entries.remove(&format!("{layer}.padding"));
            if self.section.keys.contains_key("padding") {
                self.warn("padding", "has no effect with pad=1");
            }
        }
        head.map_or(Ok(()), |last| self.head(&layer, last, head_keys))
    }

    fn head(&mut self, layer: &str, last: &Section, keys: &[Key]) -> Result<()> {
        self.put(&format!("{layer}.initial_objectness"), "", 0.5);
        let (num, at) = (self.number("num").unwrap_or(1.0) as usize, self.at("num"));
        ensure!((1..=ANCHORS).contains(&num), "{at}: `num` is {num}; expected 1 to {ANCHORS}");
        let key = format!("{layer}.anchors");
        let listed = self.document.entries.get(&key).and_then(|entry| entry.value.as_array());
        let mut sides = listed.cloned().unwrap_or_default();
        if listed.is_some() && sides.len() != 2 * num {
            let count = sides.len();
            let fate = if count > 2 * num { "ignored" } else { "0.5" };
            self.warn("anchors", format!("has {count} numbers for num={num}; the rest are {fate}"));
        }
        sides.resize(2 * num, 0.5.into());
        self.put(&key, "anchors", sides);
        if self.section.line == last.line {
            self.copy(keys)?;
            if let Some(random) = self.number("random").filter(|&random| random != 0.0) {
                let factor = if random == 1.0 { 1.4 } else { random.max(1.0 / random) };
                self.put("augment.multi_scale", "random", factor);
            }
        }
        for key in names::LAST_HEAD.into_iter().chain(["nms_kind", "beta_nms"]) {
            let [own, counted] = [self.section, last].map(|head| Some(&head.keys.get(key)?.0));
            if own.is_some() && own != counted {
                self.warn(key, "has no effect: the last head's counts, as in Darknet");
            }
        }
        Ok(())
    }
}
