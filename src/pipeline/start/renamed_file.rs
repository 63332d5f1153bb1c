//! Detects a first start that is really caused by a renamed connector file.
//!
//! A connector without a `name` is named after its file, and its slot after the connector. So renaming the file
//! would abandon the old slot and the events that wait in it. During a rolling deploy, both connectors would publish.

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{printable, quoted};

use crate::config::Connector;
use crate::pipeline::catalog::Catalog;
use crate::postgres::Session;
use crate::postgres::catalog::publication;

/// Fails if the connector is named after its file, and another Outfall connector's slot covers one of its tables.
/// Call this only for a connector that has no slot yet.
pub async fn check_not_renamed(
    connector: &Connector,
    session: &Session,
    catalog: &Catalog,
) -> Result<(), Fault> {
    if !connector.origin.is_named_by_file {
        return Ok(());
    }
    let tables: Vec<_> = catalog.all_tables().cloned().collect();
    let Some((slot, table)) = publication::other_slots(session, &connector.postgres, &tables).await?.pop()
    else {
        return Ok(());
    };
    let name = quoted(&connector.name);
    let table = printable(table.as_bytes());
    let cause = format!(
        "the connector is called {name} after its file and has no slot, but the slot {} of an Outfall connector \
         already covers {table}, so the file may have been renamed",
        quoted(&slot)
    );
    let fix = format!(
        "To continue with that slot and the events that wait in it, set `name` to the file's old name, without its extension. \
         If this is a second connector, set `name = {name}`."
    );
    Err(Fault::new(Code::NameClash, cause, fix))
}
