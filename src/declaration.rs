//! A declaration: the file that names the plugins which `cni-shim apply` keeps a node on.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::{self, Deserializer, SeqAccess};
use serde_saphyr::{MessageFormatter, Spanned, UserMessageFormatter};

use crate::names::{BundleId, PluginName};
use crate::node::input;

/// One item of the list `plugins`. It says what the flags of `install` say.
#[derive(Debug, PartialEq)]
pub struct Item {
    pub lines: Lines,
    /// Absolute. `None` stands for the native bundle.
    pub source: Option<PathBuf>,
    pub label: Option<BundleId>,
    pub only: BTreeSet<PluginName>,
    pub all: bool,
    /// A hash or the name of a checksum file, as it was written.
    pub sha256: Option<String>,
}

/// Where an item gives its source, and its checksum.
#[derive(Clone, Debug, PartialEq)]
pub struct Lines {
    pub source: Line,
    /// The same line, if it has no checksum.
    pub sha256: Line,
}

/// A line of a declaration, to begin an error with.
#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    file: PathBuf,
    number: u64,
}

impl fmt::Display for Line {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}, line {}", self.file.display(), self.number)
    }
}

/// Reads the file `path`, or standard input for `-`. It opens none of the sources.
pub fn read(path: &Path) -> Result<Vec<Item>> {
    let bytes = match path.to_str() {
        Some("-") => input::read_stream(io::stdin()),
        _ => File::open(path).and_then(input::read_stream),
    };
    let bytes = bytes.with_context(|| format!("cannot read the declaration {}", path.display()))?;
    parse(&encoding_rs::UTF_8.decode(&bytes).0, path)
}

/// The path that `name` stands for in the declaration `file`.
pub fn beside(file: &Path, name: &str) -> Result<PathBuf> {
    Ok(std::path::absolute(file)?.with_file_name(name))
}

fn parse(text: &str, file: &Path) -> Result<Vec<Item>> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! { max_depth: 8 },
        with_snippet: false,
    };
    let documents: Vec<Spanned<Document>> = serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| explain(&error, text, file))?;
    let mut documents = documents.into_iter();
    let Some(first) = documents.next() else {
        bail!(
            "{} is empty, which is more likely an accident than meant; to declare no plugins, \
             write `plugins: []`",
            file.display()
        );
    };
    if let Some(second) = documents.next() {
        bail!("{}: a second document begins; put all items in one list", line(file, &second));
    }
    let start = line(file, &first);
    let items = first.value.plugins.with_context(|| {
        format!("{start}: there is no list `plugins`; to declare no plugins, write `plugins: []`")
    })?;
    items.into_iter().map(|item| check(item, file)).collect()
}

fn line<T>(file: &Path, value: &Spanned<T>) -> Line {
    Line { file: file.into(), number: value.referenced.line() }
}

/// Quotes the line, which makes a stray character visible, such as a pasted no-break space.
fn explain(error: &serde_saphyr::Error, text: &str, file: &Path) -> anyhow::Error {
    let fault = UserMessageFormatter.format_message(error);
    let remedy = "`cni-shim apply --help` shows a declaration";
    let Some(number) = error.location().map(|location| location.line()) else {
        return anyhow!("{}: {fault}; {remedy}", file.display());
    };
    let found = (1..).zip(text.lines()).find(|(it, _)| *it == number).unwrap_or_default().1;
    let (line, found) = (Line { file: file.into(), number }, crate::text::excerpt(found, 100));
    let hint = if found.contains('\u{a0}') { ", which has a no-break space" } else { "" };
    anyhow!("{line}: {fault}, in {found:?}{hint}; {remedy}")
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    plugins: Option<Vec<Spanned<Keys>>>,
}

/// A key that may be absent. If it is there, it may still have no value.
type Key<T> = Option<Spanned<Option<T>>>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Keys {
    #[serde(deserialize_with = "present")]
    source: Key<String>,
    #[serde(deserialize_with = "present")]
    native: Key<bool>,
    #[serde(deserialize_with = "present", rename = "as")]
    label: Key<String>,
    #[serde(deserialize_with = "present")]
    only: Key<Names>,
    #[serde(deserialize_with = "present")]
    all: Key<bool>,
    #[serde(deserialize_with = "present")]
    sha256: Key<String>,
}

fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(input).map(Some)
}

/// The value of a key, with its line. A key with no value is refused: a template's unset variable
/// must not turn a checksum off, or `only` into everything.
fn value<T>(name: &str, key: Key<T>, file: &Path) -> Result<Option<(T, Line)>> {
    let Some(key) = key else { return Ok(None) };
    let line = line(file, &key);
    match key.value {
        Some(value) => Ok(Some((value, line))),
        None => bail!("{line}: `{name}` has no value; give it one, or leave the key out"),
    }
}

fn check(item: Spanned<Keys>, file: &Path) -> Result<Item> {
    let (start, keys) = (line(file, &item), item.value);
    let native = value("native", keys.native, file)?.filter(|(is_native, _)| *is_native);
    let (source, line) = match (value("source", keys.source, file)?, native) {
        (Some((path, line)), None) => {
            ensure!(!path.is_empty(), "{line}: `source` is empty; give a path");
            ensure!(
                !path.contains("://"),
                "{line}: {path} is a URL; download it, and name the file"
            );
            (Some(beside(file, &path)?), line)
        }
        (None, Some((_, line))) => (None, line),
        (Some(_), Some((_, line))) => {
            bail!("{line}: an item has `source` or `native`, not both; begin each item with `- `")
        }
        (None, None) => bail!("{start}: an item needs `source: PATH` or `native: true`"),
    };
    let label = value("as", keys.label, file)?.map(|(text, line)| text.parse().context(line));
    let all = value("all", keys.all, file)?.is_some_and(|(all, _)| all);
    let mut only = BTreeSet::new();
    if let Some((Names(names), line)) = value("only", keys.only, file)? {
        ensure!(!names.is_empty(), "{line}: `only` names no plugin; name one, or remove the item");
        ensure!(!all, "{line}: an item has `only` or `all`, not both");
        only = names.iter().map(|name| name.parse()).collect::<Result<_>>().context(line)?;
    }
    let (sha256, sha256_line) = value("sha256", keys.sha256, file)?.unzip();
    let lines = Lines { sha256: sha256_line.unwrap_or_else(|| line.clone()), source: line };
    Ok(Item { lines, source, label: label.transpose()?, only, all, sha256 })
}

/// A list of names, or the text `a,b` that `--only` takes.
struct Names(Vec<String>);

impl<'de> Deserialize<'de> for Names {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl<'de> de::Visitor<'de> for Visitor {
            type Value = Vec<String>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a list of plugins, such as [portmap]")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                Ok(text.split(',').map(|name| name.trim().into()).collect())
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(items))
            }
        }

        input.deserialize_any(Visitor).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn items(text: &str) -> Result<Vec<Item>> {
        parse(text, "/etc/cni-shim/plugins.yaml".as_ref())
    }

    #[test]
    fn reads_each_key() {
        let text = "# ours\nplugins:\n  - only: [portmap, bridge]\n    source: new/a.tgz\n    \
                    as: core@v2\n    sha256: 1234\n  - {native: yes, all: true}\n";
        let [first, second] = &items(text).unwrap()[..] else { panic!("not two items") };
        assert_eq!(first.lines.source.to_string(), "/etc/cni-shim/plugins.yaml, line 4");
        assert_eq!(first.source, Some("/etc/cni-shim/new/a.tgz".into()));
        assert_eq!(first.label, "core@2".parse().ok());
        assert_eq!(crate::text::list(&first.only), "bridge, portmap");
        assert_eq!((first.sha256.as_deref(), first.lines.sha256.number), (Some("1234"), 6));
        assert!(second.source.is_none() && second.all && !first.all);
    }

    #[test]
    fn reads_other_spellings_alike() {
        let plain = items("plugins: [{source: /a, only: [b, c]}]").unwrap();
        for text in [
            r#"{"plugins": [{"source": "/a", "only": ["c", "b"]}]}"#,
            r#"plugins: [{source: /a, native: false, only: "b, c"}]"#,
            "plugins: [{source: /a, only: [b, c]}]\r\n---\r\n",
        ] {
            assert_eq!(items(text).unwrap(), plain, "{text}");
        }
        assert_eq!(items("plugins: []").unwrap(), []);
    }

    #[test]
    fn names_the_line_of_each_fault() {
        let mut wrong = Vec::new();
        for (text, said) in [
            ("", "is empty"),
            ("# later\n---\n", "is empty"),
            ("plugins:\n", "line 1: there is no list"),
            ("plugin: []\n", "line 1: unknown field `plugin`"),
            ("- source: a\n", "line 1: "),
            ("plugins: []\n---\nplugins: []\n", "line 3: a second document"),
            ("plugins: []\nplugins: []\n", "line 2: duplicate"),
            ("plugins:\n- source:\u{a0}a\n", "has a no-break space"),
            ("plugins:\n- a.tgz\n", "line 2: "),
            ("plugins:\n- source: a\n  onyl: [b]\n", "line 3: unknown field `onyl`"),
            ("plugins:\n- source: a\n  source: b\n", "line 3: duplicate"),
            ("plugins:\n- source: a\n- only: [b]\n", "line 3: an item needs"),
            ("plugins:\n- source: a\n  native: true\n", "line 3: an item has `source` or"),
            ("plugins:\n- source: ''\n", "line 2: `source` is empty"),
            ("plugins:\n- source: https://a/b\n", "line 2: https://a/b is a URL"),
            ("plugins:\n- source: a\n  sha256:\n- source: b\n", "line 3: `sha256` has no value"),
            ("plugins:\n- source: a\n  only:\n", "line 3: `only` has no value"),
            ("plugins:\n- source: a\n  only: []\n", "line 3: `only` names no plugin"),
            ("plugins:\n- source: a\n  only: 7\n", "line 3: "),
            ("plugins:\n- source: a\n  only: [../b]\n", "line 3: \"../b\" has a slash"),
            ("plugins:\n- source: a\n  only: b\n  all: true\n", "line 3: an item has `only` or"),
            ("plugins:\n- source: a\n  as: core\n", "line 3: \"core\" is not NAME@VERSION"),
            ("plugins:\n- source: a\n  all: maybe\n", "line 3: "),
            ("plugins:\n- source: a\n\tonly: [b]\n", "found a tab"),
            (&format!("? {}\n", "[".repeat(100_000)), "line 1: "),
        ] {
            let error = items(text).map_or_else(|it| format!("{it:#}"), |it| format!("{it:?}"));
            wrong.extend((!error.contains(said)).then_some((said, error)));
        }
        assert_eq!(wrong, []);
    }
}
