//! Logins that AWS credentials stand behind: tokens for MSK and for RDS.
//!
//! The credentials come from AWS's own chain. It is built anew for each fetch, since it never reads
//! its files twice. They are kept for half of what is left of their life, so that a token is never
//! signed with ones that are about to expire, and a source that fails has time to come back.

mod sign;
mod transport;

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use aws_config::Region;
use aws_config::sts::AssumeRoleProvider;
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use outfall_core::fault::{Code, Fault};
use outfall_core::secret::Secret;
use outfall_core::text::printable;
use tokio::sync::Mutex;

const FETCH_TIMEOUT: Duration = Duration::from_secs(8);
/// For credentials that have no expiry, and so may be replaced at any time.
const KEEP_LASTING: Duration = Duration::from_secs(300);
const KEEP_AT_LEAST: Duration = Duration::from_millis(500);
const MAX_REASON_BYTES: usize = 600;

/// The `[aws]` section of a connector file.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub region: Option<String>,
    pub profile: Option<String>,
    pub role_arn: Option<String>,
}

/// Signs for one service in one region. Its clones share the credentials.
#[derive(Clone)]
pub struct Signer(Arc<Shared>);

struct Shared {
    settings: Settings,
    held: Mutex<Option<Held>>,
    is_doubted: AtomicBool,
}

#[derive(Clone)]
struct Held {
    credentials: Credentials,
    region: String,
    renew_at: SystemTime,
}

pub struct Token {
    pub text: Secret,
    pub expires_at: SystemTime,
    /// When to ask for the next one.
    pub renew_at: SystemTime,
}

impl Signer {
    /// A region in the server's name wins over the environment's, which is where Outfall runs.
    pub fn new(settings: &Settings, host: &str) -> Signer {
        let region = settings.region.clone().or_else(|| region_of(host));
        let settings = Settings { region, ..settings.clone() };
        Signer(Arc::new(Shared { settings, held: Mutex::default(), is_doubted: AtomicBool::new(false) }))
    }

    /// As far as it is known without asking the environment.
    pub fn region(&self) -> Option<&str> {
        self.0.settings.region.as_deref()
    }

    pub fn role_arn(&self) -> Option<&str> {
        self.0.settings.role_arn.as_deref()
    }

    /// A server has refused a token, so the next one is signed with credentials that are fetched anew.
    pub fn doubt(&self) {
        self.0.is_doubted.store(true, SeqCst);
    }

    pub async fn msk_token(&self) -> Result<Token, Fault> {
        let (held, now) = (self.hold().await?, SystemTime::now());
        let end = now + sign::LIFETIME;
        Ok(Token {
            text: sign::msk(&held.credentials, &held.region, now)?,
            expires_at: held.credentials.expiry().map_or(end, |expiry| expiry.min(end)),
            renew_at: held.renew_at.min(now + sign::LIFETIME / 3),
        })
    }

    pub async fn rds_token(&self, host: &str, port: u16, user: &str) -> Result<Secret, Fault> {
        let held = self.hold().await?;
        sign::rds(&held.credentials, &held.region, SystemTime::now(), (host, port), user)
    }

    async fn hold(&self) -> Result<Held, Fault> {
        let mut held = self.0.held.lock().await;
        let is_doubted = self.0.is_doubted.swap(false, SeqCst);
        if let Some(held) = held.as_ref().filter(|held| !is_doubted && SystemTime::now() < held.renew_at) {
            return Ok(held.clone());
        }
        // A task of its own keeps the chain's very large future off the caller's stack.
        let work = tokio::spawn(tokio::time::timeout(FETCH_TIMEOUT, fetch(self.0.settings.clone())));
        let fetched = match work.await {
            Ok(Ok(fetched)) => fetched,
            Ok(Err(_)) => Err(no_credentials(&format!("no answer in {} s", FETCH_TIMEOUT.as_secs()))),
            Err(_) => Err(Fault::internal("the search for AWS credentials")),
        };
        let (credentials, region) = match (fetched, held.take()) {
            (Ok(fetched), _) => fetched,
            (Err(fault), Some(old)) if time_left(&old.credentials) != Some(Duration::ZERO) => {
                tracing::warn!("{}. Outfall keeps to the credentials that it has.", fault.cause);
                (old.credentials, old.region)
            }
            (Err(fault), _) => return Err(fault),
        };
        let keep = time_left(&credentials).map_or(KEEP_LASTING, |left| (left / 2).max(KEEP_AT_LEAST));
        Ok(held.insert(Held { credentials, region, renew_at: SystemTime::now() + keep }).clone())
    }
}

impl std::fmt::Debug for Signer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.settings.fmt(f)
    }
}

fn time_left(credentials: &Credentials) -> Option<Duration> {
    credentials.expiry().map(|expiry| expiry.duration_since(SystemTime::now()).unwrap_or_default())
}

async fn fetch(settings: Settings) -> Result<(Credentials, String), Fault> {
    let mut loader = aws_config::from_env().http_client(transport::client());
    if let Some(region) = settings.region {
        loader = loader.region(Region::new(region));
    }
    if let Some(profile) = settings.profile {
        loader = loader.profile_name(profile);
    }
    let config = loader.load().await;
    let region =
        config.region().map(Region::to_string).filter(|region| is_region(region)).ok_or_else(|| {
            Fault::new(
                Code::AwsCredentials,
                "the AWS region is not known: neither the server's name nor the environment gives one",
                "Set `region` under [aws], or AWS_REGION, to a name like us-east-1.",
            )
        })?;
    let found = match (settings.role_arn, config.credentials_provider()) {
        // MSK takes the session's name as part of the principal, which must not change.
        (Some(role), _) => {
            let role = AssumeRoleProvider::builder(role).session_name("outfall").configure(&config);
            role.build().await.provide_credentials().await
        }
        (None, Some(chain)) => chain.provide_credentials().await,
        (None, None) => Err(CredentialsError::not_loaded_no_source()),
    };
    let credentials = found.map_err(|error| no_credentials(&explain(&error)))?;
    if time_left(&credentials) == Some(Duration::ZERO) {
        return Err(no_credentials(
            "the ones that were found have expired, or this machine's clock is wrong",
        ));
    }
    Ok((credentials, region))
}

/// The chain's errors can quote a program's output or a server's answer, and either may hold a key.
/// So each is cut off where such a quotation would start.
fn explain(error: &CredentialsError) -> String {
    if matches!(error, CredentialsError::CredentialsNotLoaded(_)) {
        return "the environment, the profile, web identity, the container and the instance have none".into();
    }
    let mut reasons = Vec::new();
    for link in std::iter::successors(error.source(), |link| (*link).source()).take(8) {
        let text = link.to_string();
        let cut = ["Stderr", "could not parse", "invalid JSON", "Response", "\n"];
        let end = cut.iter().filter_map(|start| text.find(start)).min();
        reasons.push(text[..end.unwrap_or(text.len())].trim_end_matches([' ', '.', ',', ':']).to_owned());
        if end.is_some() {
            break;
        }
    }
    reasons.retain(|reason| !reason.is_empty());
    reasons.dedup();
    let text = if reasons.is_empty() { error.to_string() } else { reasons.join(": ") };
    printable(&text.as_bytes()[..text.len().min(MAX_REASON_BYTES)])
}

fn no_credentials(why: &str) -> Fault {
    Fault::new(
        Code::AwsCredentials,
        format!("could not get AWS credentials: {why}"),
        "Give the process a role, a profile, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. \
         `aws sts get-caller-identity`, run in its place, must succeed.",
    )
}

/// Such as `us-east-1` or `us-gov-west-1`.
pub fn is_region(text: &str) -> bool {
    let Some((words, number)) = text.rsplit_once('-') else { return false };
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|b| b.is_ascii_lowercase());
    words.contains('-') && words.split('-').all(is_word) && number.parse::<u8>().is_ok()
}

fn region_of(host: &str) -> Option<String> {
    let host = host.to_ascii_lowercase();
    let (before, _) = host.split_once(".amazonaws.com").or_else(|| host.split_once(".api.aws"))?;
    before.rsplit('.').take(2).find(|label| is_region(label)).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_region_is_read_from_an_aws_host_name() {
        for (host, expected) in [
            ("b-1.shop.ab12cd.c2.kafka.eu-west-1.amazonaws.com:9098", Some("eu-west-1")),
            ("boot-ab.c1.kafka-serverless.US-GOV-WEST-1.amazonaws.com:9098", Some("us-gov-west-1")),
            ("my-shop-1.ab12.us-east-2.rds.amazonaws.com", Some("us-east-2")),
            ("shop.ab12.rds.cn-north-1.amazonaws.com.cn", Some("cn-north-1")),
            ("db.us-east-1.example.com", None),
            ("127.0.0.1", None),
        ] {
            assert_eq!(super::region_of(host).as_deref(), expected, "{host}");
        }
    }
}
