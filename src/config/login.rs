//! The keys of a connector file that say how it logs in to Postgres and to Kafka.

use outfall_core::text::quoted;

use super::section::{Field, Section};
use super::substitute::{Environment, STAND_IN};
use crate::kafka::properties::{self, Properties};
use crate::kafka::{Settings, security};
use crate::postgres::Conninfo;
use crate::support::credentials::ReloadingSecret;
use crate::support::credentials::aws::{self, Signer};

pub fn aws(mut section: Section<'_>) -> aws::Settings {
    let region = section.get("region").and_then(|field| {
        let region = field.text()?.to_ascii_lowercase();
        if aws::is_region(&region) {
            Some(region)
        } else {
            field.refuse("is not a region", "Write it like us-east-1.")
        }
    });
    let profile = section.get("profile").and_then(|field| field.text());
    let role_arn = section.get("role_arn").and_then(|field| match field.text()? {
        arn if arn.starts_with("arn:") && arn.contains(":role/") => Some(arn),
        _ => field.refuse("is not a role's ARN", "Write it like arn:aws:iam::123456789012:role/outfall."),
    });
    section.finish();
    aws::Settings { region, profile, role_arn }
}

pub fn postgres(
    section: &mut Section<'_>,
    environment: &Environment<'_>,
    aws: &aws::Settings,
) -> Option<Conninfo> {
    let url = section.require("url", "url = \"postgres://user@host/database\"");
    let iam =
        section.get("auth").filter(|field| field.choice(&[("rds-iam", true), ("url", false)]) == Some(true));
    let (text, url) = (url.as_ref()?.live_text(Conninfo::escape_after)?, url?);
    let fix = "Write it as postgres://user:${env:PASSWORD}@host:5432/database, or as key=value pairs.";
    let parsed = match environment.stands_in {
        // This machine's PG* variables are those of whoever grants the rights, and not the connector's.
        true => Conninfo::parse(text.first().trim().trim_start_matches(STAND_IN), |name| {
            (name == "USER").then(|| STAND_IN.into())
        }),
        // The worker's own PG* variables and ~/.pgpass are not for whoever can reach the API.
        false if environment.is_remote => {
            Conninfo::parse(text.first().trim(), |name| (name == "HOME").then(|| "/nonexistent".into()))
        }
        false => Conninfo::parse(text.first().trim(), environment.variable),
    };
    let mut conninfo = parsed.map_err(|why| url.report(&format!("cannot be used: {why}"), fix)).ok()?;
    conninfo.source = Some(text);
    if let Some(field) = iam {
        match conninfo.hosts.iter().any(|host| host.name.starts_with('/')) && !environment.stands_in {
            true => field.report(
                "is \"rds-iam\", but `postgres.url` names no host",
                "Name the database's RDS endpoint there.",
            ),
            false => conninfo.signer = Some(Signer::new(aws, &conninfo.hosts[0].name)),
        }
    }
    Some(conninfo)
}

/// `worker` has the logins that apply where the file has none of its own.
pub fn kafka(
    section: &mut Section<'_>,
    brokers: &[String],
    worker: Option<&Settings>,
    aws: &aws::Settings,
) -> (Properties, Option<Signer>) {
    let choices = [("msk-iam", true), ("properties", false)];
    let (auth, field) =
        (section.get("auth").and_then(|field| field.choice(&choices)), section.get("properties"));
    let (mut properties, is_whole) = field.as_ref().map_or((Properties::new(), true), read_properties);
    let mut signer =
        (auth == Some(true)).then(|| Signer::new(aws, brokers.first().map_or("", |broker| broker)));
    if let Some(worker) = worker {
        let has_login = auth.is_some() || properties.keys().any(|name| name.starts_with("sasl."));
        for (name, value) in
            worker.properties.iter().filter(|(name, _)| !(has_login && name.starts_with("sasl.")))
        {
            properties.entry(name.clone()).or_insert_with(|| value.clone());
        }
        signer = worker.signer.clone().filter(|_| !has_login || auth == Some(true)).or(signer);
    }
    let verdict = security::check(&properties, brokers, signer.is_some());
    if let Some((field, (cause, fix))) = field.zip(verdict.err()).filter(|_| is_whole) {
        field.report_plainly(&format!("in [kafka.properties], {cause}"), fix);
    }
    (properties, signer)
}

/// Also returns whether none was refused.
fn read_properties(field: &Field<'_>) -> (Properties, bool) {
    let (mut properties, leaves) = (Properties::new(), field.leaves());
    for (key, field) in &leaves {
        let Some(value) = field.live_scalar() else { continue };
        match properties::check(key, value.first()) {
            Err((cause, fix)) => field.report_plainly(&format!("in [kafka.properties], {cause}"), fix),
            Ok(name) if properties.contains_key(&name) => {
                field.report(&format!("sets {} a second time", quoted(&name)), "Remove one.")
            }
            Ok(name) if security::may_rotate(&name) => drop(properties.insert(name, value)),
            Ok(name) => drop(properties.insert(name, ReloadingSecret::fixed(value.first()))),
        }
    }
    let is_whole = properties.len() == leaves.len();
    (properties, is_whole)
}
