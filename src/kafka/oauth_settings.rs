//! The settings in `[kafka.properties]` for a login with OAuth.
//!
//! They have librdkafka's names where it has one, so that a provider's instructions for librdkafka work as they
//! are. But librdkafka never sees them. Outfall gets the tokens itself, and so can reread a rotated secret.

use super::settings::Properties;
use super::token_source::{Extensions, TokenSource};
use crate::support::credentials::ReloadingSecret;
use crate::support::credentials::oauth::{self, IssuerCas};
use crate::support::urls::{has_host, is_http_url};

pub const TOKEN_URL: &str = "sasl.oauthbearer.token.endpoint.url";
pub const CLIENT_ID: &str = "sasl.oauthbearer.client.id";
pub const CLIENT_SECRET: &str = "sasl.oauthbearer.client.secret";
pub const SCOPE: &str = "sasl.oauthbearer.scope";
pub const AUDIENCE: &str = "sasl.oauthbearer.audience";
pub const EXTENSIONS: &str = "sasl.oauthbearer.extensions";
pub const URLENCODE: &str = "sasl.oauthbearer.header.urlencode";
pub const CA_LOCATION: &str = "https.ca.location";
pub const CA_PASSWORD: &str = "https.ca.password";
pub const CA_PEM: &str = "https.ca.pem";
const METHOD: &str = "sasl.oauthbearer.method";
const GRANT_TYPE: &str = "sasl.oauthbearer.grant.type";

pub const NAMES: [&str; 12] = [
    TOKEN_URL,
    CLIENT_ID,
    CLIENT_SECRET,
    SCOPE,
    AUDIENCE,
    EXTENSIONS,
    URLENCODE,
    CA_LOCATION,
    CA_PASSWORD,
    CA_PEM,
    METHOD,
    GRANT_TYPE,
];

/// The settings that describe the issuer, as opposed to one of its clients.
pub const ISSUER_SETTINGS: [&str; 5] = [TOKEN_URL, URLENCODE, CA_LOCATION, CA_PASSWORD, CA_PEM];

pub const ONLY_CLIENT_CREDENTIALS: &str = "Outfall gets tokens only with a client's id and secret.";

/// Checks the value of a setting, if it is one of [`NAMES`]. The error completes a sentence that starts with the
/// setting's name, and then gives the fix.
pub fn check_value(name: &str, value: &str) -> Result<(), (&'static str, &'static str)> {
    let value = value.trim();
    let is_one_of = |choices: &[&str]| choices.iter().any(|choice| choice.eq_ignore_ascii_case(value));
    match name {
        TOKEN_URL if !is_http_url(value) || !has_host(value) || has_login(value) => Err((
            "is not an HTTP or HTTPS URL, or has a login in it",
            "Write the token endpoint like https://issuer.example.com/oauth2/token.",
        )),
        EXTENSIONS if parse_extensions(value).is_none() => Err((
            "is not a list of extensions",
            "An extension's name has only ASCII letters and is not \"auth\", and its value is printable ASCII, as in \
             logicalCluster=lkc-1,identityPoolId=pool-1.",
        )),
        URLENCODE if !is_one_of(&["true", "false"]) => Err(("must be true or false", "Correct its value.")),
        METHOD if !is_one_of(&["oidc"]) => Err(("is not \"oidc\"", ONLY_CLIENT_CREDENTIALS)),
        GRANT_TYPE if !is_one_of(&["client_credentials"]) => {
            Err(("is not \"client_credentials\"", ONLY_CLIENT_CREDENTIALS))
        }
        _ => Ok(()),
    }
}

fn has_login(url: &str) -> bool {
    url.split('/').nth(2).is_some_and(|authority| authority.contains('@'))
}

/// Returns `None` if the properties have no OAuth login. This does no I/O.
pub fn token_source(properties: &Properties) -> Option<TokenSource> {
    let text = |name: &str| {
        let text = properties.get(name)?.initial().trim();
        if text.is_empty() { None } else { Some(text.to_owned()) }
    };
    let cas = match (properties.get(CA_PEM), text(CA_LOCATION)) {
        (Some(pem), _) => IssuerCas::Pem(pem.clone()),
        // To librdkafka, the location "probe" means the system's usual places.
        (None, Some(path)) if path != "probe" => {
            let password = properties.get(CA_PASSWORD).cloned().unwrap_or(ReloadingSecret::fixed(""));
            IssuerCas::File { path, password }
        }
        (None, _) => IssuerCas::System,
    };
    let client = oauth::Client::new(oauth::Settings {
        token_url: text(TOKEN_URL)?,
        client_id: properties.get(CLIENT_ID)?.clone(),
        client_secret: properties.get(CLIENT_SECRET)?.clone(),
        encodes_credentials: text(URLENCODE).is_some_and(|flag| flag.eq_ignore_ascii_case("true")),
        scope: text(SCOPE),
        audience: text(AUDIENCE),
        cas,
    });
    let extensions = text(EXTENSIONS).and_then(|list| parse_extensions(&list)).unwrap_or_default();
    Some(TokenSource::Oauth { client, extensions })
}

/// Parses `name=value,name=value`, in which `\,` is a comma inside a value. RFC 7628 limits the characters.
fn parse_extensions(list: &str) -> Option<Extensions> {
    let mut extensions = Extensions::new();
    for item in list.replace("\\,", "\0").split(',').filter(|item| !item.trim().is_empty()) {
        let (name, value) = item.split_once('=')?;
        let name = name.trim();
        let value = value.trim().replace('\0', ",");
        let is_name =
            !name.is_empty() && name != "auth" && name.bytes().all(|byte| byte.is_ascii_alphabetic());
        let is_value = !value.is_empty() && value.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic());
        if !is_name || !is_value {
            return None;
        }
        extensions.push((name.to_owned(), value));
    }
    Some(extensions)
}
