//! JSON as Go's `encoding/json` reads it.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail};
use cni_shim_cni::footprint;
pub use cni_shim_cni::json::Fields;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::budget::Budget;
use crate::node::input::{MAX_DEPTH, too_deep};

/// An object whose members are not parsed, and so take no more memory than their text.
pub type RawObject<'a> = BTreeMap<String, &'a RawValue>;

/// Parses the configuration of one network.
pub fn parse(text: &str) -> Result<Value> {
    parse_within(text, &Budget::of_network())
}

pub fn parse_within(text: &str, budget: &Budget) -> Result<Value> {
    budget.spend(footprint::of_text(text.as_bytes()).bytes)?;
    decode(text)
}

/// The members of `object` that have one of `keys` in any case, parsed.
pub fn pick(object: &RawObject, keys: &[&str]) -> Result<Value> {
    let budget = Budget::of_network();
    let wanted =
        object.iter().filter(|(name, _)| keys.iter().any(|key| key.eq_ignore_ascii_case(name)));
    wanted.map(|(name, raw)| Ok((name.clone(), parse_within(raw.get(), &budget)?))).collect()
}

/// Sets no limit on memory, so `T` must be small, as a [`RawObject`] is.
pub fn decode<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T> {
    if text.starts_with('\u{feff}') {
        bail!("it starts with a byte order mark, which JSON does not allow");
    }
    if text.trim().is_empty() {
        bail!("it is empty");
    }
    if footprint::of_text(text.as_bytes()).depth > MAX_DEPTH {
        return Err(too_deep());
    }
    let mut parser = serde_json::Deserializer::from_str(text);
    parser.disable_recursion_limit();
    let value = T::deserialize(&mut parser).and_then(|value| parser.end().map(|()| value));
    value.map_err(|error| {
        let (line, column) = (error.line(), error.column());
        let culprit = text.lines().nth(line.saturating_sub(1));
        match culprit.and_then(|line| line.as_bytes().get(column.checked_sub(1)?)) {
            Some(b'/' | b'#') if error.is_syntax() => {
                anyhow!("JSON does not allow the comment at line {line} column {column}")
            }
            _ => anyhow!("invalid JSON: {error}"),
        }
    })
}

/// One value, or several in a row, as `jq` prints them and kubectl takes them.
pub fn parse_stream(text: &str) -> Result<Vec<Value>> {
    Budget::of_many().spend(footprint::of_text(text.as_bytes()).bytes)?;
    decode(text).map(|value| vec![value]).or_else(|error| {
        let values = serde_json::Deserializer::from_str(text).into_iter();
        values.collect::<Result<_, _>>().map_err(|_| error)
    })
}
