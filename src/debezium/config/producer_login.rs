//! Translates `producer.override.sasl.*` into `auth` and the login settings in `[kafka.properties]`.
//!
//! A Java client has its credentials in a JAAS entry, whose options depend on the class that reads them. Since
//! Kafka 4.1, the OAuth credentials can be settings of their own instead.

use super::jaas::{self, JaasOptions};
use super::option_reader::OptionReader;
use super::providers::is_single_reference;
use super::toml_builder::SectionBuilder;
use crate::config::MISSING_SECRET;
use crate::config::references::escape_references;
use crate::kafka::oauth_settings::{
    AUDIENCE, CA_LOCATION, CA_PASSWORD, CA_PEM, CLIENT_ID, CLIENT_SECRET, EXTENSIONS,
    ONLY_CLIENT_CREDENTIALS, SCOPE, TOKEN_URL, URLENCODE,
};

const PREFIX: &str = "producer.override.sasl.";
const MECHANISM: &str = "producer.override.sasl.mechanism";
const JAAS: &str = "producer.override.sasl.jaas.config";
const HANDLER: &str = "producer.override.sasl.login.callback.handler.class";
const RETRIEVER: &str = "producer.override.sasl.oauthbearer.jwt.retriever.class";

const KAFKAS_HANDLER: &str = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginCallbackHandler";
const KAFKAS_OLDER_HANDLER: &str =
    "org.apache.kafka.common.security.oauthbearer.secured.OAuthBearerLoginCallbackHandler";
const STRIMZIS_HANDLER: &str = "io.strimzi.kafka.oauth.client.JaasClientOauthLoginCallbackHandler";
const AMAZONS_HANDLER: &str = "software.amazon.msk.auth.iam.IAMOAuthBearerLoginCallbackHandler";
/// The classes that get a token with a client's id and secret.
const RETRIEVERS: [&str; 2] = [
    "org.apache.kafka.common.security.oauthbearer.DefaultJwtRetriever",
    "org.apache.kafka.common.security.oauthbearer.ClientCredentialsJwtRetriever",
];

/// The starts of the names under [`PREFIX`] that have no effect. Outfall has its own timeouts and times for renewal,
/// and leaves the checking of a token to the broker.
const IGNORED: [&str; 11] = [
    "client.callback.handler.class",
    "login.connect.timeout.ms",
    "login.read.timeout.ms",
    "login.refresh.",
    "login.retry.",
    "oauthbearer.clock.skew.seconds",
    "oauthbearer.expected.",
    "oauthbearer.jwks.",
    "oauthbearer.jwt.validator.class",
    "oauthbearer.scope.claim.name",
    "oauthbearer.sub.claim.name",
];

/// The OAuth options under [`PREFIX`], each with the property that it becomes.
const OAUTH_OVERRIDES: [(&str, &str); 5] = [
    ("oauthbearer.token.endpoint.url", TOKEN_URL),
    ("oauthbearer.client.credentials.client.id", CLIENT_ID),
    ("oauthbearer.client.credentials.client.secret", CLIENT_SECRET),
    ("oauthbearer.scope", SCOPE),
    ("oauthbearer.header.urlencode", URLENCODE),
];

/// The JAAS options that one Java class reads for an OAuth login.
struct OauthOptions {
    /// Each option, with the property that it becomes.
    properties: &'static [(&'static str, &'static str)],
    /// The options without which there is no login, unless other settings take their place.
    required: &'static [&'static str],
    /// What the name of an extension follows.
    extension_prefix: &'static str,
    /// The option that turns off the check of the issuer's host name, if it is empty.
    host_check: &'static str,
    /// The options that choose another way to get a token.
    unsupported: &'static [&'static str],
}

const KAFKAS_OPTIONS: OauthOptions = OauthOptions {
    properties: &[
        ("clientId", CLIENT_ID),
        ("clientSecret", CLIENT_SECRET),
        ("scope", SCOPE),
        ("ssl.truststore.location", CA_LOCATION),
        ("ssl.truststore.password", CA_PASSWORD),
        ("ssl.truststore.certificates", CA_PEM),
    ],
    required: &["clientId", "clientSecret"],
    extension_prefix: "extension_",
    host_check: "ssl.endpoint.identification.algorithm",
    unsupported: &["ssl.keystore.location", "ssl.keystore.key", "unsecuredLoginStringClaim_sub"],
};

const STRIMZIS_OPTIONS: OauthOptions = OauthOptions {
    properties: &[
        ("oauth.token.endpoint.uri", TOKEN_URL),
        ("oauth.client.id", CLIENT_ID),
        ("oauth.client.secret", CLIENT_SECRET),
        ("oauth.scope", SCOPE),
        ("oauth.audience", AUDIENCE),
        ("oauth.ssl.truststore.location", CA_LOCATION),
        ("oauth.ssl.truststore.password", CA_PASSWORD),
        ("oauth.ssl.truststore.certificates", CA_PEM),
        ("oauth.client.credentials.grant.type", "sasl.oauthbearer.grant.type"),
    ],
    required: &["oauth.token.endpoint.uri", "oauth.client.id", "oauth.client.secret"],
    extension_prefix: "oauth.sasl.extension.",
    host_check: "oauth.ssl.endpoint.identification.algorithm",
    unsupported: &[
        "oauth.access.token",
        "oauth.access.token.location",
        "oauth.refresh.token",
        "oauth.refresh.token.location",
        "oauth.client.assertion",
        "oauth.client.assertion.location",
        "oauth.password.grant.username",
    ],
};

/// Writes `auth` to `section`, and the rest of the login to `properties`.
pub fn write(reader: &mut OptionReader<'_>, section: &mut SectionBuilder, properties: &mut SectionBuilder) {
    let mechanism = reader.get(MECHANISM).unwrap_or_default().to_ascii_uppercase();
    let handler = reader.get(HANDLER).unwrap_or_default();
    let entry = reader.get(JAAS).unwrap_or_default();
    if !["", KAFKAS_HANDLER, KAFKAS_OLDER_HANDLER, STRIMZIS_HANDLER, AMAZONS_HANDLER]
        .contains(&handler.as_str())
    {
        let fix = "Outfall can replace the OAuth handlers of Apache Kafka, Strimzi and Amazon MSK. Use one of those.";
        reader.refuse(HANDLER, "is a class that Outfall cannot replace", fix);
    }
    if reader.get(RETRIEVER).is_some_and(|class| !RETRIEVERS.contains(&class.as_str())) {
        reader.refuse(RETRIEVER, "is a class that Outfall cannot replace", ONLY_CLIENT_CREDENTIALS);
    }

    let mut login = LoginWriter { reader, properties, options: jaas::options(&entry), written: Vec::new() };
    if mechanism == "AWS_MSK_IAM" || handler == AMAZONS_HANDLER {
        section.set_literal("auth", "msk-iam", MECHANISM);
        login.check_iam();
    } else {
        login.write_override(MECHANISM, "sasl.mechanism");
        if mechanism == "OAUTHBEARER" || entry.contains("OAuthBearerLoginModule") || !handler.is_empty() {
            login.write_oauth(&handler, &entry);
        } else {
            // The mechanism may be the worker's.
            login.write_oauth_overrides();
            login.write_password(&entry);
        }
    }
    refuse_the_rest(reader);
}

fn refuse_the_rest(reader: &mut OptionReader<'_>) {
    for name in reader.names_under(PREFIX) {
        let key = format!("{PREFIX}{name}");
        if IGNORED.iter().any(|start| name.starts_with(start)) || !reader.is_set(&key) {
            reader.ignore(&key);
        } else if !reader.was_read(&key) {
            reader.ignore(&key);
            let fix = "Outfall logs in with PLAIN, SCRAM, an OAuth client's id and secret, or MSK's IAM. Use one of those.";
            reader.refuse(&key, "is a setting for a login that Outfall does not support", fix);
        }
    }
}

struct LoginWriter<'a, 'b> {
    reader: &'a mut OptionReader<'b>,
    properties: &'a mut SectionBuilder,
    /// The options of the JAAS entry, with their references resolved.
    options: JaasOptions,
    /// The properties that have a value. The first value of a property wins.
    written: Vec<&'static str>,
}

impl LoginWriter<'_, '_> {
    fn check_iam(&mut self) {
        if !self.options.is_empty() {
            self.reader.refuse(
                JAAS,
                "has options for the IAM login",
                "Remove them, and set the role or the profile under [aws] in the file that --logins names.",
            );
        }
    }

    fn write_password(&mut self, entry: &str) {
        self.assume_options(entry, &["username", "password"]);
        self.write_jaas_option("username", "sasl.username");
        self.write_jaas_option("password", "sasl.password");
        let has_both = self.written.contains(&"sasl.username") && self.written.contains(&"sasl.password");
        if !entry.is_empty() && !has_both {
            let fix = "Outfall logs in with PLAIN, SCRAM, OAuth or MSK's IAM.";
            self.reader.refuse(JAAS, "has no username and password", fix);
        }
    }

    fn write_oauth(&mut self, handler: &str, entry: &str) {
        // A config that names no handler uses the one of its Connect worker, which the options then give away.
        let has_strimzis_options = self.options.keys().any(|name| name.starts_with("oauth."));
        let is_for_strimzi = handler == STRIMZIS_HANDLER || (handler.is_empty() && has_strimzis_options);
        let known = if is_for_strimzi { &STRIMZIS_OPTIONS } else { &KAFKAS_OPTIONS };
        self.assume_options(entry, known.required);
        // Each handler prefers its own form of a setting, if a config has both.
        if !is_for_strimzi {
            self.write_oauth_overrides();
        }
        for &(option, property) in known.properties {
            self.write_jaas_option(option, property);
        }
        if is_for_strimzi {
            self.write_oauth_overrides();
        }
        self.write_extensions(known.extension_prefix);

        if let Some(option) = known.unsupported.iter().find(|option| self.options.contains_key(**option)) {
            let cause = format!("has the option {option}, which Outfall does not support");
            self.reader.refuse(JAAS, &cause, ONLY_CLIENT_CREDENTIALS);
        }
        // Without this, an entry for some other class would silently leave the connector with the worker's login.
        for (option, property) in known.properties {
            let is_credential = [CLIENT_ID, CLIENT_SECRET].contains(property);
            if is_credential && !self.options.is_empty() && !self.written.contains(property) {
                self.reader.refuse(
                    JAAS,
                    &format!("has no {option}"),
                    &format!("Add it. {ONLY_CLIENT_CREDENTIALS}"),
                );
            }
        }
        if self.options.get(known.host_check).is_some_and(String::is_empty) {
            self.reader
                .warn("Outfall always checks that the certificate of the OAuth issuer names its host.");
        }
    }

    fn write_oauth_overrides(&mut self) {
        for (name, property) in OAUTH_OVERRIDES {
            self.write_override(&format!("{PREFIX}{name}"), property);
        }
    }

    fn write_extensions(&mut self, prefix: &str) {
        let mut items = Vec::new();
        for (option, value) in self.options.clone() {
            let Some(name) = option.strip_prefix(prefix) else { continue };
            let reference = self.reference(&option).filter(|_| !value.contains(','));
            let text = reference.unwrap_or_else(|| escape_references(&value.replace(',', "\\,")));
            items.push(format!("{}={text}", escape_references(name)));
        }
        if !items.is_empty() {
            self.properties.set(EXTENSIONS, items.join(","), JAAS);
        }
    }

    /// If the whole entry is a secret that is not at hand, assumes that it has the options `names`.
    fn assume_options(&mut self, entry: &str, names: &[&str]) {
        if entry == MISSING_SECRET {
            self.options.extend(names.iter().map(|&name| (name.to_owned(), MISSING_SECRET.to_owned())));
        }
    }

    fn write_override(&mut self, key: &str, property: &'static str) {
        if self.written.contains(&property) {
            self.reader.ignore(key);
        } else if let Some(text) = self.reader.get_for_file(key, secret_variable(property), str::to_owned) {
            self.properties.set(property, text, key);
            self.written.push(property);
        }
    }

    fn write_jaas_option(&mut self, option: &str, property: &'static str) {
        let Some(value) = self.options.get(option).cloned() else { return };
        if self.written.contains(&property) {
            return;
        }
        let mut reference = self.reference(option);
        if property == CA_LOCATION && self.reader.environment.is_from_api {
            // Only the path that was checked may be used. A reference with quotes in its value could give another.
            self.reader.check_file_access(JAAS, value.trim());
            reference = None;
        }
        let text = match (reference, secret_variable(property)) {
            (Some(reference), _) => reference,
            (None, Some(variable)) => self.reader.secret_for_file(&value, variable),
            (None, None) => escape_references(&value),
        };
        self.properties.set(property, text, JAAS);
        self.written.push(property);
    }

    /// If the option was written as one reference, returns that. The file then neither shows the value nor misses
    /// its rotation.
    fn reference(&mut self, option: &str) -> Option<String> {
        let unresolved = jaas::options(self.reader.raw(JAAS)).remove(option)?;
        if is_single_reference(&unresolved) {
            self.reader.rewrite_references(JAAS, &unresolved)
        } else {
            None
        }
    }
}

/// For a property that is a secret, returns the variable that replaces it when secrets are hidden.
fn secret_variable(property: &str) -> Option<&'static str> {
    match property {
        "sasl.password" => Some("KAFKA_PASSWORD"),
        CLIENT_SECRET => Some("KAFKA_CLIENT_SECRET"),
        CA_PASSWORD => Some("KAFKA_ISSUER_TRUSTSTORE_PASSWORD"),
        _ => None,
    }
}
