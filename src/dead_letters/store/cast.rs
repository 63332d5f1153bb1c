//! Asks Postgres to parse a corrected value as its column's type, and to print it as the stream would.

use outfall_core::event::Column;
use outfall_core::fault::Fault;
use tokio_postgres::types::ToSql;

use crate::postgres::catalog::definitions;
use crate::postgres::error::Error;
use crate::postgres::{Session, literal};

const DOING: &str = "check the correction";

pub enum Cast {
    /// The value is valid. This is the text that the stream would carry for it.
    Printed(Vec<u8>),
    /// The value is not valid for the column's type.
    Invalid { type_name: String },
    /// There is no type to check against. The column has been dropped or has changed its kind, or it is a member of
    /// a WAL message.
    NoColumn,
}

/// Casts `value` to the type of `column`. If the value is invalid, Postgres aborts the session's transaction.
pub async fn to_column(
    session: &Session,
    table_oid: u32,
    column: &Column,
    value: &[u8],
) -> Result<Cast, Fault> {
    let definition = definitions::read_one(session, table_oid).await?;
    let current = definition.as_ref().and_then(|definition| definition.attribute_named(&column.name));
    if current.is_none_or(|current| current.column.kind != column.kind) {
        return Ok(Cast::NoColumn);
    }
    let sql = format!(
        "SELECT format_type(atttypid, atttypmod) FROM pg_attribute \
         WHERE attrelid = {table_oid} AND attname = {}",
        literal(&column.name)
    );
    let type_name: String = session.query_one(DOING, &sql).await?.get(0)?;
    // `json_to_record` rejects a string that is too long for the type, as an INSERT does. An explicit cast would
    // silently truncate it.
    let sql = format!(
        "SELECT convert_to(format('%s', value), pg_client_encoding()) \
         FROM json_to_record(json_build_object('value', convert_from($1, pg_client_encoding()))) \
           AS cell(value {type_name})"
    );
    let values: [&(dyn ToSql + Sync); 1] = [&value];
    match session.try_bound_query_one(&sql, &values).await {
        Ok(row) => row.try_get(0).map(Cast::Printed).map_err(|error| Error::from(error).fault(DOING)),
        // Class 22 is invalid data, and class 23 is a domain's violated constraint. The server's message is dropped,
        // because it quotes the value.
        Err(Error::Server { sqlstate, .. }) if sqlstate.starts_with("22") || sqlstate.starts_with("23") => {
            Ok(Cast::Invalid { type_name })
        }
        Err(error) => Err(error.fault(DOING)),
    }
}
