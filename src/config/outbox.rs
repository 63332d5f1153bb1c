//! The keys of an `[[outbox]]` or a `[[messages]]` section.

use outfall_core::capture::typed::Types;
use outfall_core::capture::{
    MetadataFormat, OldRows, OptionalColumn, OutboxConfig, Rewrite, Routing, Selector, SourceTarget,
    Template, Trust, header,
};
use outfall_core::event::Identifier;

use super::connector_file::duration;
use super::layout;
use super::section::{Field, Section};
use crate::pipeline::signal;
use crate::wal_messages::content;

/// That of `outfall.emit_message`.
const DEFAULT_PREFIX: &str = "outbox";

pub fn outbox(mut section: Section<'_>, routing: &Routing, types: Types) -> Option<OutboxConfig> {
    let prefix = section.get("prefix").and_then(|field| field.text()).unwrap_or_default();
    let target = target(&mut section, &prefix, "table = \"public.outbox\"");
    let mut outbox = records(&mut section, target.clone(), prefix, routing, types);
    outbox.backfill_order = section.column("backfill_order");
    outbox.old_rows = old_rows(&mut section);
    outbox.stops_at_update = section.choose("on_update", &[("ignore", false), ("stop", true)]);
    outbox.cleanup_after = section.get("cleanup").and_then(|field| {
        let mut section = field.section()?;
        let keep = section.require("keep", "cleanup = { keep = \"7d\" }");
        section.finish();
        let keep = keep?;
        duration(&keep.scalar()?).or_else(|| {
            keep.refuse("is not a length of time", "Write it like \"7d\", \"12h\", \"30m\" or \"0s\".")
        })
    });
    section.finish();
    target.map(|_| outbox)
}

/// An outbox without a table.
pub fn messages(
    mut section: Section<'_>,
    routing: &Routing,
    types: Types,
    others: &[OutboxConfig],
) -> Option<OutboxConfig> {
    let prefix = section.get("prefix").map_or(Some(DEFAULT_PREFIX.into()), |field| match field.text()? {
        prefix if [signal::PREFIX, signal::CONTEXT_PREFIX].contains(&&*prefix) => {
            field.refuse("is one of Outfall's own", "Choose another.")
        }
        prefix if others.iter().any(|other| other.target.table.text == prefix) => {
            field.refuse("is that of another section", "Remove one.")
        }
        prefix => Some(prefix),
    });
    let target = prefix
        .map(|prefix| SourceTarget::named(Identifier::exact(content::SCHEMA), Identifier::exact(&prefix)));
    let mut outbox = records(&mut section, target.clone(), String::new(), routing, types);
    let choices = [("signed", Trust::Signed), ("every-role", Trust::EveryRole)];
    outbox.trust = section.get("trust").and_then(|field| field.choice(&choices));
    section.finish();
    target.map(|_| outbox)
}

/// The keys that make a record of a row.
fn records(
    section: &mut Section<'_>,
    target: Option<SourceTarget>,
    prefix: String,
    routing: &Routing,
    types: Types,
) -> OutboxConfig {
    let mut outbox = OutboxConfig::with_defaults(target.unwrap_or_default());
    outbox.topic = section.get("topic").and_then(|field| template(&field)).unwrap_or(outbox.topic);
    outbox.rewrite = section.get("topic_rewrite").and_then(|field| rewrite(field.section()?));
    for (key, setting) in [("key", &mut outbox.key), ("payload", &mut outbox.payload), ("id", &mut outbox.id)]
    {
        *setting = section.column(key).unwrap_or_else(|| setting.clone());
    }
    for (key, setting) in [
        ("type", &mut outbox.event_type),
        ("sequence", &mut outbox.sequence),
        ("metadata", &mut outbox.metadata),
    ] {
        *setting = optional_column(section, key);
    }
    outbox.metadata_format = metadata_format(section);
    outbox.metadata_headers = section.get("metadata_headers").and_then(|field| field.list());
    let required = !section.choose("missing_columns", &[("stop", false), ("ignore", true)]);
    outbox.layout = layout::layout(section, prefix, types, required);
    outbox.headers =
        section.get("headers").map(|field| headers(&field, &outbox, routing, required)).unwrap_or_default();
    outbox.keeps_bad_rows = section.choose("on_error", &[("stop", false), ("dead-letter", true)]);
    outbox
}

/// A schema and a table, or else patterns.
pub fn target(section: &mut Section<'_>, prefix: &str, example: &'static str) -> Option<SourceTarget> {
    if let Some(field) = section.get("tables") {
        let none_of = section.get("except").map_or(Some(Vec::new()), |field| field.patterns(true));
        let prefixed = section
            .get("prefixed_name")
            .and_then(|field| Some((prefix.to_owned(), field.patterns(false)?.pop()?)));
        if let Some(field) = section.get("table") {
            field.report("is set beside `tables`", "Remove one, or give it a section of its own.");
        }
        let selector = Selector { any_of: field.patterns(true)?, none_of: none_of?, prefixed };
        return Some(SourceTarget {
            schema: Identifier::new("*"),
            table: Identifier::new("*"),
            selector: Some(selector),
        });
    }
    let field = section.require("table", example)?;
    match Identifier::path(&field.text()?).as_deref() {
        Some([table]) => Some(SourceTarget::named(Identifier::new("public"), table.clone())),
        Some([schema, table]) => Some(SourceTarget::named(schema.clone(), table.clone())),
        _ => field.refuse(
            "is not a table's name",
            "Write schema.table, with double quotes around a part that holds a dot.",
        ),
    }
}

/// By default it is the column of the key's own name, where there is one.
pub fn optional_column(section: &mut Section<'_>, key: &'static str) -> Option<OptionalColumn> {
    match section.get(key) {
        None => Some(OptionalColumn { name: Identifier::new(key), required: false }),
        Some(field) if field.is_off() => None,
        Some(field) => Some(OptionalColumn { name: Identifier::new(&field.text()?), required: true }),
    }
}

pub fn old_rows(section: &mut Section<'_>) -> OldRows {
    let choices = [
        ("true", OldRows::Publish),
        ("false", OldRows::Leave),
        ("first-start", OldRows::PublishAtFirstStart),
    ];
    section.get("backfill").and_then(|field| field.choice(&choices)).unwrap_or(OldRows::Undecided)
}

pub fn metadata_format(section: &mut Section<'_>) -> MetadataFormat {
    use MetadataFormat::{Auto, Baggage, Json, Key, Properties};
    section.choose(
        "metadata_format",
        &[("auto", Auto), ("json", Json), ("baggage", Baggage), ("key", Key), ("properties", Properties)],
    )
}

pub fn template(field: &Field<'_>) -> Option<Template> {
    let refuse =
        |why| field.report(&format!("cannot be used: {why}"), "Write it like outbox.event.{aggregatetype}.");
    Template::parse(&field.text()?).map_err(refuse).ok()
}

pub fn rewrite(mut section: Section<'_>) -> Option<Rewrite> {
    const EXAMPLE: &str = "topic_rewrite = { pattern = '(.*)-v\\d', to = 'events.{1}' }";
    let (pattern, to) = (section.require("pattern", EXAMPLE), section.require("to", EXAMPLE));
    section.finish();
    let (pattern, to) = (pattern?, template(&to?)?);
    let refuse = |why| pattern.report(&format!("cannot be used: {why}"), format!("Write it like {EXAMPLE}."));
    Rewrite::new(&pattern.text()?, to).map_err(refuse).ok()
}

/// A table of names, or a list of such tables, in which a name may come again.
fn headers(
    field: &Field<'_>,
    outbox: &OutboxConfig,
    routing: &Routing,
    required: bool,
) -> Vec<(String, OptionalColumn)> {
    let ours = [
        (header::ID, field.is_section()),
        (header::TYPE, outbox.event_type.is_some()),
        (header::SEQUENCE, outbox.sequence.is_some()),
        (header::POSITION, !outbox.layout.omits_position),
        (header::BAGGAGE, outbox.metadata.is_some() && field.is_section()),
        (&*routing.header, outbox.metadata.is_some() && field.is_section()),
        (header::REPLAY_ID, true),
    ];
    let mut headers = Vec::new();
    for item in field.items() {
        let mut taken =
            Vec::from_iter(ours.iter().filter(|(_, is_taken)| *is_taken).map(|(name, _)| name.to_string()));
        for (name, field) in item.leaves() {
            let name = name.trim().to_owned();
            if name.is_empty()
                || name.contains('\0')
                || taken.iter().any(|taken| taken.eq_ignore_ascii_case(&name))
            {
                field.report(
                    "is not a header name that is free",
                    "Choose another. The keys `id`, `type` and `sequence` set those headers' columns.",
                );
            } else if let Some(column) = field.text() {
                headers.push((name.clone(), OptionalColumn { name: Identifier::new(&column), required }));
            }
            taken.push(name);
        }
    }
    headers
}
