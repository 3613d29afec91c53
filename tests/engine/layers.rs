//! The modules of the library import only downwards, so there is no circle among them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// Lowest first.
const LAYERS: &str = "error parallel quant graph ir wgsl plan program kernels compile runtime array ops transform random \
    fft tune checkpoint distributed nn lm speech";

pub fn sources(path: &Path) -> Vec<(PathBuf, String)> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![(path.into(), std::fs::read_to_string(path).unwrap())],
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The names that `source` takes from the root of the crate, outside comments.
fn imported(source: &str) -> BTreeSet<String> {
    let code = String::from_iter(source.split_inclusive('\n').filter(|line| !line.trim().starts_with("//")));
    let names = code.split("crate::").skip(1).flat_map(|path| match path.strip_prefix('{') {
        Some(list) => list.split_once('}').unwrap().0.split(',').filter_map(|item| words(item).next()).collect(),
        None => Vec::from_iter(words(path).next()),
    });
    names.map(String::from).collect()
}

#[test]
fn each_module_imports_only_those_below_it() {
    let (root, layers) = (std::fs::read_to_string("src/lib.rs").unwrap(), Vec::from_iter(words(LAYERS)));
    let exports = Vec::from_iter(
        root.split("pub use ").skip(1).map(|list| Vec::from_iter(words(list.split_once(';').unwrap().0))),
    );
    let layer_of = |name: &str| {
        let position = |module| layers.iter().position(|layer| *layer == module);
        position(name).or_else(|| position(exports.iter().find(|list| list[1..].contains(&name))?[0]))
    };
    for (path, source) in sources("src".as_ref()) {
        let module = words(path.to_str().unwrap()).nth(1).unwrap();
        if !["lib", "bin", "snapshots"].contains(&module) {
            let own =
                layers.iter().position(|layer| *layer == module).unwrap_or_else(|| panic!("`{module}` is in no layer"));
            let upward = Vec::from_iter(imported(&source).into_iter().filter(|name| layer_of(name) > Some(own)));
            assert!(upward.is_empty(), "{} imports {upward:?}", path.display());
        }
    }
}
