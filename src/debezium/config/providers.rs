//! Rewrites references to Kafka Connect's config providers in the syntax of a connector file.
//!
//! | Kafka Connect | Connector file |
//! |---|---|
//! | `${env:NAME}` | `${env:NAME}` |
//! | `${file:PATH:KEY}` | `${properties:PATH:KEY}` |
//! | `${directory:FOLDER:FILE}` | `${file:FOLDER/FILE}` |
//! | `${secrets:NAMESPACE/NAME:KEY}`, `${configmaps:...}` | `${file:SECRETS_FOLDER/NAMESPACE/NAME/KEY}` |
//!
//! Each Connect worker chooses its own aliases for the providers, so an alias is recognised by how it starts.

use std::path::Path;

use crate::config::references::escape_references;

/// What [`to_file_syntax`] writes for a `$` directly before a reference. Without the NUL, a connector file would
/// read the two as the escape `$${`. The caller removes the NUL after it has resolved the references.
pub const DOLLAR_BEFORE_REFERENCE: &str = "$\0";

/// The first `${provider:path}` in a text, and the text around it.
struct Reference<'a> {
    before: &'a str,
    provider: &'a str,
    path: &'a str,
    after: &'a str,
}

/// Rewrites each reference in `text`, and escapes the rest. Returns `None` if a provider is not supported.
pub fn to_file_syntax(text: &str, secrets_folder: &Path) -> Option<String> {
    let mut rewritten = String::new();
    let mut rest = text;
    while let Some(Reference { before, provider, path, after }) = find_reference(rest) {
        let provider = provider.to_ascii_lowercase();
        let reference = match path.split_once(':') {
            _ if provider.starts_with("env") => format!("env:{}", path.trim_start_matches(':')),
            Some(_) if provider.starts_with("file") => format!("properties:{path}"),
            None if provider == "file" => format!("file:{path}"),
            Some((folder, file)) if provider.starts_with("dir") => format!("file:{folder}/{file}"),
            Some((name, key)) if is_for_kubernetes(&provider) => {
                format!("file:{}/{name}/{key}", secrets_folder.display())
            }
            _ => return None,
        };
        match before.strip_suffix('$') {
            Some(start) => rewritten += &(escape_references(start) + DOLLAR_BEFORE_REFERENCE),
            None => rewritten += &escape_references(before),
        }
        rewritten += &format!("${{{reference}}}");
        rest = after;
    }
    Some(rewritten + &escape_references(rest))
}

/// These aliases must match exactly, because AWS's provider is often called `secretsmanager`.
fn is_for_kubernetes(provider: &str) -> bool {
    ["secrets", "secret", "configmaps", "configmap"].iter().any(|alias| alias.eq_ignore_ascii_case(provider))
}

/// Returns whether `text` refers to one of Strimzi's providers.
pub fn has_kubernetes_reference(text: &str) -> bool {
    let mut references =
        std::iter::successors(find_reference(text), |previous| find_reference(previous.after));
    references.any(|reference| is_for_kubernetes(reference.provider))
}

pub fn has_reference(text: &str) -> bool {
    find_reference(text).is_some()
}

/// Returns whether `text` is one reference and nothing else.
pub fn is_single_reference(text: &str) -> bool {
    matches!(find_reference(text.trim()), Some(Reference { before: "", after: "", .. }))
}

/// Finds the first reference. Text without a colon, such as `${routedByValue}`, is not one.
fn find_reference(text: &str) -> Option<Reference<'_>> {
    let mut search_from = 0;
    loop {
        let start = search_from + text[search_from..].find("${")?;
        let (inside, after) = text[start + "${".len()..].split_once('}')?;
        if let Some((provider, path)) = inside.split_once(':') {
            return Some(Reference { before: &text[..start], provider, path, after });
        }
        search_from = text.len() - after.len();
    }
}
