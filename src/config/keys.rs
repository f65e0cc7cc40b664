//! Reads and writes sections. Each struct lists its keys once, with their defaults, ranges and
//! `.cfg` spellings, in a function that takes a [`Keys`]. That list serves both formats, both ways.

use anyhow::{Result, bail};
use toml::Value;

use super::document::{Entry, last_part};
use super::rule::{Rule, Type};
use super::{Document, closest, darknet, expected_one_of};

/// Declares a struct whose fields are keys of the same names, and its `keys` function.
///
/// `size: usize = key(3, WINDOW).cfg("size=1");` is the field `size`, and the call
/// `k.key("size", &mut self.size, 3, WINDOW).cfg("size=1")`. Later lines and the `then` block can
/// use `*size`.
macro_rules! keys {
    ($(#[$attribute:meta])* struct $name:ident($k:ident $(, $input:ident: $input_type:ty)?) {
        $($(#[$doc:meta])* $field:ident: $type:ty = $method:ident($($argument:expr),*)
            $(.cfg($spelling:literal))?;)*
    } $(then $then:block)?) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct $name {
            $($(#[$doc])* pub $field: $type,)*
        }

        impl $name {
            pub(super) fn keys(&mut self, $k: &mut Keys $(, $input: $input_type)?) {
                let Self { $($field),* } = self;
                $($k.$method(stringify!($field), $field, $($argument),*)$(.cfg($spelling))?;)*
                $($then)?
            }
        }
    };
}
pub(super) use keys;

/// What a pass has learnt of one key.
#[derive(Default)]
pub(super) struct Key {
    pub name: String,
    /// The name after that of its section, as in `train.batch`.
    pub path: String,
    /// What to write out, if anything.
    pub value: Option<Value>,
    /// Whether another key has left it with no effect.
    pub is_idle: bool,
    pub kind: Type,
    /// Its name in a `.cfg`; empty if it has none.
    pub darknet: &'static str,
    /// Empty if ours is the same.
    pub darknet_default: &'static str,
}

impl Key {
    /// Gives the key's name in a `.cfg`, as `name=default` if Darknet's default is not ours.
    pub fn cfg(&mut self, spelling: &'static str) {
        (self.darknet, self.darknet_default) = spelling.split_once('=').unwrap_or((spelling, ""));
    }
}

/// One pass over the keys of one section or layer.
#[derive(Default)]
pub(super) struct Keys<'a> {
    /// Fields are filled from this; without it, they are only written out.
    source: Option<&'a Document>,
    /// Such as `train` or `layers.3`.
    section: String,
    /// Each key so far.
    pub listed: Vec<Key>,
    /// Starts the names of the keys from here on.
    pub prefix: &'static str,
    /// Whether the keys from here on are written out only when they are set.
    pub omits_defaults: bool,
    invalid: Option<String>,
    missing: Option<String>,
}

impl<'a> Keys<'a> {
    pub fn new(source: Option<&'a Document>, section: impl Into<String>) -> Self {
        Self { source, section: section.into(), ..Self::default() }
    }

    fn locate(&self, key: &str) -> String {
        let key = format!("{}.{key}", self.section);
        self.source.map(|source| source.locate(&key)).unwrap_or_default()
    }

    pub fn key<T: PartialEq>(
        &mut self,
        key: &str,
        field: &mut T,
        default: T,
        rule: impl Into<Rule<T>>,
    ) -> &mut Key {
        self.inherited(key, field, Some(default), rule)
    }

    pub fn required<T: PartialEq>(
        &mut self,
        key: &str,
        field: &mut T,
        rule: impl Into<Rule<T>>,
    ) -> &mut Key {
        self.inherited(key, field, None, rule)
    }

    /// A key that is required unless there is a `default`.
    pub fn inherited<T: PartialEq>(
        &mut self,
        key: &str,
        field: &mut T,
        default: Option<T>,
        rule: impl Into<Rule<T>>,
    ) -> &mut Key {
        let (name, rule) = (format!("{}{key}", self.prefix), rule.into());
        let path = format!("{}.{name}", self.section);
        let mut value = None;
        if let Some(source) = self.source {
            let entry = source.entries.get(&path);
            let read = entry.and_then(|entry| (rule.read)(&entry.value));
            if let (Some(Entry { value, spelling, .. }), None) = (entry, &read) {
                let (at, found, advice) =
                    (source.locate(&path), value.to_string(), rule.complain(value));
                self.invalid.get_or_insert(format!("{at}: `{spelling}` is {found:.80}; {advice}"));
            }
            if let Some(value) = read.or(default) {
                *field = value;
            } else {
                let (at, expected) = (source.locate(&path), (rule.describe)());
                self.missing
                    .get_or_insert(format!("{at}: `{key}` is missing; expected {expected}"));
            }
        } else if !self.omits_defaults || default.as_ref() != Some(field) {
            value = Some((rule.write)(field));
        }
        self.listed.push_mut(Key { name, path, value, kind: rule.kind, ..Key::default() })
    }

    /// Whether every field so far holds a value.
    pub fn is_sound(&self) -> bool {
        self.missing.is_none() && self.invalid.is_none()
    }

    /// Fails at `key` unless a condition between several keys holds.
    pub fn ensure(&mut self, holds: bool, key: &str, message: impl FnOnce() -> String) {
        if !holds && self.is_sound() {
            self.invalid = Some(format!("{}: {}", self.locate(key), message()));
        }
    }

    /// Reports the first bad value, else the first unknown key, else the first missing one.
    pub fn finish(&self) -> Result<()> {
        let Some(source) = self.source else { return Ok(()) };
        if let Some(message) = &self.invalid {
            bail!("{message}");
        }
        let known: Vec<&str> = self.listed.iter().map(|key| &*key.name).collect();
        let prefix = format!("{}.", self.section);
        let given = source.entries.range(prefix.clone()..);
        for key in given.map_while(|(key, _)| key.strip_prefix(&prefix)) {
            let lacks_type = known == ["type"] && closest(key, ["type"]).is_none();
            if known.contains(&key) || lacks_type {
                continue;
            }
            let own =
                self.listed.iter().find(|own| [last_part(&own.name), own.darknet].contains(&key));
            let meant = match self.section.starts_with("layers") {
                true => own.map(|own| own.name.clone()),
                false => own.map(|own| own.path.clone()).or_else(|| darknet::our_path(key)),
            };
            let advice = match meant {
                Some(name) => format!("did you mean `{name}`?"),
                None => expected_one_of(key, &known),
            };
            bail!("{}: unknown key `{key}`; {advice}", self.locate(key));
        }
        self.missing.as_ref().map_or(Ok(()), |message| bail!("{message}"))
    }
}
