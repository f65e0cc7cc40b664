//! The lines and numbers of a `.cfg`, read as Darknet reads them.

use std::collections::{BTreeMap, btree_map::Entry};

use anyhow::{Result, bail};
use toml::Value;

use crate::config::{Document, rule::Type};

pub struct Section {
    pub name: String,
    pub line: usize,
    /// Each key's text and line.
    pub keys: BTreeMap<String, (String, usize)>,
}

pub fn sections(text: &str, document: &mut Document) -> Result<Vec<Section>> {
    let mut sections: Vec<Section> = Vec::new();
    let ending = if text.contains('\n') { '\n' } else { '\r' };
    for (source, line) in text.split(ending).zip(1..) {
        let source = source.replace(char::is_whitespace, "");
        if source.is_empty() || source.starts_with(['#', ';']) {
            continue;
        }
        let at = document.at(line);
        if let Some((name, _)) = source.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            sections.push(Section { name: name.into(), line, keys: BTreeMap::new() });
            continue;
        }
        let Some((key, value)) = source.split_once('=') else {
            bail!(
                "{at}: found `{}`; expected [section] or key=value",
                format!("{source:.60}").escape_debug()
            );
        };
        let Some(section) = sections.last_mut() else { bail!("{at}: expected [net] first") };
        match section.keys.entry(key.into()) {
            Entry::Vacant(place) => _ = place.insert((value.into(), line)),
            Entry::Occupied(first) => document.warnings.push(format!(
                "{at}: `{key}` has no effect: the one on line {} counts",
                first.get().1
            )),
        }
    }
    Ok(sections)
}

/// A value, and whether Darknet ignores some of its text other than a comment.
pub fn value(text: &str, kind: Type) -> Option<(Value, bool)> {
    let numbers = text.split('#').next().unwrap_or_default();
    match kind {
        Type::Word => Some((text.into(), false)),
        // A decimal comma or a list would lose everything after the comma.
        Type::Int | Type::Float if numbers.trim_end_matches(',').contains(',') => None,
        Type::Int | Type::Float => number(numbers, kind == Type::Int),
        Type::Ints | Type::Floats => {
            let items = numbers.trim_end_matches(',').split(',');
            let items: Vec<_> =
                items.map(|item| number(item, kind == Type::Ints)).collect::<Option<_>>()?;
            let is_cut = items.iter().any(|item| item.1);
            Some((Value::Array(items.into_iter().map(|item| item.0).collect()), is_cut))
        }
    }
}

/// The longest prefix that is a number.
fn number(text: &str, whole: bool) -> Option<(Value, bool)> {
    (1..=text.len().min(64)).rev().find_map(|length| {
        let prefix = text.get(..length)?;
        let value = match whole {
            true => Value::Integer(prefix.parse().ok()?),
            false => Value::Float(prefix.parse().ok()?),
        };
        let is_whole_text = text.parse::<f64>().ok() == prefix.parse().ok();
        Some((value, !is_whole_text))
    })
}
