//! Gets OAuth 2.0 access tokens with a client's id and secret (the "client credentials" grant of RFC 6749).
//!
//! - `client`: caches a token, and renews it.
//! - `request`: asks the issuer's token endpoint for a token.
//! - `reply`: reads the issuer's reply, without any I/O.

mod client;
mod reply;
mod request;

pub use client::Client;
pub use request::{IssuerCas, Settings};
