//! The `security.protocol`, `sasl.*` and `ssl.*` settings as a whole.
//!
//! librdkafka ignores those that its protocol does not use. A file that has them means to be secure,
//! so it is refused and not run in the clear.

use openssl::sha::Sha256;
use outfall_core::text::quoted;

use super::properties::Properties;
use super::settings::Settings;
use crate::support::credentials::is_loopback;
use crate::support::files::read_bytes;

const MECHANISMS: [&str; 3] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"];
pub const USE_IAM: &str =
    "For Amazon MSK with IAM, set `auth = \"msk-iam\"` under [kafka] and no sasl.* setting.";

/// MSK limits new connections per second, and asks clients to wait between attempts.
pub const IAM_DEFAULTS: [(&str, &str); 4] = [
    ("security.protocol", "sasl_ssl"),
    ("sasl.mechanism", "OAUTHBEARER"),
    ("reconnect.backoff.ms", "1000"),
    ("reconnect.backoff.max.ms", "5000"),
];

/// Whether a `${file:PATH}` in this setting is read again for each client.
pub fn may_rotate(name: &str) -> bool {
    (name.starts_with("sasl.") || name.starts_with("ssl.")) && name != "sasl.mechanism"
}

/// All that librdkafka itself takes as sensitive, and any other certificate or key that is written out.
pub fn is_secret(name: &str) -> bool {
    ["password", "passphrase", "secret", "username", "key.", "keystore", ".pem", "oauthbearer."]
        .iter()
        .any(|part| name.contains(part))
}

/// What to write in place of a setting of Kafka's Java client.
pub fn instead_of(name: &str) -> Option<&'static str> {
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

fn lowered(properties: &Properties, name: &str) -> Option<String> {
    properties.get(name).map(|value| value.first().trim().to_ascii_lowercase())
}

fn are_local<'a>(mut brokers: impl Iterator<Item = &'a str>) -> bool {
    brokers.all(|broker| is_loopback(broker.rsplit_once(':').map_or(broker, |(host, _)| host)))
}

/// The error is the cause and the fix.
pub fn check(properties: &Properties, brokers: &[String], uses_iam: bool) -> Result<(), (String, String)> {
    let protocol = lowered(properties, "security.protocol")
        .unwrap_or(if uses_iam { "sasl_ssl" } else { "plaintext" }.into());
    let mechanism = lowered(properties, "sasl.mechanism").map(|name| name.to_ascii_uppercase());
    let first = |prefix: &str| properties.keys().find(|name| name.starts_with(prefix));
    let refuse = |cause: String, fix: &str| Err((cause, fix.to_owned()));
    if uses_iam {
        let other = properties.keys().find(|name| {
            name.starts_with("sasl.")
                && (*name != "sasl.mechanism" || mechanism.as_deref() != Some("OAUTHBEARER"))
        });
        if let Some(name) = other {
            return refuse(
                format!("{} is set, but `kafka.auth` is \"msk-iam\"", quoted(name)),
                "Remove one of them.",
            );
        }
        if protocol != "sasl_ssl"
            && !(protocol == "sasl_plaintext" && are_local(brokers.iter().map(|broker| &**broker)))
        {
            return refuse(
                format!("security.protocol is {protocol}, but an IAM token must travel by sasl_ssl"),
                "Remove it.",
            );
        }
    }
    for (layer, wanted) in [("ssl", "ssl or sasl_ssl"), ("sasl", "sasl_ssl")] {
        if let Some(name) = first(&format!("{layer}.")).filter(|_| !protocol.contains(layer)) {
            let cause = format!(
                "{} is set, but security.protocol is {protocol}, which does not use it",
                quoted(name)
            );
            return refuse(cause, &format!("Set \"security.protocol\" to {wanted}."));
        }
    }
    if uses_iam || !protocol.starts_with("sasl") {
        return Ok(());
    }
    if !mechanism.is_some_and(|name| MECHANISMS.contains(&&*name)) {
        return refuse(
            format!("sasl.mechanism is not one of {}", MECHANISMS.join(", ")),
            &format!("Set it to the broker's. {USE_IAM}"),
        );
    }
    match ["sasl.username", "sasl.password"]
        .into_iter()
        .find(|name| properties.get(*name).is_none_or(|value| value.first().is_empty()))
    {
        Some(name) => {
            refuse(format!("{name} is missing or empty"), "Set it, for instance to \"${file:PATH}\".")
        }
        None => Ok(()),
    }
}

/// Settings that let somebody on the network take the login, and files whose absence OpenSSL explains badly.
pub fn warnings(settings: &Settings) -> Vec<String> {
    let is = |name, values: &[&str]| {
        lowered(&settings.properties, name).is_some_and(|value| values.contains(&&*value))
    };
    let risks = [
        (
            is("enable.ssl.certificate.verification", &["false", "f", "0"]),
            "enable.ssl.certificate.verification is off, so anybody can pose as a broker. Remove it, and set ssl.ca.location.",
        ),
        (
            is("ssl.endpoint.identification.algorithm", &["none"]),
            "ssl.endpoint.identification.algorithm is none, so anybody with a certificate from the same CA can pose as a broker.",
        ),
        (
            is("security.protocol", &["sasl_plaintext"])
                && is("sasl.mechanism", &["plain"])
                && !are_local(settings.brokers.split(',')),
            "Kafka's password travels in the clear. Set security.protocol to sasl_ssl.",
        ),
    ];
    let lost = settings.properties.iter().filter(|(name, path)| {
        name.ends_with(".location") && path.first() != "probe" && !std::path::Path::new(path.first()).exists()
    });
    let lost = lost.map(|(name, _)| {
        format!("the file of {name} does not exist. A relative path there starts at the working folder.")
    });
    risks.into_iter().filter(|(holds, _)| *holds).map(|(_, warning)| warning.to_owned()).chain(lost).collect()
}

/// Changes when a secret or a certificate on disk does.
pub fn fingerprint(properties: &Properties) -> [u8; 32] {
    let mut hash = Sha256::new();
    for (name, value) in properties.iter().filter(|(name, _)| may_rotate(name)) {
        let value = value.get();
        hash.update(value.expose().as_bytes());
        let path = std::path::Path::new(value.expose());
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
            let said =
                check(&properties, &["kafka:9092".into()], uses_iam).err().map(|(cause, fix)| cause + &fix);
            assert_eq!(said.is_some(), expected.is_some(), "{lines}: {said:?}");
            assert!(
                said.iter()
                    .zip(expected)
                    .all(|(said, words)| said.contains(words) && !said.contains("hunter2")),
                "{said:?}"
            );
        }
    }
}
