//! Text for people.

use std::collections::BTreeSet;
use std::fmt::Display;

use anyhow::{Result, ensure};

/// `text` on one line, with whatever could drive a terminal or forge a log line escaped.
pub fn visible(text: impl Display) -> String {
    let mut shown = String::new();
    for c in text.to_string().chars() {
        if is_invisible(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// The same JSON, with the escapes that [`visible`] would add and JSON does not require.
pub fn visible_json(json: &str) -> String {
    let mut shown = String::new();
    for c in json.chars() {
        if c != '\n' && is_invisible(c) {
            shown.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            shown.push(c);
        }
    }
    shown
}

/// A control character, a line separator or a mark that changes the direction of text.
fn is_invisible(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The first `limit` characters of what a program printed.
pub fn excerpt(text: &str, limit: usize) -> String {
    let text = text.trim();
    text.char_indices()
        .nth(limit)
        .map_or_else(|| text.into(), |(end, _)| format!("{}…", &text[..end]))
}

/// The start and the end of an error, `limit` characters in all. Its cause usually comes last.
pub fn ends(text: &str, limit: usize) -> String {
    let text = text.trim();
    let tail = text.char_indices().nth_back(limit - limit / 4).map_or(0, |(start, _)| start);
    excerpt(&text[..tail], limit / 4) + &text[text[..tail].trim_end().len()..]
}

/// A refusal with its indented reasons, as one sentence.
pub fn one_line(refusal: &str) -> String {
    refusal.replace("\n  ", ": ")
}

/// "a, b, c", or "none".
pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".into() } else { items.join(", ") }
}

/// "a, b and c", for a list within a sentence.
pub fn and<T: Display>(items: Vec<T>) -> String {
    match &items[..] {
        [first @ .., last] if !first.is_empty() => format!("{} and {last}", list(first)),
        _ => list(items),
    }
}

/// "1 plugin", "2 plugins".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// "18 KiB", "71.3 MiB".
pub fn size(bytes: u64) -> String {
    match bytes {
        ..0x10_0000 => format!("{} KiB", bytes.div_ceil(1024)),
        _ => format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)),
    }
}

/// The items of the one pod that `word` names: by its container's ID, by `namespace/name`, by its
/// name alone or, failing those, by the start of the ID. `key` gives an item's container and pod.
pub fn of_pod<'a, T>(
    all: &'a [T],
    word: &str,
    key: impl Fn(&'a T) -> (&'a str, Option<&'a str>),
) -> Result<Vec<&'a T>> {
    let is_named =
        |pod: &str| pod == word || pod.split_once('/').is_some_and(|(_, name)| name == word);
    let rank = |item| match key(item) {
        _ if word.is_empty() => None,
        (container, _) if container == word => Some(0),
        (_, pod) if pod.is_some_and(is_named) => Some(1),
        (container, _) => container.starts_with(word).then_some(2),
    };
    let Some(best) = all.iter().filter_map(rank).min() else { return Ok(Vec::new()) };
    let found: Vec<_> = all.iter().filter(|item| rank(item) == Some(best)).collect();
    let owners =
        found.iter().map(|item| key(item)).map(|(container, pod)| pod.unwrap_or(container));
    let owners: BTreeSet<_> = owners.collect();
    ensure!(
        best == 0 || owners.len() == 1,
        "{word:?} could be any of {}; give more of it",
        list(owners.iter().take(10))
    );
    Ok(found)
}

/// Aligns cells under a header. Every cell is made [`visible`].
pub fn columns<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    let rows = [header.map(String::from)].into_iter().chain(rows);
    let rows: Vec<[String; N]> = rows.map(|row| row.map(visible)).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(200)
    });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}"));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_error_keeps_its_cause() {
        assert_eq!(ends("no route: timeout", 20), "no route: timeout");
        assert_eq!(ends("pod é: a long request: timeout", 12), "pod…t: timeout");
    }

    #[test]
    fn hostile_text_stays_on_its_line() {
        assert_eq!(visible("a\n\x1b[2J\u{9b}\u{202e}é"), r"a\n\u{1b}[2J\u{9b}\u{202e}é");
    }
}
