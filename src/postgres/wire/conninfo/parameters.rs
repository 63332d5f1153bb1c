//! The parameters that a connection string may have, and their environment variables.

use std::collections::BTreeMap;

/// The values of a connection string, by lowercase key.
pub type Parameters = BTreeMap<String, String>;

/// The keys that Outfall reads, each with its environment variable. An empty name means that there is none.
const KEYS: [(&str, &str); 27] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("sslmode", "PGSSLMODE"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslpassword", ""),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslsni", "PGSSLSNI"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("require_auth", "PGREQUIREAUTH"),
    ("requiressl", "PGREQUIRESSL"),
    ("passfile", "PGPASSFILE"),
    ("gssencmode", "PGGSSENCMODE"),
    ("service", "PGSERVICE"),
];

/// Keys that are accepted so that the same string works with psql. Outfall decides these itself, or does not need them.
const IGNORED_KEYS: &str = "target_session_attrs load_balance_hosts client_encoding replication \
    fallback_application_name keepalives keepalives_idle keepalives_interval keepalives_count tcp_user_timeout \
    sslcompression krbsrvname gsslib gssdelegation";

pub fn known_keys() -> impl Iterator<Item = &'static str> + Clone {
    KEYS.iter().map(|(key, _)| *key).chain(IGNORED_KEYS.split(' '))
}

pub fn is_known(key: &str) -> bool {
    known_keys().any(|known| known == key)
}

/// Fills in missing parameters from their environment variables. An empty variable counts as unset.
pub fn add_from_environment(parameters: &mut Parameters, variable: impl Fn(&str) -> Option<String>) {
    for (key, variable_name) in KEYS {
        if !variable_name.is_empty()
            && !parameters.contains_key(key)
            && let Some(value) = variable(variable_name)
            && !value.is_empty()
        {
            parameters.insert(key.to_owned(), value);
        }
    }
}

/// Reads a parameter that must be one of `choices`. Returns `None` if it is not set.
/// The error does not quote the value, which may be part of a password.
pub fn choice<T: Copy>(
    parameters: &Parameters,
    key: &str,
    choices: &[(&str, T)],
) -> Result<Option<T>, String> {
    let Some(value) = parameters.get(key) else { return Ok(None) };
    match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value.trim())) {
        Some((_, choice)) => Ok(Some(*choice)),
        None => {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            Err(format!("its {key} is not one of {}", names.join(", ")))
        }
    }
}
