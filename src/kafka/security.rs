//! What Outfall knows about the settings for TLS and for logging in: which are secret, which can rotate, and which
//! deserve a warning.

use std::path::Path;

use openssl::sha::Sha256;

use super::java_stores::{self, KEY_STORE, TRUST_STORE};
use super::oauth_settings;
use super::settings::{Properties, Settings};
use crate::support::credentials::is_loopback;
use crate::support::files::read_bytes;
use crate::support::urls::crosses_network_unencrypted;

pub const PROTOCOL: &str = "security.protocol";
pub const MECHANISM: &str = "sasl.mechanism";
pub const USE_IAM: &str =
    "For Amazon MSK with IAM, set `auth = \"msk-iam\"` under [kafka] and no sasl.* setting.";

/// The settings of each group give the same thing in different forms: the brokers' CAs, the client's certificate,
/// the client's key, and the issuer's CAs.
pub const TLS_ALTERNATIVES: [&[&str]; 4] = [
    &[TRUST_STORE, "ssl.ca.location", "ssl.ca.pem"],
    &[KEY_STORE, "ssl.certificate.location", "ssl.certificate.pem"],
    &[KEY_STORE, "ssl.key.location", "ssl.key.pem"],
    &[oauth_settings::CA_LOCATION, oauth_settings::CA_PEM],
];

/// Whether the setting is part of a SASL login. The `https.*` settings are for the connection to an OAuth issuer.
pub fn is_login_setting(name: &str) -> bool {
    name.starts_with("sasl.") || name.starts_with("https.")
}

/// Whether Outfall applies the setting itself, and does not pass it to librdkafka.
pub fn is_applied_by_outfall(name: &str) -> bool {
    oauth_settings::NAMES.contains(&name) || java_stores::NAMES.contains(&name)
}

/// Whether a `${file:PATH}` in this setting is read again for each client.
pub fn may_rotate(name: &str) -> bool {
    (is_login_setting(name) || name.starts_with("ssl.")) && name != MECHANISM
}

/// Whether the setting's value must never be shown. This covers every setting that librdkafka marks as
/// sensitive, and any certificate or key that is given inline.
pub fn is_secret(name: &str) -> bool {
    ["password", "passphrase", "secret", "username", "key.", "keystore", ".pem", "oauthbearer."]
        .iter()
        .any(|part| name.contains(part))
}

/// If `name` is a setting of Kafka's Java client, returns what to write instead.
pub fn java_setting_advice(name: &str) -> Option<&'static str> {
    match name {
        "sasl.jaas.config" => Some(
            "Set sasl.username and sasl.password instead, or for OAuth, sasl.oauthbearer.client.id and sasl.oauthbearer.client.secret. \
             For Amazon MSK with IAM, set `auth = \"msk-iam\"` under [kafka].",
        ),
        "sasl.client.callback.handler.class" => Some(USE_IAM),
        "sasl.login.callback.handler.class" => Some(
            "Remove it. OAuth needs only the sasl.oauthbearer.* settings. For Amazon MSK with IAM, set `auth = \"msk-iam\"` under [kafka].",
        ),
        "ssl.protocol" | "ssl.enabled.protocols" => {
            Some("Remove it. The newest version that both sides have is used.")
        }
        "ssl.truststore.certificates" => Some("Set ssl.ca.pem instead."),
        _ => None,
    }
}

pub fn lowercase_value(properties: &Properties, name: &str) -> Option<String> {
    properties.get(name).map(|value| value.initial().trim().to_ascii_lowercase())
}

pub(super) fn are_local<'a>(mut brokers: impl Iterator<Item = &'a str>) -> bool {
    brokers.all(|broker| is_loopback(broker.rsplit_once(':').map_or(broker, |(host, _)| host)))
}

/// Warns of settings that let an attacker on the network steal the login. Also warns of missing files, since
/// OpenSSL's own error for those is hard to understand.
pub fn warnings(settings: &Settings) -> Vec<String> {
    let is_one_of = |name, values: &[&str]| {
        lowercase_value(&settings.properties, name).is_some_and(|value| values.contains(&value.as_str()))
    };
    let mut warnings = Vec::new();
    if is_one_of("enable.ssl.certificate.verification", &["false", "f", "0"]) {
        warnings.push(
            "enable.ssl.certificate.verification is off, so anybody can pose as a broker. Remove it, and set ssl.ca.location.".into(),
        );
    }
    if is_one_of("ssl.endpoint.identification.algorithm", &["none"]) {
        warnings.push(
            "ssl.endpoint.identification.algorithm is none, so anybody with a certificate from the same CA can pose as a broker.".into(),
        );
    }
    if is_one_of(PROTOCOL, &["sasl_plaintext"]) && !are_local(settings.brokers.split(',')) {
        if is_one_of(MECHANISM, &["plain"]) {
            warnings.push("Kafka's password travels in the clear. Set security.protocol to sasl_ssl.".into());
        } else if settings.tokens.is_some() {
            warnings
                .push("Kafka's OAuth token travels in the clear. Set security.protocol to sasl_ssl.".into());
        }
    }
    let token_url = settings.properties.get(oauth_settings::TOKEN_URL);
    if token_url.is_some_and(|url| crosses_network_unencrypted(url.initial().trim())) {
        warnings
            .push("the OAuth client secret travels in the clear. Use https for the token endpoint.".into());
    }
    for (name, value) in &settings.properties {
        // The location "probe" makes librdkafka search the system's usual places.
        if name.ends_with(".location") && value.initial() != "probe" && !Path::new(value.initial()).exists() {
            warnings.push(format!(
                "the file of {name} does not exist. A relative path there starts at the working folder."
            ));
        }
    }
    warnings
}

/// A hash that changes whenever a secret or a certificate changes on disk.
pub fn fingerprint(properties: &Properties) -> [u8; 32] {
    let mut hash = Sha256::new();
    for (name, value) in properties.iter().filter(|(name, _)| may_rotate(name)) {
        let value = value.get();
        hash.update(value.expose().as_bytes());
        let path = Path::new(value.expose());
        if name.ends_with(".location") && path.is_file() {
            hash.update(&read_bytes(path).unwrap_or_default());
        }
        hash.update(&[0]);
    }
    hash.finish()
}
