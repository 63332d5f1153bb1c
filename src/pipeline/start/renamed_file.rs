//! Notices a first start that is really a renamed file. The old slot would be left behind with the events
//! that wait in it, or the two connectors would both publish during a rolling deploy.

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{printable, quoted};

use crate::config::Connector;
use crate::pipeline::catalog::Catalog;
use crate::postgres::Session;
use crate::postgres::catalog::publication;

/// For a connector that has no slot yet.
pub async fn check_not_renamed(
    connector: &Connector,
    session: &Session,
    survey: &Catalog,
) -> Result<(), Fault> {
    if !connector.origin.is_named_by_file {
        return Ok(());
    }
    let tables = Vec::from_iter(survey.all_tables().cloned());
    if let Some((slot, table)) = publication::other_slots(session, &connector.postgres, &tables).await?.pop()
    {
        let (name, table) = (quoted(&connector.name), printable(table.as_bytes()));
        let cause = format!(
            "the connector is called {name} after its file and has no slot, but the slot {} of an Outfall connector \
             already covers {table}, so the file may have been renamed",
            quoted(&slot)
        );
        let fix = format!(
            "To carry on with that slot and the events that wait in it, set `name` to the file's old name, without its extension. \
             If this is a second connector, set `name = {name}`."
        );
        return Err(Fault::new(Code::NameClash, cause, fix));
    }
    Ok(())
}
