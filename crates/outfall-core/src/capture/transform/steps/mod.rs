//! The transforms. Each file has one, with the options that it has in Kafka Connect.

mod cast;
mod drop_headers;
mod extract_field;
mod filter;
mod flatten;
mod header_from;
mod hoist_field;
mod insert_field;
mod insert_header;
mod logical_router;
mod mask_field;
pub(super) mod regex_router;
mod replace_field;
mod set_schema_metadata;
mod timestamp_converter;
pub(super) mod unwrap;
mod value_to_key;

use super::kind::Kind;
use crate::capture::derived::Part;

const KINDS: [&Kind; 18] = [
    &cast::KIND,
    &drop_headers::KIND,
    &extract_field::KIND,
    &filter::KIND,
    &flatten::KIND,
    &header_from::KIND,
    &hoist_field::KIND,
    &insert_field::KIND,
    &insert_header::KIND,
    &logical_router::KIND,
    &logical_router::RENAMED_KIND,
    &mask_field::KIND,
    &regex_router::KIND,
    &replace_field::KIND,
    &set_schema_metadata::KIND,
    &timestamp_converter::KIND,
    &unwrap::KIND,
    &value_to_key::KIND,
];

impl Kind {
    /// Finds a class such as `MaskField$Value`, with or without its package. Without `$Key`, it works on the value.
    pub fn find(class: &str) -> Option<(&'static Kind, Part)> {
        let (class, variant) =
            class.trim().split_once('$').map_or((class.trim(), None), |(a, b)| (a, Some(b)));
        let (package, name) = class.rsplit_once('.').map_or((None, class), |(a, b)| (Some(a), b));
        let is_named = |kind: &&Kind| {
            kind.name.eq_ignore_ascii_case(name) && package.is_none_or(|it| it == kind.package)
        };
        let kind = KINDS.into_iter().find(is_named)?;
        match variant.map(str::to_ascii_lowercase).as_deref() {
            None => Some((kind, Part::Value)),
            Some("key") if kind.has_parts => Some((kind, Part::Key)),
            Some("value") if kind.has_parts => Some((kind, Part::Value)),
            Some(_) => None,
        }
    }

    pub fn names() -> impl Iterator<Item = &'static str> {
        KINDS.into_iter().map(|kind| kind.name)
    }
}
