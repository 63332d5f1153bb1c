//! The SQLSTATEs that Outfall acts on, under the names that Postgres's manual gives them.

pub const CANNOT_CONNECT_NOW: &str = "57P03";
pub const CONFIGURATION_LIMIT_EXCEEDED: &str = "53400";
pub const DEADLOCK_DETECTED: &str = "40P01";
pub const DUPLICATE_OBJECT: &str = "42710";
pub const INSUFFICIENT_PRIVILEGE: &str = "42501";
pub const INVALID_AUTHORIZATION_SPECIFICATION: &str = "28000";
pub const INVALID_CATALOG_NAME: &str = "3D000";
pub const INVALID_SCHEMA_NAME: &str = "3F000";
pub const LOCK_NOT_AVAILABLE: &str = "55P03";
pub const OBJECT_IN_USE: &str = "55006";
pub const OBJECT_NOT_IN_PREREQUISITE_STATE: &str = "55000";
pub const SYNTAX_ERROR: &str = "42601";
pub const TOO_MANY_CONNECTIONS: &str = "53300";
pub const UNDEFINED_FILE: &str = "58P01";
pub const UNDEFINED_OBJECT: &str = "42704";
pub const UNDEFINED_TABLE: &str = "42P01";

/// The class of every refused login. A class is the first two characters of an SQLSTATE.
pub const INVALID_AUTHORIZATION_CLASS: &str = "28";

/// The classes of errors that come back on every retry: an unsupported feature, bad data, an unknown schema,
/// a syntax error or unknown object, and an exceeded program limit.
pub const PERMANENT_CLASSES: [&str; 5] = ["0A", "22", "3F", "42", "54"];
