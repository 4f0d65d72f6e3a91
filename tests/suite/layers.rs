//! Imports inside the core run down only.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// From the lowest.
const LAYERS: [&str; 17] = [
    "error",
    "holes",
    "contract",
    "sync",
    "sanitizers",
    "state",
    "map",
    "order",
    "backing",
    "heaps",
    "deferred",
    "caches",
    "pressure",
    "pool",
    "abilities",
    "manager",
    "sharing",
];

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// The name and the code, without comments and tests, of each file and folder in `folder`.
fn modules(folder: &Path) -> BTreeMap<String, String> {
    let read = |path: &Path| match path.is_dir() {
        true => modules(path).into_values().collect::<String>().replace("super::", ""),
        false => {
            let text = fs::read_to_string(path).unwrap();
            let code = text.lines().take_while(|line| !line.starts_with("mod tests"));
            code.filter(|line| !line.trim_start().starts_with("//")).collect()
        }
    };
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let named =
        paths.map(|path| (path.file_stem().unwrap().to_string_lossy().into_owned(), read(&path)));
    named.filter(|(name, _)| name != "tests").collect()
}

/// The first name of each path that follows `prefix`, or of each in the list that does.
fn imports(code: &str, prefix: &str) -> BTreeSet<String> {
    let first_name =
        |path: &str| path.trim().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    let names = |rest: &str| match rest.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').map(first_name).collect(),
        None => vec![first_name(rest)],
    };
    code.split(prefix)
        .skip(1)
        .flat_map(names)
        .filter(|name: &String| !["", "super"].contains(&&**name))
        .collect()
}

#[test]
fn a_layer_imports_only_those_below_it() {
    let mut code = modules(&source());
    for (index, layer) in LAYERS.iter().enumerate() {
        for import in imports(&code.remove(*layer).unwrap(), "crate::") {
            assert!(LAYERS[..=index].contains(&&*import), "`{layer}` imports `{import}`");
        }
    }
    assert_eq!(code.into_keys().collect::<Vec<_>>(), ["lib", "testing", "usm"]);
}

#[test]
fn the_files_of_a_layer_have_an_order() {
    for layer in &LAYERS[1..] {
        let mut files = modules(&source().join(layer));
        files.remove("mod");
        let own = format!("crate::{layer}::");
        let mut left: BTreeMap<_, _> = files
            .iter()
            .map(|(name, code)| (name, &imports(code, "super::") | &imports(code, &own)))
            .collect();
        while let Some(lowest) = left
            .iter()
            .find(|(name, uses)| uses.iter().all(|used| used == **name))
            .map(|(name, _)| *name)
        {
            left.remove(lowest);
            left.values_mut().for_each(|uses| _ = uses.remove(lowest));
        }
        assert!(left.is_empty(), "in `{layer}`, these import each other or their parent: {left:?}");
    }
}
