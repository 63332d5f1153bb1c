//! The SQL conditions with which users choose the rows of a backfill or a resync.

use outfall_core::event::TableName;
use outfall_core::fault::{Code, Fault};

use crate::postgres::Session;

/// Returns the condition in parentheses, or `true` if there is none.
pub fn or_true(condition: Option<&str>) -> String {
    // The line break ends any `--` comment in the condition.
    condition.map_or("true".to_owned(), |condition| format!("({condition}\n)"))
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
