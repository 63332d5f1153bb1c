//! Reads what is left of a backfill. `--from-table` replaces that backfill, and some of its rows may by now
//! exist nowhere else.

use outfall_core::capture::OutboxEncoder;
use outfall_core::checkpoint::{Checkpoint, TrackedTable};
use outfall_core::event::{DeadLetter, Lsn, Position};
use outfall_core::fault::Fault;

use crate::backfill::work_table;
use crate::config::Connector;
use crate::pipeline::{self, Catalog};
use crate::postgres::{Session, schema};

/// Hands over each row of an outbox that the file can still read, with its binding.
pub async fn rows(
    connector: &Connector,
    (session, survey): (&Session, &Catalog),
    stored: &Checkpoint,
    mut each: impl AsyncFnMut(&DeadLetter, &OutboxEncoder) -> Result<(), Fault>,
) -> Result<(), Fault> {
    if stored.backfill.remaining() == 0 || !schema::BACKFILL.are_usable(session).await? {
        return Ok(());
    }
    let (session, tracked, mut done) =
        (session.connect_again().await?, survey.tracked(), stored.backfill.done);
    for part in &stored.backfill.parts {
        let after = done;
        done = done.max(part.last_number);
        let Some(source) = TrackedTable::find(&tracked, part.table_oid, &part.table) else { continue };
        let lineage = survey.tables.get(source).map(|table| &table.column_history);
        let Ok(binding) = pipeline::outbox_encoder(connector, source, &part.shape(), lineage) else {
            continue;
        };
        let max_bytes = Connector::MAX_DEAD_LETTER_ROW_BYTES;
        let mut rows = work_table::rows(&session, &connector.postgres.slot, part, after, max_bytes).await?;
        while let Some(row) = rows.next().await? {
            let cells = row.cells()?;
            let position = Position {
                generation: stored.generation,
                commit_lsn: stored.lsn,
                change_lsn: Lsn::ZERO,
                index: cells.number,
            };
            if cells.bytes <= max_bytes {
                each(&binding.dead_letter(&cells.values, position, part.snapshot_time_ms, None), &binding)
                    .await?;
            }
        }
    }
    Ok(())
}
