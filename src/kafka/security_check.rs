//! Checks that the `security.protocol`, `sasl.*` and `ssl.*` settings make sense together.
//!
//! librdkafka ignores the settings that its protocol does not use. A user who wrote such a setting wanted a
//! secure connection, so Outfall refuses the file instead of connecting without encryption or a login.

use super::java_stores::{KEY_STORE, TRUST_STORE};
use super::oauth_settings::{self, CA_LOCATION, CA_PEM, CLIENT_ID, CLIENT_SECRET, TOKEN_URL};
use super::security::{MECHANISM, PROTOCOL, TLS_ALTERNATIVES, are_local, is_login_setting, lowercase_value};
use super::settings::Properties;

const OAUTHBEARER: &str = "OAUTHBEARER";
const MECHANISMS: [&str; 4] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", OAUTHBEARER];
const PASSWORD_SETTINGS: [&str; 2] = ["sasl.username", "sasl.password"];
const OAUTH_SETTINGS: [&str; 3] = [TOKEN_URL, CLIENT_ID, CLIENT_SECRET];

/// Why the settings are refused.
pub struct Conflict {
    /// The settings that cause it, with the most likely culprit first. Some of them may not be set.
    pub culprits: Vec<String>,
    pub cause: String,
    pub fix: String,
}

pub struct SecurityCheck<'a> {
    pub properties: &'a Properties,
    pub brokers: &'a [String],
    pub uses_iam: bool,
    /// Returns what the user calls a setting. A Debezium config has other names than librdkafka.
    pub spell: &'a dyn Fn(&str) -> String,
    /// A sentence that says how this kind of config logs in to Amazon MSK with IAM.
    pub iam_advice: &'a str,
}

fn conflict(culprits: &[&str], cause: String, fix: impl Into<String>) -> Result<(), Conflict> {
    Err(Conflict { culprits: culprits.iter().map(|&name| name.to_owned()).collect(), cause, fix: fix.into() })
}

impl SecurityCheck<'_> {
    pub fn run(&self) -> Result<(), Conflict> {
        let default_protocol = if self.uses_iam { "sasl_ssl" } else { "plaintext" };
        let protocol = lowercase_value(self.properties, PROTOCOL).unwrap_or(default_protocol.into());
        let mechanism = lowercase_value(self.properties, MECHANISM).unwrap_or_default().to_ascii_uppercase();
        if self.uses_iam {
            self.check_iam(&protocol, &mechanism)?;
        }
        self.check_protocol(&protocol)?;
        self.check_alternatives()?;
        if !self.uses_iam && protocol.starts_with("sasl") {
            self.check_login(&mechanism)?;
        }
        Ok(())
    }

    fn find(&self, is_wanted: impl Fn(&str) -> bool) -> Option<&str> {
        self.properties.keys().map(String::as_str).find(|name| is_wanted(name))
    }

    fn check_iam(&self, protocol: &str, mechanism: &str) -> Result<(), Conflict> {
        let spell = self.spell;
        let is_iam_mechanism = |name: &str| name == MECHANISM && mechanism == OAUTHBEARER;
        if let Some(name) = self.find(|name| is_login_setting(name) && !is_iam_mechanism(name)) {
            let cause = format!("{} is set, but the connector logs in with MSK's IAM", spell(name));
            return conflict(&[name], cause, "Remove one of them.");
        }
        let stays_on_this_machine =
            protocol == "sasl_plaintext" && are_local(self.brokers.iter().map(String::as_str));
        if protocol != "sasl_ssl" && !stays_on_this_machine {
            let cause =
                format!("{} is {protocol}, but an IAM token must travel by sasl_ssl", spell(PROTOCOL));
            return conflict(&[PROTOCOL], cause, "Set it to sasl_ssl.");
        }
        Ok(())
    }

    fn check_protocol(&self, protocol: &str) -> Result<(), Conflict> {
        let spell = self.spell;
        let unused_tls = self.find(|name| name.starts_with("ssl.") && !protocol.contains("ssl"));
        let unused_login = self.find(|name| is_login_setting(name) && !protocol.contains("sasl"));
        let (name, suitable_protocols) = match (unused_login, unused_tls) {
            // The mechanism is what the user thinks of as the login.
            (Some(_), _) if self.properties.contains_key(MECHANISM) => (MECHANISM, "sasl_ssl"),
            (Some(name), _) => (name, "sasl_ssl"),
            (None, Some(name)) => (name, "ssl or sasl_ssl"),
            (None, None) => return Ok(()),
        };
        let cause =
            format!("{} is set, but {} is {protocol}, which does not use it", spell(name), spell(PROTOCOL));
        conflict(&[name, PROTOCOL], cause, format!("Set the protocol to {suitable_protocols}."))
    }

    /// Refuses two settings for one thing, where Outfall would have to ignore one of them.
    fn check_alternatives(&self) -> Result<(), Conflict> {
        for alternatives in TLS_ALTERNATIVES {
            let set = Vec::from_iter(
                alternatives.iter().copied().filter(|name| self.properties.contains_key(*name)),
            );
            // librdkafka combines its own settings, and the stores and the issuer's CAs are Outfall's.
            let is_outfalls = |name: &&str| [TRUST_STORE, KEY_STORE, CA_LOCATION, CA_PEM].contains(name);
            if let [first, second, ..] = set[..]
                && set.iter().any(is_outfalls)
            {
                let cause = format!("{} and {} are both set", (self.spell)(first), (self.spell)(second));
                return conflict(&[first, second], cause, "Remove one of them.");
            }
        }
        Ok(())
    }

    fn check_login(&self, mechanism: &str) -> Result<(), Conflict> {
        let spell = self.spell;
        if !MECHANISMS.contains(&mechanism) {
            let cause = format!("{} is not one of {}", spell(MECHANISM), MECHANISMS.join(", "));
            return conflict(
                &[MECHANISM, PROTOCOL],
                cause,
                format!("Set it to the broker's. {}", self.iam_advice),
            );
        }
        let uses_oauth = mechanism == OAUTHBEARER;
        let (needed, unused): (&[&str], &[&str]) = if uses_oauth {
            (&OAUTH_SETTINGS, &PASSWORD_SETTINGS)
        } else {
            (&PASSWORD_SETTINGS, &oauth_settings::NAMES)
        };
        if let Some(name) = self.find(|name| unused.contains(&name)) {
            let cause = format!(
                "{} is set, but {} is {mechanism}, which does not use it",
                spell(name),
                spell(MECHANISM)
            );
            return conflict(&[name, MECHANISM], cause, "Remove it, or correct the mechanism.");
        }
        for &name in needed {
            if self.properties.get(name).is_none_or(|value| value.initial().is_empty()) {
                let cause = format!("{} is missing or empty, and {mechanism} needs it", spell(name));
                let fix =
                    if name == TOKEN_URL { format!("Set it. {}", self.iam_advice) } else { "Set it.".into() };
                return conflict(&[name, MECHANISM], cause, fix);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kafka::security::USE_IAM;
    use crate::support::credentials::ReloadingSecret;

    const LOGIN: &str = "sasl.username=u sasl.password=hunter2";
    const OAUTH: &str = "security.protocol=sasl_ssl sasl.mechanism=oauthbearer";
    const CLIENT: &str = "sasl.oauthbearer.token.endpoint.url=https://a/ sasl.oauthbearer.client.id=u \
        sasl.oauthbearer.client.secret=hunter2";

    fn message(lines: &str, uses_iam: bool) -> Option<String> {
        let pairs = lines.split_whitespace().filter_map(|line| line.split_once('='));
        let properties =
            pairs.map(|(name, value)| (name.to_owned(), ReloadingSecret::fixed(value))).collect();
        let check = SecurityCheck {
            properties: &properties,
            brokers: &["kafka:9092".into()],
            uses_iam,
            spell: &str::to_owned,
            iam_advice: USE_IAM,
        };
        check.run().err().map(|conflict| format!("{}. {}", conflict.cause, conflict.fix))
    }

    #[test]
    fn settings_that_would_not_secure_the_connection_are_refused() {
        for (lines, uses_iam, expected) in [
            ("", false, None),
            ("security.protocol=SSL ssl.ca.location=ca.pem ssl.ca.pem=text", false, None),
            (&format!("security.protocol=sasl_ssl sasl.mechanism=scram-sha-512 {LOGIN}"), false, None),
            (&format!("{OAUTH} {CLIENT} ssl.truststore.location=a https.ca.location=b"), false, None),
            ("sasl.mechanism=oauthbearer ssl.ca.location=ca.pem", true, None),
            (LOGIN, false, Some("security.protocol is plaintext")),
            ("security.protocol=ssl https.ca.location=a", false, Some("does not use it")),
            ("security.protocol=sasl_plaintext ssl.ca.location=ca.pem", false, Some("does not use it")),
            (&format!("security.protocol=sasl_ssl {LOGIN}"), false, Some("sasl.mechanism is not one of")),
            (OAUTH, false, Some("msk-iam")),
            (&format!("{OAUTH} {CLIENT} {LOGIN}"), false, Some("is OAUTHBEARER, which does not use it")),
            (
                &format!("{OAUTH} {CLIENT} sasl.mechanism=plain"),
                false,
                Some("is PLAIN, which does not use it"),
            ),
            (&format!("{OAUTH} {CLIENT} sasl.oauthbearer.client.id="), false, Some("client.id is missing")),
            (
                "security.protocol=ssl ssl.keystore.location=a ssl.key.pem=hunter2",
                false,
                Some("are both set"),
            ),
            (
                "security.protocol=sasl_ssl sasl.mechanism=PLAIN sasl.username=u",
                false,
                Some("sasl.password is missing"),
            ),
            (LOGIN, true, Some("Remove one of them")),
            (CLIENT, true, Some("Remove one of them")),
            ("security.protocol=sasl_plaintext", true, Some("must travel by sasl_ssl")),
        ] {
            let message = message(lines, uses_iam);
            assert_eq!(message.is_some(), expected.is_some(), "{lines}: {message:?}");
            if let Some((message, words)) = message.zip(expected) {
                assert!(message.contains(words) && !message.contains("hunter2"), "{message}");
            }
        }
    }
}
