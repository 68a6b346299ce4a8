//! Estimates the memory that JSON takes once it is parsed.
//!
//! The size of the text is no guide: `{"a":0},` has 8 bytes, and takes about 700.

use serde_json::Value;

const OBJECT: usize = 640;
const ARRAY: usize = 128;
const MEMBER: usize = 64;
const STRING: usize = 32;

#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub bytes: usize,
    /// How deeply objects and arrays are nested.
    pub depth: usize,
}

/// Measures `text` without parsing it. It need not be valid.
pub fn of_text(text: &[u8]) -> Footprint {
    let mut found = Footprint { bytes: text.len(), depth: 0 };
    let (mut depth, mut in_string) = (0_usize, false);
    let mut bytes = text.iter();
    while let Some(byte) = bytes.next() {
        let cost = match byte {
            b'\\' => {
                bytes.next();
                0
            }
            b'"' => {
                in_string = !in_string;
                STRING / 2
            }
            _ if in_string => 0,
            b'{' | b'[' => {
                depth += 1;
                found.depth = found.depth.max(depth);
                if *byte == b'{' { OBJECT } else { ARRAY }
            }
            b'}' | b']' => {
                depth = depth.saturating_sub(1);
                0
            }
            b',' => MEMBER,
            _ => 0,
        };
        found.bytes = found.bytes.saturating_add(cost);
    }
    found
}

/// The bytes that a copy of `value` takes.
pub fn of_value(value: &Value) -> usize {
    match value {
        Value::String(text) => STRING + text.len(),
        Value::Array(items) => ARRAY + items.iter().map(|it| MEMBER + of_value(it)).sum::<usize>(),
        Value::Object(members) => {
            let member = |(key, value): (&String, _)| MEMBER + STRING + key.len() + of_value(value);
            OBJECT + members.iter().map(member).sum::<usize>()
        }
        _ => 0,
    }
}
