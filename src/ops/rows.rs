//! An outbox's rows as events, with their payloads as they are stored.

use super::pending::lenient;
use crate::event::{Batch, Checkpoint, Fault, Lsn, Publication, Source};
use crate::postgres::backfill::{Selection, View};
use crate::postgres::table::Table;
use crate::run::{Batches, Connector};

/// A row that makes no event is left out. `each` must not use the view.
pub async fn visit(
    connector: &Connector,
    view: &View,
    (outbox, table): (usize, &Table),
    condition: String,
    mut each: impl AsyncFnMut(&Batch) -> Result<(), Fault>,
) -> Result<(), Fault> {
    table.require_reading(&view.session)?;
    let source = Source {
        system_id: String::new(),
        timeline: 0,
        database_oid: 0,
        database: String::new(),
        slot: String::new(),
    };
    let blank = Checkpoint::first(Lsn::ZERO, source, Publication { name: String::new(), oid: 0 }, Vec::new());
    let (checkpoint, bare) = (Checkpoint { letter_writes: Some(0), ..blank }, connector.without_contracts());
    let (part, mut sieve) = (view.part(table, u64::MAX), lenient(&bare));
    let rows = view.rows(&Selection::unordered(table, condition), 0, Connector::MAX_KEPT_ROW_BYTES).await?;
    let mut batches = Batches::new(&bare, Some(outbox), &part, &checkpoint, 0, rows)?;
    while let Some(batch) = batches.next(&mut sieve).await? {
        each(&batch).await?;
        sieve.letters.clear();
    }
    Ok(())
}
