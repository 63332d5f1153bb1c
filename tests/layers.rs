//! The modules import each other in the order of `docs/architecture.md`.

use std::collections::BTreeSet;
use std::path::Path;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const STRANGERS: [(&str, &str); 2] = [("postgres", "kafka"), ("kafka", "postgres")];
const PURE: [&str; 4] = ["delivery", "capture", "contract", "event"];
const IO: [&str; 6] = ["tokio", "rdkafka", "ureq", "std::fs", "std::net", "std::process"];

/// Each file's path and its text, without its tests.
fn sources(folder: &Path) -> Vec<(String, String)> {
    let read = |path: &Path| match path.is_dir() {
        true => sources(path),
        false if path.extension().unwrap() != "rs" || path.ends_with("tests.rs") => Vec::new(),
        false => {
            let text = std::fs::read_to_string(path).unwrap();
            vec![(
                path.display().to_string(),
                text.split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned(),
            )]
        }
    };
    std::fs::read_dir(folder).unwrap().flat_map(|entry| read(&entry.unwrap().path())).collect()
}

#[test]
fn imports_point_down_the_list_and_the_core_does_no_io() {
    let page = std::fs::read_to_string(format!("{ROOT}/docs/architecture.md")).unwrap();
    let rows =
        page.lines().skip_while(|line| !line.starts_with("| Module")).take_while(|line| !line.is_empty());
    let order =
        Vec::from_iter(rows.flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2)));
    let entries = std::fs::read_dir(format!("{ROOT}/src")).unwrap().map(|entry| entry.unwrap());
    let folders =
        entries.filter(|entry| entry.path().is_dir()).map(|entry| entry.file_name().into_string().unwrap());
    assert_eq!(BTreeSet::from_iter(folders), order.iter().map(|name| name.to_string()).collect());
    let used = fancy_regex::Regex::new(r"\bcrate::(\w+|\{[^;]*)").unwrap();
    for (place, module) in order.iter().enumerate() {
        for (path, text) in sources(Path::new(&format!("{ROOT}/src/{module}"))) {
            for found in used.captures_iter(&text) {
                for name in
                    found.unwrap().get(1).unwrap().as_str().split(|c: char| !c.is_alphanumeric() && c != '_')
                {
                    assert!(
                        !order[..place].contains(&name) && !STRANGERS.contains(&(module, name)),
                        "{path} imports {name}"
                    );
                }
            }
            let io = IO.iter().find(|name| PURE.contains(module) && text.contains(&format!("{name}::")));
            assert_eq!(io, None, "{path}");
        }
    }
}
