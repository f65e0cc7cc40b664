//! The kinds of value that a key can take.

use std::{any::type_name, ffi::OsStr, fmt::Display, ops::RangeInclusive, slice::from_ref};

use serde::de::DeserializeOwned;
use strum::IntoEnumIterator;
use toml::Value;

use super::{Tuning, expected_one_of, limits::ANCHORS};

pub(super) const SHARE: RangeInclusive<f32> = 0.0..=1.0;
pub(super) const BELOW_ONE: RangeInclusive<f32> = 0.0..=0.999_999;
pub(super) const FACTOR: RangeInclusive<f32> = 0.0..=1e6;

/// How a `.cfg` spells a value.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Type {
    #[default]
    Word,
    Int,
    Float,
    Ints,
    Floats,
}

type Reader<T> = Box<dyn Fn(&Value) -> Option<T>>;

/// Converts between a TOML value and a field of type `T`. A range of numbers converts into one.
pub(super) struct Rule<T> {
    pub kind: Type,
    /// Gives `None` for a value of the wrong type or out of range.
    pub read: Reader<T>,
    pub write: Box<dyn Fn(&T) -> Value>,
    /// Describes the values that `read` takes.
    pub describe: Box<dyn Fn() -> String>,
    /// If it takes only these, a value that is refused may be a misspelling of one.
    names: Vec<&'static str>,
}

impl<T> Rule<T> {
    fn new(
        kind: Type,
        read: impl Fn(&Value) -> Option<T> + 'static,
        write: impl Fn(&T) -> Value + 'static,
        describe: impl Fn() -> String + 'static,
    ) -> Self {
        let (read, write, describe) = (Box::new(read), Box::new(write), Box::new(describe));
        Self { kind, read, write, describe, names: Vec::new() }
    }

    /// What to tell the user who wrote `found`.
    pub fn complain(&self, found: &Value) -> String {
        match self.names[..] {
            [] => format!("expected {}", (self.describe)()),
            _ => expected_one_of(found.as_str().unwrap_or_default(), &self.names),
        }
    }
}

impl<T> From<RangeInclusive<T>> for Rule<T>
where
    T: DeserializeOwned + PartialOrd + Display + Copy + 'static,
{
    fn from(range: RangeInclusive<T>) -> Self {
        let (start, end, is_float) = (*range.start(), *range.end(), type_name::<T>() == "f32");
        let (kind, noun) =
            if is_float { (Type::Float, "number") } else { (Type::Int, "whole number") };
        let read = move |value: &Value| value.clone().try_into().ok().filter(|n| range.contains(n));
        // Goes through text, so that an f32 keeps its short spelling.
        let write = |field: &T| {
            let text = field.to_string();
            text.parse().map_or_else(|_| text.parse().unwrap_or(f64::NAN).into(), Value::Integer)
        };
        Self::new(kind, read, write, move || match end.to_string() {
            end if end == "inf" => format!("a {noun} from {start} up"),
            end if end == f32::MAX.to_string() => format!("a finite {noun} from {start} up"),
            end => format!("a {noun} from {start} to {end}"),
        })
    }
}

pub(super) fn flag() -> Rule<bool> {
    let bit = Rule::from(0..=1u8).read;
    let read = move |value: &Value| value.as_bool().or_else(|| Some(bit(value)? == 1));
    Rule::new(Type::Int, read, |&flag| flag.into(), || "true or false (1 or 0)".into())
}

pub(super) fn word<T: From<String> + AsRef<OsStr>>() -> Rule<T> {
    let read = |value: &Value| Some(value.as_str()?.to_owned().into());
    let write = |field: &T| (*field.as_ref().to_string_lossy()).into();
    Rule::new(Type::Word, read, write, || "a name in quotes".into())
}

/// An enum's variants by name. A variant's fields are keys of their own.
pub(super) fn named<T: IntoEnumIterator + Into<&'static str> + Clone>() -> Rule<T> {
    let names = || Vec::from_iter(T::iter().map(T::into));
    let write = |field: &T| Value::from(field.clone().into());
    let read = move |value: &Value| T::iter().find(|variant| write(variant) == *value);
    Rule { names: names(), ..Rule::new(Type::Word, read, write, move || names().join(", ")) }
}

/// `"auto"` for `None`, or what the inner rule takes.
pub(super) fn auto<T: 'static>(inner: impl Into<Rule<T>>) -> Rule<Option<T>> {
    let Rule { kind, read, write, describe, .. } = inner.into();
    Rule::new(
        kind,
        move |value| {
            if value.as_str() == Some("auto") { Some(None) } else { read(value).map(Some) }
        },
        move |field| field.as_ref().map_or_else(|| "auto".into(), &write),
        move || format!("{}, or \"auto\"", describe()),
    )
}

/// A list; one value alone is a list of one.
pub(super) fn list<T: 'static>(inner: impl Into<Rule<T>>) -> Rule<Vec<T>> {
    let Rule { kind, read, write, describe, .. } = inner.into();
    Rule::new(
        if kind == Type::Int { Type::Ints } else { Type::Floats },
        move |value| {
            value.as_array().map_or(from_ref(value), Vec::as_slice).iter().map(&read).collect()
        },
        move |field: &Vec<T>| Value::Array(field.iter().map(&write).collect()),
        move || format!("a list, each entry {}", describe()),
    )
}

/// Widths and heights, as pairs or as one flat list.
pub(super) fn sizes() -> Rule<Vec<[f32; 2]>> {
    const SIDE: RangeInclusive<f32> = 1e-6..=1e6;
    let (flat, nested) = (list(SIDE).read, list(list(SIDE)));
    let read = move |value: &Value| {
        let chunks = flat(value).map(|sides| sides.chunks(2).map(Vec::from).collect());
        let rows = chunks.or_else(|| (nested.read)(value))?;
        let pairs: Option<Vec<_>> = rows.into_iter().map(|row| row.try_into().ok()).collect();
        pairs.filter(|pairs| (1..=ANCHORS).contains(&pairs.len()))
    };
    let write = move |pairs: &Vec<[f32; 2]>| (nested.write)(&pairs.iter().map(Vec::from).collect());
    let describe = || format!("1 to {ANCHORS} pairs of a positive width and height");
    Rule::new(Type::Floats, read, write, describe)
}

pub(super) fn work_items() -> Rule<Tuning> {
    let Rule { read, write, describe, .. } = Rule::from(1..=65_536);
    let read = move |value: &Value| match value.as_str() {
        Some("filters/4") => Some(Tuning::QuarterOfFilters),
        _ => read(value).map(Tuning::Items),
    };
    let write = move |field: &Tuning| match field {
        Tuning::Items(items) => write(items),
        Tuning::QuarterOfFilters => "filters/4".into(),
    };
    Rule::new(Type::Word, read, write, move || format!("{}, \"filters/4\"", describe()))
}
