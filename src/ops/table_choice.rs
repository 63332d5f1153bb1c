//! Decides which of a connector's tables a command covers, from its `--table` and `--where`.

use outfall_core::event::Identifier;
use outfall_core::fault::{Code, Fault, Reason};
use outfall_core::text::{quoted, shell_word};

use super::{MAX_LISTED_NAMES, user_condition};
use crate::pipeline::Catalog;
use crate::postgres::Session;
use crate::postgres::catalog::table::Table;

/// Indexes into a validated catalog's `outbox_tables` and `ordinary_tables`.
pub struct TableChoice {
    pub outboxes: Vec<usize>,
    pub ordinary_tables: Vec<usize>,
}

impl TableChoice {
    /// Chooses the table called `name`, or every table. The schema may be left out if only one table has that name.
    pub fn new(catalog: &Catalog, name: Option<&str>) -> Result<TableChoice, Fault> {
        let outbox_count = catalog.outbox_tables.len();
        let tables = Vec::from_iter(catalog.outbox_tables.iter().chain(&catalog.ordinary_tables));
        let indexes = match name {
            Some(name) => vec![find(&tables, name)?],
            None => Vec::from_iter(0..tables.len()),
        };
        Ok(TableChoice {
            outboxes: indexes.iter().copied().filter(|index| *index < outbox_count).collect(),
            ordinary_tables: indexes.iter().filter_map(|index| index.checked_sub(outbox_count)).collect(),
        })
    }

    /// Fails if several tables are chosen, and the SQL `condition` does not fit one of them. With one table, the
    /// command's own query reports that.
    pub async fn check_condition(
        &self,
        session: &Session,
        catalog: &Catalog,
        condition: Option<&str>,
    ) -> Result<(), Fault> {
        if condition.is_none() || self.outboxes.len() + self.ordinary_tables.len() < 2 {
            return Ok(());
        }
        let outboxes = self.outboxes.iter().map(|index| &catalog.outbox_tables[*index]);
        for table in outboxes.chain(self.ordinary_tables.iter().map(|index| &catalog.ordinary_tables[*index]))
        {
            table.require_reading(session)?;
            let sql = format!("SELECT FROM {} WHERE {} LIMIT 0", table.name.sql(), user_condition(condition));
            let outcome = session.query(&format!("apply --where to {}", table.name), &sql).await;
            outcome.map_err(|fault| match (&fault.reason, fault.code) {
                (Reason::Sqlstate(_), Code::PostgresSetup) => Fault {
                    fix: "The condition applies to each table. Choose one with --table, or correct the condition."
                        .into(),
                    ..fault
                },
                _ => fault,
            })?;
        }
        Ok(())
    }
}

/// Returns the command that publishes an ordinary table's rows again.
pub fn resync_command(file: &str, table: &Table) -> String {
    format!("outfall resync {file} --table {}", shell_word(&table.name.to_string()))
}

fn find(tables: &[&Table], name: &str) -> Result<usize, Fault> {
    let path = Identifier::parse_path(name).unwrap_or_default();
    let (schema, table) = match &path[..] {
        [table] => (None, Some(table)),
        [schema, table] => (Some(schema), Some(table)),
        _ => (None, None),
    };
    let mut found = Vec::from_iter(tables.iter().copied().enumerate());
    if let Some(schema) = schema {
        keep_named(&mut found, Some(schema), |table| &table.name.schema);
    }
    keep_named(&mut found, table, |table| &table.name.name);
    let (cause, candidates) = match &found[..] {
        [(index, _)] => return Ok(*index),
        [] => ("the connector publishes no such table", tables.to_vec()),
        _ => ("several schemas have such a table", found.iter().map(|(_, table)| *table).collect()),
    };
    let names = Vec::from_iter(candidates.iter().take(MAX_LISTED_NAMES).map(|table| table.name.to_string()));
    let fix = match candidates.len() {
        0 => "Leave --table out.".to_owned(),
        count if count > names.len() => format!("Name one of its tables, such as: {}.", names.join(", ")),
        _ => format!("Name one of these: {}.", names.join(", ")),
    };
    Err(Fault::new(Code::File, format!("--table is {}, but {cause}", quoted(name)), fix))
}

/// Keeps the tables whose `part` is the name that `wanted` refers to.
fn keep_named(tables: &mut Vec<(usize, &Table)>, wanted: Option<&Identifier>, part: impl Fn(&Table) -> &str) {
    let mut names = Vec::from_iter(tables.iter().map(|(_, table)| part(table).to_owned()));
    names.sort();
    names.dedup();
    let index = wanted.and_then(|wanted| wanted.find(names.iter().map(String::as_str)));
    tables.retain(|(_, table)| index.is_some_and(|index| part(table) == names[index]));
}
