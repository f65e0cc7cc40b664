//! The kinds of value that a key can take.

use std::{any::type_name, ffi::OsStr, fmt::Display, ops::RangeInclusive};

use serde::de::DeserializeOwned;
use strum::IntoEnumIterator;
use toml::Value;

use super::{Tuning, expected_one_of, limits};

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

/// Converts between a TOML value and a field of type `T`.
pub(super) trait Rule<T> {
    /// `None` for a value of the wrong type or out of range.
    fn read(&self, value: &Value) -> Option<T>;
    fn write(&self, field: &T) -> Value;
    /// Describes the values that `read` takes.
    fn describe(&self) -> String;

    fn kind(&self) -> Type {
        Type::Word
    }

    /// What to tell the user who wrote `found`.
    fn complain(&self, _found: &Value) -> String {
        format!("expected {}", self.describe())
    }
}

impl<T: DeserializeOwned + PartialOrd + Display> Rule<T> for RangeInclusive<T> {
    fn read(&self, value: &Value) -> Option<T> {
        value.clone().try_into().ok().filter(|number| self.contains(number))
    }

    /// Goes through text, so that an f32 keeps its short spelling.
    fn write(&self, field: &T) -> Value {
        let text = field.to_string();
        let float = |_| Value::Float(text.parse().unwrap_or(f64::NAN));
        text.parse().map_or_else(float, Value::Integer)
    }

    fn kind(&self) -> Type {
        if type_name::<T>() == "f32" { Type::Float } else { Type::Int }
    }

    fn describe(&self) -> String {
        let kind = if self.kind() == Type::Float { "number" } else { "whole number" };
        let end = self.end().to_string();
        match end.as_str() {
            "inf" => format!("a {kind} from {} up", self.start()),
            _ if end == f32::MAX.to_string() => format!("a finite {kind} from {} up", self.start()),
            _ => format!("a {kind} from {} to {end}", self.start()),
        }
    }
}

pub(super) struct Flag;

impl Rule<bool> for Flag {
    fn read(&self, value: &Value) -> Option<bool> {
        value.as_bool().or_else(|| (0..=1).read(value).map(|number: u8| number == 1))
    }

    fn write(&self, field: &bool) -> Value {
        (*field).into()
    }

    fn kind(&self) -> Type {
        Type::Int
    }

    fn describe(&self) -> String {
        "true or false (1 or 0)".into()
    }
}

pub(super) struct Text;

impl<T: From<String> + AsRef<OsStr>> Rule<T> for Text {
    fn read(&self, value: &Value) -> Option<T> {
        Some(value.as_str()?.to_owned().into())
    }

    fn write(&self, field: &T) -> Value {
        (*field.as_ref().to_string_lossy()).into()
    }

    fn describe(&self) -> String {
        "a name in quotes".into()
    }
}

/// An enum's variants by name. A variant's fields are keys of their own.
pub(super) struct Named;

fn names<T: IntoEnumIterator + Into<&'static str>>() -> Vec<&'static str> {
    T::iter().map(T::into).collect()
}

impl<T: IntoEnumIterator + Into<&'static str> + Clone> Rule<T> for Named {
    fn read(&self, value: &Value) -> Option<T> {
        T::iter().find(|variant| self.write(variant) == *value)
    }

    fn write(&self, field: &T) -> Value {
        field.clone().into().into()
    }

    fn describe(&self) -> String {
        names::<T>().join(", ")
    }

    fn complain(&self, found: &Value) -> String {
        expected_one_of(found.as_str().unwrap_or_default(), &names::<T>())
    }
}

/// `"auto"` for `None`, or what the inner rule takes.
pub(super) struct Auto<R>(pub R);

impl<T, R: Rule<T>> Rule<Option<T>> for Auto<R> {
    fn read(&self, value: &Value) -> Option<Option<T>> {
        if value.as_str() == Some("auto") { Some(None) } else { self.0.read(value).map(Some) }
    }

    fn write(&self, field: &Option<T>) -> Value {
        field.as_ref().map_or_else(|| "auto".into(), |field| self.0.write(field))
    }

    fn kind(&self) -> Type {
        self.0.kind()
    }

    fn describe(&self) -> String {
        format!("{}, or \"auto\"", self.0.describe())
    }
}

/// A list; one value alone is a list of one.
pub(super) struct List<R>(pub R);

impl<T, R: Rule<T>> Rule<Vec<T>> for List<R> {
    fn read(&self, value: &Value) -> Option<Vec<T>> {
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        items.iter().map(|item| self.0.read(item)).collect()
    }

    fn write(&self, field: &Vec<T>) -> Value {
        Value::Array(field.iter().map(|item| self.0.write(item)).collect())
    }

    fn kind(&self) -> Type {
        if self.0.kind() == Type::Int { Type::Ints } else { Type::Floats }
    }

    fn describe(&self) -> String {
        format!("a list, each entry {}", self.0.describe())
    }
}

/// Widths and heights, as pairs or as one flat list.
pub(super) struct Anchors;

const ANCHOR_SIDES: List<RangeInclusive<f32>> = List(1e-6..=1e6);

impl Rule<Vec<[f32; 2]>> for Anchors {
    fn read(&self, value: &Value) -> Option<Vec<[f32; 2]>> {
        let rows = match ANCHOR_SIDES.read(value) {
            Some(flat) => flat.chunks(2).map(Vec::from).collect(),
            None => List(ANCHOR_SIDES).read(value)?,
        };
        let pairs: Option<Vec<_>> = rows.into_iter().map(|row| row.try_into().ok()).collect();
        pairs.filter(|pairs| (1..=limits::ANCHORS).contains(&pairs.len()))
    }

    fn write(&self, field: &Vec<[f32; 2]>) -> Value {
        List(ANCHOR_SIDES).write(&field.iter().map(|pair| pair.to_vec()).collect())
    }

    fn kind(&self) -> Type {
        Type::Floats
    }

    fn describe(&self) -> String {
        format!("1 to {} pairs of a positive width and height", limits::ANCHORS)
    }
}

pub(super) struct TuningRule;

impl Rule<Tuning> for TuningRule {
    fn read(&self, value: &Value) -> Option<Tuning> {
        match value.as_str() {
            Some("filters/4") => Some(Tuning::QuarterOfFilters),
            _ => (1..=65_536).read(value).map(Tuning::Items),
        }
    }

    fn write(&self, field: &Tuning) -> Value {
        match field {
            Tuning::Items(items) => Value::Integer(*items as i64),
            Tuning::QuarterOfFilters => "filters/4".into(),
        }
    }

    fn describe(&self) -> String {
        "a whole number from 1 to 65536, \"filters/4\"".into()
    }
}
