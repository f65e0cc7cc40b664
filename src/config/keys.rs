//! Reads and writes sections. Each struct lists its keys once, with their defaults and ranges, in a
//! function that takes a [`Keys`]; that one list serves both directions.

use anyhow::{Result, bail};
use toml::Value;

use super::{
    Document, closest, darknet,
    document::{Entry, last_part},
    expected_one_of,
    rule::Rule,
};

/// Declares a struct whose fields are keys of the same names, and its `keys` function.
///
/// `size: usize = key(3, WINDOW);` is the field `size`, and the call
/// `k.key("size", &mut self.size, 3, WINDOW)`. Later lines and the `then` block can use `*size`.
macro_rules! keys {
    ($(#[$attribute:meta])* struct $name:ident($k:ident $(, $input:ident: $input_type:ty)?) {
        $($(#[$doc:meta])* $field:ident: $type:ty = $method:ident($($argument:expr),*);)*
    } $(then $then:block)?) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct $name {
            $($(#[$doc])* pub $field: $type,)*
        }

        impl $name {
            pub(super) fn keys(&mut self, $k: &mut Keys $(, $input: $input_type)?) {
                let Self { $($field),* } = self;
                $($k.$method(stringify!($field), $field, $($argument),*);)*
                $($then)?
            }
        }
    };
}
pub(super) use keys;

/// One pass over the keys of one section or layer.
#[derive(Default)]
pub(super) struct Keys<'a> {
    /// Fields are filled from this; without it, they are only written out.
    source: Option<&'a Document>,
    /// Such as `train` or `layers.3`.
    section: String,
    /// Each key so far, with its value.
    pub written: Written,
    /// Whether the keys from here on are written out only when they are set.
    pub omits_defaults: bool,
    invalid: Option<String>,
    missing: Option<String>,
}

pub(super) type Written = Vec<(String, Value)>;

impl<'a> Keys<'a> {
    pub fn new(source: Option<&'a Document>, section: impl Into<String>) -> Self {
        Self { source, section: section.into(), ..Self::default() }
    }

    fn entry(&self, key: &str) -> Option<&'a Entry> {
        self.source?.entries.get(&format!("{}.{key}", self.section))
    }

    fn locate(&self, key: &str) -> String {
        let key = format!("{}.{key}", self.section);
        self.source.map(|source| source.locate(&key)).unwrap_or_default()
    }

    pub fn key<T: PartialEq>(&mut self, key: &str, field: &mut T, default: T, rule: impl Rule<T>) {
        if self.source.is_some() {
            *field = default;
        } else if self.omits_defaults && *field == default {
            return;
        }
        self.visit(key, field, &rule);
    }

    /// A key with no default. Returns whether `field` now holds a value.
    pub fn required<T>(&mut self, key: &str, field: &mut T, rule: impl Rule<T>) -> bool {
        if self.source.is_some() && self.entry(key).is_none() {
            let (at, expected) = (self.locate(key), rule.describe());
            self.missing.get_or_insert(format!("{at}: `{key}` is missing; expected {expected}"));
        }
        self.visit(key, field, &rule);
        self.missing.is_none() && self.invalid.is_none()
    }

    /// A key that is required unless there is an `earlier` value.
    pub fn inherited<T: PartialEq>(
        &mut self,
        key: &str,
        field: &mut T,
        earlier: Option<T>,
        rule: impl Rule<T>,
    ) {
        match earlier {
            Some(default) => self.key(key, field, default, rule),
            None => _ = self.required(key, field, rule),
        }
    }

    fn visit<T>(&mut self, key: &str, field: &mut T, rule: &impl Rule<T>) {
        if let Some(Entry { value, spelling, .. }) = self.entry(key) {
            match rule.read(value) {
                Some(read) => *field = read,
                None => {
                    let (at, found, advice) =
                        (self.locate(key), value.to_string(), rule.complain(value));
                    let message = format!("{at}: `{spelling}` is {found:.80}; {advice}");
                    self.invalid.get_or_insert(message);
                }
            }
        }
        self.written.push((key.into(), rule.write(field)));
    }

    /// Fails at `key` unless a condition between several keys holds.
    pub fn ensure(&mut self, holds: bool, key: &str, message: impl FnOnce() -> String) {
        if !holds && self.missing.is_none() && self.invalid.is_none() {
            self.invalid = Some(format!("{}: {}", self.locate(key), message()));
        }
    }

    /// Reports the first bad value, else the first unknown key, else the first missing one.
    /// `also` lists keys that the caller deals with.
    pub fn finish(&self, also: &[String]) -> Result<()> {
        let Some(source) = self.source else { return Ok(()) };
        if let Some(message) = &self.invalid {
            bail!("{message}");
        }
        let known = self.written.iter().map(|(key, _)| key).chain(also);
        let known: Vec<&str> = known.map(String::as_str).collect();
        let prefix = format!("{}.", self.section);
        let given = source.entries.range(prefix.clone()..);
        for key in given.map_while(|(key, _)| key.strip_prefix(&prefix)) {
            let lacks_type = known == ["type"] && closest(key, ["type"]).is_none();
            if known.contains(&key) || lacks_type {
                continue;
            }
            let nested = known.iter().copied().find(|name| last_part(name) == key);
            let moved = darknet::our_name(&self.section, key)
                .filter(|name| !self.section.starts_with("layers") || known.contains(name));
            let advice = match nested.or(moved) {
                Some(name) => format!("did you mean `{name}`?"),
                None => expected_one_of(key, &known),
            };
            bail!("{}: unknown key `{key}`; {advice}", self.locate(key));
        }
        self.missing.as_ref().map_or(Ok(()), |message| bail!("{message}"))
    }
}
