//! Tests that no files of this crate import each other in a circle.
//!
//! A path counts as an import of the file that defines what it names, so a `mod.rs` that only hands
//! a name on is no part of a circle.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{ItemMod, ItemUse, UseTree, Visibility};

/// The segments of a path. A module's are those after `crate`.
type Segments = Vec<String>;

#[derive(Default)]
struct Module {
    /// What each name that a `use` brings in stands for.
    aliases: BTreeMap<String, Segments>,
    paths: Vec<Segments>,
    children: Vec<String>,
}

impl Module {
    fn add_use(&mut self, mut path: Segments, tree: &UseTree, is_handed_on: bool) {
        match tree {
            UseTree::Path(inner) => {
                path.push(inner.ident.to_string());
                self.add_use(path, &inner.tree, is_handed_on);
            }
            UseTree::Group(group) => {
                group.items.iter().for_each(|it| self.add_use(path.clone(), it, is_handed_on));
            }
            UseTree::Name(syn::UseName { ident })
            | UseTree::Rename(syn::UseRename { ident, .. }) => {
                path.extend((ident != "self").then(|| ident.to_string()));
                self.aliases.insert(path[path.len() - 1].clone(), path.clone());
                self.paths.extend((!is_handed_on).then_some(path));
            }
            UseTree::Glob(_) => self.paths.push(path),
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_use(Vec::new(), &item.tree, !matches!(item.vis, Visibility::Inherited));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.paths.push(path.segments.iter().map(|it| it.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    /// `pub(super)` imports nothing.
    fn visit_visibility(&mut self, _: &Visibility) {}

    fn visit_item_mod(&mut self, item: &ItemMod) {
        let is_for_tests = item.attrs.iter().any(|it| it.path().is_ident("cfg"));
        self.children
            .extend((!is_for_tests && item.content.is_none()).then(|| item.ident.to_string()));
    }
}

fn read(name: Segments, modules: &mut BTreeMap<Segments, Module>) {
    let base = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(name.join("/"));
    let files = [base.join("main.rs"), base.join("mod.rs"), base.with_extension("rs")];
    let text = files.iter().find_map(|file| fs::read_to_string(file).ok()).unwrap();
    let mut module = Module::default();
    module.visit_file(&syn::parse_file(&text).unwrap());
    module
        .children
        .iter()
        .for_each(|it| read([&name[..], std::slice::from_ref(it)].concat(), modules));
    modules.insert(name, module);
}

/// The module that defines what `path` names in the module `at`.
fn resolve(modules: &BTreeMap<Segments, Module>, mut at: Segments, path: &[String]) -> Segments {
    for (index, segment) in path.iter().enumerate() {
        match (segment.as_str(), modules[&at].aliases.get(segment)) {
            ("crate", _) => at.clear(),
            ("super", _) => drop(at.pop()),
            ("self", _) => {}
            _ if modules[&at].children.contains(segment) => at.push(segment.clone()),
            (_, Some(alias)) if alias[0] != *segment => {
                return resolve(modules, at, &[alias, &path[index + 1..]].concat());
            }
            _ => break,
        }
    }
    at
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut modules = BTreeMap::new();
    read(Vec::new(), &mut modules);
    let imports = BTreeMap::from_iter(modules.iter().map(|(name, module)| {
        let all = module.paths.iter().map(|path| resolve(&modules, name.clone(), path));
        (name.join("/"), BTreeSet::from_iter(all.filter(|it| it != name).map(|it| it.join("/"))))
    }));
    assert!(imports["change/diff"].contains("store/generation"), "{imports:?}");

    let circles = BTreeSet::from_iter(imports.keys().filter_map(|name| circle(&imports, name)));
    assert!(circles.is_empty(), "these files import each other: {circles:#?}");
}

/// The shortest way from a file back to itself, if no file on it sorts earlier.
fn circle(imports: &BTreeMap<String, BTreeSet<String>>, start: &str) -> Option<String> {
    let (mut ways, mut seen) = (VecDeque::from([vec![start]]), BTreeSet::new());
    while let Some(way) = ways.pop_front() {
        for next in imports[*way.last()?].iter().map(String::as_str) {
            if next == start {
                return Some(way.join(" -> "));
            } else if next > start && seen.insert(next) {
                ways.push_back([&way[..], &[next]].concat());
            }
        }
    }
    None
}
