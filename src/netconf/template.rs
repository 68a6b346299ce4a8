//! containerd's `conf_template`: a configuration list in Go's template language.
//!
//! containerd fills in the node's pod CIDRs once kubelet tells it them. Here one stand-in takes
//! their place, which is enough to learn the plugins, their options and the cniVersion.

use std::path::Path;

use anyhow::Result;

use super::{Network, Unchecked, json};
use crate::node::{Kind, input};

/// From the range that is reserved for benchmarks, so it overlaps no real network.
const POD_CIDR: &str = "198.18.0.0/24";

pub fn read(path: &Path, runtime: Kind) -> Result<Network> {
    let text = input::read(path)?;
    let unchecked = || Unchecked("its template does more than fill in pod CIDRs and routes".into());
    let list = json::parse(&render(&text).ok_or_else(unchecked)?)?;
    Network::list(&list, Some(runtime))?.with_plugins()
}

/// A `range` or an `if` that has begun.
struct Block<'a> {
    /// The variable that counts the rounds of a `range`.
    index: Option<&'a str>,
    /// The item of a `range`.
    item: &'static str,
    is_printed: bool,
}

/// Takes each `range` for one round. It is `None` if the template has any other logic.
fn render(template: &str) -> Option<String> {
    let mut parts = template.split("{{");
    let mut output = parts.next()?.to_owned();
    let mut blocks: Vec<Block> = Vec::new();
    for part in parts {
        let (action, text) = part.split_once("}}")?;
        let words = action.trim_matches('-').split([' ', '\t', '\r', '\n', ',']);
        let words = Vec::from_iter(words.filter(|word| !word.is_empty()));
        let (outer, is_printed) = (blocks.last(), blocks.last().is_none_or(|it| it.is_printed));
        let mut value = "";
        match words[..] {
            ["range", ref variables @ .., list @ (".PodCIDRRanges" | ".Routes")] => {
                let index = variables.first().copied().filter(|_| variables.len() == 3);
                let item = if list == ".Routes" { "0.0.0.0/0" } else { POD_CIDR };
                blocks.push(Block { index, item, is_printed });
            }
            // `{{if $i}}, {{end}}` puts a comma before every round but the first.
            ["if", name] if outer?.index == Some(name) => {
                blocks.push(Block { is_printed: false, ..*outer? });
            }
            ["end"] => _ = blocks.pop()?,
            [".PodCIDR"] => value = POD_CIDR,
            [name] if name == "." || name.starts_with('$') => value = outer?.item,
            _ => return None,
        }
        if blocks.last().is_none_or(|block| block.is_printed) {
            output.extend([value, text]);
        }
    }
    blocks.is_empty().then_some(output)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_range_has_one_round_and_other_logic_is_not_guessed_at() {
        let routes = "[{{range $n, $to := .Routes}}{{if $n}},{{end}}{{ $to }}{{end}}] {{.PodCIDR}}";
        assert_eq!(render(routes).as_deref(), Some("[0.0.0.0/0] 198.18.0.0/24"));
        assert_eq!(render("{{- range .PodCIDRRanges -}}{{.}}{{end}}").as_deref(), Some(POD_CIDR));
        for other in ["{{if .Routes}}a{{end}}", "{{index .Routes 0}}", "{{end}}", "{{", "{{.}}"] {
            assert_eq!(render(other), None, "{other}");
        }
    }
}
