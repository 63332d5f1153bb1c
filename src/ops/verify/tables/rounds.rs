//! Compares one table with its topic while both change. It publishes and stores nothing, and never waits for the
//! connector, which may be running or not.
//!
//! One *round* reads these, in this order:
//!
//! 1. The topic's end offsets. The records after them count as recent, and a row may match any of those.
//! 2. The table.
//! 3. A copy of the slot. Each change that step 2 saw is either still in the slot, or has been published.
//! 4. The topic, up to its end. It has every change that step 3 did not find.
//!
//! A row can still look different for a moment: its commit was published before queries saw it, or it moved from one
//! range of step 2 to another. So a difference is only a suspect, until the next round finds it for the same key.

use std::collections::HashSet;

use outfall_core::capture::{ChangeEncoder, TableConfig};
use outfall_core::event::{Event, Identifier, TableName};
use outfall_core::fault::{Class, Code, Fault};
use outfall_core::text::{counted, shell_word};

use super::report::{KeyVerdict, TableReport};
use super::{limits, rows};
use crate::dead_letters::store;
use crate::kafka::Range;
use crate::ops::inspection::Database;
use crate::ops::table_choice::resync_command;
use crate::ops::user_condition;
use crate::ops::verify::scope::Scope;
use crate::pipeline::present_encoder;
use crate::postgres::Server;
use crate::postgres::catalog::publication;
use crate::postgres::catalog::table::Table;
use crate::support::progress::Progress;
use crate::table_topic::{
    Authorship, Comparison, Decoding, Difference, KeyOutcome, Mark, Outcomes, Owner, topic_ranges,
};

/// Each copy of the slot decodes the whole backlog. So with more tables than this, each table first gets a round without
/// step 3, which is enough for one that is idle and equal.
const MAX_TABLES_WITHOUT_QUICK_ROUND: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Round {
    Quick,
    First,
    Last,
}

/// The table that is being verified.
struct Subject<'a> {
    section: &'a TableConfig,
    table: Table,
    encoder: ChangeEncoder,
    intended: Vec<(KeyVerdict, &'static str)>,
    /// The record keys of the table's waiting dead letters.
    held_keys: HashSet<Vec<u8>>,
}

/// What the slot holds for a table, apart from the keys that it changes.
#[derive(Default)]
struct Backlog {
    has_truncate: bool,
    /// The fault at which a run would stop. The changes after it are unknown.
    fault: Option<Fault>,
}

/// Verifies the ordinary tables that have these indexes in the catalog.
pub async fn verify(scope: &Scope<'_>, indexes: &[usize]) -> Result<Vec<TableReport>, Fault> {
    let rounds = [Round::Quick, Round::First, Round::Last];
    let rounds = if indexes.len() > MAX_TABLES_WITHOUT_QUICK_ROUND { &rounds[..] } else { &rounds[1..] };
    let mut progress = Progress::new("verified", "table").up_to(indexes.len() as u64);
    let mut reports = Vec::new();
    for index in indexes {
        reports.push(verify_table(scope, *index, rounds).await?);
        progress.increment();
    }
    Ok(reports)
}

async fn verify_table(scope: &Scope<'_>, index: usize, rounds: &[Round]) -> Result<TableReport, Fault> {
    let Database { connector, session, catalog } = scope.database;
    let checkpoint = scope.checkpoint;
    let name = &catalog.ordinary_tables[index].name;
    let table = find(scope, name).await?;
    let section = &connector.tables[index];
    let source = connector.outboxes.len() + index;
    let description = checkpoint.descriptions.get(&table.oid).map(|description| &**description);
    let encoder = present_encoder(connector, source, &table.definition, description, &checkpoint.source)?;
    if let Some(reason) = limits::obstacle(scope.database, checkpoint, &table, &encoder) {
        return Ok(TableReport::not_verified(name, encoder.topic(), reason));
    }
    table.require_reading(session)?;
    connector.give_schema_ids(&encoder)?;
    let intended = limits::intended(section, checkpoint, table.oid);
    let held_keys = match checkpoint.dead_letter_writes {
        Some(_) => store::held_record_keys(session, &connector.postgres.slot, table.oid).await?,
        None => HashSet::new(),
    };
    let subject = Subject { section, table, encoder, intended, held_keys };

    let outcome = run_rounds(scope, &subject, rounds).await;
    // Rows that were read with an outdated definition prove nothing, and their keys must not be shown.
    let present = find(scope, name).await;
    if outcome.is_ok() || present.is_ok() {
        let present = present?;
        if present.oid != subject.table.oid || present.columns != subject.table.columns {
            let reason = "it was altered while it was read. Run the command again".to_owned();
            return Ok(TableReport::not_verified(name, subject.encoder.topic(), reason));
        }
    }
    let mut report = outcome?;
    report.sort_keys();
    report.notes.extend(subject.intended.iter().map(|(_, why)| why.to_string()));
    report.notes.extend(limits::explain(&report, section, checkpoint, subject.table.oid));
    if scope.condition.is_some() {
        report.notes.push("Extra keys are not reported under --where.".into());
    }
    if [KeyVerdict::Missing, KeyVerdict::Stale, KeyVerdict::Extra].iter().any(|it| report.count(*it) > 0) {
        let connector = scope.database.connector;
        let command = resync_command(&shell_word(scope.file), &subject.table) + &connector.command_flags;
        report.notes.push(format!("To repair the topic, run `{command}`."));
    }
    Ok(report)
}

async fn find(scope: &Scope<'_>, name: &TableName) -> Result<Table, Fault> {
    Table::find(scope.database.session, &Identifier::exact(&name.schema), &Identifier::exact(&name.name))
        .await
}

/// Runs rounds until one finds no difference, and returns the report of the last.
async fn run_rounds(
    scope: &Scope<'_>,
    subject: &Subject<'_>,
    rounds: &[Round],
) -> Result<TableReport, Fault> {
    let Database { connector, session, .. } = scope.database;
    let Subject { table, encoder, .. } = subject;
    let row_filter = publication::row_filter(session, &connector.postgres, table.oid).await?;
    let condition = format!("{} AND {row_filter}", user_condition(scope.condition));
    let mut report = TableReport::new(&table.name, encoder.topic());
    let mut next = start_comparison(scope, subject, &topic_ranges(&connector.kafka, encoder.topic()).await?)?;
    for &round in rounds {
        let mut comparison = next;
        let unpublishable = rows::add_all(session, table, encoder, &condition, &mut comparison).await?;
        let backlog = match round {
            Round::First | Round::Last => read_slot(scope, encoder.topic(), &mut comparison).await?,
            Round::Quick => Backlog::default(),
        };
        let ranges = topic_ranges(&connector.kafka, encoder.topic()).await?;
        let has_lost_records = ranges.iter().any(|range| range.start > 0);
        next = start_comparison(scope, subject, &ranges)?;
        let mut progress = Progress::new("read", "record").up_to(crate::kafka::Range::total_size(&ranges));
        comparison.read_topic(&connector.kafka, ranges, || progress.increment()).await?;
        drop(progress);

        report = judge(scope, subject, round, &backlog, comparison.finish(), &mut next).await?;
        let has_suspects = !report.passed;
        report.add_count(KeyVerdict::Unpublishable, unpublishable);
        if has_lost_records && report.count(KeyVerdict::Missing) > 0 {
            report.notes.push(
                "Kafka has removed the topic's oldest records. Only a compacted topic keeps every key."
                    .into(),
            );
        }
        if let Some(fault) = backlog.fault {
            report
                .notes
                .push(format!("The connector cannot publish all waiting changes, because {}.", fault.cause));
        }
        if !has_suspects {
            break;
        }
    }
    Ok(report)
}

fn start_comparison(
    scope: &Scope<'_>,
    subject: &Subject<'_>,
    before_read: &[Range],
) -> Result<Comparison, Fault> {
    let Subject { section, table, encoder, .. } = subject;
    let authorship =
        Authorship::new(scope.database.connector, section, scope.checkpoint, table.oid, &table.name);
    Comparison::of_rows(scope.database.connector, section, authorship, encoder, before_read)
}

/// Marks the keys of `topic` that have a change in the slot.
async fn read_slot(scope: &Scope<'_>, topic: &str, comparison: &mut Comparison) -> Result<Backlog, Fault> {
    let Database { connector, session, catalog } = scope.database;
    let end = Server::mark_wal_position(session).await?;
    let Some((slot, start)) = scope.copy_slot().await? else { return Ok(Backlog::default()) };
    let mut backlog = Backlog::default();
    let mut reader = slot.start(connector, catalog, &start).await?;
    while reader.reached < end {
        let batch = match reader.next(session).await {
            Ok(batch) => batch,
            // An outage or a missing permission says nothing about the WAL, so it fails the command.
            Err(fault)
                if fault.class == Class::Retry
                    || matches!(fault.code, Code::PostgresSetup | Code::PostgresDenied) =>
            {
                return Err(fault);
            }
            Err(fault) => return Ok(Backlog { fault: Some(fault), ..backlog }),
        };
        reader.take_bad_rows();
        // A record that is too large for Kafka stops the connector, so it is not on its way.
        let is_on_its_way = |event: &Event<'_>| event.size_bytes() <= connector.kafka.max_event_bytes();
        for event in batch.events().filter(|event| event.topic() == topic.as_bytes() && is_on_its_way(event))
        {
            match event.key() {
                Some(key) => comparison.mark(key, Mark::Pending)?,
                None => backlog.has_truncate = true,
            }
        }
    }
    Ok(backlog)
}

/// Counts the outcomes of one round, and marks each key that fails as a suspect in the `next`.
async fn judge(
    scope: &Scope<'_>,
    subject: &Subject<'_>,
    round: Round,
    backlog: &Backlog,
    mut outcomes: Outcomes,
    next: &mut Comparison,
) -> Result<TableReport, Fault> {
    let columns = Vec::from_iter(subject.encoder.row_fields().map(|(name, _)| name));
    let mut report = TableReport::new(&subject.table.name, subject.encoder.topic());
    let mut progress = Progress::new("compared", "key");
    let mut decoding = Decoding::new(scope.database.connector, subject.encoder.topic())?;
    let mut unproven = 0;
    let mut left_behind = 0;
    let mut reencoded = 0;
    while let Some(outcome) = outcomes.next().await? {
        progress.increment();
        reencoded += u64::from(outcome.is_reencoded && outcome.difference == Some(Difference::Extra));
        left_behind += u64::from(outcome.deleted_in.is_some() && !outcome.places.is_empty());
        let Some(mut verdict) = verdict_of(scope, subject, &outcome) else { continue };
        let is_excused = outcome.is_pending || (backlog.has_truncate && verdict == KeyVerdict::Extra);
        if !verdict.passes() && (is_excused || (round == Round::Last && !outcome.is_suspect)) {
            verdict = KeyVerdict::OnItsWay;
        }
        if verdict != KeyVerdict::Verified && subject.held_keys.contains(&outcome.key) {
            verdict = KeyVerdict::Held;
        }
        if !verdict.passes() && round != Round::Last {
            next.mark(&outcome.key, Mark::Suspect)?;
        }
        if let (KeyVerdict::Stale, Some(Difference::Stale(Some(field)))) = (verdict, outcome.difference) {
            report.stale_columns.extend(columns.get(field).map(|name| name.to_string()));
        }
        unproven += u64::from(verdict == KeyVerdict::Extra && outcome.owner != Some(Owner::Ours));
        let decoded = if verdict.passes() { None } else { decoding.of_key(&outcome.key)? };
        report.add_key(verdict, decoded.as_deref().unwrap_or(&outcome.key), scope.max_ids);
    }
    if reencoded > 0 {
        let rows = counted(reencoded, "row");
        report.notes.push(format!("The topic also has {rows} under an earlier schema of the key. `reencoded_keys` decides about those."));
    }
    if left_behind > 0 {
        let keys = counted(left_behind, "deleted key");
        report.notes.push(format!(
            "For {keys}, the delete is in another partition than the row. Compaction will keep such a row, until `outfall resync` removes it."
        ));
    }
    if unproven > 0 {
        let keys = counted(unproven, "extra key");
        report.notes.push(format!("For {keys}, nothing proves that this connector published the record. A resync deletes no such key."));
    }
    Ok(report)
}

/// Returns `None` for a key that does not count: one that was deleted, or one that `--where` may have left out.
fn verdict_of(scope: &Scope<'_>, subject: &Subject<'_>, outcome: &KeyOutcome) -> Option<KeyVerdict> {
    let verdict = match outcome.difference {
        None => return outcome.is_in_table.then_some(KeyVerdict::Verified),
        Some(Difference::Extra) if scope.condition.is_some() => return None,
        Some(Difference::Extra) if outcome.is_reencoded && !subject.section.deletes_reencoded_keys => {
            KeyVerdict::LeftOut
        }
        Some(Difference::Extra) if outcome.owner == Some(Owner::Foreign) => KeyVerdict::OtherWriter,
        Some(Difference::Extra) => KeyVerdict::Extra,
        Some(Difference::Missing) => KeyVerdict::Missing,
        Some(Difference::Stale(_)) => KeyVerdict::Stale,
        Some(Difference::UnknownValue) => KeyVerdict::UnknownValue,
        Some(Difference::Repeated) => KeyVerdict::Repeated,
    };
    let is_intended = subject.intended.iter().any(|(intended, _)| *intended == verdict);
    Some(if is_intended { KeyVerdict::LeftOut } else { verdict })
}
