//! Decides whether a stale table gets a resync by itself, and tells the operator if it does not.

use std::collections::BTreeMap;

use outfall_core::capture::TableConfig;
use outfall_core::checkpoint::{
    Checkpoint, DeleteRefusal, Resync, automatic_obstacle, resync_for, resync_obstacle,
};
use outfall_core::description::{StaleRows, Staleness, TableDescription};
use outfall_core::fault::Fault;
use outfall_core::text::shell_word;
use serde::Serialize;

use crate::config::{Connector, Source};

pub const REENCODED_KEYS_HARM: &str =
    "a consumer that decodes keys would take a delete of such a key for a delete of the row";
pub const DELETE_REENCODED_KEYS: &str = "`reencoded_keys = \"delete\"`";

/// Returns the number and the section under which the table is published. `None` if it is dropped, or if the connector
/// file no longer selects it.
pub fn source_of<'a>(connector: &'a Connector, table: &TableDescription) -> Option<(usize, &'a TableConfig)> {
    if table.dropped_at.is_some() || table.settings.is_none() {
        return None;
    }
    let source = connector.table_source(&table.name)?;
    match connector.source(source) {
        Source::Table(section) => Some((source, section)),
        _ => None,
    }
}

/// Returns the resync that starts by itself for a stale table, or else why none does.
pub fn automatic_resync<'a>(
    section: &TableConfig,
    (table, stale): (&TableDescription, &Staleness),
    tables: impl Iterator<Item = &'a TableDescription>,
) -> Result<Resync, Obstacle> {
    let refusal = stale.has_extra_keys.then(|| DeleteRefusal::find(section, table, tables)).flatten();
    if let Some(why) = resync_obstacle(table) {
        return Err(Obstacle { why: why.into(), is_repairable: false });
    }
    if stale.has_only_unproven_keys() {
        let why = "nothing proves that this connector published those keys for this table".into();
        return Err(Obstacle { why, is_repairable: false });
    }
    if stale.has_only_reencoded_keys() && !section.deletes_reencoded_keys {
        return Err(Obstacle {
            why: format!("{REENCODED_KEYS_HARM} ({DELETE_REENCODED_KEYS} allows such deletes)"),
            is_repairable: false,
        });
    }
    if let Some(refusal) = refusal.as_ref().filter(|_| stale.rows == StaleRows::None) {
        return Err(Obstacle {
            why: format!("it may get no deletes, since {refusal}"),
            is_repairable: false,
        });
    }
    match automatic_obstacle(section, table) {
        Some(why) => Err(Obstacle { why: why.into(), is_repairable: true }),
        None => Ok(resync_for(table, stale, stale.has_extra_keys && refusal.is_none())),
    }
}

/// Why a stale table gets no resync by itself.
pub struct Obstacle {
    /// A clause that can follow "because".
    why: String,
    /// Whether a resync that an operator asks for would repair the topic.
    is_repairable: bool,
}

/// A table whose topic does not fold to it. `outfall status --json` prints these fields under their own names.
#[derive(Debug, Serialize)]
pub struct StaleTable {
    pub table: String,
    pub reason: String,
    pub is_resyncing: bool,
    /// Why no resync starts by itself.
    pub obstacle: Option<String>,
    /// Why the last resync has failed, if a worker has reported that.
    pub failure: Option<Fault>,
    /// Whether a resync can repair the topic.
    pub is_repairable: bool,
    /// The command that repairs the topic. If none can, it is the one that accepts the topic as it is.
    pub command: String,
}

impl StaleTable {
    pub fn new(connector: &Connector, table: &TableDescription, obstacle: Option<Obstacle>) -> StaleTable {
        let name = table.name.to_string();
        let is_repairable = obstacle.as_ref().is_none_or(|obstacle| obstacle.is_repairable);
        let flag = if is_repairable { "" } else { " --dismiss" };
        StaleTable {
            command: format!(
                "outfall resync {} --table {}{flag}{}",
                shell_word(&connector.file),
                shell_word(&name),
                connector.command_flags
            ),
            table: name,
            reason: table.stale.iter().map(|stale| stale.reason.clone()).collect(),
            is_resyncing: false,
            failure: None,
            is_repairable,
            obstacle: obstacle.map(|obstacle| obstacle.why),
        }
    }

    /// `failures` says why a worker's last resync of a table has failed, by the table's name.
    pub fn list(
        connector: &Connector,
        checkpoint: &Checkpoint,
        failures: &BTreeMap<String, Fault>,
    ) -> Vec<StaleTable> {
        let describe = |(oid, table): (u32, &TableDescription)| {
            let stale = table.stale.as_ref()?;
            let (_, section) = source_of(connector, table)?;
            let is_resyncing = checkpoint.snapshots.iter().any(|snapshot| snapshot.oid == oid);
            let tables = checkpoint.descriptions.values().map(|other| &**other);
            let obstacle = automatic_resync(section, (table, stale), tables).err().filter(|_| !is_resyncing);
            let failure = failures.get(&table.name.to_string()).cloned();
            Some(StaleTable { is_resyncing, failure, ..StaleTable::new(connector, table, obstacle) })
        };
        checkpoint.descriptions.iter().filter_map(|(oid, table)| describe((*oid, table))).collect()
    }

    /// Says in whole sentences what is wrong, and what happens next.
    pub fn explain(&self) -> String {
        let StaleTable { table, reason, command, .. } = self;
        let next = match (&self.obstacle, &self.failure) {
            _ if self.is_resyncing => "A resync is under way.".to_owned(),
            (Some(why), _) if !self.is_repairable => {
                format!(
                    "No resync can repair that, because {why}. To accept the topic as it is, run `{command}`."
                )
            }
            (Some(why), _) => format!("No resync starts by itself, because {why}. Run `{command}`."),
            (None, Some(fault)) => format!("Its resync has failed: {fault} Then run `{command}`."),
            (None, None) => format!(
                "A running connector resyncs it if it may read the table and its topic. If that fails, `{command}` shows why."
            ),
        };
        format!("the topic of {table} is stale, because {reason}. {next}")
    }
}
