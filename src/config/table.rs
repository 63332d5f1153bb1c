//! The keys of a `[[table]]` section.

use outfall_core::capture::typed::Types;
use outfall_core::capture::{
    Deletes, EnvelopeField, FlatRows, Format, KeyRule, Pattern, TableConfig, Template, header,
};
use outfall_core::event::{Identifier, Operation};

use super::section::{Field, Section};
use super::{layout, outbox};

const PLACEHOLDER: &str = "__debezium_unavailable_value";
const JSON: Format = Format::Json { has_schema: false, passes_bytes: false };

/// `name` is the connector's, fit for a topic.
pub fn table(mut section: Section<'_>, name: &str, types: Types) -> Option<TableConfig> {
    let prefix = section.get("prefix").and_then(|field| field.text()).unwrap_or(name.into());
    let target = outbox::target(&mut section, &prefix, "table = \"public.orders\"");
    let topic = match (section.get("topic"), section.get("prefix")) {
        (Some(field), _) => topic(&field),
        (None, field) => Template::parse(&format!("{prefix}.{{schema}}.{{table}}"))
            .ok()
            .filter(|it| it.columns().len() == 2)
            .or_else(|| {
                field?.refuse(
                    "cannot start a topic's name",
                    "Use letters, digits, '.', '_' and '-', or set `topic`.",
                )
            }),
    };
    let flat = flat(&mut section);
    let value_format =
        section.get("payload_format").and_then(|field| match field.choice(&Format::NAMES)? {
            Format::Raw => field.refuse("is \"raw\", and a row has many columns", "Set it to \"json\"."),
            format => Some(format),
        });
    // The other keys are read even so, for all problems to be listed at once.
    let is_whole = target.is_some() && topic.is_some();
    let table = TableConfig {
        target: target.unwrap_or_default(),
        topic: topic.unwrap_or_default(),
        rewrite: section.get("topic_rewrite").and_then(|field| outbox::rewrite(field.section()?)),
        keys: section.get("key").map(|field| keys(&field)).unwrap_or_default(),
        columns: section.get("columns").and_then(|field| columns(&field)),
        except_columns: section.get("except_columns").and_then(|field| columns(&field)).unwrap_or_default(),
        keeps_excluded_key: section.choose("excluded_key", &[("refuse", false), ("keep", true)]),
        refuses_partitioned: section.choose("partitioned", &[("as-one", false), ("refuse", true)]),
        operations: section
            .get("operations")
            .and_then(|field| operations(&field))
            .unwrap_or(Operation::NAMES.map(|(_, it)| it).into()),
        has_tombstones: section.flag("tombstones").unwrap_or(flat.is_none()),
        flat,
        metadata: outbox::optional_column(&mut section, "metadata"),
        metadata_format: outbox::metadata_format(&mut section),
        metadata_headers: section.get("metadata_headers").and_then(|field| field.list()),
        old_rows: outbox::old_rows(&mut section),
        key_format: section.get("key_format").and_then(|field| field.choice(&Format::NAMES)).unwrap_or(JSON),
        value_format: value_format.unwrap_or(JSON),
        header_format: section.choose("header_format", &Format::NAMES),
        placeholder: section
            .get("unavailable")
            .and_then(|field| placeholder(&field))
            .unwrap_or(PLACEHOLDER.into()),
        fixed_headers: layout::fixed_headers(&mut section),
        added_headers: facts(&mut section, "add_headers", &header::ALL),
        default_timestamp: section
            .choose("default_timestamp", &outfall_core::capture::DefaultTimestamp::NAMES),
        has_position: section.flag("position") != Some(false),
        prefix,
        types,
    };
    section.finish();
    is_whole.then_some(table)
}

fn topic(field: &Field<'_>) -> Option<Template> {
    let template = outbox::template(field)?;
    if template
        .columns()
        .iter()
        .all(|name| ["schema", "table"].iter().any(|known| name.text.eq_ignore_ascii_case(known)))
    {
        return Some(template);
    }
    field.refuse(
        "has a placeholder other than {schema} and {table}",
        "A delete lacks most columns, so a table has one topic.",
    )
}

fn flat(section: &mut Section<'_>) -> Option<FlatRows> {
    if !section.choose("format", &[("envelope", false), ("flat", true)]) {
        for field in ["deletes", "add_fields"].into_iter().filter_map(|key| section.get(key)) {
            field.report("has no effect on an envelope", "Remove it, or set `format = \"flat\"`.");
        }
        return None;
    }
    let deletes = [
        ("tombstone", Deletes::Tombstone),
        ("null", Deletes::Null),
        ("mark", Deletes::Marked),
        ("drop", Deletes::Dropped),
    ];
    Some(FlatRows {
        deletes: section.choose("deletes", &deletes),
        added_fields: facts(section, "add_fields", &["__deleted"]),
    })
}

fn facts(section: &mut Section<'_>, key: &'static str, taken: &[&str]) -> Vec<(String, EnvelopeField)> {
    let fact = |(name, field): (String, Field<'_>)| match (name.trim(), EnvelopeField::parse(&field.text()?))
    {
        (name, _) if name.is_empty() || name.contains('\0') || taken.contains(&name) => {
            field.refuse("is not a name that is free", "Choose another.")
        }
        (name, Some(fact)) => Some((name.to_owned(), fact)),
        (_, None) => field
            .refuse("is no field of the envelope", "Write it like \"op\", \"ts_ms\" or \"source.table\"."),
    };
    section.get(key).iter().flat_map(Field::leaves).filter_map(fact).collect()
}

/// Columns, or rules that each give the columns for some tables.
fn keys(field: &Field<'_>) -> Vec<KeyRule> {
    let columns = |field: &Field<'_>| Some(field.list()?.iter().map(|name| Identifier::new(name)).collect());
    if !field.items().any(|item| item.is_section()) {
        let columns = if field.is_off() { Some(Vec::new()) } else { columns(field) };
        return Vec::from_iter(columns.map(|columns| KeyRule { tables: None, columns }));
    }
    let rule = |item: Field<'_>| {
        const EXAMPLE: &str = "key = [{ tables = 'public[.]orders', columns = ['number'] }]";
        let mut section = item.section()?;
        let (tables, names) = (section.require("tables", EXAMPLE), section.require("columns", EXAMPLE));
        section.finish();
        Some(KeyRule { tables: Some(tables?.patterns(true)?.pop()?), columns: columns(&names?)? })
    };
    field.items().filter_map(rule).collect()
}

/// Other lists may be one text with commas. Here that would be a pattern that matches nothing, and hides nothing.
fn columns(field: &Field<'_>) -> Option<Vec<Pattern>> {
    if field
        .items()
        .filter_map(|item| item.text())
        .any(|text| text.contains(',') && !text.contains(['{', '[']))
    {
        return field.refuse("has several names in one text", "Write it like [\"a\", \"b\"].");
    }
    field.patterns(true)
}

fn operations(field: &Field<'_>) -> Option<Vec<Operation>> {
    let find = |name: &String| {
        Operation::NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, it)| *it)
    };
    let operations = field.list()?.iter().map(find).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty());
    operations.or_else(|| {
        field.refuse("is not a list of operations", "Use some of: insert, update, delete, truncate.")
    })
}

fn placeholder(field: &Field<'_>) -> Option<Vec<u8>> {
    let text = field.text()?;
    text.strip_prefix("hex:")
        .map_or(Some(text.clone().into()), |digits| hex::decode(digits).ok())
        .or_else(|| field.refuse("starts with hex:, and is not hex", "Give two digits for each byte."))
}
