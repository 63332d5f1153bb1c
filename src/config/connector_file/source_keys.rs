//! Reads the keys that `[[outbox]]`, `[[messages]]` and `[[table]]` sections have in common.

use outfall_core::capture::{
    MetadataFormat, OldRows, OptionalColumn, Pattern, RowFilter, Selector, SourceTarget, Template,
};
use outfall_core::event::Identifier;

use crate::config::defaults::{DEFAULT_SCHEMA, default_outbox};
use crate::config::section::{Field, Section};

/// Reads which tables a section is about: one `table`, or all that match the patterns in `tables`.
///
/// `prefix` is the section's own, and `example` is shown if it has neither key.
pub fn read_target(section: &mut Section<'_>, prefix: &str, example: &'static str) -> Option<SourceTarget> {
    if let Some(tables) = section.get("tables") {
        return Some(SourceTarget {
            schema: Identifier::new("*"),
            table: Identifier::new("*"),
            selector: Some(read_selector(section, &tables, prefix)?),
        });
    }
    let field = section.require("table", example)?;
    match Identifier::parse_path(&field.text()?).as_deref() {
        Some([table]) => Some(SourceTarget::named(Identifier::new(DEFAULT_SCHEMA), table.clone())),
        Some([schema, table]) => Some(SourceTarget::named(schema.clone(), table.clone())),
        _ => field.refuse(
            "is not a table's name",
            "Write schema.table, with double quotes around a part that contains a dot.",
        ),
    }
}

fn read_selector(section: &mut Section<'_>, tables: &Field<'_>, prefix: &str) -> Option<Selector> {
    let none_of = match section.get("except") {
        Some(field) => field.patterns(Pattern::case_insensitive),
        None => Some(Vec::new()),
    };
    let prefixed_name = section.get("prefixed_name").and_then(|field| field.patterns(Pattern::new)?.pop());
    if let Some(field) = section.get("table") {
        field.report("is set together with `tables`", "Remove one, or give it a section of its own.");
    }
    Some(Selector {
        any_of: tables.patterns(Pattern::case_insensitive)?,
        none_of: none_of?,
        prefixed: prefixed_name.map(|pattern| (prefix.to_owned(), pattern)),
    })
}

/// Reads a key that names a column, which must then exist. The value `false` means that no column is used.
pub fn read_optional_column(
    section: &mut Section<'_>,
    key: &'static str,
    default: Option<OptionalColumn>,
) -> Option<OptionalColumn> {
    match section.get(key) {
        None => default,
        Some(field) if field.is_false() => None,
        Some(field) => Some(OptionalColumn { name: Identifier::new(&field.text()?), required: true }),
    }
}

pub fn read_backfill(section: &mut Section<'_>) -> OldRows {
    let choices = [
        ("true", OldRows::Publish),
        ("false", OldRows::Leave),
        ("first-start", OldRows::PublishAtFirstStart),
        ("every-start", OldRows::PublishAtEveryStart),
        ("only", OldRows::PublishOnly),
    ];
    section.get("backfill").and_then(|field| field.choice(&choices)).unwrap_or(OldRows::Undecided)
}

pub fn read_filter(field: &Field<'_>) -> Option<RowFilter> {
    let fix = "Write it like \"status <> 'draft' AND region IN ('eu', 'uk')\". A filter can compare a column with a \
               literal, and can use IN, IS NULL, AND, OR, NOT and parentheses.";
    RowFilter::parse(&field.text()?).map_or_else(|why| field.refuse(&why, fix), Some)
}

pub fn read_metadata_format(section: &mut Section<'_>) -> MetadataFormat {
    use MetadataFormat::{Auto, Baggage, Json, Key, Properties};
    section.choose(
        "metadata_format",
        &[("auto", Auto), ("json", Json), ("baggage", Baggage), ("key", Key), ("properties", Properties)],
    )
}

pub fn read_topic_template(field: &Field<'_>) -> Option<Template> {
    match Template::parse(&field.text()?) {
        Ok(template) => Some(template),
        Err(why) => {
            let fix = format!("Write it like {}.", default_outbox().topic);
            field.refuse(&format!("cannot be used: {why}"), &fix)
        }
    }
}

/// Reads a list of columns, such as `except_columns`.
///
/// Other lists may be written as `"a, b"`. Here that would be one pattern that matches no column, and
/// `except_columns` would then hide nothing. So a comma is accepted only where it may be part of a pattern.
pub fn column_patterns(field: &Field<'_>) -> Option<Vec<Pattern>> {
    let is_comma_list = |text: String| text.contains(',') && !text.contains(['{', '[']);
    if field.items().filter_map(|item| item.text()).any(is_comma_list) {
        return field.refuse("has several names in one string", "Write it like [\"a\", \"b\"].");
    }
    field.patterns(Pattern::case_insensitive)
}
