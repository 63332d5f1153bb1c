//! Reads the events that wait in a connector's slot, through a temporary copy of the slot. The slot itself
//! does not move, so the connector may be running meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use outfall_core::capture::{OutboxEncoder, header};
use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::{Batch, BatchEntry, DeadLetter, Lsn, Mark, Position};
use outfall_core::fault::{Class, Code, Fault};
use outfall_core::text::quoted;

use super::inspection::Database;
use crate::config::Connector;
use crate::dead_letters::encoder_cache::EncoderCache;
use crate::dead_letters::filter::DeadLetterFilter;
use crate::pipeline::describe;
use crate::pipeline::{Catalog, Decoder};
use crate::postgres::catalog::publication;
use crate::postgres::{Replication, Reporter, Server, Session, Settings, Stream};

/// A temporary slot that has not been read yet. Postgres drops it when its connection closes.
pub struct SlotBacklog {
    replication: Replication,
    /// The connector's settings, with the name of the temporary slot.
    settings: Settings,
    /// Where the temporary slot starts. The connector had handled every commit below this when it was copied.
    pub slot_lsn: Lsn,
}

/// A stretch of the stream: the commits below `end`, without what the checkpoint `after` covers.
#[derive(Clone, Copy)]
pub struct Stretch<'a> {
    pub after: &'a Checkpoint,
    pub end: Lsn,
}

/// What [`SlotBacklog::rows`] could not read.
#[derive(Default)]
pub struct Unread {
    /// For each source, how many rows are too large or lack a column that the connector file names.
    pub rows_by_source: BTreeMap<usize, u64>,
    /// The fault that would keep a run from reading the WAL to its end.
    pub fault: Option<Fault>,
    /// The commits from this position on could not be read at all.
    pub from_lsn: Option<Lsn>,
}

impl SlotBacklog {
    /// Copies the connector's slot.
    pub async fn open(connector: &Connector, session: &Session) -> Result<SlotBacklog, Fault> {
        let settings = with_random_slot(connector, "outfall_copy");
        let (mut replication, _) = Replication::connect(session).await?;
        let slot_lsn = replication.copy_slot_temporarily(&connector.postgres.slot, &settings.slot).await?;
        Ok(SlotBacklog { replication, settings, slot_lsn })
    }

    /// Creates a temporary slot at the end of the WAL, and returns it with a checkpoint at its start.
    pub async fn from_now(database: Database<'_>) -> Result<(SlotBacklog, Checkpoint), Fault> {
        let Database { connector, session, catalog } = database;
        let mut settings = with_random_slot(connector, "outfall_shadow");
        let (mut replication, identity) = Replication::connect(session).await?;
        let Some(state) = &catalog.publication else {
            let cause = format!("the publication {} does not exist", quoted(&settings.publication));
            return Err(Fault::new(Code::Publication, cause, "Start the connector that creates it."));
        };
        catalog.server.require_free_slots(1)?;
        let snapshot = replication.create_temporary_slot(&settings, session).await?;
        let slot_lsn = snapshot.ok_or_else(|| Fault::internal("the creation of a slot"))?.lsn;
        let source = catalog.server.slot_identity(&settings, &identity);
        let checkpoint = catalog.first_checkpoint(slot_lsn, source, state.publication.clone());
        settings.slot = settings.temporary_slot();
        Ok((SlotBacklog { replication, settings, slot_lsn }, checkpoint))
    }

    /// Starts to read the events that `checkpoint` does not cover. The reader fails wherever a run would,
    /// except at a bad row, which it keeps for [`SlotReader::take_bad_rows`].
    pub async fn start(
        self,
        connector: &Arc<Connector>,
        catalog: &Catalog,
        checkpoint: &Checkpoint,
    ) -> Result<SlotReader, Fault> {
        let tables_from = catalog.reached_table_publication_start(checkpoint);
        let started = self.replication.start(&self.settings, self.slot_lsn, tables_from).await?;
        let (mut stream, reporter) = started.ok_or_else(|| Fault::internal("the copy of the slot"))?;
        stream.limit_rows_to(Connector::MAX_DEAD_LETTER_ROW_BYTES);
        let start_lsn = self.slot_lsn.max(tables_from.unwrap_or_default());
        let mut decoder = Decoder::new(connector.clone(), catalog, checkpoint, start_lsn);
        decoder.filter = lenient_filter(connector);
        decoder.acts_on_signals = false;
        Ok(SlotReader { stream, reporter, decoder, has_begun: false, reached: Lsn::ZERO })
    }

    /// Calls `each` with every outbox row and WAL message in `stretch`, and with the encoder for it.
    ///
    /// It reads as far as the WAL can be read. It uses the checkpoint's publication, whichever one the connector
    /// file names.
    pub async fn rows(
        database: Database<'_>,
        stretch: Stretch<'_>,
        mut each: impl AsyncFnMut(&DeadLetter, &OutboxEncoder) -> Result<(), Fault>,
    ) -> Result<Unread, Fault> {
        let Database { connector, session, .. } = database;
        let checkpoint = stretch.after;
        let mut backlog = SlotBacklog::open(connector, session).await?;
        backlog.settings.publication = checkpoint.publication.name.clone();
        let mut unread = Unread::default();
        backlog.read_rows(database, stretch, &mut each, &mut unread).await?;

        // Postgres looks up a publication by the name that it had at each change. So if the publication was
        // renamed, the rest of the WAL can be read under the new name.
        let current_name = publication::name_of(session, checkpoint.publication.oid).await?;
        if let Some(lsn) = unread.from_lsn
            && let Some(new_name) = current_name.filter(|name| *name != checkpoint.publication.name)
        {
            let mut backlog = SlotBacklog::open(connector, session).await?;
            backlog.settings.publication = new_name;
            backlog.slot_lsn = backlog.slot_lsn.max(lsn);
            let mut after = checkpoint.clone();
            if lsn > after.lsn {
                skip_to(&mut after, lsn);
            }
            backlog.read_rows(database, Stretch { after: &after, ..stretch }, &mut each, &mut unread).await?;
        }
        Ok(unread)
    }

    async fn read_rows(
        self,
        database: Database<'_>,
        stretch: Stretch<'_>,
        each: &mut impl AsyncFnMut(&DeadLetter, &OutboxEncoder) -> Result<(), Fault>,
        unread: &mut Unread,
    ) -> Result<(), Fault> {
        let mut reader = self.start(database.connector, database.catalog, stretch.after).await?;
        reader.skip_ordinary_tables();
        // A dead letter has the row's cells and an event does not, so every row is kept as a dead letter.
        reader.decoder.filter.keeps_every_row = true;
        reader.decoder.unreadable = Some(std::mem::take(&mut unread.rows_by_source));
        let mut encoders = EncoderCache::default();
        let mut fault = None;
        while reader.reached < stretch.end && fault.is_none() {
            fault = reader.next(database.session).await.err();
            for row in reader.take_bad_rows() {
                let is_in_stretch =
                    row.position.parse().is_ok_and(|at: Position| at.commit_lsn < stretch.end);
                if is_in_stretch && let Ok(encoder) = encoders.get(&reader.decoder, &row) {
                    each(&row, encoder).await?;
                }
            }
        }
        unread.from_lsn = None;
        if let Some(fault) = fault {
            // An outage or a missing permission says nothing about the WAL, so it fails the command.
            if fault.class == Class::Retry || matches!(fault.code, Code::PostgresSetup | Code::PostgresDenied)
            {
                return Err(fault);
            }
            unread.from_lsn = Some(reader.reached.max(reader.stream.failed_at.unwrap_or(stretch.after.lsn)));
            unread.fault.get_or_insert(fault);
        }
        unread.rows_by_source = reader.decoder.unreadable.unwrap_or_default();
        Ok(())
    }

    /// Calls `each` with the outbox's index and the event id of every outbox row that is committed by now and
    /// that `checkpoint` does not cover. A bad row that would stop a run is left out.
    pub async fn event_ids(
        self,
        connector: &Arc<Connector>,
        session: &Session,
        checkpoint: &Checkpoint,
        mut each: impl FnMut(usize, Option<&[u8]>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let end = Server::mark_wal_position(session).await?;
        let catalog = Catalog::read(session, connector).await?;
        let mut reader = self.start(connector, &catalog, checkpoint).await?;
        reader.skip_ordinary_tables();
        while reader.reached < end {
            let batch = reader.next(session).await?;
            for event in batch.events().filter(|event| event.source_index() < connector.outboxes.len()) {
                each(event.source_index(), event.header(header::ID))?;
            }
            for row in reader.take_bad_rows() {
                if let Some(source) = reader.decoder.relations.source_index(row.shape.oid, &row.shape.table)
                    && connector.outboxes.get(source).is_some_and(|outbox| outbox.keeps_bad_rows)
                {
                    each(source, row.id.as_deref())?;
                }
            }
        }
        Ok(())
    }
}

fn with_random_slot(connector: &Connector, prefix: &str) -> Settings {
    Settings { slot: format!("{prefix}_{:016x}", fastrand::u64(..)), ..connector.postgres.clone() }
}

/// Moves `checkpoint` to `lsn`, which lies between two transactions.
pub fn skip_to(checkpoint: &mut Checkpoint, lsn: Lsn) {
    checkpoint.lsn = lsn;
    checkpoint.cursor = None;
    checkpoint.last_transaction = None;
    checkpoint.blocked_tables.retain(|_, from| from.commit_lsn >= lsn);
}

/// Decodes the stream of a temporary slot.
pub struct SlotReader {
    stream: Stream,
    reporter: Reporter,
    decoder: Decoder,
    has_begun: bool,
    /// Every commit below this has been returned.
    pub reached: Lsn,
}

impl SlotReader {
    /// Waits for more of the stream, and returns it as a batch, which may be empty.
    pub async fn next(&mut self, session: &Session) -> Result<Batch, Fault> {
        self.next_within(session, Duration::MAX).await
    }

    /// Like [`SlotReader::next`], but returns an empty batch if nothing arrives within `timeout`.
    pub async fn next_within(&mut self, session: &Session, timeout: Duration) -> Result<Batch, Fault> {
        // The first call must not wait, because the messages that came with the stream's start are buffered.
        if std::mem::replace(&mut self.has_begun, true) {
            tokio::select! {
                biased;
                filled = tokio::time::timeout(timeout, self.stream.fill()) => filled.unwrap_or(Ok(()))?,
                fault = self.reporter.failure() => return Err(fault),
            }
        }
        let mut batch = Batch::default();
        let outcome = self.decode(session, &mut batch).await;
        // This also runs after a fault, so that the caller knows how far the WAL could be read.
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
            if self.decoder.needs_reading() {
                describe::serve(&mut self.decoder, session).await?;
            }
        }
        Ok(())
    }

    /// See [`Decoder::publish_boundaries`].
    pub fn publish_boundaries(&mut self) {
        self.decoder.publish_boundaries();
    }

    pub fn skip_ordinary_tables(&mut self) {
        self.decoder.publishes_tables = false;
    }

    /// Returns the rows since the last call that could not become events. They pile up until this is called.
    pub fn take_bad_rows(&mut self) -> Vec<DeadLetter> {
        std::mem::take(&mut self.decoder.filter.new_dead_letters)
    }

    /// Lets the temporary slot release the WAL that has been read.
    pub fn confirm(&self) {
        self.reporter.confirm(self.reached);
    }
}

/// Returns a filter that turns every bad row into a dead letter. It never fails, and never holds a later event.
pub fn lenient_filter(connector: &Connector) -> DeadLetterFilter {
    DeadLetterFilter {
        keeps_bad_rows: vec![true; connector.sources().count()],
        max_event_bytes: usize::MAX,
        limit: u64::MAX,
        never_holds: true,
        ..DeadLetterFilter::default()
    }
}
