//! The credentials with which Outfall logs in to servers.
//!
//! - `reloading_secret`: a password or token that is reread from its file at each use.
//! - `tls`: certificates and private keys.
//! - `aws`: IAM tokens for MSK and RDS.

pub mod aws;
mod reloading_secret;
pub mod tls;

pub use reloading_secret::ReloadingSecret;

pub use super::urls::is_loopback;
