//! Asks the registry whether it accepts the schemas that are derived from the connector's tables.

use outfall_core::checkpoint::Checkpoint;
use outfall_core::fault::Fault;
use outfall_core::text::quoted;

use super::report::Report;
use crate::config::Connector;
use crate::ops::derived_schemas;
use crate::pipeline::Catalog;
use crate::postgres::Session;
use crate::registry::{Registry, Standing};

pub async fn check(
    connector: &Connector,
    session: &Session,
    catalog: &Catalog,
    checkpoint: Option<&Checkpoint>,
    report: &mut Report,
) -> Result<(), Fault> {
    let (Some(settings), Some(_)) = (&connector.registry, &connector.derived_schemas) else { return Ok(()) };
    let registry = Registry::new(settings)?;
    for source in derived_schemas::list(connector, session, catalog, checkpoint).await? {
        let subject = quoted(&source.schema.subject);
        match source.standing(&registry, settings.may_register)? {
            Standing::Refused(fault) => report.problems.push(fault),
            Standing::New { latest_version: Some(latest) } => report.notes.push(format!(
                "the next record of {} registers a new schema in the subject {subject}, which has version {latest} now.",
                source.table
            )),
            Standing::Registered { version, latest_version } if version < latest_version => report.notes.push(format!(
                "{} has version {version} of the subject {subject}, whose latest version is {latest_version}.",
                source.table
            )),
            Standing::New { .. } | Standing::Registered { .. } => {}
        }
    }
    Ok(())
}
