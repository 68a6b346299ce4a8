//! JSON as Go's `encoding/json` reads it.

use anyhow::{Result, anyhow, bail};
pub use cni_shim_cni::json::Fields;
use serde::Deserialize;
use serde_json::Value;

use crate::node::input::{MAX_DEPTH, too_deep};

pub fn parse(text: &str) -> Result<Value> {
    if text.starts_with('\u{feff}') {
        bail!("it starts with a byte order mark, which JSON does not allow");
    }
    if text.trim().is_empty() {
        bail!("it is empty");
    }
    if is_too_deep(text) {
        return Err(too_deep());
    }
    let mut parser = serde_json::Deserializer::from_str(text);
    parser.disable_recursion_limit();
    let value = Value::deserialize(&mut parser).and_then(|value| parser.end().map(|()| value));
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
    parse(text).map(|value| vec![value]).or_else(|error| {
        let values = serde_json::Deserializer::from_str(text).into_iter();
        values.collect::<Result<_, _>>().map_err(|_| error)
    })
}

fn is_too_deep(text: &str) -> bool {
    let (mut depth, mut in_string) = (0_usize, false);
    let mut bytes = text.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => drop(bytes.next()),
            b'{' | b'[' if !in_string && depth == MAX_DEPTH => return true,
            b'{' | b'[' if !in_string => depth += 1,
            b'}' | b']' if !in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    false
}
