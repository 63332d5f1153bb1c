//! Checks that the `security.protocol`, `sasl.*` and `ssl.*` settings make sense together.
//!
//! librdkafka ignores the settings that its protocol does not use. A user who wrote such a setting wanted a
//! secure connection, so Outfall refuses the file instead of connecting without encryption or a login.

use std::path::Path;

use openssl::sha::Sha256;
use outfall_core::text::quoted;

use super::settings::{Properties, Settings};
use crate::support::credentials::is_loopback;
use crate::support::files::read_bytes;

const MECHANISMS: [&str; 3] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"];
pub const USE_IAM: &str =
    "For Amazon MSK with IAM, set `auth = \"msk-iam\"` under [kafka] and no sasl.* setting.";

/// Whether a `${file:PATH}` in this setting is read again for each client.
pub fn may_rotate(name: &str) -> bool {
    (name.starts_with("sasl.") || name.starts_with("ssl.")) && name != "sasl.mechanism"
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
            "Set sasl.username and sasl.password instead. For Amazon MSK with IAM, set `auth = \"msk-iam\"` under [kafka].",
        ),
        "sasl.client.callback.handler.class" | "sasl.login.callback.handler.class" => Some(USE_IAM),
        "ssl.keystore.type" => Some(
            "Remove it. ssl.keystore.location takes PKCS#12, and ssl.certificate.location and ssl.key.location take PEM.",
        ),
        "ssl.protocol" | "ssl.enabled.protocols" => {
            Some("Remove it. The newest version that both sides have is used.")
        }
        _ if name.starts_with("ssl.truststore.") => Some(
            "Set ssl.ca.location to a PEM file instead. `keytool -list -rfc -keystore STORE` prints one.",
        ),
        _ => None,
    }
}

fn lowercase_value(properties: &Properties, name: &str) -> Option<String> {
    properties.get(name).map(|value| value.initial().trim().to_ascii_lowercase())
}

fn are_local<'a>(mut brokers: impl Iterator<Item = &'a str>) -> bool {
    brokers.all(|broker| is_loopback(broker.rsplit_once(':').map_or(broker, |(host, _)| host)))
}

/// If the settings are refused, the error is the cause and the fix.
pub fn check(properties: &Properties, brokers: &[String], uses_iam: bool) -> Result<(), (String, String)> {
    let default_protocol = if uses_iam { "sasl_ssl" } else { "plaintext" };
    let protocol = lowercase_value(properties, "security.protocol").unwrap_or(default_protocol.into());
    let mechanism = lowercase_value(properties, "sasl.mechanism").map(|name| name.to_ascii_uppercase());
    if uses_iam {
        check_iam(properties, brokers, &protocol, mechanism.as_deref())?;
    }
    for (layer, suitable_protocols) in [("ssl", "ssl or sasl_ssl"), ("sasl", "sasl_ssl")] {
        let prefix = format!("{layer}.");
        if !protocol.contains(layer)
            && let Some(name) = properties.keys().find(|name| name.starts_with(&prefix))
        {
            let cause = format!(
                "{} is set, but security.protocol is {protocol}, which does not use it",
                quoted(name)
            );
            return Err((cause, format!("Set \"security.protocol\" to {suitable_protocols}.")));
        }
    }
    if !uses_iam && protocol.starts_with("sasl") {
        check_password_login(properties, mechanism.as_deref())?;
    }
    Ok(())
}

fn check_iam(
    properties: &Properties,
    brokers: &[String],
    protocol: &str,
    mechanism: Option<&str>,
) -> Result<(), (String, String)> {
    let is_iam_mechanism = |name: &str| name == "sasl.mechanism" && mechanism == Some("OAUTHBEARER");
    if let Some(name) = properties.keys().find(|name| name.starts_with("sasl.") && !is_iam_mechanism(name)) {
        let cause = format!("{} is set, but `kafka.auth` is \"msk-iam\"", quoted(name));
        return Err((cause, "Remove one of them.".into()));
    }
    let stays_on_this_machine = protocol == "sasl_plaintext" && are_local(brokers.iter().map(String::as_str));
    if protocol != "sasl_ssl" && !stays_on_this_machine {
        let cause = format!("security.protocol is {protocol}, but an IAM token must travel by sasl_ssl");
        return Err((cause, "Remove it.".into()));
    }
    Ok(())
}

fn check_password_login(properties: &Properties, mechanism: Option<&str>) -> Result<(), (String, String)> {
    if !mechanism.is_some_and(|name| MECHANISMS.contains(&name)) {
        let cause = format!("sasl.mechanism is not one of {}", MECHANISMS.join(", "));
        return Err((cause, format!("Set it to the broker's. {USE_IAM}")));
    }
    for name in ["sasl.username", "sasl.password"] {
        if properties.get(name).is_none_or(|value| value.initial().is_empty()) {
            let fix = "Set it, for instance to \"${file:PATH}\".";
            return Err((format!("{name} is missing or empty"), fix.into()));
        }
    }
    Ok(())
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
    if is_one_of("security.protocol", &["sasl_plaintext"])
        && is_one_of("sasl.mechanism", &["plain"])
        && !are_local(settings.brokers.split(','))
    {
        warnings.push("Kafka's password travels in the clear. Set security.protocol to sasl_ssl.".into());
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::credentials::ReloadingSecret;

    #[test]
    fn settings_that_would_not_secure_the_connection_are_refused() {
        const LOGIN: &str = "sasl.username=u sasl.password=hunter2";
        for (lines, uses_iam, expected) in [
            ("", false, None),
            ("security.protocol=SSL ssl.ca.location=ca.pem", false, None),
            (&format!("security.protocol=sasl_ssl sasl.mechanism=scram-sha-512 {LOGIN}"), false, None),
            ("sasl.mechanism=oauthbearer ssl.ca.location=ca.pem", true, None),
            (LOGIN, false, Some("security.protocol is plaintext")),
            ("security.protocol=sasl_plaintext ssl.ca.location=ca.pem", false, Some("does not use it")),
            (&format!("security.protocol=sasl_ssl {LOGIN}"), false, Some("sasl.mechanism is not one of")),
            ("security.protocol=sasl_ssl sasl.mechanism=AWS_MSK_IAM", false, Some("msk-iam")),
            (
                "security.protocol=sasl_ssl sasl.mechanism=PLAIN sasl.username=u",
                false,
                Some("sasl.password is missing"),
            ),
            (LOGIN, true, Some("Remove one of them")),
            ("security.protocol=sasl_plaintext", true, Some("must travel by sasl_ssl")),
        ] {
            let pairs = lines.split_whitespace().filter_map(|line| line.split_once('='));
            let properties =
                pairs.map(|(name, value)| (name.to_owned(), ReloadingSecret::fixed(value))).collect();
            let message =
                check(&properties, &["kafka:9092".into()], uses_iam).err().map(|(cause, fix)| cause + &fix);
            assert_eq!(message.is_some(), expected.is_some(), "{lines}: {message:?}");
            assert!(
                message
                    .iter()
                    .zip(expected)
                    .all(|(message, words)| message.contains(words) && !message.contains("hunter2")),
                "{message:?}"
            );
        }
    }
}
