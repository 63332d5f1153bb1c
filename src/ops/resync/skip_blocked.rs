//! Checks a request to give up a blocked table's changes.

use outfall_core::checkpoint::Checkpoint;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use crate::config::Connector;
use crate::ops::{Proposal, derived_schemas};
use crate::pipeline::{Catalog, blocked_tables};
use crate::postgres::Session;
use crate::postgres::catalog::table::Table;
use crate::registry::{Registry, Standing};

/// Describes the request, and returns the blocked table's OID. That table may have been dropped or replaced, so it is found
/// among the checkpoint's. `present` is the table that has the `wanted` name now.
pub async fn propose(
    connector: &Connector,
    (session, catalog): (&Session, &Catalog),
    checkpoint: &Checkpoint,
    wanted: &str,
    present: Option<&Table>,
) -> Result<(Proposal, u32), Fault> {
    let full_name = present.map_or(wanted.to_owned(), |table| table.name.to_string());
    let named = blocked_tables::names(checkpoint).filter(|(_, name)| *name == full_name);
    let Some((oid, name)) = named.min_by_key(|(oid, _)| checkpoint.blocked_tables[oid]) else {
        let fix = "Name the table as `outfall status` shows it, or leave out --skip-blocked.";
        return Err(Fault::new(Code::File, format!("{} is not blocked", quoted(wanted)), fix));
    };
    let mut steps = vec![format!("Give up the changes of {name} that wait in the WAL.")];
    if let (Some(table), Some(settings)) = (present.filter(|table| table.oid == oid), &connector.registry) {
        let registry = Registry::new(settings)?;
        let schemas = derived_schemas::list(connector, session, catalog, Some(checkpoint)).await?;
        for source in schemas.iter().filter(|source| source.table == table.name) {
            if let Standing::Refused(fault) = source.standing(&registry, settings.may_register)? {
                let fix =
                    format!("Undo the migration first, or the table would be blocked again. {}", fault.fix);
                return Err(Fault { fix, ..fault });
            }
        }
        steps.push("Resync the table, if it has a key and its first snapshot has finished.".into());
    }
    Ok((Proposal { steps, warnings: vec!["Consumers never see those changes.".into()] }, oid))
}
