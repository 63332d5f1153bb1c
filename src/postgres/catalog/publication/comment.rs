//! The comment that Outfall puts on a publication that it created. This is a stored format, with two stages:
//!
//! ```text
//! Made by Outfall for the slot outfall_shop
//! Made by Outfall for the slot outfall_shop, and in use (OID 16400) by the connector shop
//! ```

pub const PREFIX: &str = "Made by Outfall for the slot";
/// The text before the connector's name.
pub const CONNECTOR_SEPARATOR: &str = " by the connector ";

/// The comment of a new publication.
pub fn created(slot: &str) -> String {
    format!("{PREFIX} {slot}")
}

/// The start of the comment of a publication that a connector has streamed with. The OID tells the publication
/// apart from its copy in a database that was restored from a dump.
pub fn in_use(slot: &str, publication_oid: u32) -> String {
    format!("{}, and in use (OID {publication_oid})", created(slot))
}
