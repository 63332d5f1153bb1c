//! IAM authentication for MSK and RDS. Outfall logs in with a short-lived token that it signs with AWS
//! credentials.
//!
//! - `signer`: caches the credentials, and hands out tokens.
//! - `provider`: fetches the credentials from the AWS SDK's provider chain.
//! - `sign`: builds and signs a token.
//! - `region`: recognises the names of regions.
//! - `transport`: connects the SDK to Outfall's HTTP client.

mod provider;
mod region;
mod sign;
mod signer;
mod transport;

pub use provider::Settings;
pub use region::is_region;
pub use signer::Signer;
