//! Hands out tokens for MSK and RDS, and caches the AWS credentials that sign them.
//!
//! Credentials are cached for half of their remaining lifetime. So a token is not signed with credentials that
//! are about to expire, and a provider that fails has the other half to recover.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use outfall_core::fault::Fault;
use outfall_core::secret::Secret;
use tokio::sync::Mutex;

use super::provider::{self, Identity, Settings};
use super::region::region_of;
use super::sign;
use crate::support::credentials::token::Token;

/// How long to cache credentials that have no expiry. Someone may replace those at any time.
const CACHE_TIME_WITHOUT_EXPIRY: Duration = Duration::from_secs(300);
const MIN_CACHE_TIME: Duration = Duration::from_millis(500);

/// Signs tokens for one service in one region. Clones of a signer share their cached credentials.
#[derive(Clone)]
pub struct Signer(Arc<Shared>);

struct Shared {
    settings: Settings,
    cache: Mutex<Option<Cached>>,
    is_invalidated: AtomicBool,
}

#[derive(Clone)]
struct Cached {
    identity: Identity,
    renew_at: SystemTime,
}

impl Signer {
    /// The region comes from the settings, then from the server's host name, and last from the environment.
    /// The environment is last because it says where Outfall runs, and the server may be elsewhere.
    pub fn new(settings: &Settings, host: &str) -> Signer {
        let region = settings.region.clone().or_else(|| region_of(host));
        let settings = Settings { region, ..settings.clone() };
        Signer(Arc::new(Shared { settings, cache: Mutex::default(), is_invalidated: AtomicBool::new(false) }))
    }

    /// The region, if the settings or the server's host name give one.
    pub fn region(&self) -> Option<&str> {
        self.0.settings.region.as_deref()
    }

    pub fn role_arn(&self) -> Option<&str> {
        self.0.settings.role_arn.as_deref()
    }

    /// Makes the signer fetch new credentials for its next token. Call this when a server has refused a token.
    pub fn invalidate_credentials(&self) {
        self.0.is_invalidated.store(true, SeqCst);
    }

    pub async fn msk_token(&self) -> Result<Token, Fault> {
        let Cached { identity, renew_at } = self.credentials().await?;
        let now = SystemTime::now();
        let token_expiry = now + sign::LIFETIME;
        Ok(Token {
            text: sign::msk(&identity.credentials, &identity.region, now)?,
            expires_at: identity.credentials.expiry().map_or(token_expiry, |expiry| expiry.min(token_expiry)),
            renew_at: renew_at.min(now + sign::LIFETIME / 3),
        })
    }

    pub async fn rds_token(&self, host: &str, port: u16, user: &str) -> Result<Secret, Fault> {
        let identity = self.credentials().await?.identity;
        sign::rds(&identity.credentials, &identity.region, SystemTime::now(), (host, port), user)
    }

    /// Returns the cached credentials, and renews them first if that is due. If the renewal fails, the old
    /// credentials stay in use until they expire.
    async fn credentials(&self) -> Result<Cached, Fault> {
        let mut cache = self.0.cache.lock().await;
        let is_invalidated = self.0.is_invalidated.swap(false, SeqCst);
        if let Some(cached) = cache.as_ref()
            && !is_invalidated
            && SystemTime::now() < cached.renew_at
        {
            return Ok(cached.clone());
        }
        let fetched = provider::fetch(self.0.settings.clone()).await;
        let identity = match (fetched, cache.take()) {
            (Ok(identity), _) => identity,
            (Err(fault), Some(old)) if !old.identity.has_expired() => {
                tracing::warn!("{}. Outfall continues to use the credentials that it has.", fault.cause);
                old.identity
            }
            (Err(fault), _) => return Err(fault),
        };
        let cache_time = match identity.time_left() {
            Some(time_left) => (time_left / 2).max(MIN_CACHE_TIME),
            None => CACHE_TIME_WITHOUT_EXPIRY,
        };
        Ok(cache.insert(Cached { identity, renew_at: SystemTime::now() + cache_time }).clone())
    }
}

impl std::fmt::Debug for Signer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.settings.fmt(f)
    }
}
