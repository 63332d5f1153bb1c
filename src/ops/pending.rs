//! Reads what waits in a connector's slot, through a temporary copy of the slot. It takes nothing
//! from the connector, which may be running or not.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use outfall_core::capture::{OutboxEncoder, header};
use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::{Batch, BatchEntry, DeadLetter, Lsn, Mark, Position};
use outfall_core::fault::{Class, Code, Fault};
use outfall_core::text::quoted;

use crate::config::Connector;
use crate::dead_letters::filter::DeadLetterFilter;
use crate::pipeline::{Catalog, Decoder};
use crate::postgres::catalog::columns;
use crate::postgres::catalog::publication;
use crate::postgres::{Replication, Reporter, Server, Session, Settings, Stream};

pub struct SlotBacklog {
    link: Replication,
    settings: Settings,
    /// Every commit below this had been dealt with when the copy was made.
    pub slot_lsn: Lsn,
}

/// What [`SlotBacklog::rows`] could not hand over.
#[derive(Default)]
pub struct Remainder {
    /// By source, how many rows are too large or lack a column that the file names.
    pub unreadable: BTreeMap<usize, u64>,
    /// Why a run could not read the WAL to the end.
    pub obstacle: Option<Fault>,
    /// The commits from here on could not be read at all.
    pub unread_from: Option<Lsn>,
}

impl SlotBacklog {
    pub async fn open(connector: &Connector, session: &Session) -> Result<SlotBacklog, Fault> {
        let settings = Settings {
            slot: format!("outfall_copy_{:016x}", fastrand::u64(..)),
            ..connector.postgres.clone()
        };
        let (mut link, _) = Replication::connect(session).await?;
        let slot_lsn = link.copy_slot_temporarily(&connector.postgres.slot, &settings.slot).await?;
        Ok(SlotBacklog { link, settings, slot_lsn })
    }

    /// A new temporary slot in place of a copy, with a checkpoint at its start.
    pub async fn from_now(
        connector: &Connector,
        session: &Session,
        survey: &Catalog,
    ) -> Result<(SlotBacklog, Checkpoint), Fault> {
        let mut settings = Settings {
            slot: format!("outfall_shadow_{:016x}", fastrand::u64(..)),
            ..connector.postgres.clone()
        };
        let (mut link, identity) = Replication::connect(session).await?;
        let publication =
            survey.publication.as_ref().map(|state| state.publication.clone()).ok_or_else(|| {
                Fault::new(
                    Code::Publication,
                    format!("the publication {} does not exist", quoted(&settings.publication)),
                    "Start the connector that makes it.",
                )
            })?;
        survey.server.require_free_slots(1)?;
        let snapshot = link
            .create_temporary_slot(&settings, session)
            .await?
            .ok_or_else(|| Fault::internal("the making of a slot"))?;
        let checkpoint = survey.first_checkpoint(
            snapshot.lsn,
            survey.server.slot_identity(&settings, &identity),
            publication,
        );
        settings.slot = settings.temporary_slot();
        Ok((SlotBacklog { link, settings, slot_lsn: snapshot.lsn }, checkpoint))
    }

    /// It gives the rows that `checkpoint` does not cover. It fails wherever a run would, but at a bad row.
    pub async fn start(
        self,
        connector: &Arc<Connector>,
        survey: &Catalog,
        checkpoint: &Checkpoint,
    ) -> Result<SlotReader, Fault> {
        let tables_from = survey.open_from(checkpoint);
        let (mut stream, reporter) = self
            .link
            .start(&self.settings, self.slot_lsn, tables_from)
            .await?
            .ok_or_else(|| Fault::internal("the copy of the slot"))?;
        stream.limit_rows_to(Connector::MAX_DEAD_LETTER_ROW_BYTES);
        let mut decoder = Decoder::new(
            connector.clone(),
            survey,
            checkpoint,
            self.slot_lsn.max(tables_from.unwrap_or_default()),
        );
        (decoder.filter, decoder.heeds_signals) = (lenient(connector), false);
        Ok(SlotReader { stream, reporter, decoder, has_begun: false, reached: Lsn::ZERO })
    }

    /// Hands over every row of an outbox and every WAL message that commits before `end`, each with its binding.
    /// It goes as far as the WAL can be read, with the checkpoint's publication whatever the file names.
    pub async fn rows(
        connector: &Arc<Connector>,
        (session, survey): (&Session, &Catalog),
        checkpoint: &Checkpoint,
        end: Lsn,
        mut each: impl AsyncFnMut(&DeadLetter, &OutboxEncoder) -> Result<(), Fault>,
    ) -> Result<Remainder, Fault> {
        let mut pending = SlotBacklog::open(connector, session).await?;
        pending.settings.publication = checkpoint.publication.name.clone();
        let mut remainder = Remainder::default();
        pending.read_rows(connector, (session, survey), (checkpoint, end), &mut each, &mut remainder).await?;
        // Postgres knows a publication by the name that it had at each change.
        let new_name = publication::name_of(session, checkpoint.publication.oid).await?;
        let new_name = new_name.filter(|name| *name != checkpoint.publication.name);
        if let Some((lsn, name)) = remainder.unread_from.zip(new_name) {
            let mut pending = SlotBacklog::open(connector, session).await?;
            (pending.settings.publication, pending.slot_lsn) = (name, pending.slot_lsn.max(lsn));
            let rest = match lsn > checkpoint.lsn {
                true => Checkpoint { lsn, cursor: None, last_transaction: None, ..checkpoint.clone() },
                false => checkpoint.clone(),
            };
            pending.read_rows(connector, (session, survey), (&rest, end), &mut each, &mut remainder).await?;
        }
        Ok(remainder)
    }

    async fn read_rows(
        self,
        connector: &Arc<Connector>,
        (session, survey): (&Session, &Catalog),
        (checkpoint, end): (&Checkpoint, Lsn),
        each: &mut impl AsyncFnMut(&DeadLetter, &OutboxEncoder) -> Result<(), Fault>,
        remainder: &mut Remainder,
    ) -> Result<(), Fault> {
        let mut reading = self.start(connector, survey, checkpoint).await?;
        reading.leave_tables_out();
        reading.decoder.filter.keeps_every_row = true;
        reading.decoder.unreadable = Some(std::mem::take(&mut remainder.unreadable));
        let mut binding: Option<OutboxEncoder> = None;
        let mut obstacle = None;
        while reading.reached < end && obstacle.is_none() {
            obstacle = reading.next(session).await.err();
            for letter in reading.take_bad_rows() {
                if binding.as_ref().is_none_or(|last| *last.shape() != letter.shape) {
                    binding = reading.decoder.relations.bind_shape(&letter.shape).ok();
                }
                let is_in_time = letter.position.parse().is_ok_and(|at: Position| at.commit_lsn < end);
                if let Some(binding) = binding.as_ref().filter(|_| is_in_time) {
                    each(&letter, binding).await?;
                }
            }
        }
        // An outage or a missing permission says nothing about the WAL, so it fails the command.
        let is_outage_or_setup = |fault: &mut Fault| {
            fault.class == Class::Retry || matches!(fault.code, Code::PostgresSetup | Code::PostgresDenied)
        };
        obstacle.take_if(is_outage_or_setup).map_or(Ok(()), Err)?;
        let failed_at = reading.reached.max(reading.stream.failed_at.unwrap_or(checkpoint.lsn));
        remainder.unread_from = obstacle.is_some().then_some(failed_at);
        remainder.obstacle = remainder.obstacle.take().or(obstacle);
        remainder.unreadable = reading.decoder.unreadable.unwrap_or_default();
        Ok(())
    }

    /// Hands over the outbox and the id of each row that is committed by now. It leaves out a bad row that would stop a run.
    pub async fn read(
        self,
        connector: &Arc<Connector>,
        session: &Session,
        checkpoint: &Checkpoint,
        mut each: impl FnMut(usize, Option<&[u8]>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let end = Server::mark_wal_position(session).await?;
        let mut reading =
            self.start(connector, &Catalog::take(session, connector).await?, checkpoint).await?;
        reading.leave_tables_out();
        while reading.reached < end {
            let batch = reading.next(session).await?;
            for event in batch.events().filter(|event| event.source_index() < connector.outboxes.len()) {
                each(event.source_index(), event.header(header::ID))?;
            }
            for letter in reading.take_bad_rows() {
                let outbox = reading.decoder.relations.find(letter.shape.oid, &letter.shape.table);
                outbox
                    .filter(|outbox| connector.outboxes.get(*outbox).is_some_and(|it| it.keeps_bad_rows))
                    .map_or(Ok(()), |outbox| each(outbox, letter.id.as_deref()))?;
            }
        }
        Ok(())
    }
}

pub struct SlotReader {
    stream: Stream,
    reporter: Reporter,
    decoder: Decoder,
    has_begun: bool,
    /// Every commit below this has been handed over.
    pub reached: Lsn,
}

impl SlotReader {
    /// It may be empty.
    pub async fn next(&mut self, session: &Session) -> Result<Batch, Fault> {
        self.next_within(session, Duration::MAX).await
    }

    pub async fn next_within(&mut self, session: &Session, patience: Duration) -> Result<Batch, Fault> {
        let mut batch = Batch::default();
        // What came with the stream's start is in the buffer already.
        if std::mem::replace(&mut self.has_begun, true) {
            tokio::select! {
                biased;
                filled = tokio::time::timeout(patience, self.stream.fill()) => filled.unwrap_or(Ok(()))?,
                fault = self.reporter.failure() => return Err(fault),
            }
        }
        let outcome = self.decode(session, &mut batch).await;
        for entry in batch.entries() {
            if let BatchEntry::Mark(Mark::Commit { end_lsn: lsn } | Mark::Idle { lsn, .. }) = entry {
                self.reached = self.reached.max(lsn);
            }
        }
        outcome.map(|()| batch)
    }

    async fn decode(&mut self, session: &Session, batch: &mut Batch) -> Result<(), Fault> {
        while let Some(message) = self.stream.next_buffered()? {
            self.decoder.handle(message, batch)?;
            if let Some(table_oid) = self.decoder.relations.table_to_describe() {
                self.decoder.relations.describe(&columns::read(session, table_oid).await?);
            }
        }
        Ok(())
    }

    pub fn leave_tables_out(&mut self) {
        self.decoder.heeds_tables = false;
    }

    pub fn take_bad_rows(&mut self) -> Vec<DeadLetter> {
        std::mem::take(&mut self.decoder.filter.letters)
    }

    /// Lets the temporary slot give up the WAL that has been read.
    pub fn confirm(&self) {
        self.reporter.confirm(self.reached);
    }
}

/// Turns a bad row into a letter, and never into a fault.
pub fn lenient(connector: &Connector) -> DeadLetterFilter {
    DeadLetterFilter {
        keeps_bad_rows: vec![true; connector.sources().count()],
        max_event_bytes: usize::MAX,
        limit: u64::MAX,
        never_holds: true,
        ..DeadLetterFilter::default()
    }
}
