//! The keys of a connector file, and their defaults.

use std::path::Path;
use std::time::Duration;

use toml::de::DeTable;

use super::section::{Document, Field, Section};
use super::{Environment, Loaded, contracts, login};
use crate::capture::{MetadataFormat, Outbox, Routing, Template, check_topic_name, header};
use crate::credentials::aws;
use crate::event::Identifier;
use crate::event::text::printable;
use crate::kafka::{self, Delivery, NewTopics};
use crate::postgres;
use crate::run::{CheckpointPlace, Connector};

const DEAD_LETTER_LIMIT: i32 = 100_000;
const MAX_DEAD_LETTER_LIMIT: i32 = 10_000_000;
const MAX_NAME_BYTES: usize = 200;
const MAX_IDENTIFIER_BYTES: usize = 63;

pub fn parse(text: &str, path: &Path, environment: &Environment<'_>) -> Loaded {
    let file = printable(path.as_os_str().as_encoded_bytes());
    let table = DeTable::parse(text);
    let document = Document { file: &file, text, environment, problems: Default::default() };
    let connector = match &table {
        Ok(table) => connector(&document, path, Section::new(&document, String::new(), 0, table.get_ref())),
        Err(error) => {
            let mut cause = format!("this is not TOML: {}", printable(error.message().as_bytes()));
            let line =
                error.span().and_then(|span| text.lines().nth(text.get(..span.start)?.matches('\n').count()));
            if line.is_some_and(|line| line.contains(|c: char| c.is_whitespace() && !c.is_ascii())) {
                cause += " (the line holds a no-break space, or another that is not a plain one)";
            }
            document.report(
                error.span().map_or(0, |span| span.start),
                &cause,
                "Write each setting as key = \"value\", with straight quotes.",
            );
            None
        }
    };
    let mut problems = document.problems.take();
    problems.sort_by_key(|(at, _)| *at);
    Loaded { connector, problems: problems.into_iter().map(|(_, fault)| fault).collect(), file: file.clone() }
}

fn connector(document: &Document<'_>, path: &Path, mut top: Section<'_>) -> Option<Connector> {
    let name = match top.get("name") {
        Some(field) => field.text(),
        None => path.file_stem().map(|stem| stem.to_string_lossy().into_owned()),
    };
    let name = name.unwrap_or_else(|| "outfall".into());
    if name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        document.report(
            0,
            "the connector's name is longer than 200 bytes, or holds a control character",
            "Set a plain `name`.",
        );
    }
    let aws = top.get("aws").and_then(|field| field.section()).map(login::aws).unwrap_or_default();
    let postgres = top
        .require("postgres", "[postgres] url = \"postgres://user@host/database\"")
        .and_then(|field| field.section());
    let postgres = postgres.and_then(|section| self::postgres(section, &name, document.environment, &aws));
    let kafka = top
        .require("kafka", "[kafka] brokers = \"host:9092\"")
        .and_then(|field| self::kafka(field.section()?, &name, &aws));
    let routing = top.get("routing").and_then(|field| field.section()).map(routing).unwrap_or_default();
    let mut outboxes = Vec::new();
    if let Some(field) = top.require("outbox", "[[outbox]] table = \"public.outbox\"") {
        outboxes.extend(field.items().filter_map(|item| outbox(item.section()?, &routing)));
        if field.items().next().is_none() {
            field.report("is empty", "Add an [[outbox]] section.");
        }
    }
    let registry =
        top.get("registry").and_then(|field| Some(contracts::registry(field.section()?, document)));
    let contracts = top
        .get("contract")
        .map(|field| contracts::contracts(&field, document, &mut outboxes, registry.is_some()));
    let dead_letter_limit = top.get("dead_letters").and_then(|field| {
        let mut section = field.section()?;
        let limit = section.get("limit").and_then(|field| field.count(MAX_DEAD_LETTER_LIMIT));
        section.finish();
        limit
    });
    top.finish();
    let (mut kafka, checkpoints) = kafka?;
    kafka.event_topics = outboxes.iter().map(|outbox| outbox.topic.clone()).collect();
    Some(Connector {
        name,
        file: document.file.to_owned(),
        postgres: postgres?,
        kafka,
        checkpoints,
        outboxes,
        routing,
        registry,
        contracts: contracts.unwrap_or_default(),
        dead_letter_limit: dead_letter_limit.unwrap_or(DEAD_LETTER_LIMIT) as u64,
    })
}

/// `outfall_<name>`, made legal. A long name ends in a hash, so that two stay apart.
pub fn default_slot(name: &str) -> String {
    let mut slot = format!("outfall_{}", legal(&name.to_lowercase(), "_"));
    if slot.len() > postgres::Settings::MAX_SLOT_BYTES {
        slot.truncate(postgres::Settings::MAX_SLOT_BYTES - 9);
        slot += &format!("_{}", hex::encode(&openssl::sha::sha256(name.as_bytes())[..4]));
    }
    slot
}

/// Such as `7d`, `1h 30m` or `90 seconds`. A day is 24 hours, and months and years are refused.
pub fn duration(text: &str) -> Option<Duration> {
    let span: jiff::Span = text.trim().to_lowercase().parse().ok()?;
    span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
}

fn legal(name: &str, punctuation: &str) -> String {
    name.chars().map(|c| if c.is_ascii_alphanumeric() || punctuation.contains(c) { c } else { '_' }).collect()
}

/// The field's text, if it passes `is_legal`.
fn checked(field: Option<Field<'_>>, rule: &str, is_legal: impl Fn(&str) -> bool) -> Option<String> {
    let field = field?;
    let text = field.text()?;
    if is_legal(&text) { Some(text) } else { field.refuse("is not a legal name", rule) }
}

fn postgres(
    mut section: Section<'_>,
    name: &str,
    environment: &Environment<'_>,
    aws: &aws::Settings,
) -> Option<postgres::Settings> {
    let conninfo = login::postgres(&mut section, environment, aws);
    let slot = checked(
        section.get("slot"),
        "A slot's name has at most 59 lower-case letters, digits and underscores.",
        |slot| {
            slot.len() <= postgres::Settings::MAX_SLOT_BYTES
                && slot.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'_'))
        },
    );
    let publication =
        checked(section.get("publication"), "A publication's name has at most 63 bytes.", |name| {
            name.len() <= MAX_IDENTIFIER_BYTES
        });
    let failover_slot = section.get("failover_slot").and_then(|field| field.boolean());
    section.finish();
    let or_default = |typed: Option<String>| typed.unwrap_or_else(|| default_slot(name));
    Some(postgres::Settings {
        conninfo: conninfo?,
        slot: or_default(slot),
        publication: or_default(publication),
        failover_slot,
    })
}

pub(super) fn kafka(
    mut section: Section<'_>,
    name: &str,
    aws: &aws::Settings,
) -> Option<(kafka::Settings, CheckpointPlace)> {
    let brokers = section.require("brokers", "brokers = \"host:9092\"").and_then(|field| {
        let brokers = field.list()?;
        if brokers.is_empty() || brokers.iter().any(|broker| broker.contains('@')) {
            return field
                .refuse("is not a list of host:port", "Correct it. Credentials go in [kafka.properties].");
        }
        Some(brokers)
    });
    let deliveries = [("exactly-once", Delivery::ExactlyOnce), ("at-least-once", Delivery::AtLeastOnce)];
    let delivery =
        section.get("delivery").and_then(|field| field.choice(&deliveries)).unwrap_or(Delivery::ExactlyOnce);
    let checkpoints = section.get("checkpoints").and_then(|field| {
        let place =
            field.choice(&[("kafka", CheckpointPlace::Kafka), ("postgres", CheckpointPlace::Postgres)])?;
        if (place, delivery) == (CheckpointPlace::Postgres, Delivery::ExactlyOnce) {
            field.report(
                "is \"postgres\", but exactly-once needs the checkpoint inside the Kafka transaction",
                "Remove it, or set `delivery = \"at-least-once\"`.",
            );
        }
        Some(place)
    });
    let rule = "A topic's name has at most 249 ASCII letters, digits, '.', '_' and '-'.";
    let checkpoint_topic =
        checked(section.get("checkpoint_topic"), rule, |topic| check_topic_name(topic.as_bytes()).is_ok());
    let transactional_id = section.get("transactional_id").and_then(|field| field.text());
    let create_topics = section.get("create_topics").and_then(|field| new_topics(&field));
    let (properties, signer) = login::kafka(&mut section, brokers.as_deref().unwrap_or_default(), aws);
    section.finish();
    let settings = kafka::Settings {
        brokers: brokers?.join(","),
        delivery,
        checkpoint_topic: checkpoint_topic
            .unwrap_or_else(|| format!("outfall.checkpoints.{}", legal(name, "._-"))),
        transactional_id: transactional_id.unwrap_or_else(|| format!("outfall.{name}")),
        create_topics,
        event_topics: Vec::new(),
        properties,
        signer,
    };
    Some((settings, checkpoints.unwrap_or(CheckpointPlace::Kafka)))
}

fn new_topics(field: &Field<'_>) -> Option<NewTopics> {
    if !field.is_section() {
        return field.boolean()?.then(NewTopics::default);
    }
    let mut section = field.section()?;
    let partitions = section.get("partitions").and_then(|field| field.count(100_000));
    let replication_factor = section.get("replication_factor").and_then(|field| field.count(i16::MAX.into()));
    section.finish();
    Some(NewTopics { partitions, replication_factor })
}

fn routing(mut section: Section<'_>) -> Routing {
    let is_free = |name: &str| !header::ALL.iter().any(|ours| ours.eq_ignore_ascii_case(name));
    let is_token =
        |name: &str| name.bytes().all(|b| b.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&b));
    let default = Routing::default();
    let routing = Routing {
        header: checked(section.get("header"), "Outfall writes a header of that name itself.", is_free)
            .unwrap_or(default.header),
        baggage_member: checked(
            section.get("baggage_member"),
            "Use letters, digits, '.', '_' and '-'.",
            is_token,
        )
        .unwrap_or(default.baggage_member),
        baggage_allow: section.get("baggage_allow").and_then(|field| field.list()),
    };
    section.finish();
    routing
}

fn outbox(mut section: Section<'_>, routing: &Routing) -> Option<Outbox> {
    let table =
        section.require("table", "table = \"public.outbox\"").and_then(|field| {
            match Identifier::path(&field.text()?).as_deref() {
                Some([table]) => Some((Identifier::new("public"), table.clone())),
                Some([schema, table]) => Some((schema.clone(), table.clone())),
                _ => field.refuse(
                    "is not a table's name",
                    "Write schema.table, with double quotes around a part that holds a dot.",
                ),
            }
        });
    let (schema, name) = table.clone().unwrap_or_else(|| (Identifier::new(""), Identifier::new("")));
    let mut outbox = Outbox::with_defaults(schema, name);
    if let Some((text, field)) = section.get("topic").and_then(|field| Some((field.text()?, field))) {
        match Template::parse(&text) {
            Ok(topic) => outbox.topic = topic,
            Err(why) => {
                field.report(&format!("cannot be used: {why}"), "Write it like outbox.event.{aggregatetype}.")
            }
        }
    }
    let mut column = |key| section.get(key).and_then(|field| field.text()).map(|text| Identifier::new(&text));
    for (key, setting) in [("key", &mut outbox.key), ("payload", &mut outbox.payload), ("id", &mut outbox.id)]
    {
        *setting = column(key).unwrap_or_else(|| setting.clone());
    }
    for (key, setting) in [
        ("type", &mut outbox.event_type),
        ("sequence", &mut outbox.sequence),
        ("metadata", &mut outbox.metadata),
    ] {
        if let Some(name) = column(key) {
            (setting.name, setting.required) = (name, true);
        }
    }
    outbox.backfill_order = column("backfill_order");
    use MetadataFormat::{Auto, Baggage, Json, Key, Properties};
    let formats =
        [("auto", Auto), ("json", Json), ("baggage", Baggage), ("key", Key), ("properties", Properties)];
    outbox.metadata_format =
        section.get("metadata_format").and_then(|field| field.choice(&formats)).unwrap_or(Auto);
    outbox.metadata_headers = section.get("metadata_headers").and_then(|field| field.list());
    outbox.headers = section.get("headers").map(|field| headers(&field, routing)).unwrap_or_default();
    outbox.backfill = section.get("backfill").and_then(|field| field.boolean());
    let on_error =
        section.get("on_error").and_then(|field| field.choice(&[("stop", false), ("dead-letter", true)]));
    outbox.keeps_bad_rows = on_error.unwrap_or(false);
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
    table.map(|_| outbox)
}

fn headers(field: &Field<'_>, routing: &Routing) -> Vec<(String, Identifier)> {
    let mut headers: Vec<(String, Identifier)> = Vec::new();
    for (name, field) in field.leaves() {
        let name = name.trim();
        let ours = header::ALL.into_iter().chain([&*routing.header]);
        let is_taken =
            ours.chain(headers.iter().map(|(name, _)| &**name)).any(|taken| taken.eq_ignore_ascii_case(name));
        if name.is_empty() || name.contains('\0') || is_taken {
            field.report(
                "is not a header name that is free",
                "Choose another. The keys `id`, `type` and `sequence` set those headers' columns.",
            );
        } else if let Some(column) = field.text() {
            headers.push((name.to_owned(), Identifier::new(&column)));
        }
    }
    headers
}
