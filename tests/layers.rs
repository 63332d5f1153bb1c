//! The rules of `docs/architecture.md` that the compiler does not enforce.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use fancy_regex::Regex;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const PURE_CRATES: [&str; 2] = ["crates/outfall-core/src", "crates/outfall-contract/src"];
/// The folders at the bottom of `src/`, each with the other folders that it may import.
const BASE_FOLDERS: [(&str, &[&str]); 4] =
    [("support", &[]), ("postgres", &["support"]), ("kafka", &["support"]), ("registry", &["support"])];

/// A module's path within its crate, such as `["kafka", "producer"]`.
type ModulePath = Vec<String>;

struct Module {
    /// Its source without comments, strings and unit tests.
    code: String,
    /// The path of each name that it imports or re-exports.
    uses: BTreeMap<String, Vec<String>>,
    /// Every path that it uses. A `pub use` is not a use.
    paths: Vec<Vec<String>>,
}

struct Crate(BTreeMap<ModulePath, Module>);

fn matches(pattern: &str, text: &str) -> Vec<String> {
    let regex = Regex::new(pattern).unwrap();
    regex.captures_iter(text).map(|found| found.unwrap()[1].to_owned()).collect()
}

fn segments(path: &str) -> Vec<String> {
    path.split("::").map(|segment| segment.trim().to_owned()).filter(|segment| segment != "self").collect()
}

/// Turns `a::{b, c::{self, d}}` into `a::b`, `a::c` and `a::c::d`.
fn flatten(tree: &str) -> Vec<String> {
    let mut prefixes = vec![String::new()];
    let mut paths = Vec::new();
    for piece in tree.split_inclusive(['{', '}', ',']) {
        let path = prefixes.concat() + piece.trim_end_matches(['{', '}', ',']).trim();
        if piece.ends_with('{') {
            prefixes.push(piece.trim_end_matches('{').trim().to_owned());
        } else if path != prefixes.concat() {
            paths.push(path);
        }
        if piece.ends_with('}') {
            prefixes.pop();
        }
    }
    paths
}

impl Module {
    fn parse(text: &str) -> Module {
        let text = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let not_code = Regex::new(r##"(?s)//[^\n]*|r#".*?"#|r"[^"]*"|'\\?.'|"(?:\\.|[^"\\])*""##).unwrap();
        let code = not_code.replace_all(text, " ").into_owned();
        let mut uses = BTreeMap::new();
        let mut paths = Vec::new();
        for statement in matches(r"(?m)^((?:pub\S* )?use [^;]+);", &code) {
            let (visibility, tree) = statement.split_once("use ").unwrap();
            for import in flatten(tree) {
                let (path, alias) = import.split_once(" as ").unwrap_or((&import, ""));
                let path = segments(path);
                let name = if alias.is_empty() { path.last().unwrap() } else { alias };
                uses.insert(name.to_owned(), path.clone());
                if visibility.is_empty() {
                    paths.push(path);
                }
            }
        }
        let body = Regex::new(r"(?m)^(pub\S* )?use [^;]+;").unwrap().replace_all(&code, "");
        let inline_paths = matches(r"[^\w:.]([a-z_]\w*(?:::\w+)+)", &body);
        paths.extend(inline_paths.iter().map(|path| segments(path)));
        Module { code, uses, paths }
    }
}

impl Crate {
    fn read(folder: &str) -> Crate {
        let mut modules = Crate(BTreeMap::new());
        modules.read_folder(&Path::new(ROOT).join(folder), &[]);
        modules
    }

    fn read_folder(&mut self, folder: &Path, parent: &[String]) {
        for entry in std::fs::read_dir(folder).unwrap() {
            let path = entry.unwrap().path();
            let name = path.file_stem().unwrap().to_str().unwrap();
            let own_path = [parent, &[name.to_owned()]].concat();
            if name.ends_with("tests") || ["main", "simulation"].contains(&name) {
                continue;
            } else if path.is_dir() {
                self.read_folder(&path, &own_path);
            } else if path.extension().unwrap() == "rs" {
                let module_path = if ["mod", "lib"].contains(&name) { parent.to_vec() } else { own_path };
                self.0.insert(module_path, Module::parse(&std::fs::read_to_string(&path).unwrap()));
            }
        }
    }

    /// The module that defines the item at `path`, as seen from the module `from`. It follows re-exports.
    /// `None` means that the path names a module, or something in another crate.
    fn defining_module(&self, from: &[String], path: &[String]) -> Option<ModulePath> {
        let mut module = from.to_vec();
        for (index, segment) in path.iter().enumerate() {
            let child = [&module[..], std::slice::from_ref(segment)].concat();
            let import = self.0[&module].uses.get(segment).filter(|import| import.len() > 1);
            let rest = &path[index + 1..];
            if segment == "crate" {
                module.clear();
            } else if segment == "super" {
                module.pop();
            } else if self.0.contains_key(&child) && !(rest.is_empty() && import.is_some()) {
                module = child;
            } else if let Some(import) =
                import.filter(|import| import[0] != *segment || self.0.contains_key(&child))
            {
                return self.defining_module(&module, &[import, rest].concat());
            } else {
                return (index > 0).then_some(module);
            }
        }
        None
    }

    /// For each module, the other modules whose items it uses.
    fn imports(&self) -> BTreeMap<ModulePath, BTreeSet<ModulePath>> {
        let imports_of = |(name, module): (&ModulePath, &Module)| {
            let defining = module.paths.iter().filter_map(|path| self.defining_module(name, path));
            (name.clone(), defining.filter(|other| other != name).collect())
        };
        self.0.iter().map(imports_of).collect()
    }
}

/// The modules that lie on an import cycle, or between two cycles.
fn modules_in_cycles(mut imports: BTreeMap<ModulePath, BTreeSet<ModulePath>>) -> Vec<String> {
    loop {
        let remaining = imports.clone();
        imports.retain(|name, imported| {
            imported.iter().any(|other| remaining.contains_key(other))
                && remaining.values().any(|theirs| theirs.contains(name))
        });
        if imports.len() == remaining.len() {
            return imports.keys().map(|name| name.join("/")).collect();
        }
    }
}

#[test]
fn no_files_import_each_other_in_a_cycle() {
    for folder in ["src"].into_iter().chain(PURE_CRATES) {
        assert_eq!(modules_in_cycles(Crate::read(folder).imports()), [""; 0], "in {folder}");
    }
}

#[test]
fn a_cycle_through_a_re_export_is_found() {
    let files = [
        ("", "mod a; mod b;"),
        ("a", "mod inner;\npub use inner::Thing;"),
        ("a::inner", "use crate::b;\npub struct Thing(b::Other);"),
        ("b", "use crate::{a::{self, Thing}};\npub struct Other;"),
    ];
    let path = |name: &str| if name.is_empty() { Vec::new() } else { segments(name) };
    let modules = Crate(files.map(|(name, text)| (path(name), Module::parse(text))).into());
    assert_eq!(modules_in_cycles(modules.imports()), ["a/inner", "b"]);
}

#[test]
fn the_base_folders_import_no_feature_and_not_each_other() {
    let imports = Crate::read("src").imports();
    for (folder, allowed) in BASE_FOLDERS {
        let in_folder =
            Vec::from_iter(imports.iter().filter(|(name, _)| name.first().is_some_and(|it| it == folder)));
        assert!(!in_folder.is_empty(), "src/{folder} is gone");
        for (name, imported) in in_folder {
            for other in imported {
                assert!(other[0] == folder || allowed.contains(&&*other[0]), "{name:?} imports {other:?}");
            }
        }
    }
}

/// Their manifests keep out the crates that do I/O. This test covers the standard library.
#[test]
fn the_two_crates_and_the_decoder_do_no_io() {
    let decoder = Crate::read("src/pipeline/decoder");
    for modules in PURE_CRATES.map(Crate::read).into_iter().chain([decoder]) {
        for (name, module) in &modules.0 {
            let io = matches(r"\b(std::(?:fs|net|process|env)|async|await)\b", &module.code);
            assert_eq!(io, [""; 0], "in {name:?}");
        }
    }
}

#[test]
fn the_architecture_page_names_every_folder_and_only_files_that_exist() {
    let page = std::fs::read_to_string(format!("{ROOT}/docs/architecture.md")).unwrap();
    let named = matches(r"`((?:src|crates)/[^`]*)`", &page);
    for path in &named {
        assert!(Path::new(ROOT).join(path).exists(), "{path} does not exist");
    }
    for entry in std::fs::read_dir(format!("{ROOT}/src")).unwrap() {
        let entry = entry.unwrap();
        let folder = format!("src/{}/", entry.file_name().display());
        assert!(!entry.path().is_dir() || named.contains(&folder), "{folder} is not on the page");
    }
}
