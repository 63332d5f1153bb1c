//! Reads `auth` and `[kafka.properties]`, and adds what a connector inherits of its worker's login.

use outfall_core::text::quoted;

use super::inherited_login::inherit;
use crate::config::environment::MISSING_SECRET;
use crate::config::section::{Field, Section};
use crate::kafka::properties::{self, Properties};
use crate::kafka::security_check::{Conflict, SecurityCheck};
use crate::kafka::{Settings, TokenSource, oauth_settings, security};
use crate::support::credentials::ReloadingSecret;
use crate::support::credentials::aws::{self, Signer};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Auth {
    Properties,
    MskIam,
}

pub struct Login {
    pub properties: Properties,
    pub tokens: Option<TokenSource>,
}

/// A valid entry of `[kafka.properties]`.
struct Entry<'a> {
    /// The setting's canonical name.
    name: String,
    value: ReloadingSecret,
    field: Field<'a>,
}

/// `worker_cluster` is given only if the connector uses the worker's brokers.
pub fn read_login(
    section: &mut Section<'_>,
    brokers: &[String],
    worker_cluster: Option<&Settings>,
    aws: &aws::Settings,
) -> Login {
    let auth_choices = [("msk-iam", Auth::MskIam), ("properties", Auth::Properties)];
    let auth_field = section.get("auth");
    let auth = auth_field.as_ref().and_then(|field| field.choice(&auth_choices));
    let fields = section.get("properties").as_ref().map(Field::leaves).unwrap_or_default();
    let entries = read_entries(&fields);

    let mut properties = Properties::from_iter(entries.iter().map(|it| (it.name.clone(), it.value.clone())));
    let uses_workers_login =
        worker_cluster.is_some_and(|worker| inherit(&mut properties, &worker.properties, auth.is_some()));
    let tokens = if auth == Some(Auth::MskIam) {
        let workers_signer = worker_cluster.and_then(Settings::signer).cloned();
        let first_broker = brokers.first().map_or("", String::as_str);
        Some(TokenSource::MskIam(workers_signer.unwrap_or_else(|| Signer::new(aws, first_broker))))
    } else if uses_workers_login {
        worker_cluster.and_then(|worker| worker.tokens.clone())
    } else {
        oauth_settings::token_source(&properties)
    };

    let login = Login { properties, tokens };
    // A rejected property has been reported already, and its absence could cause a second message here.
    if entries.len() == fields.len() {
        check_together(&login, brokers, &entries, auth_field.as_ref());
    }
    login
}

/// Returns the valid entries of `[kafka.properties]`, and reports the others.
fn read_entries<'a>(fields: &[(String, Field<'a>)]) -> Vec<Entry<'a>> {
    let mut entries: Vec<Entry<'a>> = Vec::new();
    for (key, field) in fields {
        let Some(value) = field.reloading_scalar() else { continue };
        let label = quoted(field.origin().unwrap_or(key));
        // A token endpoint or an extension that needs an unset variable cannot be checked.
        let is_unknown_value =
            value.initial().contains(MISSING_SECRET) && oauth_settings::NAMES.contains(&&**key);
        let checked =
            if is_unknown_value { Ok(key.clone()) } else { properties::check(key, &label, value.initial()) };
        match checked {
            Err((cause, fix)) => report(field, &cause, fix),
            Ok(name) if entries.iter().any(|entry| entry.name == name) => {
                field.report(&format!("sets {} a second time", quoted(&name)), "Remove one.");
            }
            Ok(name) => {
                let value =
                    if security::may_rotate(&name) { value } else { ReloadingSecret::fixed(value.initial()) };
                entries.push(Entry { name, value, field: field.clone() });
            }
        }
    }
    entries
}

/// If the security settings do not fit together, reports that at the line or the Debezium option that caused it.
fn check_together(login: &Login, brokers: &[String], entries: &[Entry<'_>], auth_field: Option<&Field<'_>>) {
    let field_of = |name: &str| entries.iter().find(|entry| entry.name == name).map(|entry| &entry.field);
    let mut own_fields = entries.iter().map(|entry| &entry.field).chain(auth_field);
    let is_translated = own_fields.any(|field| field.origin().is_some());
    let spell = |name: &str| match field_of(name) {
        Some(field) => field.origin().unwrap_or(name).to_owned(),
        None if login.properties.contains_key(name) => format!("the worker's {name}"),
        None if is_translated => producer_override_name(name),
        None => name.to_owned(),
    };
    let iam_advice = if is_translated {
        "For Amazon MSK with IAM, set producer.override.sasl.mechanism to AWS_MSK_IAM."
    } else {
        security::USE_IAM
    };
    let uses_iam = matches!(login.tokens, Some(TokenSource::MskIam(_)));
    let check = SecurityCheck { properties: &login.properties, brokers, uses_iam, spell: &spell, iam_advice };
    let Err(Conflict { culprits, cause, fix }) = check.run() else { return };

    // The worker's settings are valid by themselves. So if the culprits are inherited or missing, the connector has
    // a login of its own, or at least some security setting.
    let first_entry = |is_wanted: fn(&str) -> bool| {
        entries.iter().find(|entry| is_wanted(&entry.name)).map(|entry| &entry.field)
    };
    let field = culprits
        .iter()
        .find_map(|name| field_of(name))
        .or(auth_field)
        .or_else(|| first_entry(security::is_login_setting))
        .or_else(|| first_entry(|name| name == security::PROTOCOL || name.starts_with("ssl.")));
    if let Some(field) = field {
        report(field, &cause, fix);
    }
}

/// Where a Debezium config sets one of the settings that a login needs.
fn producer_override_name(name: &str) -> String {
    let jaas_option = match name {
        "sasl.username" => "username",
        "sasl.password" => "password",
        oauth_settings::CLIENT_ID => "clientId",
        oauth_settings::CLIENT_SECRET => "clientSecret",
        _ => return format!("producer.override.{name}"),
    };
    format!("{jaas_option} in producer.override.sasl.jaas.config")
}

/// A Debezium config has no `[kafka.properties]`, so only the message for a connector file names that section.
fn report(field: &Field<'_>, cause: &str, fix: String) {
    let place = if field.origin().is_some() { "" } else { "in [kafka.properties], " };
    field.report_without_key(&format!("{place}{cause}"), fix);
}
