//! Keeps clean-up from deleting the rows that an earlier `where` left out. Under a wider `where` they would look published.

use outfall_core::capture::RowFilter;
use outfall_core::checkpoint::Checkpoint;
use outfall_core::fault::Fault;

use super::sql::next_transaction;
use crate::config::Connector;
use crate::pipeline::Catalog;
use crate::postgres::Session;

/// Records each outbox's `where`. If an earlier one has changed, the rows that exist now count as possibly unpublished.
pub async fn spare_filtered_rows(
    connector: &Connector,
    session: &Session,
    catalog: &Catalog,
    checkpoint: &mut Checkpoint,
) -> Result<(), Fault> {
    for (section, source) in connector.outboxes.iter().zip(catalog.tracked_sources()) {
        let Some(index) = source.find_in(&checkpoint.tables) else { continue };
        let tracked = &mut checkpoint.tables[index];
        let filter = section.filter.as_ref().map(RowFilter::fingerprint);
        if tracked.filter == filter {
            continue;
        }
        if tracked.filter.is_some() {
            tracked.unpublished_below = Some(next_transaction(session).await?);
        }
        tracked.filter = filter;
        checkpoint.revision += 1;
    }
    Ok(())
}
