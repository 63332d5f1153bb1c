//! Tells the operator of the tables that are blocked, and keeps asking the registry for their schemas.

use std::time::Duration;

use outfall_core::checkpoint::Checkpoint;
use outfall_core::fault::{Code, Fault, Reason};
use outfall_core::text::shell_word;

use super::decoder::Blockage;
use super::status::SharedStatus;
use crate::config::Connector;

const RETRY_INTERVAL: Duration = Duration::from_secs(3);

/// Shows the blockage in the status, and logs it if its cause is new.
pub fn report(connector: &Connector, status: &SharedStatus, mut blockage: Blockage) {
    let table = blockage.table.to_string();
    let Fault { code, cause, fix, .. } = &mut blockage.fault;
    *cause = format!("{table} is blocked, and its changes wait in the WAL: {cause}");
    if *code == Code::SchemaRefused && blockage.predecessor.is_none() {
        *fix += &format!(
            " Or undo the migration, and give up the waiting changes with `outfall resync {} --table {} --skip-blocked`.",
            Fault::FILE,
            shell_word(&table)
        );
    }
    blockage.fault = connector.complete_fix(blockage.fault);
    let fault = blockage.fault.clone();
    let earlier = status.with(|status| status.blockages.insert(blockage.oid, blockage));
    if earlier.is_none_or(|earlier| earlier.fault != fault) {
        tracing::warn!(code = fault.code.name(), "{fault} The other sources are still being published.");
    }
}

/// Returns once the registry has all the schemas of a blocked table. The next run then lets that table catch up.
pub async fn wait_for_any(connector: &Connector, status: &SharedStatus) {
    let Some(schemas) = &connector.derived_schemas else { return std::future::pending().await };
    loop {
        tokio::time::sleep(RETRY_INTERVAL).await;
        let mut is_any_ready = false;
        for blockage in status.with(|status| Vec::from_iter(status.blockages.values().cloned())) {
            if let Some(predecessor) = blockage.predecessor {
                is_any_ready |= status.with(|status| !status.blockages.contains_key(&predecessor));
                continue;
            }
            let schemas = schemas.clone();
            let wanted = blockage.schemas.clone();
            let span = tracing::Span::current();
            let ask =
                move || span.in_scope(|| wanted.iter().try_for_each(|schema| schemas.ask(schema).map(drop)));
            match tokio::task::spawn_blocking(ask).await {
                Ok(Ok(())) => {
                    tracing::info!("{} is no longer blocked, and now catches up", blockage.table);
                    is_any_ready = true;
                }
                // The next run stops with this fault.
                Ok(Err(fault)) if fault.reason == Reason::RegistryReplaced => is_any_ready = true,
                // The operator may have given up the table's changes meanwhile.
                Ok(Err(fault)) if status.with(|status| status.blockages.contains_key(&blockage.oid)) => {
                    report(connector, status, Blockage { fault, ..blockage });
                }
                _ => {}
            }
        }
        if is_any_ready {
            return;
        }
    }
}

/// Warns of the blocked tables that the connector file no longer selects. This run gives up their changes.
pub fn warn_of_departed(connector: &Connector, checkpoint: &Checkpoint) {
    for table in checkpoint.blocked_tables.keys().filter_map(|oid| checkpoint.descriptions.get(oid)) {
        if table.names().all(|name| connector.table_source(name).is_none()) {
            tracing::warn!(
                "{} has left the connector, so the changes that waited while it was blocked are given up",
                table.name
            );
        }
    }
}

/// The name of each table that `checkpoint` has as blocked, with its OID.
pub fn names(checkpoint: &Checkpoint) -> impl Iterator<Item = (u32, String)> {
    checkpoint.blocked_tables.keys().map(|oid| {
        let description = checkpoint.descriptions.get(oid);
        (*oid, description.map_or_else(|| format!("the table with the OID {oid}"), |it| it.name.to_string()))
    })
}
