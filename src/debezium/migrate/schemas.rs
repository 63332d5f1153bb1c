//! Compares the schemas that Outfall would derive with their subjects, and with Debezium's newest records.
//!
//! A key's partition is a hash of its bytes, which normally begin with its schema's id. So a key schema that differs in any
//! detail moves the keys, and a consumer can then see one key's records out of order.

use std::collections::HashMap;
use std::sync::Arc;

use outfall_contract::Schema;
use outfall_core::capture::Format;
use outfall_core::capture::derived::{DerivedSchema, IdKind, IdPlace, Part};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::connect_client::ConnectClient;
use crate::config::Connector;
use crate::kafka::{Consumer, Isolation, Range, Record, SCAN_STALL_TIMEOUT};
use crate::ops::derived_schemas::{self, SourceSchema};
use crate::ops::inspection::Inspection;
use crate::registry::{self, Registry, SchemaCache, Standing};

/// How many offsets are read at the end of each partition. Some may be the markers of transactions.
const OFFSETS_PER_PARTITION: i64 = 5;
/// The records of further topics are not looked at.
const MAX_TOPICS: usize = 1000;

#[derive(Default)]
pub struct Review {
    /// What is as before.
    pub matches: Vec<String>,
    /// What a consumer could notice.
    pub differences: Vec<String>,
    /// What refuses a cutover.
    pub obstacles: Vec<Fault>,
}

/// The schema of each topic's newest key and value. It is `None` if Outfall could not have written that key or value.
type NewestSchemas = HashMap<(String, Part), Option<NamedSchema>>;

struct NamedSchema {
    id: u32,
    schema: Arc<Schema>,
}

/// `connector` must be resolved. This changes nothing, and asks nobody if the connector derives no schemas.
pub async fn review(connect: &ConnectClient, connector: &Connector) -> Result<Review, Fault> {
    let mut review = Review::default();
    let (Some(settings), Some(_)) = (&connector.registry, &connector.derived_schemas) else {
        return Ok(review);
    };
    let inspection = Inspection::open(connector).await?;
    let catalog = inspection.validated_catalog().await?;
    let schemas = derived_schemas::list(connector, &inspection.session, &catalog, None).await?;
    let registry = Registry::new(settings)?;
    registry.check()?;

    let mut topics = connect.topics().await;
    topics.extend(schemas.iter().map(|source| source.schema.topic.clone()));
    let newest = newest_schemas(connector, settings, topics).await?;
    let foreign = newest
        .iter()
        .filter(|((_, part), schema)| schema.is_none() && is_always_registered(connector, *part));
    if let Some(((topic, part), _)) = foreign.min_by_key(|((topic, part), _)| (topic, part.name())) {
        review.obstacles.push(other_format(topic, *part));
    }
    for source in &schemas {
        let theirs = newest.get(&(source.schema.topic.clone(), source.schema.part)).and_then(Option::as_ref);
        review.add(source, theirs, &registry, settings)?;
    }
    for table in &catalog.outbox_tables {
        if schemas.iter().all(|source| source.table != table.name) {
            review.differences.push(format!(
                "{} has no rows to derive its schemas from. `outfall migrate shadow` compares them on live events.",
                table.name
            ));
        }
    }
    Ok(review)
}

impl Review {
    fn add(
        &mut self,
        source: &SourceSchema,
        theirs: Option<&NamedSchema>,
        registry: &Registry,
        settings: &registry::Settings,
    ) -> Result<(), Fault> {
        let DerivedSchema { topic, part, subject, .. } = &source.schema;
        let schema = format!("{} schema of {}", part.name(), source.table);
        let subject = format!("the subject {}", quoted(subject));
        let standing = source.standing(registry, settings.may_register)?;
        match &standing {
            Standing::Refused(fault) => {
                self.obstacles.push(fault.clone());
                return Ok(());
            }
            Standing::Registered { version, latest_version } if version == latest_version => {
                self.matches.push(format!("The {schema} is version {version} of {subject}, which is its latest."));
            }
            Standing::Registered { version, latest_version } => self.differences.push(format!(
                "The {schema} is version {version} of {subject}, whose latest version is {latest_version}."
            )),
            Standing::New { latest_version: Some(latest) } => self.differences.push(format!(
                "The {schema} differs from version {latest} of {subject}. Outfall will register it, and the registry will accept it."
            )),
            Standing::New { latest_version: None } => {
                self.differences.push(format!("The {schema} will be the first version of {subject}."));
            }
        }

        let has_id_in_key = *part == Part::Key && settings.id_form.place != IdPlace::Header;
        let Some(theirs) = theirs.filter(|_| has_id_in_key) else { return Ok(()) };
        let their_id = theirs.id;
        let is_id_by_text = settings.id_form.kind != IdKind::ApicurioGlobal;
        let moves = |our_id: &str| {
            format!(
                "keys of {} will move to other partitions, because Debezium's start with the schema id {their_id} and \
                 Outfall's with {our_id}",
                quoted(topic)
            )
        };
        match registry.find_derived(&source.schema)? {
            Some(id) if id == their_id => {}
            Some(id) => self.differences.push(format!("The {}.", moves(&id.to_string()))),
            // Apicurio's converter registers a text only for the first topic that has it.
            None if is_id_by_text && theirs.schema.document().text == source.schema.text => {}
            None => self.obstacles.push(Fault::new(
                Code::SchemaRefused,
                format!("the {}", moves("a new one")),
                "A consumer could then read a key's records out of order, and compaction would keep the old ones. \
                 To accept that, run `outfall migrate plan` with `--output NEW_FILE`, and then `outfall contracts register NEW_FILE`.",
            )),
        }
        Ok(())
    }
}

/// Whether every source writes this part with a schema's id.
fn is_always_registered(connector: &Connector, part: Part) -> bool {
    let of_tables = connector.table_sections().map(|table| (table.key_format, table.value_format));
    let of_outboxes = connector.outbox_sections().map(|outbox| (outbox.layout.key, outbox.layout.payload));
    let mut formats =
        of_tables.chain(of_outboxes).map(|(key, value)| if part == Part::Key { key } else { value });
    formats.all(|format| matches!(format, Format::Registered { passes_bytes: false, .. }))
}

fn other_format(topic: &str, part: Part) -> Fault {
    Fault::new(
        Code::Connect,
        format!(
            "the newest {} in {} does not name its schema in the way that Outfall would",
            part.name(),
            quoted(topic)
        ),
        "Check the converter's registry URL. For Apicurio's converter, state its present behaviour in the connector's \
         config, with `apicurio.registry.headers.enabled`, `use-id` and `id-handler`. If the record is older than a \
         change of converter, let Debezium publish a newer one.",
    )
}

async fn newest_schemas(
    connector: &Connector,
    settings: &registry::Settings,
    mut topics: Vec<String>,
) -> Result<NewestSchemas, Fault> {
    topics.retain(|topic| !topic.starts_with("__"));
    topics.sort();
    topics.dedup();
    let consumer = Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?;
    let mut ranges = Vec::new();
    for topic in topics.iter().take(MAX_TOPICS) {
        let tail =
            |range: Range| Range { start: range.start.max(range.end - OFFSETS_PER_PARTITION), ..range };
        ranges.extend(consumer.ranges(topic).await?.into_iter().map(tail));
    }
    let mut scan = consumer.scan(ranges).await?;
    scan.stall_timeout = SCAN_STALL_TIMEOUT;
    let mut schema_cache = SchemaCache::new(settings)?;
    let mut schemas = NewestSchemas::new();
    let mut times = HashMap::new();
    while let Some(record) = scan.next().await? {
        let Record { topic, key, value, timestamp_ms, .. } = &record;
        for (part, bytes) in [(Part::Key, key), (Part::Value, value)] {
            let Some(bytes) = bytes else { continue };
            let newest_time = times.entry((topic.clone(), part)).or_insert(*timestamp_ms);
            if *timestamp_ms >= *newest_time {
                *newest_time = *timestamp_ms;
                let subject = format!("{topic}-{}", part.name());
                let decoded = schema_cache.decode_part(&subject, part, bytes, |name| record.header(name))?;
                schemas.insert(
                    (topic.clone(), part),
                    decoded.map(|it| NamedSchema { id: it.id, schema: it.schema }),
                );
            }
        }
    }
    Ok(schemas)
}
