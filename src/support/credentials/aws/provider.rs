//! Fetches credentials from the AWS SDK's provider chain: the environment, a profile, web identity, the
//! container or the instance.

use std::error::Error;
use std::time::{Duration, SystemTime};

use aws_config::Region;
use aws_config::sts::AssumeRoleProvider;
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::printable;

use super::region::is_region;
use super::transport;

const FETCH_TIMEOUT: Duration = Duration::from_secs(8);
const MAX_REASON_BYTES: usize = 600;
const MAX_ERROR_SOURCES: usize = 8;
/// The SDK's errors quote a program's output or a server's reply after one of these phrases.
const QUOTATION_STARTS: [&str; 5] = ["Stderr", "could not parse", "invalid JSON", "Response", "\n"];

/// The `[aws]` section of a connector file.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub region: Option<String>,
    pub profile: Option<String>,
    pub role_arn: Option<String>,
}

/// Credentials, and the region for which to sign with them.
#[derive(Clone)]
pub struct Identity {
    pub credentials: Credentials,
    pub region: String,
}

impl Identity {
    /// Returns `None` if the credentials never expire, and zero if they have expired.
    pub fn time_left(&self) -> Option<Duration> {
        let expiry = self.credentials.expiry()?;
        Some(expiry.duration_since(SystemTime::now()).unwrap_or_default())
    }

    pub fn has_expired(&self) -> bool {
        self.time_left() == Some(Duration::ZERO)
    }
}

pub async fn fetch(settings: Settings) -> Result<Identity, Fault> {
    // The chain's future is very large. A separate task keeps it off the caller's stack.
    let task = tokio::spawn(tokio::time::timeout(FETCH_TIMEOUT, fetch_from_chain(settings)));
    match task.await {
        Ok(Ok(outcome)) => outcome,
        Ok(Err(_elapsed)) => Err(no_credentials(&format!("no answer in {} s", FETCH_TIMEOUT.as_secs()))),
        Err(_) => Err(Fault::internal("the search for AWS credentials")),
    }
}

/// Builds a new chain each time, because a chain never rereads its files.
async fn fetch_from_chain(settings: Settings) -> Result<Identity, Fault> {
    let mut loader = aws_config::from_env().http_client(transport::client());
    if let Some(region) = settings.region {
        loader = loader.region(Region::new(region));
    }
    if let Some(profile) = settings.profile {
        loader = loader.profile_name(profile);
    }
    let config = loader.load().await;
    let Some(region) = config.region().map(Region::to_string).filter(|region| is_region(region)) else {
        return Err(Fault::new(
            Code::AwsCredentials,
            "the AWS region is not known: neither the server's name nor the environment gives one",
            "Set `region` under [aws], or AWS_REGION, to a name like us-east-1.",
        ));
    };
    let provided = match (settings.role_arn, config.credentials_provider()) {
        (Some(role_arn), _) => {
            // The session name is fixed because MSK makes it part of the principal, which must not change.
            let role = AssumeRoleProvider::builder(role_arn).session_name("outfall").configure(&config);
            role.build().await.provide_credentials().await
        }
        (None, Some(chain)) => chain.provide_credentials().await,
        (None, None) => Err(CredentialsError::not_loaded_no_source()),
    };
    let credentials = provided.map_err(|error| no_credentials(&describe_without_secrets(&error)))?;
    let identity = Identity { credentials, region };
    if identity.has_expired() {
        return Err(no_credentials(
            "the ones that were found have expired, or this machine's clock is wrong",
        ));
    }
    Ok(identity)
}

/// The SDK's errors can quote a program's output or a server's reply, and either may hold a secret key. So
/// the description ends where such a quotation would start.
fn describe_without_secrets(error: &CredentialsError) -> String {
    if matches!(error, CredentialsError::CredentialsNotLoaded(_)) {
        return "the environment, the profile, web identity, the container and the instance have none".into();
    }
    let mut reasons = Vec::new();
    for source in std::iter::successors(error.source(), |source| (*source).source()).take(MAX_ERROR_SOURCES) {
        let text = source.to_string();
        let quotation_start = QUOTATION_STARTS.iter().filter_map(|start| text.find(start)).min();
        let safe_part = &text[..quotation_start.unwrap_or(text.len())];
        reasons.push(safe_part.trim_end_matches([' ', '.', ',', ':']).to_owned());
        if quotation_start.is_some() {
            break;
        }
    }
    reasons.retain(|reason| !reason.is_empty());
    reasons.dedup();
    let text = if reasons.is_empty() { error.to_string() } else { reasons.join(": ") };
    printable(&text.as_bytes()[..text.len().min(MAX_REASON_BYTES)])
}

fn no_credentials(reason: &str) -> Fault {
    Fault::new(
        Code::AwsCredentials,
        format!("could not get AWS credentials: {reason}"),
        "Give the process a role, a profile, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. \
         `aws sts get-caller-identity` must succeed in the same environment.",
    )
}
