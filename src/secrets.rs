//! Takes the values of network configurations out of a plugin's words, for readers other than root.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde_json::Value;

const MASK: &str = "***";
/// These name things, and the names are public anyway: in file names, and in the stable directory.
const PUBLIC_KEYS: [&str; 6] = ["type", "name", "plugin", "bundle", "cniVersion", "cniVersions"];
/// A shorter value, such as `eth` or `1450`, hides nothing and is part of many words.
const VALUE_MIN: usize = 4;
const NUMBER_MIN: usize = 6;
/// A plugin may quote only part of a value, such as the password in a URL.
const PART_MIN: usize = 6;
/// How JSON, escaped JSON and Go's `%v` begin an object.
const DUMPS: [&str; 7] = ["{\"", "{\\", "{ ", "{\n", "&{", "map[", "[123 "];

#[derive(Default)]
pub struct Secrets(BTreeSet<(Reverse<usize>, String)>);

impl Secrets {
    pub fn of<'a>(configs: impl IntoIterator<Item = &'a Value>) -> Self {
        let mut secrets = Self::default();
        configs.into_iter().for_each(|config| secrets.gather(config));
        secrets
    }

    /// Of what a plugin got on standard input, which may be anything, and in `CNI_ARGS`.
    pub fn of_call(stdin: &[u8], args: &[u8]) -> Self {
        let config = serde_json::from_slice(stdin);
        let config = config.unwrap_or_else(|_| String::from_utf8_lossy(stdin).into());
        let (mut secrets, args) = (Self::of([&config]), String::from_utf8_lossy(args));
        let pairs = args.split(';').filter_map(|pair| pair.split_once('='));
        pairs.filter(|(key, _)| !key.starts_with("K8S_POD_")).for_each(|(_, it)| secrets.add(it));
        secrets
    }

    /// A quoted object goes whole: it may be a delegate's configuration, whose values are unknown.
    pub fn hide(&self, words: &str) -> String {
        let mut words = words.to_owned();
        if let Some(start) = DUMPS.iter().filter_map(|dump| words.find(dump)).min() {
            let dump = &words[start..];
            let is_whole = dump.matches(['{', '[']).count() == dump.matches(['}', ']']).count();
            let end = dump.rfind(['}', ']']).filter(|_| is_whole).map_or(dump.len(), |it| it + 1);
            words.replace_range(start..start + end, MASK);
        }
        // The longest go first, so that none is left in pieces.
        self.0.iter().fold(words, |words, (_, secret)| words.replace(secret, MASK))
    }

    fn gather(&mut self, value: &Value) {
        match value {
            Value::String(text) => self.add(text),
            Value::Number(it) if it.to_string().len() >= NUMBER_MIN => self.add(&it.to_string()),
            Value::Array(items) => items.iter().for_each(|item| self.gather(item)),
            Value::Object(members) => {
                let is_public =
                    |key: &str| PUBLIC_KEYS.iter().any(|it| it.eq_ignore_ascii_case(key));
                let private = members.iter().filter(|(key, it)| it.is_object() || !is_public(key));
                private.for_each(|(_, value)| self.gather(value));
            }
            _ => {}
        }
    }

    fn add(&mut self, value: &str) {
        let quoted = Value::from(value).to_string();
        // The directories of a path are common words, such as "networks".
        let parts = value.split(|c: char| !c.is_alphanumeric());
        let parts = parts.filter(|part| part.len() >= PART_MIN && !value.starts_with('/'));
        let forms = [value, &quoted[1..quoted.len() - 1]].into_iter().chain(parts);
        let forms = forms.filter(|form| form.len() >= VALUE_MIN);
        self.0.extend(forms.map(|form| (Reverse(form.len()), form.to_owned())));
    }
}

/// For the words of a plugin whose configuration is unknown. Whatever is in double quotes goes, and
/// so does each word that mixes letters and digits.
pub fn hide_possible_values(words: &str) -> String {
    let hide = |part: &str| {
        let word = part.trim_end_matches(|c: char| !c.is_alphanumeric());
        let is_mixed = word.contains(char::is_numeric) && word.contains(char::is_alphabetic);
        if is_mixed && word.len() >= PART_MIN { part.replace(word, MASK) } else { part.into() }
    };
    let parts = words.split('"').enumerate().map(|(index, part)| match index % 2 {
        0 => part.split_inclusive(|c: char| !c.is_alphanumeric()).map(hide).collect(),
        _ => String::from(MASK),
    });
    Vec::from_iter(parts).join("\"")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_configurations_values_go_too() {
        let said = r#"network "lan": key "open sesame", token hunter2: no link eth0"#;
        assert_eq!(
            hide_possible_values(said),
            r#"network "***": key "***", token ***: no link eth0"#
        );
    }

    #[test]
    fn values_go_and_the_plugins_own_words_stay() {
        let config = br#"{"type": "bridge", "mtu": 1450, "pin": 12345678,
            "auth": [{"token": "a\"b-c", "url": "https://me:hunter2@host"}]}"#;
        let secrets = Secrets::of_call(config, b"K8S_POD_NAME=web-1;KEY=sesame");
        for (said, shown) in [
            ("bridge: MTU 1450 of web-1 is too large", "bridge: MTU 1450 of web-1 is too large"),
            (r#"bad a"b-c, "a\"b-c" or 12345678"#, r#"bad ***, "***" or ***"#),
            ("password hunter2 and key sesame", "password *** and key ***"),
            (r#"cannot load {"other": {"x": "unknown"}}: EOF"#, "cannot load ***: EOF"),
            (r#"cannot load {"a": {}, "cut": "unkno"#, "cannot load ***"),
            ("got &{Token:unknown} and [123 34 97]", "got ***"),
        ] {
            assert_eq!(secrets.hide(said), shown);
        }
    }
}
