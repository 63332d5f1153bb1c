//! The SQL conditions with which users choose the rows of a backfill or a resync.

use std::sync::LazyLock;

use fancy_regex::Regex;
use outfall_core::event::TableName;
use outfall_core::fault::{Code, Fault};

use crate::postgres::Session;

/// Returns the condition in parentheses, or `true` if there is none.
pub fn or_true(condition: Option<&str>) -> String {
    // The line break ends any `--` comment in the condition.
    condition.map_or("true".to_owned(), |condition| format!("({condition}\n)"))
}

/// Its groups are the table, the condition and the order.
static QUERY: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?is)^\s*select\s+\*\s+from\s+([\w."]+)(?:\s+where\b\s*(.+?))?(?:\s+order\s+by\s+([\w.",\s]+))?\s*;?\s*$"#;
    Regex::new(pattern).expect("the pattern is valid")
});

/// Returns what follows `ORDER BY` in a query that [`of_query`] accepts.
pub fn order_of_query(query: &str) -> Option<&str> {
    Some(QUERY.captures(query).ok()??.get(3)?.as_str())
}

/// Returns the table and the condition of a query such as `SELECT * FROM t WHERE a > 1 ORDER BY a`. Returns `None` if the
/// query does more than choose whole rows of one table.
pub fn of_query(query: &str) -> Option<(&str, Option<&str>)> {
    static LIMIT: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?i)\b(limit|offset|fetch\s+first)\s+\d+[\w\s]*;?\s*$").expect("the pattern is valid")
    });
    let found =
        QUERY.captures(query).ok()?.filter(|_| LIMIT.is_match(query).is_ok_and(|has_limit| !has_limit))?;
    Some((found.get(1)?.as_str(), found.get(2).map(|condition| condition.as_str())))
}

/// Checks that the role may read the table, and that `condition` is one expression. `origin` names where it was given.
///
/// A text that closed the parenthesis around it could add columns to the records. Such a text is not also valid in
/// brackets. A prepared statement cannot have a second statement either.
pub async fn check(
    session: &Session,
    table: &TableName,
    condition: Option<&str>,
    origin: &str,
) -> Result<(), Fault> {
    let doing = format!("read the rows of {table}");
    let select = format!("SELECT FROM {}", table.sql());
    session.query(&doing, &format!("{select} LIMIT 0")).await?;
    let Some(condition) = condition else { return Ok(()) };
    for (open, close) in [("true = ANY (ARRAY[", "])"), ("(", ")")] {
        session.query(&doing, "BEGIN READ ONLY").await?;
        let outcome = session
            .bound_query("use it", &format!("{select} WHERE {open}{condition}\n{close} LIMIT 0"), &[])
            .await;
        session.query(&doing, "ROLLBACK").await?;
        outcome.map_err(|failure| match failure.code {
            Code::PostgresSetup => fault(origin, &format!("is wrong. Postgres {}", failure.cause)),
            _ => failure,
        })?;
    }
    Ok(())
}

/// `what` follows "the condition of --where".
pub fn fault(origin: &str, what: &str) -> Fault {
    Fault::new(
        Code::File,
        format!("the condition of {origin} {what}"),
        "Give one SQL condition on the table's columns that changes nothing, and that works for every row.",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_query_for_whole_rows_of_one_table_has_a_condition() {
        for (query, expected) in [
            ("SELECT * FROM public.t", Some(("public.t", None))),
            ("select *\nfrom \"T\" where a > 1 order by a DESC, b;", Some(("\"T\"", Some("a > 1")))),
            ("SELECT * FROM t WHERE (a = 'order by')", Some(("t", Some("(a = 'order by')")))),
            ("SELECT a FROM t", None),
            ("SELECT * FROM t JOIN u USING (a)", None),
            ("SELECT * FROM t ORDER BY a LIMIT 5", None),
            ("SELECT * FROM t WHERE a > 1 LIMIT 5", None),
        ] {
            assert_eq!(of_query(query), expected, "{query}");
        }
    }
}
