//! Reads what waits in a connector's slot, through a temporary copy of the slot. It takes nothing
//! from the connector, which may be running or not.

use std::sync::Arc;

use crate::capture::{Sieve, header};
use crate::event::{Batch, Checkpoint, Entry, Fault, Lsn, Mark, TrackedTable};
use crate::postgres::{Replication, Server, Session, Settings};
use crate::run::{Connector, Decoder};

pub struct Pending {
    link: Replication,
    settings: Settings,
    /// Every commit below this had been dealt with when the copy was made.
    pub slot_lsn: Lsn,
}

impl Pending {
    pub async fn open(connector: &Connector, session: &Session) -> Result<Pending, Fault> {
        let settings = Settings {
            slot: format!("outfall_copy_{:016x}", fastrand::u64(..)),
            ..connector.postgres.clone()
        };
        let (mut link, _) = Replication::connect(session).await?;
        let slot_lsn = link.borrow_slot(&connector.postgres.slot, &settings.slot).await?;
        Ok(Pending { link, settings, slot_lsn })
    }

    /// Hands over the outbox and the id of each row that is committed by now and that `checkpoint` does
    /// not cover. It leaves out a bad row that would stop a run, and fails wherever else a run would.
    pub async fn read(
        self,
        connector: &Arc<Connector>,
        session: &Session,
        tables: &[TrackedTable],
        checkpoint: &Checkpoint,
        mut each: impl FnMut(usize, Option<&[u8]>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let end = Server::mark_now(session).await?;
        let (mut stream, _reporter) =
            self.link.start(&self.settings).await?.ok_or_else(|| Fault::internal("the copy of the slot"))?;
        stream.limit_rows_to(Connector::MAX_KEPT_ROW_BYTES);
        let mut decoder = Decoder::new(connector.clone(), tables, checkpoint, self.slot_lsn);
        decoder.sieve = lenient(connector);
        loop {
            let (mut batch, mut is_done) = (Batch::default(), false);
            while let Some(message) = stream.buffered()? {
                decoder.handle(message, &mut batch)?;
            }
            for entry in batch.entries() {
                match entry {
                    Entry::Event(event) => each(event.outbox(), event.header(header::ID))?,
                    Entry::Mark(Mark::Commit { end_lsn: lsn } | Mark::Idle { lsn, .. }) => {
                        is_done |= lsn >= end
                    }
                    Entry::Mark(_) => {}
                }
            }
            for letter in std::mem::take(&mut decoder.sieve.letters) {
                decoder
                    .find(letter.shape.oid, &letter.shape.table)
                    .filter(|outbox| connector.outboxes[*outbox].keeps_bad_rows)
                    .map_or(Ok(()), |outbox| each(outbox, letter.id.as_deref()))?;
            }
            if is_done {
                return Ok(());
            }
            stream.fill().await?;
        }
    }
}

/// Turns a bad row into a letter, and never into a fault.
pub fn lenient(connector: &Connector) -> Sieve {
    Sieve {
        keeps_bad_rows: vec![true; connector.outboxes.len()],
        max_event_bytes: usize::MAX,
        limit: u64::MAX,
        never_holds: true,
        ..Sieve::default()
    }
}
