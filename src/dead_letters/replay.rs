//! `outfall replay`: publishes chosen rows again. It copies them and signals, and the connector's run
//! publishes them in its stream, once, like any other event.

use outfall_core::capture::check_topic_name;
use outfall_core::event::Replay;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, quoted};
use serde::Serialize;

use super::store::{self, replays};
use crate::backfill::batches;
use crate::backfill::work_table::{Selection, SnapshotSession};
use crate::config::Connector;
use crate::kafka::{self, Consumer, Isolation};
use crate::ops::recover::digests;
use crate::ops::{Proposal, audit_record, user_condition, wait_for_signal};
use crate::pipeline::Catalog;
use crate::postgres::catalog::slot;
use crate::postgres::{Session, schema};

pub struct Request {
    pub key: Option<String>,
    pub condition: Option<String>,
    pub topic: Option<String>,
    pub routing_key: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub replay_id: String,
    pub rows: u64,
    /// False: no instance has got to it yet.
    pub is_carried_out: bool,
    /// Each cause for which rows could not be published, and how many.
    pub failures: Vec<(String, u64)>,
}

/// A row that is a dead letter has not gone out a first time, so it is left out.
async fn select<'a>(
    connector: &Connector,
    session: &Session,
    survey: &'a Catalog,
    request: &Request,
) -> Result<Vec<(Selection<'a>, Option<String>)>, Fault> {
    let (has_letters, mut selections) = (schema::DEAD_LETTERS.inspect_for(session, true).await?, Vec::new());
    for (outbox, table) in connector.outboxes.iter().zip(&survey.tables) {
        table.require_reading(session)?;
        let mut condition = request.key.as_ref().map_or_else(
            || user_condition(request.condition.as_deref()),
            |key| digests::has_key(table, outbox, key),
        );
        if has_letters {
            condition += &format!(
                " AND NOT {}",
                store::has_letter(&connector.postgres.slot, table, &outbox.id, "l.published_as IS NULL")
            );
        }
        selections.push(batches::selection(outbox, table, condition));
    }
    Ok(selections)
}

pub async fn propose(connector: &Connector, request: &Request) -> Result<Proposal, Fault> {
    if let Some((topic, Err(rule))) =
        request.topic.as_ref().map(|topic| (topic, check_topic_name(topic.as_bytes())))
    {
        return Err(Fault::new(
            Code::File,
            format!("--to-topic is {}, but {rule}", quoted(topic)),
            "Correct it.",
        ));
    }
    if request.topic.as_ref().is_some_and(|topic| connector.kafka.is_reserved(topic)) {
        return Err(Fault::new(
            Code::File,
            "--to-topic is a checkpoint topic, or another that is reserved for Outfall or Kafka",
            "Choose another.",
        ));
    }
    connector.require_outbox("replay")?;
    let session = Session::connect(&connector.postgres.conninfo).await?;
    if slot::read(&session, &connector.postgres).await?.is_none() {
        return Err(Fault::new(
            Code::PostgresSetup,
            "the connector has no slot, so it would never see the replay",
            "Start it first.",
        ));
    }
    let (survey, view) = (
        Catalog::validated(&session, connector).await?,
        SnapshotSession::open(session.connect_again().await?, None).await?,
    );
    let (mut proposal, mut topics) = (Proposal::default(), Vec::from_iter(request.topic.clone()));
    let to = request
        .topic
        .as_ref()
        .map_or("their own topics".to_owned(), |topic| format!("the topic {}", quoted(topic)));
    let under = request
        .routing_key
        .as_ref()
        .map_or(String::new(), |key| format!(", under the routing key {}", quoted(key)));
    for ((selection, warning), outbox) in
        select(connector, &session, &survey, request).await?.into_iter().zip(&connector.outboxes)
    {
        let rows = view.count(selection.table, &selection.condition).await?;
        if rows > 0 {
            proposal.steps.push(format!(
                "Publish {} of {} again, to {to}{under}.",
                counted(rows, "row"),
                selection.table.name
            ));
            proposal.warnings.extend(warning);
        }
        if request.topic.is_none() {
            topics.extend(digests::topics(&view, selection.table, outbox, &selection.condition, None).await?);
        }
    }
    require_topics(connector, &topics).await?;
    proposal.warnings.push(match (proposal.steps.is_empty(), &request.topic, &request.routing_key) {
        (true, ..) => "No row matches. Rows that are dead letters are left out.".into(),
        (_, None, None) => "Every consumer of those topics gets these events again, with their first `id` and a `replay-id` header.".into(),
        _ => "Each has its first `id`, a new `position` and a `replay-id` header.".into(),
    });
    Ok(proposal)
}

/// A topic that is missing, or that the connector may not use, would stop the connector.
async fn require_topics(connector: &Connector, topics: &[String]) -> Result<(), Fault> {
    let (settings, consumer) =
        (&connector.kafka, Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?);
    for topic in topics.iter().filter(|_| !settings.creates_missing_topics()) {
        if check_topic_name(topic.as_bytes()).is_ok() && consumer.partition_count(topic).await?.is_none() {
            return Err(kafka::missing_topic(topic));
        }
    }
    Ok(())
}

pub async fn act(connector: &Connector, request: &Request) -> Result<Outcome, Fault> {
    let (session, slot) = (Session::connect(&connector.postgres.conninfo).await?, &connector.postgres.slot);
    let survey = Catalog::validated(&session, connector).await?;
    schema::DEAD_LETTERS.ensure(&session).await?;
    // Ids sort by time, so replays go out in the order in which they were asked for.
    let id = format!("{}-{:08x}", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ"), fastrand::u32(..));
    let replay = Replay { id, topic: request.topic.clone(), routing_key: request.routing_key.clone() };
    let (change, mut rows) = (store::admin::AdminTransaction::begin(&session, slot).await?, 0);
    for ((selection, _), outbox) in
        select(connector, &session, &survey, request).await?.into_iter().zip(&connector.outboxes)
    {
        rows = change.copy(&replay, &selection, &outbox.id, rows).await?;
    }
    let details =
        serde_json::json!({ "replay": replay, "key": request.key, "where": request.condition, "rows": rows });
    let signal = change.commit(&audit_record(connector, "replay", details)).await?;
    let is_carried_out = wait_for_signal(connector, &session, signal).await?
        && !replays::is_waiting(&session, slot, &replay.id).await?;
    let failures =
        if is_carried_out { replays::take_failures(&session, slot, &replay.id).await? } else { Vec::new() };
    Ok(Outcome { replay_id: replay.id, rows, is_carried_out, failures })
}
