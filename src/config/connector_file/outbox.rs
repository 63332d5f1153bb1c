//! Reads an `[[outbox]]` section.

use std::time::Duration;

use outfall_core::capture::typed::Types;
use outfall_core::capture::{
    ColumnPath, OldRows, OptionalColumn, OutboxConfig, Routing, SourceTarget, header,
};
use outfall_core::event::Identifier;

use super::record_format::read_layout;
use super::source_keys::{
    read_backfill, read_filter, read_metadata_format, read_optional_column, read_target, read_topic_template,
};
use super::transforms::{StepRules, read_chain};
use crate::config::duration::parse_duration;
use crate::config::section::{Field, Section};

pub fn read_outbox(mut section: Section<'_>, routing: &Routing, types: Types) -> Option<OutboxConfig> {
    let prefix = section.text("prefix").unwrap_or_default();
    let target = read_target(&mut section, &prefix, "table = \"public.outbox\"");
    let mut outbox = read_record_keys(&mut section, prefix, routing, types);
    outbox.filter = section.get("where").and_then(|field| read_filter(&field));
    outbox.reject_if_set = read_optional_column(&mut section, "reject_if_set", None);
    outbox.backfill_order = section.column("backfill_order");
    outbox.old_rows = read_backfill(&mut section);
    outbox.stops_at_update = section.choose("on_update", &[("ignore", false), ("stop", true)]);
    outbox.cleanup_after = section.subsection("cleanup").and_then(read_cleanup);
    outbox.backfill_where = section.text("backfill_where");
    if outbox.cleanup_after.is_some()
        && (outbox.backfill_where.is_some() || outbox.old_rows == OldRows::PublishOnly)
    {
        let cause = "has `cleanup`, which would delete the rows that `backfill_where` or `backfill = \"only\"` leaves unpublished";
        section.report(cause, "Remove `cleanup`.");
    }
    section.finish();
    outbox.target = target?;
    Some(outbox)
}

/// Returns how long a row is kept after it was published.
fn read_cleanup(mut section: Section<'_>) -> Option<Duration> {
    let keep = section.require("keep", "cleanup = { keep = \"7d\" }");
    section.finish();
    let keep = keep?;
    parse_duration(&keep.scalar()?).or_else(|| {
        keep.refuse("is not a length of time", "Write it like \"7d\", \"12h\", \"30m\" or \"0s\".")
    })
}

/// Reads the keys that say how a row becomes a record. The caller fills in the target.
///
/// `schema_prefix` starts the names of the schemas in records that have one.
pub(super) fn read_record_keys(
    section: &mut Section<'_>,
    schema_prefix: String,
    routing: &Routing,
    types: Types,
) -> OutboxConfig {
    let mut outbox = OutboxConfig::with_defaults(SourceTarget::default());
    outbox.topic = section.get("topic").and_then(|field| read_topic_template(&field)).unwrap_or(outbox.topic);
    if let Some(field) = section.get("key") {
        outbox.key = if field.is_false() { None } else { read_path(&field) };
    }
    outbox.payload = section.get("payload").and_then(|field| read_path(&field)).unwrap_or(outbox.payload);
    outbox.id = section.column("id").unwrap_or(outbox.id);
    outbox.event_type = read_optional_column(section, "type", outbox.event_type);
    outbox.sequence = read_optional_column(section, "sequence", outbox.sequence);
    outbox.metadata = read_optional_column(section, "metadata", outbox.metadata);
    outbox.metadata_format = read_metadata_format(section);
    outbox.metadata_headers = section.list("metadata_headers");
    let columns_must_exist = section.choose("missing_columns", &[("stop", true), ("ignore", false)]);
    outbox.layout = read_layout(section, schema_prefix, types, columns_must_exist);
    if let Some(field) = section.get("headers") {
        outbox.headers = read_headers(&field, &outbox, routing, columns_must_exist);
    }
    let has_position = !outbox.layout.omits_position;
    outbox.transforms =
        read_chain(section, &StepRules { routing, has_id: true, has_position, is_flat: false });
    outbox.keeps_bad_rows = section.choose("on_error", &[("stop", false), ("dead-letter", true)]);
    outbox
}

fn read_path(field: &Field<'_>) -> Option<ColumnPath> {
    Some(ColumnPath::new(&Identifier::new(&field.text()?)))
}

/// Reads `headers`, and returns each header's name and column.
///
/// The value is a table such as `{ tenant = "tenant_id" }`, or a list of such tables. Only a list can repeat
/// a name, which Debezium's placements also can.
fn read_headers(
    field: &Field<'_>,
    outbox: &OutboxConfig,
    routing: &Routing,
    columns_must_exist: bool,
) -> Vec<(String, OptionalColumn)> {
    let reserved_names = reserved_header_names(field, outbox, routing);
    let mut headers = Vec::new();
    for table in field.items() {
        let mut taken_names = reserved_names.clone();
        for (name, field) in table.leaves() {
            let name = name.trim().to_owned();
            let is_taken = taken_names.iter().any(|taken| taken.eq_ignore_ascii_case(&name));
            if name.is_empty() || name.contains('\0') || is_taken {
                field.report(
                    "is not an available header name",
                    "Choose another. To set the column of the header `id`, `type` or `sequence`, use the key of that name.",
                );
            } else if let Some(column) = field.text() {
                let column = OptionalColumn { name: Identifier::new(&column), required: columns_must_exist };
                headers.push((name.clone(), column));
            }
            taken_names.push(name);
        }
    }
    headers
}

/// Returns the headers that Outfall writes itself for this outbox, and that `headers` may not repeat.
fn reserved_header_names(headers: &Field<'_>, outbox: &OutboxConfig, routing: &Routing) -> Vec<String> {
    // The list form may repeat `id` and the routing headers too.
    let is_single_table = headers.is_section();
    let reserves_routing_headers = outbox.metadata.is_some() && is_single_table;
    let candidates = [
        (header::ID, is_single_table),
        (header::TYPE, outbox.event_type.is_some()),
        (header::SEQUENCE, outbox.sequence.is_some()),
        (header::POSITION, !outbox.layout.omits_position),
        (header::BAGGAGE, reserves_routing_headers),
        (routing.header.as_str(), reserves_routing_headers),
        (header::REPLAY_ID, true),
    ];
    candidates.into_iter().filter(|(_, is_reserved)| *is_reserved).map(|(name, _)| name.to_owned()).collect()
}
