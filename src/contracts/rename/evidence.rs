//! Counts the outbox rows and the Kafka records that still have a field's old name.

use std::collections::BTreeSet;

use outfall_contract::Contracts;
use outfall_contract::rename::NamesUsed;
use outfall_core::capture::header;
use outfall_core::fault::Fault;
use serde_json::Value;

use super::field::{FieldUse, RenamedField};
use crate::config::Connector;
use crate::contracts::recent_rows;
use crate::kafka::{self, Consumer, Isolation, Record, SCAN_STALL_TIMEOUT};
use crate::registry::{SchemaCache, value_subject};
use crate::support::progress::Progress;

#[derive(Default)]
pub struct RowCounts {
    /// The recent rows of the contracts that use the field.
    pub all: u64,
    pub with_old: u64,
    /// The rows that have different values under the two names.
    pub disagreeing: u64,
}

/// What one topic holds of the contracts that use the field.
#[derive(Default)]
pub struct RecordCounts {
    pub topic: String,
    /// The records whose value a reader of only the new name would miss.
    pub with_only_old: u64,
    /// The timestamp of the newest of those.
    pub newest_only_old_ms: Option<i64>,
    /// The records that cannot be decoded, and so may have the old name.
    pub unreadable: u64,
    /// Whether the newest record that has the field at all has its value under the old name.
    pub newest_has_old: bool,
    /// How long the topic keeps a record. It is `None` if that has no limit, or if the topic's config cannot be read.
    pub retention_ms: Option<i64>,
}

pub async fn count_rows(
    connector: &Connector,
    field: &RenamedField<'_>,
    limit: u64,
) -> Result<RowCounts, Fault> {
    let mut counts = RowCounts::default();
    recent_rows::visit(connector, limit, |event| {
        let field_use = use_of(&connector.contracts, field, event.topic(), event.header(header::TYPE));
        let (Some(field_use), Some(payload)) = (field_use, event.value()) else { return };
        let used = names_used(field_use, &serde_json::from_slice(payload).unwrap_or_default());
        counts.all += 1;
        counts.with_old += u64::from(used.has_old);
        counts.disagreeing += u64::from(used.disagrees);
    })
    .await?;
    Ok(counts)
}

/// Reads each topic from its start. Records do not expire in the order of their schemas, since a producer can be
/// rolled back and a row replayed.
pub async fn count_records(
    connector: &Connector,
    field: &RenamedField<'_>,
) -> Result<Vec<RecordCounts>, Fault> {
    let mut schemas = connector.registry.as_ref().map(SchemaCache::new).transpose()?;
    let mut progress = Progress::new("read", "record");
    let mut all_counts = Vec::new();
    for topic in BTreeSet::from_iter(field.uses.iter().map(|field_use| &field_use.contract.topic)) {
        let consumer = Consumer::connect(&connector.kafka, Isolation::Committed).await?;
        let ranges = consumer.ranges(topic).await?;
        let mut scan = consumer.scan(ranges).await?;
        scan.stall_timeout = SCAN_STALL_TIMEOUT;
        let mut counts = RecordCounts { topic: topic.clone(), ..RecordCounts::default() };
        let mut newest_ms = None;
        while let Some(record) = scan.next().await? {
            progress.increment();
            let field_use =
                use_of(&connector.contracts, field, topic.as_bytes(), record.header(header::TYPE));
            let Some(field_use) = field_use.filter(|_| record.value.is_some()) else { continue };
            let Some(event) = decode(&record, &connector.contracts, schemas.as_mut())? else {
                counts.unreadable += 1;
                continue;
            };
            let used = names_used(field_use, &event);
            if used.has_only_old {
                counts.with_only_old += 1;
                counts.newest_only_old_ms = counts.newest_only_old_ms.max(record.timestamp_ms);
            }
            if (used.has_old || used.has_new) && record.timestamp_ms >= newest_ms {
                newest_ms = record.timestamp_ms;
                counts.newest_has_old = used.has_old;
            }
        }
        counts.retention_ms = retention_ms(&connector.kafka, topic).await;
        all_counts.push(counts);
    }
    Ok(all_counts)
}

/// A record from before the contract, or of a contract without a registry, is plain JSON.
fn decode(
    record: &Record,
    contracts: &Contracts,
    schemas: Option<&mut SchemaCache>,
) -> Result<Option<Value>, Fault> {
    let value = record.value.as_deref().unwrap_or_default();
    let subject = value_subject(contracts, record.topic.as_bytes(), record.header(header::TYPE));
    let decoded = schemas.map(|schemas| schemas.decode(&subject, value)).transpose()?.flatten();
    Ok(serde_json::from_slice(decoded.as_ref().map_or(value, |decoded| decoded.json.as_bytes())).ok())
}

async fn retention_ms(settings: &kafka::Settings, topic: &str) -> Option<i64> {
    let config = kafka::admin::topic_settings(settings, topic).await;
    let deletes = config.get("cleanup.policy")?.contains("delete");
    config.get("retention.ms")?.parse().ok().filter(|retention| deletes && *retention >= 0)
}

fn use_of<'a>(
    contracts: &Contracts,
    field: &'a RenamedField<'_>,
    topic: &[u8],
    event_type: Option<&[u8]>,
) -> Option<&'a FieldUse<'a>> {
    let contract = contracts.find(topic, event_type)?;
    field.uses.iter().find(|field_use| field_use.contract.covers_same_events(contract))
}

/// Combines what the event has in each of the field's places.
fn names_used(field_use: &FieldUse<'_>, event: &Value) -> NamesUsed {
    let mut used = NamesUsed::default();
    for place in &field_use.places {
        place.add_names_used(&field_use.contract.schema, event, &mut used);
    }
    used
}
