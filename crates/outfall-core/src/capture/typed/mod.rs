//! Converts columns to the typed values of Kafka Connect's data model.
//!
//! Consumers of Debezium's records were written against that model, so the output matches Debezium's byte for
//! byte wherever that is exact, and everywhere under [`Types::is_lossy`]. The mapping follows the observed behaviour
//! of Debezium 3.7.
//!
//! - `field` is the entry point: a [`Field`] has one column's schema, and converts the column's text.
//! - `mapping` chooses the schema and the conversion for each Postgres type, according to the `settings`.
//! - `cast` performs the conversions, with `time` for dates and times, and `containers` for arrays and hstore.
//! - `money` finds the amount of a `money` value, and `exact` finds the values that a conversion would change.
//! - `datum` and `schema` are the values and their schemas, and write themselves as Kafka Connect does.
//! - `avro` writes a value in Avro's binary encoding.

pub mod avro;
mod cast;
mod containers;
mod datum;
mod exact;
mod field;
mod mapping;
mod money;
mod schema;
mod settings;
#[cfg(test)]
mod tests;
pub(super) mod time;

pub(super) use cast::decimal;
pub use datum::{Datum, Notation, java_double, sort_like_hash_map, write_json_text};
pub use exact::Unfit;
pub use field::Field;
pub use money::money_modifier;
pub use schema::{CONNECT_TYPES, DECIMAL, Schema};
pub use settings::{Binary, Decimals, Times, Types};
pub use time::instant_us;
