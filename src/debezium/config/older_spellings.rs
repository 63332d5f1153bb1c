//! The names and values that earlier Debezium releases used, back to 1.9. Outfall accepts them all.
//!
//! The translation is written in terms of the current spellings, and looks the older ones up here.

/// Options that were renamed, as the current name and the older name. If both are set, the current one wins.
/// A transform's options are given without their `transforms.<alias>.` prefix.
const RENAMED_OPTIONS: [(&str, &str); 10] = [
    ("topic.prefix", "database.server.name"),
    ("table.include.list", "table.whitelist"),
    ("table.exclude.list", "table.blacklist"),
    ("schema.include.list", "schema.whitelist"),
    ("schema.exclude.list", "schema.blacklist"),
    ("column.include.list", "column.whitelist"),
    ("column.exclude.list", "column.blacklist"),
    ("topic.heartbeat.prefix", "heartbeat.topics.prefix"),
    // The Outbox Event Router.
    ("table.field.event.key", "table.field.event.payload.id"),
    ("table.op.invalid.behavior", "debezium.op.invalid.behavior"),
];

/// Values that were renamed, as the option, the current value and the older value.
const RENAMED_VALUES: [(&str, &str, &str); 3] = [
    ("snapshot.mode", "no_data", "never"),
    ("snapshot.mode", "no_data", "schema_only"),
    ("snapshot.mode", "initial", "exported"),
];

/// The older names of Debezium's `BinaryDataConverter`, without the word `Converter`.
pub const BINARY_DATA_CONVERTERS: [&str; 2] = ["ByteBuffer", "ByteArray"];

// The successors of the following options take different values, so their readers convert them.

/// The router's boolean that `table.field.additional.missing` replaced.
pub const ERROR_ON_MISSING: &str = "table.fields.additional.error.on.missing";
/// One of the two options of `ExtractNewRecordState` that `delete.tombstone.handling.mode` replaced.
pub const DELETE_HANDLING_MODE: &str = "delete.handling.mode";
/// The other of those two options.
pub const DROP_TOMBSTONES: &str = "drop.tombstones";
/// The boolean that `field.name.adjustment.mode` replaced in Debezium 2.2.
pub const SANITIZE_FIELD_NAMES: &str = "sanitize.field.names";

/// Returns an option's current name, followed by its older name if it has one.
pub fn all_names(current: &str) -> impl Iterator<Item = &str> {
    let older = RENAMED_OPTIONS.iter().find(|(name, _)| *name == current).map(|(_, older)| *older);
    std::iter::once(current).chain(older)
}

/// Returns the current and the older name of each list of tables, schemas or columns.
pub fn renamed_lists() -> impl Iterator<Item = (&'static str, &'static str)> {
    RENAMED_OPTIONS.into_iter().filter(|(current, _)| current.ends_with(".list"))
}

/// Returns the current spelling of an option's value, which is `value` itself unless it was renamed.
pub fn current_value<'a>(option: &str, value: &'a str) -> &'a str {
    let renamed =
        RENAMED_VALUES.iter().find(|(name, _, older)| *name == option && older.eq_ignore_ascii_case(value));
    renamed.map_or(value, |(_, current, _)| current)
}
