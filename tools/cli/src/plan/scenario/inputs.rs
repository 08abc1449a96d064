//! Keeps account of where each figure came from.

use std::fmt::Display;

use anyhow::Context;
use serde::Serialize;

use super::measurements::Found;

/// One input, as the report lists it.
#[derive(Serialize)]
pub struct Input {
    pub name: &'static str,
    pub value: String,
    pub basis: Basis,
    pub source: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Basis {
    Measured,
    Assumed,
}

#[derive(Default)]
pub struct Inputs(pub Vec<Input>);

impl Inputs {
    pub fn note(&mut self, name: &'static str, value: impl Display, basis: Basis, source: &str) {
        self.0.push(Input { name, value: value.to_string(), basis, source: source.into() });
    }

    pub fn or<T: Display>(&mut self, name: &'static str, typed: Option<T>, default: T) -> T {
        let source = if typed.is_some() { "typed" } else { "default" };
        let value = typed.unwrap_or(default);
        self.note(name, &value, Basis::Assumed, source);
        value
    }

    pub fn typed<T: Display>(&mut self, name: &'static str, typed: Option<T>) -> Option<T> {
        typed.inspect(|value| self.note(name, value, Basis::Assumed, "typed"))
    }

    /// What is typed, or else what was measured.
    pub fn find<T: Display>(
        &mut self,
        name: &'static str,
        typed: Option<T>,
        found: Found,
        kind: fn(f64) -> T,
    ) -> Option<T> {
        self.typed(name, typed).or_else(|| {
            let (value, source) = found?;
            self.note(name, kind(value), Basis::Measured, &source);
            Some(kind(value))
        })
    }

    /// As `find`, for a figure that has no default. `tool` would measure it.
    pub fn need<T: Display>(
        &mut self,
        name: &'static str,
        typed: Option<T>,
        found: Found,
        kind: fn(f64) -> T,
        tool: &str,
    ) -> anyhow::Result<T> {
        let missing = || {
            format!("{name} is missing: set it, or list the JSON of `{tool}` under [measurements]")
        };
        self.find(name, typed, found, kind).with_context(missing)
    }
}
