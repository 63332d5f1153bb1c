//! The default names, addresses and limits of connector files and worker settings.
//!
//! Code that needs one of these defaults takes it from here. Two kinds are stated elsewhere. An outbox's
//! columns and topic are in [`OutboxConfig::with_defaults`], which this file reads. A key with a fixed set
//! of values defaults to the first value in its call of `Section::choose`.

use outfall_core::capture::{OutboxConfig, SourceTarget};

use crate::{kafka, postgres};

/// The address of a worker's listener. The port is Kafka Connect's.
pub const DEFAULT_LISTEN: &str = "127.0.0.1:8083";
/// The address of the route map. It has its own port, so that it can run beside a worker.
pub const DEFAULT_ROUTE_MAP_LISTEN: &str = "127.0.0.1:8084";
pub const DEFAULT_SECRETS_FOLDER: &str = "/etc/outfall/secrets";
pub const DEFAULT_LOG_FORMAT: &str = "text";
pub const DEFAULT_LOG_LEVEL: &str = "info";

/// The name of a connector that has neither a `name` key nor a file name.
pub const DEFAULT_CONNECTOR_NAME: &str = "outfall";
/// The schema of a table whose name is written without one.
pub const DEFAULT_SCHEMA: &str = "public";
/// The prefix of a `[[messages]]` section. The SQL function `outfall.emit_message` has the same default.
pub const DEFAULT_MESSAGE_PREFIX: &str = "outbox";
pub const DEFAULT_DEAD_LETTER_LIMIT: i32 = 100_000;
/// What a record has in place of a large value that an update did not change, and Postgres did not send.
pub const DEFAULT_UNAVAILABLE_PLACEHOLDER: &str = "__debezium_unavailable_value";

/// Postgres's limit on the length of a name.
pub(super) const MAX_IDENTIFIER_BYTES: usize = 63;

/// Returns `outfall_<name>`, changed to be a legal slot name.
///
/// A name that is too long is cut, and ends in a hash so that two long names still get different slots.
pub fn default_slot(name: &str) -> String {
    let mut slot = format!("outfall_{}", replace_illegal(&name.to_lowercase(), "_"));
    if slot.len() > postgres::Settings::MAX_SLOT_BYTES {
        let hash = openssl::sha::sha256(name.as_bytes());
        let suffix = format!("_{}", hex::encode(&hash[..4]));
        slot.truncate(postgres::Settings::MAX_SLOT_BYTES - suffix.len());
        slot += &suffix;
    }
    slot
}

/// Returns the name of the publication for outboxes, which is the same as the default slot's.
pub fn default_publication(name: &str) -> String {
    default_slot(name)
}

/// Returns the name of the publication for ordinary tables.
///
/// This name has a dot and a slot's name cannot, so it is never another connector's default publication.
pub fn default_table_publication(name: &str) -> String {
    let slot = default_slot(name);
    let publication = format!("{slot}.tables");
    if publication.len() > MAX_IDENTIFIER_BYTES { format!("{slot}.t") } else { publication }
}

pub fn default_checkpoint_topic(name: &str) -> String {
    format!("{}{}", kafka::CHECKPOINT_TOPIC_PREFIX, legal_in_topic(name))
}

pub fn default_transactional_id(name: &str) -> String {
    format!("outfall.{name}")
}

/// Returns the `prefix` of a `[[table]]` section, which starts the names of its topics and schemas.
pub fn default_table_prefix(name: &str) -> String {
    legal_in_topic(name)
}

/// Returns the topic template of a `[[table]]` section.
pub fn default_table_topic(prefix: &str) -> String {
    format!("{prefix}.{{schema}}.{{table}}")
}

/// Returns the settings of an `[[outbox]]` section that sets no keys.
pub fn default_outbox() -> OutboxConfig {
    OutboxConfig::with_defaults(SourceTarget::default())
}

/// Returns the column whose value completes the name of an outbox's topic.
pub fn default_topic_column() -> String {
    default_outbox().topic.columns()[0].text.clone()
}

/// Returns the default topic template of an outbox, with `column` in place of the default column.
pub fn default_outbox_topic(column: &str) -> String {
    default_outbox().topic.to_string().replace(&default_topic_column(), column)
}

pub fn legal_in_topic(name: &str) -> String {
    replace_illegal(name, "._-")
}

/// Replaces each character with `_`, unless it is an ASCII letter, a digit or in `legal_punctuation`.
fn replace_illegal(name: &str, legal_punctuation: &str) -> String {
    let is_legal = |c: char| c.is_ascii_alphanumeric() || legal_punctuation.contains(c);
    name.chars().map(|c| if is_legal(c) { c } else { '_' }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_get_distinct_legal_slots() {
        let a = default_slot(&("é".repeat(60) + "a"));
        let b = default_slot(&("é".repeat(60) + "b"));
        assert!(a != b && a.len() == 59 && a.is_ascii(), "{a} {b}");
    }

    #[test]
    fn the_default_topic_can_take_another_column() {
        assert_eq!(default_topic_column(), "aggregatetype");
        assert_eq!(default_outbox_topic("kind"), "outbox.event.{kind}");
    }
}
