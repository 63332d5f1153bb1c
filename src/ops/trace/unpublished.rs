//! Looks for an event in Postgres: in the outboxes, in the slot and among the dead letters.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::capture::{OutboxConfig, header};
use outfall_core::event::Identifier;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, printable};

use super::report::{EventLocation, MAX_LISTED, Report, Sighting, Wanted};
use crate::backfill::work_table::SnapshotSession;
use crate::config::Connector;
use crate::dead_letters::store::admin::{self, Choice, Detail, Stage};
use crate::ops::inspection::{Forecast, Inspection};
use crate::ops::outbox_rows::{self, OutboxRow};
use crate::ops::outbox_sql;
use crate::ops::slot_backlog::{SlotBacklog, skip_to};
use crate::pipeline::Catalog;
use crate::postgres::catalog::table::Table;
use crate::postgres::{Server, Session, literal, schema};

/// How long the slot is read. A larger backlog is searched only in part.
const SLOT_TIMEOUT: Duration = Duration::from_secs(15);

/// Returns the key of the event's record, if its row was found. That row's spelling of an id also replaces the one in `wanted`.
pub async fn search(connector: &Arc<Connector>, wanted: &mut Wanted, report: &mut Report) -> Option<Vec<u8>> {
    let open = async {
        let inspection = Inspection::open(connector).await?;
        let catalog = inspection.catalog().await?;
        Ok((inspection, catalog))
    };
    let (inspection, catalog) = match open.await {
        Ok(opened) => opened,
        Err(fault) => {
            report.note_failure(connector, "Postgres", Err(fault));
            return None;
        }
    };
    let mut search =
        Search { connector, inspection: &inspection, catalog: &catalog, wanted, report, key: None };
    let outcome = search.look_in_tables().await;
    search.report.note_failure(connector, "the outboxes", outcome);
    let outcome = search.look_in_slot().await;
    search.report.note_failure(connector, "the slot", outcome);
    let outcome = search.look_in_dead_letters().await;
    search.report.note_failure(connector, "the dead letters", outcome);
    search.key
}

struct Search<'a> {
    connector: &'a Arc<Connector>,
    inspection: &'a Inspection<'a>,
    catalog: &'a Catalog,
    wanted: &'a mut Wanted,
    report: &'a mut Report,
    key: Option<Vec<u8>>,
}

impl Search<'_> {
    async fn look_in_tables(&mut self) -> Result<(), Fault> {
        if let Some(problem) = self.catalog.problems.first() {
            return Err(problem.clone());
        }
        let session = &self.inspection.session;
        for (index, (table, outbox)) in
            self.catalog.outbox_tables.iter().zip(&self.connector.outboxes).enumerate()
        {
            table.require_reading(session)?;
            let condition = match &*self.wanted {
                Wanted::Id(id) => has_id(session, table, outbox, id).await,
                Wanted::Key(key) => outbox_sql::has_key(session, table, outbox, key).await?,
            };
            let snapshot = SnapshotSession::open(session.connect_again().await?, None).await?;
            let sql = format!(
                "SELECT tableoid, ctid, {} FROM {} WHERE {condition} ORDER BY age(xmin), ctid DESC LIMIT {MAX_LISTED}",
                outbox_sql::column_text(table, &outbox.id),
                table.name.sql()
            );
            let mut rows = BTreeMap::new();
            for (age, row) in
                snapshot.session.long_query("look for the event's row", &sql).await?.iter().enumerate()
            {
                let address = format!(
                    "tableoid = {} AND ctid = {}",
                    row.get::<u32>(0)?,
                    literal(&row.get::<String>(1)?)
                );
                rows.insert(std::cmp::Reverse(age), (address, row.optional::<String>(2)?));
            }
            for (address, id) in rows.into_values() {
                let mut text = format!("{} has its row, which `where` or a filter leaves out.", table.name);
                let mut key = None;
                let describe = async |row: OutboxRow<'_>| {
                    key = row.event.and_then(|event| event.key()).map(<[u8]>::to_vec);
                    text = match row.event {
                        Some(event) => {
                            format!("{} has its row, for the topic {}.", table.name, printable(event.topic()))
                        }
                        None => format!("{} has its row, which cannot become an event as it is.", table.name),
                    };
                    Ok(())
                };
                outbox_rows::visit(self.connector, &snapshot, (index, table), address, describe).await?;
                self.report.add(Sighting::new(
                    EventLocation::Table,
                    id.as_deref().map(str::as_bytes),
                    key.as_deref(),
                    text,
                ));
                self.key = key.or(self.key.take());
                if let (Wanted::Id(wanted), Some(id)) = (&mut *self.wanted, id) {
                    *wanted = id;
                }
            }
        }
        Ok(())
    }

    async fn look_in_slot(&mut self) -> Result<(), Fault> {
        let session = &self.inspection.session;
        let Forecast { facts, plan } = self.inspection.forecast_for_report(self.catalog).await?;
        plan?;
        let (Some(mut checkpoint), Some(slot)) = (facts.checkpoint, self.inspection.slot().await?) else {
            self.report.notes.push("The connector has not run yet.".into());
            return Ok(());
        };
        if slot.holder.is_none() {
            self.report.notes.push("No worker is publishing. `outfall status` says why.".into());
        }
        if checkpoint.old_rows_left() > 0 {
            let rows = counted(checkpoint.old_rows_left(), "old row");
            self.report.notes.push(format!(
                "A backfill has yet to publish about {rows}. The search does not cover those."
            ));
        }
        let backlog = SlotBacklog::open(self.connector, session).await?;
        if checkpoint.lsn < backlog.slot_lsn {
            skip_to(&mut checkpoint, backlog.slot_lsn);
        }
        let end = Server::mark_wal_position(session).await?;
        let mut reader = backlog.start(self.connector, self.catalog, &checkpoint).await?;
        // A table's change has no id. Encoding one for the registry could register its schema.
        if matches!(self.wanted, Wanted::Id(_)) {
            reader.skip_ordinary_tables();
        } else if self.connector.has_tables() && self.connector.derived_schemas.is_some() {
            reader.skip_ordinary_tables();
            self.report
                .notes
                .push("The slot was not searched for changes of tables that use the registry.".into());
        }
        let deadline = Instant::now() + SLOT_TIMEOUT;
        while reader.reached < end {
            let Some(time_left) = deadline.checked_duration_since(Instant::now()) else {
                let cause = format!("its backlog takes more than {} s to read", SLOT_TIMEOUT.as_secs());
                return Err(Fault::new(
                    Code::PostgresUnavailable,
                    cause,
                    "Try again once the connector has caught up.",
                ));
            };
            let batch = reader.next_within(session, time_left).await?;
            for event in
                batch.events().filter(|event| self.wanted.matches(event.header(header::ID), event.key()))
            {
                let text = format!(
                    "It is at the position {}, and is bound for {}.",
                    event.position(),
                    printable(event.topic())
                );
                self.report.add(Sighting::new(
                    EventLocation::Slot,
                    event.header(header::ID),
                    event.key(),
                    text,
                ));
            }
            for row in reader.take_bad_rows() {
                let (id, key) = (row.id.as_deref(), row.entity.key.as_deref());
                if self.wanted.matches(id, key) {
                    let cause = printable(row.cause.as_deref().unwrap_or_default().as_bytes());
                    let text =
                        format!("It is at the position {}, and is a bad event: {cause}.", row.position);
                    self.report.add(Sighting::new(EventLocation::Slot, id, key, text));
                }
            }
        }
        Ok(())
    }

    async fn look_in_dead_letters(&mut self) -> Result<(), Fault> {
        let session = &self.inspection.session;
        let slot = &self.connector.postgres.slot;
        if !schema::DEAD_LETTERS.are_usable(session).await? {
            return Ok(());
        }
        // For each entity, the first bad event that waits. One without a legal topic holds its key on every topic.
        let mut blockers = BTreeMap::new();
        let mut after = String::new();
        loop {
            let page = admin::page(session, slot, &Choice::All, &after, Detail::History).await?;
            let Some(last) = page.last() else { return Ok(()) };
            after = last.letter.position.clone();
            for stored in &page {
                let letter = &stored.letter;
                let (id, key) = (letter.id.as_deref(), letter.entity.key.as_deref());
                if letter.cause.is_some() && matches!(stored.stage, Stage::Waiting { .. }) {
                    blockers
                        .entry((letter.entity.topic.clone(), letter.entity.key.clone()))
                        .or_insert_with(|| printable(id.unwrap_or_default()));
                }
                let (place, text) = match (stored.stage, &letter.cause) {
                    _ if !self.wanted.matches(id, key) => continue,
                    (Stage::Published | Stage::Publishing, _) => continue,
                    (Stage::Discarded, _) => {
                        (EventLocation::Discarded, "The table outfall.audit says by whom.".to_owned())
                    }
                    (_, Some(cause)) => {
                        (EventLocation::DeadLetter, format!("It is a bad event: {}.", printable(cause.as_bytes())))
                    }
                    (_, None) => (
                        EventLocation::Held,
                        match [letter.entity.topic.clone(), None].into_iter().find_map(|topic| blockers.get(&(topic, letter.entity.key.clone()))) {
                            Some(blocker) => format!("It is valid, and waits behind the event {blocker}."),
                            None => "It is valid, and no bad event is left before it. A running connector publishes it.".to_owned(),
                        },
                    ),
                };
                self.report.add(Sighting::new(place, id, key, text));
            }
        }
    }
}

/// Returns a condition for the rows with this id. It can use an index, unless `id` is no value of the column's type.
async fn has_id(session: &Session, table: &Table, outbox: &OutboxConfig, id: &str) -> String {
    let column = table.column(&outbox.id).map_or(&outbox.id.text, |column| &column.name);
    let typed = format!("{} = {}", Identifier::quote(column), literal(id));
    let probe = format!("SELECT FROM {} WHERE {typed} LIMIT 0", table.name.sql());
    match session.query("compare the id", &probe).await {
        Ok(_) => typed,
        Err(_) => format!("{} = {}", outbox_sql::column_text(table, &outbox.id), literal(id)),
    }
}
