//! Has Postgres read a corrected value as its column's type, and print it as the stream would.

use outfall_core::event::Column;
use outfall_core::fault::Fault;
use tokio_postgres::types::ToSql;

use crate::postgres::catalog::columns;
use crate::postgres::error::Error;
use crate::postgres::{Session, literal};

const DOING: &str = "check the correction";

pub enum Cast {
    Printed(Vec<u8>),
    Refused {
        type_name: String,
    },
    /// The column has been dropped or has changed its kind, or it is a member of a WAL message.
    NoColumn,
}

/// A refusal aborts the session's transaction.
pub async fn to_column(
    session: &Session,
    table_oid: u32,
    column: &Column,
    value: &[u8],
) -> Result<Cast, Fault> {
    let catalog = columns::read(session, table_oid).await?;
    if !catalog.iter().any(|now| now.column.name == column.name && now.column.kind == column.kind) {
        return Ok(Cast::NoColumn);
    }
    let sql = format!(
        "SELECT format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = {table_oid} AND attname = {}",
        literal(&column.name)
    );
    let type_name: String = session.query_one(DOING, &sql).await?.get(0)?;
    // An explicit cast would cut a long string short, where an INSERT refuses it.
    let sql = format!(
        "SELECT convert_to(format('%s', value), pg_client_encoding()) \
         FROM json_to_record(json_build_object('value', convert_from($1, pg_client_encoding()))) AS cell(value {type_name})"
    );
    let values: [&(dyn ToSql + Sync); 1] = [&value];
    match session.try_bound_query_one(&sql, &values).await {
        Ok(row) => row.try_get(0).map(Cast::Printed).map_err(|error| Error::from(error).fault(DOING)),
        // Class 22 is bad data, and class 23 a domain's constraint. Their messages quote the value.
        Err(Error::Server { sqlstate, .. }) if sqlstate.starts_with("22") || sqlstate.starts_with("23") => {
            Ok(Cast::Refused { type_name })
        }
        Err(error) => Err(error.fault(DOING)),
    }
}
