//! Reads the rows that an unfinished backfill has not published. `--from-table` replaces that backfill, and
//! some of its rows may have been deleted from their table since.

use outfall_core::capture::OutboxEncoder;
use outfall_core::checkpoint::{Checkpoint, TrackedTable};
use outfall_core::event::{DeadLetter, Lsn, Position};
use outfall_core::fault::Fault;

use crate::backfill::work_table;
use crate::config::Connector;
use crate::ops::inspection::Database;
use crate::pipeline;
use crate::postgres::schema;

/// Calls `each` with every remaining row that the connector file can still read, and with the encoder for it.
pub async fn rows(
    database: Database<'_>,
    stored: &Checkpoint,
    mut each: impl AsyncFnMut(&DeadLetter, &OutboxEncoder) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let Database { connector, session, catalog } = database;
    if stored.backfill.remaining() == 0 || !schema::BACKFILL.are_usable(session).await? {
        return Ok(());
    }
    let session = session.connect_again().await?;
    let tracked = catalog.tracked_sources();
    let max_bytes = Connector::MAX_DEAD_LETTER_ROW_BYTES;
    let mut done = stored.backfill.done;
    for part in &stored.backfill.parts {
        let after = done;
        done = done.max(part.last_number);
        let Some(source) = TrackedTable::find(&tracked, part.table_oid, &part.table) else { continue };
        let column_history = catalog.outbox_tables.get(source).map(|table| &table.column_history);
        let Ok(encoder) = pipeline::outbox_encoder(connector, source, &part.shape(), column_history) else {
            continue;
        };
        let mut rows = work_table::rows(&session, &connector.postgres.slot, part, after, max_bytes).await?;
        while let Some(row) = rows.next().await? {
            let cells = row.cells()?;
            if cells.bytes > max_bytes {
                continue;
            }
            let position = Position {
                generation: stored.generation,
                commit_lsn: stored.lsn,
                change_lsn: Lsn::ZERO,
                index: cells.number,
            };
            let row = encoder.dead_letter(&cells.values, position, part.snapshot_time_ms, None);
            each(&row, &encoder).await?;
        }
    }
    Ok(())
}
