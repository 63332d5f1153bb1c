//! The keys of a connector file, and their defaults.

use std::path::Path;
use std::time::Duration;

use outfall_core::capture::{Routing, check_topic_name, header};
use outfall_core::text::printable;
use toml::de::DeTable;

use super::connector::{CheckpointPlace, Connector, ConnectorOrigin};
use super::files::Loaded;
use super::section::{Document, Field, Section};
use super::substitute::Environment;
use super::{layout, login, outbox, table, topics};
use crate::kafka::{self, Delivery};
use crate::support::credentials::aws;
use crate::{contracts, postgres};

const DEAD_LETTER_LIMIT: i32 = 100_000;
const MAX_DEAD_LETTER_LIMIT: i32 = 10_000_000;
const MAX_NAME_BYTES: usize = 200;
const MAX_IDENTIFIER_BYTES: usize = 63;

pub fn parse(text: &str, path: &Path, environment: &Environment<'_>) -> Loaded {
    let stem = path.file_stem().map(|stem| stem.to_string_lossy().into_owned());
    parse_as(text, &printable(path.as_os_str().as_encoded_bytes()), stem, &[], environment)
}

/// `name` is the connector's, where the text gives none.
pub fn parse_as(
    text: &str,
    file: &str,
    name: Option<String>,
    origins: &[(usize, String)],
    environment: &Environment<'_>,
) -> Loaded {
    let table = DeTable::parse(text);
    let document = Document { file, text, origins, environment, problems: Default::default() };
    let connector = match &table {
        Ok(table) => connector(&document, name, Section::new(&document, String::new(), 0, table.get_ref())),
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
    let (options, problems) = problems
        .into_iter()
        .map(|(at, fault)| (document.origin(at).unwrap_or_default().to_owned(), fault))
        .unzip();
    Loaded { connector, problems, options, file: file.to_owned() }
}

fn connector(document: &Document<'_>, name: Option<String>, mut top: Section<'_>) -> Option<Connector> {
    let name_field = top.get("name");
    let has_name = name_field.is_some() || !document.origins.is_empty() || document.environment.is_remote;
    let name = name_field.map_or(name, |field| field.text());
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
    let nothing = DeTable::new();
    let kafka = match document.environment.defaults.cluster {
        Some(_) => top.get("kafka").map_or_else(
            || Some(Section::new(document, "kafka.".into(), 0, &nothing)),
            |field| field.section(),
        ),
        None => top.require("kafka", "[kafka] brokers = \"host:9092\"").and_then(|field| field.section()),
    };
    let kafka = kafka.and_then(|section| self::kafka(section, &name, document.environment, &aws));
    let types = top.get("types").and_then(|field| field.section()).map(layout::types).unwrap_or_default();
    let routing = top.get("routing").and_then(|field| field.section()).map(routing).unwrap_or_default();
    let [outbox_fields, table_fields, message_fields] =
        ["outbox", "table", "messages"].map(|key| Vec::from_iter(top.get(key).iter().flat_map(Field::items)));
    if outbox_fields.is_empty() && table_fields.is_empty() && message_fields.is_empty() {
        let empty = top.require("outbox", "[[outbox]] table = \"public.outbox\"");
        empty.inspect(|field| {
            field.report("is empty", "Add an [[outbox]], a [[table]] or a [[messages]] section.")
        });
    }
    let mut outboxes = Vec::from_iter(
        outbox_fields.iter().filter_map(|item| outbox::outbox(item.section()?, &routing, types)),
    );
    let tables = Vec::from_iter(
        table_fields.iter().filter_map(|item| table::table(item.section()?, &legal(&name, "._-"), types)),
    );
    let first_message = outboxes.len();
    for section in message_fields.iter().filter_map(Field::section) {
        outboxes.extend(outbox::messages(section, &routing, types, &outboxes[first_message..]));
    }
    let registry =
        top.get("registry").and_then(|field| Some(contracts::config::registry(field.section()?, document)));
    let contracts = top
        .get("contract")
        .map(|field| contracts::config::contracts(&field, document, &mut outboxes, registry.is_some()));
    let dead_letter_limit = top.get("dead_letters").and_then(|field| {
        let mut section = field.section()?;
        let limit = section.get("limit").and_then(|field| field.count(MAX_DEAD_LETTER_LIMIT));
        section.finish();
        limit
    });
    top.finish();
    let (mut kafka, checkpoints) = kafka?;
    kafka.event_topics = outboxes
        .iter()
        .map(|outbox| outbox.topics())
        .chain(tables.iter().map(|it| it.topics()))
        .cloned()
        .collect();
    let messages = outboxes.split_off(first_message);
    let (captured_patterns, captured) = tables.into_iter().partition(|it| it.target.selector.is_some());
    let postgres = postgres::Settings {
        wants_updates: outboxes.iter().any(|outbox| outbox.stops_at_update),
        ..postgres?
    };
    let (patterns, outboxes) = outboxes.into_iter().partition(|outbox| outbox.target.selector.is_some());
    let has_default_slot = postgres.slot == default_slot(&name);
    let origin = ConnectorOrigin {
        is_named_by_file: !has_name && has_default_slot,
        names_its_places: !has_default_slot
            && (checkpoints == CheckpointPlace::Postgres
                || kafka.checkpoint_topic != default_checkpoint_topic(&name)),
        is_from_api: document.environment.is_remote,
    };
    Some(Connector {
        name,
        origin,
        file: document.file.to_owned(),
        postgres,
        outbox_patterns: patterns,
        tables: captured,
        table_patterns: captured_patterns,
        passed_over: Vec::new(),
        messages,
        remarks: Vec::new(),
        shown: Default::default(),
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

fn default_checkpoint_topic(name: &str) -> String {
    format!("{}{}", kafka::CHECKPOINT_TOPIC_PREFIX, legal(name, "._-"))
}

/// No slot's name has a dot, so this is never another connector's own publication.
pub fn default_table_publication(name: &str) -> String {
    let slot = default_slot(name);
    if slot.len() + ".tables".len() > MAX_IDENTIFIER_BYTES { slot + ".t" } else { slot + ".tables" }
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
    let [publication, table_publication] = ["publication", "table_publication"].map(|key| {
        checked(section.get(key), "A publication's name has at most 63 bytes.", |name| {
            name.len() <= MAX_IDENTIFIER_BYTES
        })
    });
    let [failover_slot, manages_publication, adopts_slot] =
        ["failover_slot", "manage_publication", "adopt_slot"].map(|key| section.flag(key));
    section.finish();
    let or_default = |typed: Option<String>| typed.unwrap_or_else(|| default_slot(name));
    Some(postgres::Settings {
        conninfo: conninfo?,
        slot: or_default(slot),
        table_publication: table_publication
            .or(publication.clone())
            .unwrap_or_else(|| default_table_publication(name)),
        publication: or_default(publication),
        failover_slot,
        manages_publication,
        adopts_slot: adopts_slot.unwrap_or(false),
        wants_updates: false,
    })
}

pub fn kafka(
    mut section: Section<'_>,
    name: &str,
    environment: &Environment<'_>,
    aws: &aws::Settings,
) -> Option<(kafka::Settings, CheckpointPlace)> {
    let worker = environment.defaults.cluster.as_ref();
    let field = if worker.is_some() {
        section.get("brokers")
    } else {
        section.require("brokers", "brokers = \"host:9092\"")
    };
    let inherited = worker.map(|worker| worker.brokers.split(',').map(str::to_owned).collect());
    let brokers = field.map_or(inherited, |field| {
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
    let create_topics = section.get("create_topics").and_then(|field| topics::new_topics(&field));
    let default = create_topics.clone().unwrap_or_default();
    let topic_groups = section
        .get("topic_groups")
        .iter()
        .flat_map(Field::items)
        .filter_map(|item| topics::group(&item, &default))
        .collect();
    let brokers = brokers.unwrap_or_default();
    let worker = worker.filter(|worker| worker.brokers == brokers.join(","));
    let (properties, signer) = login::kafka(&mut section, &brokers, worker, aws);
    section.finish();
    let settings = kafka::Settings {
        brokers: Some(brokers.join(",")).filter(|list| !list.is_empty())?,
        delivery,
        checkpoint_topic: checkpoint_topic.unwrap_or_else(|| default_checkpoint_topic(name)),
        transactional_id: transactional_id.unwrap_or_else(|| format!("outfall.{name}")),
        connectors_topic: environment.defaults.connectors_topic.clone(),
        create_topics,
        topic_groups,
        event_topics: Vec::new(),
        properties,
        signer,
    };
    Some((settings, checkpoints.unwrap_or(CheckpointPlace::Kafka)))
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
