//! General-purpose code that any part of Outfall may use.
//!
//! - `credentials`: secrets, certificates and tokens.
//! - `files`: reads small files, such as connector files and keys.
//! - `http_client`: the client for every HTTP request that Outfall sends.
//! - `pinned_tls`: the HTTP client's connection to a server whose certificate is known in advance.
//! - `progress`: shows how far a long command has come.
//! - `spill`: groups more items than fit in memory.
//! - `urls`: parses and escapes URLs.

pub mod credentials;
pub mod files;
pub mod http_client;
mod pinned_tls;
pub mod progress;
pub mod spill;
pub mod urls;
