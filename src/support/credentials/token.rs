//! A short-lived token with which a client logs in.

use std::time::SystemTime;

use outfall_core::secret::Secret;

#[derive(Clone)]
pub struct Token {
    pub text: Secret,
    pub expires_at: SystemTime,
    /// When the caller should ask for the next token.
    pub renew_at: SystemTime,
}
