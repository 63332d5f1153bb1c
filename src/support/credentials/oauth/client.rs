//! Hands out a cached access token, and renews it when half of its lifetime is left.
//!
//! So an issuer that fails, or a secret that is being rotated, has the other half to recover.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant, SystemTime};

use outfall_core::fault::Fault;
use tokio::sync::Mutex;

use super::request::{self, Settings};
use crate::support::credentials::token::Token;

/// The issuer gets at most one request in this time, unless a server has refused a token.
const MIN_REQUEST_PAUSE: Duration = Duration::from_secs(1);
/// A renewal that failed is tried again after this time at the latest.
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(30);

/// Clones of a client share its token.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    settings: Settings,
    cache: Mutex<Cache>,
    is_invalidated: AtomicBool,
}

#[derive(Default)]
struct Cache {
    token: Option<Token>,
    /// When the latest request failed, and why. The callers that queued behind it share this outcome.
    failure: Option<(Instant, Fault)>,
}

impl Client {
    /// Does no I/O.
    pub fn new(settings: Settings) -> Client {
        Client(Arc::new(Shared { settings, cache: Mutex::default(), is_invalidated: AtomicBool::new(false) }))
    }

    /// Makes the client ask the issuer for its next token. Call this when a server has refused a token.
    pub fn invalidate_token(&self) {
        self.0.is_invalidated.store(true, SeqCst);
    }

    /// Returns the cached token, and renews it first if that is due. If the renewal fails, the old token stays in
    /// use until it expires.
    pub async fn token(&self) -> Result<Token, Fault> {
        let mut cache = self.0.cache.lock().await;
        let is_invalidated = self.0.is_invalidated.swap(false, SeqCst);
        if let Some(token) = &cache.token
            && !is_invalidated
            && SystemTime::now() < token.renew_at
        {
            return Ok(token.clone());
        }
        if let Some((failed_at, fault)) = &cache.failure
            && failed_at.elapsed() < MIN_REQUEST_PAUSE
        {
            return Err(fault.clone());
        }
        let outcome = request::fetch(&self.0.settings).await;
        let now = SystemTime::now();
        let token = match (outcome, cache.token.take()) {
            (Ok(issued), _) => {
                let renew_at = now + renewal_pause(now, issued.expires_at);
                Token { text: issued.text, expires_at: issued.expires_at, renew_at }
            }
            (Err(fault), Some(old)) if now < old.expires_at => {
                tracing::warn!("{}. Outfall continues to use the token that it has.", fault.cause);
                Token { renew_at: now + renewal_pause(now, old.expires_at).min(MAX_RETRY_PAUSE), ..old }
            }
            (Err(fault), _) => {
                cache.failure = Some((Instant::now(), fault.clone()));
                return Err(fault);
            }
        };
        Ok(cache.token.insert(token).clone())
    }
}

/// Half of the time that a token has left. A token is never cached beyond its expiry.
fn renewal_pause(now: SystemTime, expires_at: SystemTime) -> Duration {
    let time_left = expires_at.duration_since(now).unwrap_or_default();
    (time_left / 2).max(MIN_REQUEST_PAUSE).min(time_left)
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("oauth::Client")
    }
}
