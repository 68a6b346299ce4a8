//! Decoding JSON as leniently as Go does, because runtimes rely on it.
//!
//! A struct's keys match in any case (containerd sends `HostPort` for `hostPort`), a `null` member
//! is absent, and so is `""` for an `Option`. `#[serde(flatten)]` would bypass all three.

use serde::de::value::{BorrowedStrDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeSeed, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use super::{Error, Result};

/// Decodes `value`. An error names the key at fault.
pub fn decode<'a, T: Deserialize<'a>>(value: &'a Value) -> Result<T> {
    T::deserialize(Lenient(value)).map_err(|cause| Error::new(format!("invalid value: {cause}")))
}

/// The member of `object` that is called `key` in any case. Of several spellings Go keeps the last,
/// and runtimes sort them.
fn member<'a>(object: &'a Map<String, Value>, key: &str) -> Option<&'a Value> {
    let spellings = object.iter().filter(|(name, _)| name.eq_ignore_ascii_case(key));
    spellings.map(|(_, value)| value).rfind(|value| !value.is_null())
}

/// What `keys` lead to, each of them in any case, from one object into the next.
pub fn at<'a>(value: &'a Value, keys: &[&str]) -> Option<&'a Value> {
    keys.iter().try_fold(value, |value, key| member(value.as_object()?, key))
}

/// The member of `value` that is called `key`, if it is a string with something in it.
pub fn text<'a>(value: &'a Value, key: &str) -> Option<&'a str> {
    value.text(key)
}

/// The members of an object as the fields of a Go struct.
pub trait Fields {
    /// The member called `key` in any case, or null.
    fn field(&self, key: &str) -> &Value;

    /// A string member. An empty one is absent.
    fn text(&self, key: &str) -> Option<&str> {
        self.field(key).as_str().filter(|text| !text.is_empty())
    }

    fn list(&self, key: &str) -> &[Value] {
        self.field(key).as_array().map_or(&[], Vec::as_slice)
    }

    /// Whether a flag of a configuration list is on. libcni also takes `"true"`, in any case.
    fn is_set(&self, key: &str) -> bool {
        self.field(key) == true || self.text(key).is_some_and(|it| it.eq_ignore_ascii_case("true"))
    }
}

impl Fields for Value {
    fn field(&self, key: &str) -> &Value {
        at(self, &[key]).unwrap_or(&Value::Null)
    }
}

#[derive(Clone, Copy)]
struct Lenient<'a>(&'a Value);

type Decoded<T> = std::result::Result<T, serde_json::Error>;

impl<'a> Deserializer<'a> for Lenient<'a> {
    type Error = serde_json::Error;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Decoded<V::Value> {
        match self.0 {
            Value::Array(items) => {
                SeqDeserializer::new(items.iter().map(Lenient)).deserialize_any(visitor)
            }
            other => other.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Decoded<V::Value> {
        if self.0.is_null() || self.0 == "" {
            visitor.visit_none()
        } else {
            visitor.visit_some(self)
        }
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        _name: &'static str,
        keys: &'static [&'static str],
        visitor: V,
    ) -> Decoded<V::Value> {
        let Value::Object(object) = self.0 else {
            return Err(de::Error::custom("expected an object"));
        };
        visitor.visit_map(Members { object, keys: keys.iter(), current: ("", &Value::Null) })
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Decoded<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Decoded<V::Value> {
        self.0.deserialize_enum(name, variants, visitor)
    }

    serde::forward_to_deserialize_any! {
        <V: Visitor<'a>>
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        seq tuple tuple_struct map identifier ignored_any
    }
}

impl<'a> IntoDeserializer<'a, serde_json::Error> for Lenient<'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// The members of an object that a struct asks for, under the struct's own spelling.
struct Members<'a> {
    object: &'a Map<String, Value>,
    keys: std::slice::Iter<'static, &'static str>,
    current: (&'static str, &'a Value),
}

impl<'a> MapAccess<'a> for Members<'a> {
    type Error = serde_json::Error;

    fn next_key_seed<K: DeserializeSeed<'a>>(&mut self, seed: K) -> Decoded<Option<K::Value>> {
        let Some(next) = self.keys.find_map(|key| Some((*key, member(self.object, key)?))) else {
            return Ok(None);
        };
        self.current = next;
        seed.deserialize(BorrowedStrDeserializer::new(next.0)).map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'a>>(&mut self, seed: V) -> Decoded<V::Value> {
        let (key, value) = self.current;
        seed.deserialize(Lenient(value))
            .map_err(|cause| de::Error::custom(format_args!("{key}: {cause}")))
    }
}
