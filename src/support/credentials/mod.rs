//! The credentials with which Outfall logs in to servers.
//!
//! - `reloading_secret`: a password or token that is reread from its file at each use.
//! - `tls`: certificates and private keys.
//! - `key_store`: the same, in the stores that Java programs use.
//! - `token`: a short-lived token. `aws` signs those for MSK and RDS, and `oauth` gets them from an issuer.

pub mod aws;
pub mod key_store;
pub mod oauth;
mod reloading_secret;
pub mod tls;
mod token;

pub use reloading_secret::ReloadingSecret;
pub use token::Token;

pub use super::urls::is_loopback;
