//! Where a client gets the tokens with which it logs in by SASL OAUTHBEARER.

use outfall_core::fault::Fault;

use crate::support::credentials::aws::Signer;
use crate::support::credentials::{Token, oauth};

/// The names and values that a client sends to the broker along with its token.
pub type Extensions = Vec<(String, String)>;

/// Clones of a source share its cache.
#[derive(Clone, Debug)]
pub enum TokenSource {
    MskIam(Signer),
    Oauth { client: oauth::Client, extensions: Extensions },
}

impl TokenSource {
    pub async fn token(&self) -> Result<Token, Fault> {
        match self {
            TokenSource::MskIam(signer) => signer.msk_token().await,
            TokenSource::Oauth { client, .. } => client.token().await,
        }
    }

    pub fn extensions(&self) -> &[(String, String)] {
        match self {
            TokenSource::MskIam(_) => &[],
            TokenSource::Oauth { extensions, .. } => extensions,
        }
    }

    /// Makes the next token a fresh one. Call this when a broker has refused a token.
    pub fn invalidate(&self) {
        match self {
            TokenSource::MskIam(signer) => signer.invalidate_credentials(),
            TokenSource::Oauth { client, .. } => client.invalidate_token(),
        }
    }

    /// What to do if a broker refuses a fresh token.
    pub fn fix_for_refusal(&self) -> &'static str {
        match self {
            TokenSource::MskIam(_) => {
                "Grant the AWS identity kafka-cluster:Connect on cluster/NAME/UUID. \
                 Check too that the brokers' port is the one for IAM (9098 or 9198), and that the region and this machine's clock are right."
            }
            TokenSource::Oauth { .. } => {
                "Check that the brokers' port is the one for OAUTHBEARER, and that they accept this issuer and the token's scope and audience. \
                 Confluent Cloud also needs the extensions logicalCluster and identityPoolId."
            }
        }
    }
}
