//! Tests the names under which the files of a JSON Schema refer to each other in a registry.

use serde_json::json;

use super::schemas::parse;
use crate::{Format, resolve_address};

#[test]
fn an_address_is_resolved_like_a_url() {
    for (base, reference, expected) in [
        ("", "./a.json", "a.json"),
        ("./common/a.json", "b.json", "common/b.json"),
        ("common/a.json", "../b.json", "b.json"),
        ("../a.json", "../b.json", "../../b.json"),
        ("https://example.com/s/a.json", "../t/b.json", "https://example.com/t/b.json"),
        ("common/a.json", "https://example.com/b.json", "https://example.com/b.json"),
        ("urn:example:a", "b.json", "b.json"),
    ] {
        assert_eq!(resolve_address(base, reference), expected);
    }
}

#[test]
fn the_root_also_lists_each_file_that_its_imports_know_by_another_name() {
    // Each case has the root's `$id`, the file that it refers to, that file's `$id`, and the root's references.
    // The second file refers to `b.json`.
    for (root_id, file, file_id, expected) in [
        ("", "a.json", "", "a.json"),
        ("", "./a.json", "", "./a.json"),
        ("", "sub/a.json", "", "sub/a.json sub/b.json"),
        ("root.json", "sub/a.json", "a.json", "sub/a.json sub/b.json"),
        // The second file lists `https://e.com/b.json` itself.
        ("", "sub/a.json", "https://e.com/a.json", "sub/a.json"),
        ("https://e.com/root.json", "a.json", "", "a.json https://e.com/a.json https://e.com/b.json"),
    ] {
        let root = json!({ "$id": root_id, "items": { "$ref": file } }).to_string();
        let text = json!({ "$id": file_id, "items": { "$ref": "b.json" } }).to_string();
        let files = [("a.json", &*text), ("sub/a.json", &text), ("b.json", "{}"), ("sub/b.json", "{}")];
        let mut lists = parse(Format::Json, &root, &files).unwrap().references_for_registry().unwrap();
        let names: Vec<_> = lists.pop().unwrap().into_iter().map(|(name, _)| name).collect();
        assert_eq!(names.join(" "), expected);
    }
}

#[test]
fn files_whose_ids_multiply_their_addresses_are_refused() {
    // Each level has two files, whose ids put the next level into two different folders.
    let mut files = vec![("a12.json".to_owned(), "{}".to_owned()), ("b12.json".to_owned(), "{}".to_owned())];
    for level in 0..12 {
        for letter in ["a", "b"] {
            let next = |letter: &str| json!({ "$ref": format!("{letter}{}.json", level + 1) });
            let properties = json!({ "a": next("a"), "b": next("b") });
            let schema = json!({ "$id": format!("{letter}/id.json"), "properties": properties });
            files.push((format!("{letter}{level}.json"), schema.to_string()));
        }
    }
    let files: Vec<_> = files.iter().map(|(name, text)| (&**name, &**text)).collect();
    let schema = parse(Format::Json, r#"{"$ref": "a0.json"}"#, &files).unwrap();
    assert!(schema.references_for_registry().unwrap_err().contains("more than 1000 different addresses"));
}
