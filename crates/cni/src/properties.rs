//! What the seeded property tests share. The native plugins' tests include this file too.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::{Call, Version};

/// The same cases on every run, unless `PROPTEST_RNG_SEED` asks for others.
pub fn seeded() -> ProptestConfig {
    let mut config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

pub fn call(mut config: Value) -> Call {
    config["name"] = "net".into();
    config["cniVersion"] = "1.1.0".into();
    Call::new(config, Version::V0_1_0).unwrap()
}

/// `valid` with one of its values, at any depth, replaced by something awkward.
pub fn damaged(valid: Value) -> impl Strategy<Value = Value> {
    let texts = ["", "/", "0.0.0.0/0", "::/0", "255.255.255.252/30", "::ffff:1.2.3.4", "é:é", "%d"];
    let awkward = prop_oneof![
        select(vec![json!(null), json!([]), json!([[]]), json!([null]), json!({}), json!(true)]),
        select(vec![json!(-1), json!(0), json!(7), json!(0.5), json!(u32::MAX), json!(u64::MAX)]),
        select(texts.to_vec()).prop_map(Value::from),
        any::<String>().prop_map(Value::from),
    ];
    (select(pointers(&valid)), awkward).prop_map(move |(pointer, awkward)| {
        let mut config = valid.clone();
        *config.pointer_mut(&pointer).unwrap() = awkward;
        config
    })
}

fn pointers(value: &Value) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(members) => members.iter().map(|(key, child)| (key.clone(), child)).collect(),
        Value::Array(items) => (0..).map(|index: u32| index.to_string()).zip(items).collect(),
        _ => Vec::new(),
    };
    let below = |(key, child): (String, &Value)| {
        pointers(child).into_iter().chain([String::new()]).map(move |rest| format!("/{key}{rest}"))
    };
    children.into_iter().flat_map(below).collect()
}

/// `value` with the letters of its keys in a case that `bits` chooses.
pub fn recased(value: &Value, bits: u64) -> Value {
    let key = |key: &str| -> String {
        let letter = |(index, letter): (usize, char)| match bits >> (index % 64) & 1 {
            0 => letter.to_ascii_lowercase(),
            _ => letter.to_ascii_uppercase(),
        };
        key.char_indices().map(letter).collect()
    };
    match value {
        Value::Object(members) => members.iter().map(|(k, v)| (key(k), recased(v, bits))).collect(),
        Value::Array(items) => items.iter().map(|item| recased(item, bits)).collect(),
        other => other.clone(),
    }
}
