//! Reads the `[postgres]` section: the connection, the slot and the publications.

use crate::config::defaults::{
    MAX_IDENTIFIER_BYTES, default_publication, default_slot, default_table_publication,
};
use crate::config::environment::{Environment, MISSING_SECRET};
use crate::config::section::Section;
use crate::postgres::{Conninfo, Settings};
use crate::support::credentials::aws::{self, Signer};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Auth {
    Url,
    RdsIam,
}

pub fn read_postgres(
    mut section: Section<'_>,
    connector_name: &str,
    environment: &Environment<'_>,
    aws: &aws::Settings,
) -> Option<Settings> {
    let conninfo = read_conninfo(&mut section, environment, aws);
    let slot = read_slot(&mut section);
    let publication = read_publication(&mut section, "publication");
    let table_publication = read_publication(&mut section, "table_publication");
    let failover_slot = section.flag("failover_slot");
    let manages_publication = section.flag("manage_publication");
    let adopts_slot = section.flag("adopt_slot").unwrap_or(false);
    section.finish();
    Some(Settings {
        conninfo: conninfo?,
        slot: slot.unwrap_or_else(|| default_slot(connector_name)),
        table_publication: table_publication
            .or_else(|| publication.clone())
            .unwrap_or_else(|| default_table_publication(connector_name)),
        publication: publication.unwrap_or_else(|| default_publication(connector_name)),
        failover_slot,
        manages_publication,
        adopts_slot,
        // The caller sets this when it has read the outboxes.
        wants_updates: false,
    })
}

fn read_slot(section: &mut Section<'_>) -> Option<String> {
    let max_bytes = Settings::MAX_SLOT_BYTES;
    let rule = format!("A slot's name has at most {max_bytes} lower-case letters, digits and underscores.");
    section.legal_name("slot", &rule, |name| {
        name.len() <= max_bytes && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
    })
}

fn read_publication(section: &mut Section<'_>, key: &'static str) -> Option<String> {
    let rule = format!("A publication's name has at most {MAX_IDENTIFIER_BYTES} bytes.");
    section.legal_name(key, &rule, |name| name.len() <= MAX_IDENTIFIER_BYTES)
}

/// Reads the keys `url` and `auth`.
pub fn read_conninfo(
    section: &mut Section<'_>,
    environment: &Environment<'_>,
    aws: &aws::Settings,
) -> Option<Conninfo> {
    let url_field = section.require("url", "url = \"postgres://user@host/database\"");
    let auth_field = section.get("auth");
    let auth =
        auth_field.as_ref().and_then(|field| field.choice(&[("rds-iam", Auth::RdsIam), ("url", Auth::Url)]));

    let url_field = url_field?;
    let url = url_field.reloading_text(Conninfo::escape_after)?;
    let mut conninfo = match parse_url(url.initial().trim(), environment) {
        Ok(conninfo) => conninfo,
        Err(why) => {
            let fix =
                "Write it as postgres://user:${env:PASSWORD}@host:5432/database, or as key=value pairs.";
            return url_field.refuse(&format!("cannot be used: {why}"), fix);
        }
    };
    conninfo.source = Some(url);

    if auth == Some(Auth::RdsIam)
        && let Some(field) = auth_field
    {
        let uses_unix_socket = conninfo.hosts.iter().any(|host| host.name.starts_with('/'));
        if uses_unix_socket && !environment.allows_missing_secrets {
            field.report(
                "is \"rds-iam\", but `postgres.url` names no host",
                "Name the database's RDS endpoint there.",
            );
        } else {
            conninfo.signer = Some(Signer::new(aws, &conninfo.hosts[0].name));
        }
    }
    Some(conninfo)
}

/// Parses a connection string. As in libpq, variables fill in what it leaves out, where that is safe.
fn parse_url(url: &str, environment: &Environment<'_>) -> Result<Conninfo, String> {
    if environment.allows_missing_secrets {
        // The `PG*` variables here belong to whoever grants the permissions, and not to the connector.
        // If the whole URL is a missing secret, it is read as an empty one.
        let variable = |name: &str| (name == "USER").then(|| MISSING_SECRET.into());
        Conninfo::parse(url.trim_start_matches(MISSING_SECRET), variable)
    } else if environment.is_from_api {
        // A user of the API must not get to use the worker's own `PG*` variables or `~/.pgpass`.
        Conninfo::parse(url, |name| (name == "HOME").then(|| "/nonexistent".into()))
    } else {
        Conninfo::parse(url, environment.variable)
    }
}
