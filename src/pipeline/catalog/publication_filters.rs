//! Checks a publication that has a row filter or a column list for one of the connector's tables.
//!
//! Postgres then sends only a part of the table, so a `[[table]]` section must accept that explicitly. Every query for
//! the table's rows applies the same row filter. A column that the list lacks must be one that the section leaves out,
//! so that no query reads it either.

use outfall_core::capture::{TableConfig, Treatment};
use outfall_core::event::Identifier;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::read::Catalog;
use crate::config::Connector;
use crate::postgres::catalog::table::Table;

impl Catalog {
    /// Returns a fault for each table whose row filter or column list does not fit the connector file.
    pub(super) fn publication_filter_problems(&self, connector: &Connector) -> Vec<Fault> {
        let mut problems = Vec::new();
        let states = [&self.publication, &self.table_publication];
        for (spec, state) in self.publication_specs(&connector.postgres).iter().zip(states) {
            let Some(state) = state else { continue };
            let publication = Identifier::quote_if_needed(&state.publication.name);
            for (table, listed_columns) in state.filtered_tables(spec) {
                let source = self.ordinary_sources().find(|(_, ordinary)| ordinary.oid == table.oid);
                problems.extend(match source.and_then(|(source, _)| connector.source(source).table()) {
                    Some(section) if section.accepts_publication_filter => listed_columns
                        .and_then(|listed| unlisted_column(&publication, section, table, listed)),
                    section => Some(unexpected_filter(&publication, table, section.is_some())),
                });
            }
        }
        problems
    }
}

fn unexpected_filter(publication: &str, table: &Table, is_ordinary: bool) -> Fault {
    let table = &table.name;
    let cause = format!(
        "the publication {publication} has a row filter or a column list for {table}, so events could be missing or incomplete"
    );
    let mut fix = format!(
        "To publish every row and column, also those that the publication now hides, run \
         BEGIN; ALTER PUBLICATION {publication} DROP TABLE {table}; ALTER PUBLICATION {publication} ADD TABLE {table}; COMMIT; \
         If the connector has ever run, then run `outfall recover {} --from-table`.",
        Fault::FILE
    );
    if is_ordinary {
        fix = format!(
            "To publish only that part of the table, set `filtered_publication = \"accept\"` in its section. {fix}"
        );
    }
    Fault::new(Code::Publication, cause, fix)
}

/// Returns the fault for a column that the section uses, and whose number is not in `listed`.
fn unlisted_column(publication: &str, section: &TableConfig, table: &Table, listed: &[u16]) -> Option<Fault> {
    let is_used = |name: &str| {
        section.treatment(std::slice::from_ref(&table.name), name) != Treatment::Withhold
            || section.filters_by(name)
    };
    let mut unlisted =
        table.definition.streamed_attributes().filter(|attribute| !listed.contains(&attribute.number));
    let column = quoted(&unlisted.find(|attribute| is_used(&attribute.column.name))?.column.name);
    Some(Fault::new(
        Code::Publication,
        format!(
            "the publication {publication} does not send the column {column} of {}, which its section uses",
            table.name
        ),
        "List the publication's columns in the section's `columns`, so that snapshots have the same ones as changes.",
    ))
}
