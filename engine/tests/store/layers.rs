//! Imports point one way, as `docs/design.md` says.

use std::path::{Path, PathBuf};

/// The parts of the crate, and those of the store. Each may name only those before it.
const CRATE: &str = "error span sync codec device io record policy catalog tier store weights fuzz";
const STORE: &str = "settings transfer engine call lookup load save upload upkeep open namespace \
                     watch maintain advice";
/// What the parts under the store may take from the crate's root.
const VOCABULARY: [&str; 3] = ["Error", "Result", "Span"];

fn sources(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

/// The names that follow `prefix` in a file's code, alone or in braces.
fn names_after(prefix: &str, file: &Path) -> Vec<String> {
    let text = std::fs::read_to_string(file).unwrap();
    let code: String = text.lines().filter(|line| !line.trim().starts_with("//")).collect();
    let paths = code.split(prefix).skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list[..list.find('}').unwrap()].split(',').collect(),
        None => vec![rest],
    });
    let is_in_name = |letter: &char| letter.is_alphanumeric() || *letter == '_';
    paths.map(|path| path.trim().chars().take_while(is_in_name).collect()).collect()
}

/// Each file under `folder`, with the name of its part and the parts that come after that.
fn layered<'a>(folder: &str, order: &'a str) -> Vec<(PathBuf, &'a str, Vec<&'a str>)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
    let order: Vec<_> = order.split(' ').collect();
    let place = |file: PathBuf| {
        let part = file.strip_prefix(&folder).unwrap().iter().next().unwrap().to_str().unwrap();
        if ["lib.rs", "mod.rs"].contains(&part) {
            return None;
        }
        let at = order.iter().position(|name| *name == part.trim_end_matches(".rs"));
        let at = at.unwrap_or_else(|| panic!("give {part} its place in the order"));
        Some((file, order[at], order[at + 1..].to_vec()))
    };
    sources(&folder).into_iter().filter_map(place).collect()
}

#[test]
fn no_part_of_the_crate_names_one_above_it() {
    for (file, _, above) in layered("src", CRATE) {
        for name in names_after("crate::", &file).iter().map(String::as_str) {
            let is_known = CRATE.split(' ').chain(VOCABULARY).any(|known| known == name);
            let is_allowed = !above.contains(&name) && (is_known || !above.contains(&"store"));
            assert!(is_allowed, "{} names {name}", file.display());
        }
    }
}

#[test]
fn no_part_of_the_store_names_one_above_it() {
    for (file, part, above) in layered("src/store", STORE) {
        let is_root = file.ends_with(format!("store/{part}.rs")) || file.ends_with("mod.rs");
        for name in names_after(if is_root { "super::" } else { "crate::store::" }, &file) {
            assert!(!above.contains(&name.as_str()), "{} names {name}", file.display());
        }
    }
}
