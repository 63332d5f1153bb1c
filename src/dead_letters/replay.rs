//! `outfall replay`: publishes chosen rows of an outbox again.
//!
//! The command only copies the rows and emits a signal. The connector's run publishes them when it meets that
//! signal in its stream, exactly once like any other event.

use outfall_core::capture::{OutboxConfig, check_topic_name};
use outfall_core::event::Replay;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, quoted};
use serde::Serialize;

use super::store::{self, replays};
use crate::backfill::batches;
use crate::backfill::work_table::{Selection, SnapshotSession};
use crate::config::Connector;
use crate::kafka::{self, Consumer, Isolation};
use crate::ops::inspection::Inspection;
use crate::ops::table_choice::{TableChoice, resync_command};
use crate::ops::{Proposal, audit_record, outbox_sql, user_condition, wait_for_signal};
use crate::pipeline::Catalog;
use crate::postgres::{Session, schema};

pub struct Request {
    /// Chooses one outbox. Otherwise the rows of every outbox are candidates.
    pub table: Option<String>,
    /// Chooses the rows with this key. Either this or `condition` is set.
    pub key: Option<String>,
    /// Chooses the rows that meet this SQL condition.
    pub condition: Option<String>,
    /// Replaces the rows' own topics.
    pub topic: Option<String>,
    /// Replaces the rows' own routing keys.
    pub routing_key: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub replay_id: String,
    pub rows: u64,
    /// `false` if no worker has published the replay yet.
    pub is_carried_out: bool,
    /// Each cause for which rows could not be published, with the number of those rows.
    pub failures: Vec<(String, u64)>,
}

/// The rows to replay of one outbox.
struct Chosen<'a> {
    outbox: &'a OutboxConfig,
    selection: Selection<'a>,
    /// A warning about the rows' order.
    warning: Option<String>,
}

/// Returns the indexes of the outboxes that the request covers.
async fn choose_outboxes(
    session: &Session,
    catalog: &Catalog,
    request: &Request,
) -> Result<Vec<usize>, Fault> {
    let mut choice = TableChoice::new(catalog, request.table.as_deref())?;
    if let (Some(_), [index]) = (&request.table, &choice.ordinary_tables[..]) {
        let table = &catalog.ordinary_tables[*index];
        let cause = format!("`outfall replay` needs an outbox table, and {} is a [[table]]", table.name);
        let fix = format!("To publish its rows again, run `{}`.", resync_command(Fault::FILE, table));
        return Err(Fault::new(Code::File, cause, fix));
    }
    choice.ordinary_tables.clear();
    choice.check_condition(session, catalog, request.condition.as_deref()).await?;
    Ok(choice.outboxes)
}

/// Returns the rows to replay of each chosen outbox. A row that is a dead letter has not been published a first time, so
/// it is left out.
async fn select<'a>(
    connector: &'a Connector,
    session: &Session,
    catalog: &'a Catalog,
    request: &Request,
) -> Result<Vec<Chosen<'a>>, Fault> {
    let slot = &connector.postgres.slot;
    let has_dead_letters = schema::DEAD_LETTERS.inspect_for(session, true).await?;
    let mut selections = Vec::new();
    for index in choose_outboxes(session, catalog, request).await? {
        let outbox = &connector.outboxes[index];
        let table = &catalog.outbox_tables[index];
        table.require_reading(session)?;
        let mut condition = match &request.key {
            Some(key) => outbox_sql::has_key(session, table, outbox, key).await?,
            None => user_condition(request.condition.as_deref()),
        };
        if has_dead_letters {
            let is_dead_letter =
                store::has_dead_letter_sql(slot, table, &outbox.id, "l.published_as IS NULL");
            condition += &format!(" AND NOT {is_dead_letter}");
        }
        let (selection, warning) = batches::selection(outbox, table, condition);
        selections.push(Chosen { outbox, selection, warning });
    }
    Ok(selections)
}

pub async fn propose(connector: &Connector, request: &Request) -> Result<Proposal, Fault> {
    if let Some(topic) = &request.topic {
        check_target_topic(connector, topic)?;
    }
    if request.table.is_none() {
        connector.require_outbox("replay")?;
    }
    let inspection = Inspection::open(connector).await?;
    if inspection.slot().await?.is_none() {
        let cause = "the connector has no slot, so it would never see the replay";
        return Err(Fault::new(Code::PostgresSetup, cause, "Start it first."));
    }
    let catalog = inspection.validated_catalog().await?;
    let snapshot = SnapshotSession::open(inspection.session.connect_again().await?, None).await?;
    let selections = select(connector, &inspection.session, &catalog, request).await?;
    let destination = describe_destination(request);
    let mut proposal = Proposal::default();
    let mut topics = Vec::from_iter(request.topic.clone());
    for Chosen { outbox, selection, warning } in selections {
        let Selection { table, condition, .. } = &selection;
        let rows = snapshot.count(table, condition).await?;
        if rows > 0 {
            let rows = counted(rows, "row");
            proposal.steps.push(format!("Publish {rows} of {} again, to {destination}.", table.name));
            proposal.warnings.extend(warning);
        }
        if request.topic.is_none() {
            topics.extend(outbox_sql::topics(&snapshot, table, outbox, condition, None).await?);
        }
    }
    require_topics(connector, &topics).await?;
    let warning = if proposal.steps.is_empty() {
        "No row matches. Rows that are dead letters are left out."
    } else if request.topic.is_none() && request.routing_key.is_none() {
        "Every consumer of those topics gets these events again, with their original `id` and a `replay-id` header."
    } else {
        "Each record has its original `id`, a new `position` and a `replay-id` header."
    };
    proposal.warnings.push(warning.into());
    Ok(proposal)
}

fn check_target_topic(connector: &Connector, topic: &str) -> Result<(), Fault> {
    if let Err(rule) = check_topic_name(topic.as_bytes()) {
        return Err(Fault::new(
            Code::File,
            format!("--to-topic is {}, but {rule}", quoted(topic)),
            "Correct it.",
        ));
    }
    if connector.kafka.is_reserved(topic) {
        let cause = "--to-topic is a checkpoint topic, or another that is reserved for Outfall or Kafka";
        return Err(Fault::new(Code::File, cause, "Choose another."));
    }
    Ok(())
}

fn describe_destination(request: &Request) -> String {
    let mut text = match &request.topic {
        Some(topic) => format!("the topic {}", quoted(topic)),
        None => "their own topics".to_owned(),
    };
    if let Some(key) = &request.routing_key {
        text += &format!(", under the routing key {}", quoted(key));
    }
    text
}

/// Fails if a topic is missing, or if the connector may not use it. A replay to it would stop the connector.
async fn require_topics(connector: &Connector, topics: &[String]) -> Result<(), Fault> {
    let consumer = Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?;
    if connector.kafka.creates_missing_topics() {
        return Ok(());
    }
    for topic in topics {
        if check_topic_name(topic.as_bytes()).is_ok() && consumer.partition_count(topic).await?.is_none() {
            return Err(kafka::missing_topic(topic));
        }
    }
    Ok(())
}

pub async fn act(connector: &Connector, request: &Request) -> Result<Outcome, Fault> {
    let slot = &connector.postgres.slot;
    let inspection = Inspection::open(connector).await?;
    let catalog = inspection.validated_catalog().await?;
    let session = inspection.session;
    schema::DEAD_LETTERS.ensure(&session).await?;
    // Ids sort by time, so replays are published in the order in which they were requested.
    let id = format!("{}-{:08x}", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ"), fastrand::u32(..));
    let replay = Replay { id, topic: request.topic.clone(), routing_key: request.routing_key.clone() };
    let transaction = store::admin::AdminTransaction::begin(&session, slot).await?;
    let selections = select(connector, &session, &catalog, request).await?;
    let mut rows = 0;
    for Chosen { outbox, selection, .. } in selections {
        rows = transaction.copy_for_replay(&replay, &selection, &outbox.id, rows).await?;
    }
    let details = serde_json::json!({ "replay": replay, "table": request.table, "key": request.key, "where": request.condition, "rows": rows });
    let signal_lsn = transaction.commit(&audit_record(connector, "replay", details)).await?;
    let is_carried_out = wait_for_signal(connector, &session, signal_lsn).await?
        && !replays::is_waiting(&session, slot, &replay.id).await?;
    let failures =
        if is_carried_out { replays::take_failures(&session, slot, &replay.id).await? } else { Vec::new() };
    Ok(Outcome { replay_id: replay.id, rows, is_carried_out, failures })
}
