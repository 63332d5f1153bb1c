//! Translates the options for Debezium's snapshots into each section's `backfill` and `backfill_where`.

use outfall_core::capture::Pattern;

use super::name_adjustment::SectionKind;
use super::option_reader::OptionReader;
use super::targets::Target;
use super::toml_builder::SectionBuilder;
use crate::backfill::select_statement;

const MODE: &str = "snapshot.mode";
const LIST: &str = "snapshot.include.collection.list";
const OVERRIDES: &str = "snapshot.select.statement.overrides";

/// Which of a target's tables a section has, and which of their rows the snapshot reads.
pub enum Snapshot {
    All,
    /// The section has only the tables that match this pattern. A later section has the others.
    Matching(String),
    /// The section has one table, of which the snapshot reads the rows that meet the override's condition.
    Where(Override),
    Nothing,
}

#[derive(Clone)]
pub struct Override {
    /// The table, as `schema.table`.
    table: String,
    /// The option that has the query.
    key: String,
    condition: Option<String>,
    /// The column by which the query sorts first, unless it sorts that in descending order.
    order: Option<String>,
}

pub struct Snapshots {
    mode: &'static str,
    /// The tables that the snapshot reads, if it does not read all.
    listed: Option<Pattern>,
    overrides: Vec<Override>,
}

impl Snapshots {
    pub fn read(reader: &mut OptionReader<'_>) -> Snapshots {
        let listed = Some(reader.list(LIST).join("|")).filter(|listed| !listed.is_empty());
        let listed =
            listed.map(|listed| Pattern::case_insensitive(&listed)).transpose().unwrap_or_else(|_| {
                reader.refuse(
                    LIST,
                    "is not a list of regular expressions",
                    "Write each like public[.]orders.",
                );
                None
            });
        Snapshots {
            mode: reader.choice(MODE, &["initial", "no_data", "when_needed", "always", "initial_only"]),
            listed,
            overrides: reader
                .list(OVERRIDES)
                .iter()
                .filter_map(|table| read_override(reader, table))
                .collect(),
        }
    }

    /// Returns the sections for `targets`. A target with patterns can become several, of which the first that has a table
    /// counts. `prefix` starts Debezium's topics.
    pub fn split(&self, targets: Vec<Target>, prefix: &str) -> Vec<(Target, Snapshot)> {
        let of_table = |name: &str| match self.overrides.iter().find(|it| it.table.eq_ignore_ascii_case(name))
        {
            _ if self.listed.as_ref().is_some_and(|listed| !listed.matches(name)) => Snapshot::Nothing,
            Some(found) => Snapshot::Where(found.clone()),
            None => Snapshot::All,
        };
        let mut sections = Vec::new();
        for target in targets {
            let topic_pattern = match &target {
                Target::Patterns { topic_pattern } => {
                    topic_pattern.as_deref().and_then(|pattern| Pattern::new(pattern).ok())
                }
                Target::Named(name) => {
                    sections.push((target.clone(), of_table(name)));
                    continue;
                }
            };
            let may_have = |table: &str| {
                topic_pattern.as_ref().is_none_or(|it| it.matches(&format!("{prefix}.{table}")))
            };
            for found in self.overrides.iter().filter(|it| may_have(&it.table)) {
                if let snapshot @ Snapshot::Where(_) = of_table(&found.table) {
                    sections.push((target.clone(), snapshot));
                }
            }
            if let Some(listed) = &self.listed {
                sections.push((target.clone(), Snapshot::Matching(listed.text().to_owned())));
            }
            sections.push((target, if self.listed.is_some() { Snapshot::Nothing } else { Snapshot::All }));
        }
        sections
    }

    pub fn write(
        &self,
        reader: &mut OptionReader<'_>,
        section: &mut SectionBuilder,
        snapshot: &Snapshot,
        kind: SectionKind,
    ) {
        if self.mode == "initial_only" && matches!(snapshot, Snapshot::Nothing) {
            section.set_literal("backfill", "only", MODE);
            return section.set_literal("backfill_where", "false", LIST);
        }
        if self.mode == "no_data" || matches!(snapshot, Snapshot::Nothing) {
            return section.set("backfill", false, MODE);
        }
        let (backfill, warning) = match self.mode {
            "always" => (
                "every-start",
                "So every start of the connector publishes all rows again, those of an outbox too.",
            ),
            "initial_only" => {
                ("only", "The connector keeps its slot after the snapshot, until you run `outfall drop`.")
            }
            "when_needed" => (
                "first-start",
                "If the slot is lost, Outfall stops and waits for you to recover it, because a new snapshot would repeat events.",
            ),
            _ => ("first-start", ""),
        };
        section.set_literal("backfill", backfill, MODE);
        if !warning.is_empty() {
            reader.warn(&format!("\"{MODE}\" is {}. {warning}", self.mode));
        }
        if let Snapshot::Where(Override { key, condition: Some(condition), .. }) = snapshot {
            section.set_literal("backfill_where", condition, key);
        }
        if kind == SectionKind::Outbox {
            match snapshot {
                Snapshot::Where(Override { key, order: Some(column), .. }) => {
                    section.set_literal("backfill_order", column, key)
                }
                // Debezium's snapshot reads a table in its physical order.
                _ => section.set_literal("backfill_order", "ctid", MODE),
            }
        } else {
            reader.note_difference(
                "A table's snapshot is read in key order while changes are published, \
                 so a change of a row can come before its `r` record.",
            );
        }
    }
}

impl Snapshot {
    /// Returns a pattern for the tables to which a section with patterns is limited.
    pub fn table_pattern(&self) -> Option<String> {
        match self {
            Snapshot::Matching(listed) => Some(listed.clone()),
            Snapshot::Where(found) => Some(fancy_regex::escape(&found.table).into_owned()),
            Snapshot::All | Snapshot::Nothing => None,
        }
    }
}

/// Returns `None` if the table has no query, or if that is refused.
fn read_override(reader: &mut OptionReader<'_>, listed_name: &str) -> Option<Override> {
    let table = listed_name.replace('"', "");
    let key = reader.first_set(&[format!("{OVERRIDES}.{listed_name}"), format!("{OVERRIDES}.{table}")]);
    let query = reader.get(&key)?;
    let is_the_table = |name: &str| {
        format!(".{table}").to_lowercase().ends_with(&format!(".{}", name.replace('"', "").to_lowercase()))
    };
    let Some((_, condition)) =
        select_statement::table_and_condition(&query).filter(|(name, _)| is_the_table(name))
    else {
        let fix = "Write it as SELECT * FROM the table WHERE a condition. To leave columns out, use \"column.exclude.list\".";
        reader.refuse(&key, "does more than choose whole rows of its table", fix);
        return None;
    };
    let terms =
        Vec::from_iter(select_statement::order_by(&query).into_iter().flat_map(|order| order.split(',')));
    let order = terms.first().and_then(|term| match Vec::from_iter(term.split_whitespace())[..] {
        [column] => column.rsplit('.').next(),
        [column, direction] if direction.eq_ignore_ascii_case("asc") => column.rsplit('.').next(),
        _ => None,
    });
    if terms.len() > usize::from(order.is_some()) {
        reader.warn(&format!(
            "of the ORDER BY in \"{key}\", only a first column in ascending order has an effect, and only for an outbox."
        ));
    }
    Some(Override { table, key, condition: condition.map(str::to_owned), order: order.map(str::to_owned) })
}
