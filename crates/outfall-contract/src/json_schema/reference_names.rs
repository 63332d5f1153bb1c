//! Names the references of a JSON Schema's files, so that a registry and its clients can find every file.
//!
//! Confluent's registry puts the references of a schema and of all its files into one table, by name. It then
//! resolves each `$ref` to an address that starts at the root file, and looks that address up in the table.
//!
//! For example, `order.json` refers to `common/address.json`, which refers to `country.json`. The last file has
//! the address `common/country.json`, so `order.json` lists it under that name. But `address.json` is the root
//! when it is registered itself, so it still lists `country.json`. Each file therefore gets the list that it needs
//! as a root, and that list does not depend on which schema imports the file.

use std::collections::{BTreeMap, BTreeSet};

use outfall_core::text::quoted;
use serde_json::Value;

use crate::documents::{Document, References};

/// A file can have several addresses, so the limit on files does not limit their number.
const MAX_ADDRESSES: usize = 1000;

/// Returns the references of each document. The error completes the sentence "the schema cannot be registered: ...".
pub fn name_references(documents: &[Document]) -> Result<Vec<References>, String> {
    let ids: Vec<_> = documents.iter().map(declared_id).collect();
    let mut lists = Vec::new();
    // The table that a registry builds for each document.
    let mut tables: Vec<BTreeSet<(String, usize)>> = Vec::new();
    for (root, document) in documents.iter().enumerate() {
        // The registry resolves the names against the root's id too, so only a URL as the id changes an address.
        let base = if ids[root].contains("://") { &ids[root] } else { "" };
        let mut list = document.references.clone();
        let mut table: BTreeSet<_> = list.iter().cloned().collect();
        for (_, imported) in &document.references {
            table.extend(tables[*imported].iter().cloned());
        }
        for address in addresses_from(document, base, documents, &ids)? {
            if table.insert(address.clone()) {
                list.push(address);
            }
        }
        check_names_are_unique(&table, base, documents)?;
        lists.push(list);
        tables.push(table);
    }
    Ok(lists)
}

/// The document's `$id`, which draft 4 calls `id`. It is empty if the document has none.
fn declared_id(document: &Document) -> String {
    let schema: Value = serde_json::from_str(&document.text).unwrap_or_default();
    let is_draft_4 = schema["$schema"].as_str().is_some_and(|draft| draft.contains("draft-04"));
    let id = schema[if is_draft_4 { "id" } else { "$id" }].as_str().unwrap_or_default();
    id.trim_end_matches('#').to_owned()
}

/// Follows the references from `root`, and returns each address at which they reach a document.
fn addresses_from(
    root: &Document,
    base: &str,
    documents: &[Document],
    ids: &[String],
) -> Result<BTreeSet<(String, usize)>, String> {
    let mut addresses = BTreeSet::new();
    let mut pending = vec![(root, base.to_owned())];
    while let Some((document, base)) = pending.pop() {
        for (spelling, imported) in &document.references {
            let address = if base.is_empty() { spelling.clone() } else { resolve_address(&base, spelling) };
            let id = &ids[*imported];
            let own_base = if id.is_empty() { address.clone() } else { resolve_address(&address, id) };
            if addresses.insert((address, *imported)) {
                pending.push((&documents[*imported], own_base));
            }
        }
        if addresses.len() > MAX_ADDRESSES {
            return Err(format!("its $refs lead to more than {MAX_ADDRESSES} different addresses"));
        }
    }
    Ok(addresses)
}

/// If one name stands for two files, a registry takes one of them for both, and reports no error.
fn check_names_are_unique(
    table: &BTreeSet<(String, usize)>,
    base: &str,
    documents: &[Document],
) -> Result<(), String> {
    let mut files = BTreeMap::new();
    for (name, file) in table {
        if let Some(other) = files.insert(resolve_address(base, name), *file)
            && other != *file
        {
            return Err(format!(
                "the $ref {} means both {} and {}, and a registry would take one file for the other",
                quoted(name),
                quoted(&documents[other].name),
                quoted(&documents[*file].name)
            ));
        }
    }
    Ok(())
}

/// Resolves a reference as a URL is resolved, except that `base` may be a relative path. For example,
/// `country.json` against `common/address.json` gives `common/country.json`.
pub fn resolve_address(base: &str, reference: &str) -> String {
    if reference.contains(':') {
        return reference.to_owned();
    }
    let mut parts: Vec<_> = base.split('/').collect();
    parts.pop();
    // The scheme, the empty part between the two slashes, and the host are not folders.
    let host_parts = if base.contains("://") { 3 } else { 0 };
    parts.retain(|part| *part != ".");
    for part in reference.split('/') {
        match part {
            "." => {}
            ".." if parts.len() > host_parts && parts.last() != Some(&"..") => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}
