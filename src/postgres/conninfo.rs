//! libpq's two forms of connection string, completed from the `PG*` variables.
//!
//! tokio-postgres has a parser, but it reads no variables and refuses keys that libpq accepts. No
//! error here quotes the text: a stray character can move part of a password anywhere in it.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::event::Secret;
use crate::event::text::{nearest, printable};

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const SOCKET_FOLDERS: [&str; 2] = ["/var/run/postgresql", "/tmp"];

/// The keys that matter, each with its variable.
const KEYS: [(&str, &str); 13] = [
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
    ("gssencmode", "PGGSSENCMODE"),
    ("service", "PGSERVICE"),
];

/// Accepted so that one string serves psql too. Outfall decides these itself, or has no use for them.
const IGNORED_KEYS: &str = "target_session_attrs load_balance_hosts client_encoding replication \
    fallback_application_name keepalives keepalives_idle keepalives_interval keepalives_count tcp_user_timeout \
    passfile sslcert sslkey sslpassword sslrootcert sslcrl sslcrldir sslsni sslcompression sslcertmode \
    sslnegotiation ssl_min_protocol_version ssl_max_protocol_version krbsrvname gsslib gssdelegation";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conninfo {
    pub hosts: Vec<Host>,
    pub user: String,
    pub password: Option<Secret>,
    pub database: String,
    pub options: Option<String>,
    pub application_name: String,
    pub connect_timeout: Duration,
}

/// A name, an IP address, or the folder of a Unix socket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    pub name: String,
    pub port: u16,
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = printable(self.name.as_bytes());
        if name.contains(':') {
            write!(f, "[{name}]:{}", self.port)
        } else {
            write!(f, "{name}:{}", self.port)
        }
    }
}

type Pairs = BTreeMap<String, String>;

impl Conninfo {
    /// `variable` looks up an environment variable.
    pub fn parse(text: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Conninfo, String> {
        let mut pairs = read_pairs(text)?;
        for (key, name) in KEYS {
            if let (false, Some(value)) = (pairs.contains_key(key), variable(name).filter(|v| !v.is_empty()))
            {
                pairs.insert(key.to_owned(), value);
            }
        }
        refuse_unsupported(&pairs)?;
        let user = pairs
            .remove("user")
            .or_else(|| variable("USER"))
            .ok_or("it names no user, and PGUSER is not set")?;
        let connect_timeout = match pairs.get("connect_timeout").map(|seconds| seconds.trim().parse::<i32>())
        {
            None | Some(Ok(..=0)) => DEFAULT_CONNECT_TIMEOUT,
            Some(Ok(seconds)) => Duration::from_secs(seconds as u64),
            Some(Err(_)) => return Err("its connect_timeout is not a number of seconds".into()),
        };
        Ok(Conninfo {
            hosts: hosts(&pairs)?,
            password: pairs.remove("password").map(Secret::new),
            database: pairs.remove("dbname").unwrap_or_else(|| user.clone()),
            options: pairs.remove("options"),
            application_name: pairs.remove("application_name").unwrap_or_else(|| "outfall".into()),
            user,
            connect_timeout,
        })
    }

    /// `value` as it must be written after `before`. A password is escaped, so that it may hold any
    /// character; anything else is left as it is.
    pub fn escape_after(before: &str, value: &str) -> String {
        let follows_key = before
            .trim_end_matches(['\'', ' '])
            .strip_suffix('=')
            .is_some_and(|key| key.trim_end().ends_with("password"));
        match url_body(before) {
            Some(body) if follows_key || (body.ends_with(':') && body.matches([':', '@']).count() == 1) => {
                utf8_percent_encode(value, NON_ALPHANUMERIC).to_string()
            }
            None if follows_key => value.chars().flat_map(|c| ['\\', c]).collect(),
            _ => value.to_owned(),
        }
    }

    /// `text` with its password, if it has one, replaced by `stand_in`.
    pub fn replace_password(text: &str, stand_in: &str) -> Result<String, String> {
        let mut pairs = read_pairs(text)?;
        let had_secret = pairs.remove("sslpassword").is_some();
        if pairs.remove("password").is_none() && !had_secret {
            return Ok(text.trim().to_owned());
        }
        let words = pairs.iter().map(|(key, value)| match value.contains([' ', '\'', '\\']) {
            true => format!("{key}='{}'", value.replace('\\', r"\\").replace('\'', r"\'")),
            false => format!("{key}={value}"),
        });
        Ok(words.chain([format!("password={stand_in}")]).collect::<Vec<_>>().join(" "))
    }
}

fn known_keys() -> impl Iterator<Item = &'static str> + Clone {
    KEYS.iter().map(|(key, _)| *key).chain(IGNORED_KEYS.split(' '))
}

fn url_body(text: &str) -> Option<&str> {
    let (scheme, body) = text.trim_start().split_once("://")?;
    let is_postgres =
        ["postgres", "postgresql", "jdbc:postgresql"].iter().any(|known| scheme.eq_ignore_ascii_case(known));
    is_postgres.then_some(body)
}

fn read_pairs(text: &str) -> Result<Pairs, String> {
    let list = match url_body(text) {
        Some(body) => read_url(body.trim_end())?,
        None => read_keywords(text)?,
    };
    let mut pairs = Pairs::new();
    for (key, value) in list.into_iter().filter(|(_, value)| !value.is_empty()) {
        let (key, value) = match (key.to_ascii_lowercase(), value) {
            (key, value) if key == "ssl" && value == "true" => ("sslmode".into(), "require".into()),
            pair => pair,
        };
        if !known_keys().any(|known| known == key) {
            let hint = nearest(&key, known_keys())
                .map_or(String::new(), |near| format!(" (is it meant to be {near}?)"));
            return Err(format!("it has a parameter that Outfall does not know{hint}"));
        }
        if value.contains('\0') {
            return Err(format!("its {key} holds a NUL character"));
        }
        pairs.insert(key, value);
    }
    Ok(pairs)
}

/// More lenient than libpq, in that an unescaped `@`, `/` or `?` stays inside the password.
fn read_url(body: &str) -> Result<Vec<(String, String)>, String> {
    let starts_query = |(at, _): &(usize, &str)| {
        let rest = &body[at + 1..];
        !rest.contains('@')
            || rest.split_once('=').is_some_and(|(key, _)| known_keys().any(|known| known == key))
    };
    let (body, query) = body
        .match_indices('?')
        .find(starts_query)
        .map_or((body, ""), |(at, _)| (&body[..at], &body[at + 1..]));
    let (login, place) = body.rsplit_once('@').unwrap_or(("", body));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (servers, database) = place.split_once('/').unwrap_or((place, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = (servers.split(','))
        .map(|server| match server.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some((address, rest)) => (address, rest.trim_start_matches(':')),
            None => server.split_once(':').unwrap_or((server, "")),
        })
        .unzip();
    let (hosts, ports) =
        (hosts.join(","), if ports.concat().is_empty() { String::new() } else { ports.join(",") });
    let mut pairs = vec![
        ("user", user),
        ("password", password),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", database),
    ];
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        pairs.push(parameter.split_once('=').ok_or("a parameter after its ? has no =")?);
    }
    let decode = |(key, value): (&str, &str)| match percent_decode_str(value).decode_utf8() {
        Ok(value) => Ok((key.to_owned(), value.into_owned())),
        Err(_) => Err("it has a % escape that is not UTF-8 (write a plain % as %25)".to_owned()),
    };
    pairs.into_iter().map(decode).collect()
}

fn read_keywords(text: &str) -> Result<Vec<(String, String)>, String> {
    let (mut pairs, mut rest) = (Vec::new(), text.trim_start());
    while !rest.is_empty() {
        let (key, after) = (rest.split_once('='))
            .filter(|(key, _)| key.trim_end().chars().all(|c| c.is_ascii_alphanumeric() || c == '_'))
            .ok_or("it is neither a postgres:// URL nor a list of key=value pairs")?;
        let after = after.trim_start();
        let (mut chars, is_quoted) =
            after.strip_prefix('\'').map_or((after.chars(), false), |inner| (inner.chars(), true));
        let mut value = String::new();
        loop {
            match chars.next() {
                Some('\\') => value.extend(chars.next()),
                Some('\'') if is_quoted => break,
                Some(c) if is_quoted || !c.is_whitespace() => value.push(c),
                None if is_quoted => return Err("it has a ' that is never closed".into()),
                _ => break,
            }
        }
        pairs.push((key.trim_end().to_owned(), value));
        rest = chars.as_str().trim_start();
    }
    Ok(pairs)
}

fn refuse_unsupported(pairs: &Pairs) -> Result<(), String> {
    for key in ["sslmode", "channel_binding", "gssencmode"] {
        let is_optional =
            |mode: &String| ["disable", "allow", "prefer"].contains(&&*mode.to_ascii_lowercase());
        if !pairs.get(key).is_none_or(is_optional) {
            return Err(format!(
                "its {key} is not disable, allow or prefer, and this release cannot encrypt its connections to Postgres"
            ));
        }
    }
    match pairs.contains_key("service") {
        true => Err("it names a service, and Outfall reads no service file".into()),
        false => Ok(()),
    }
}

fn hosts(pairs: &Pairs) -> Result<Vec<Host>, String> {
    let list = |key| pairs.get(key).map_or(Vec::new(), |list| list.split(',').map(str::trim).collect());
    let (names, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
    let count = names.len().max(addresses.len()).max(1);
    if ports.len() > 1 && ports.len() != count {
        return Err(format!("it has {} ports for {count} hosts", ports.len()));
    }
    let mut hosts = Vec::new();
    for at in 0..count {
        let port = match ports.get(at).or(ports.first()) {
            None | Some(&"") => 5432,
            Some(port) => port
                .parse()
                .ok()
                .filter(|port| *port > 0)
                .ok_or("its port is not a number from 1 to 65535")?,
        };
        match [addresses.get(at), names.get(at)].into_iter().flatten().find(|name| !name.is_empty()) {
            Some(name) => hosts.push(Host { name: (*name).to_owned(), port }),
            None => hosts.extend(SOCKET_FOLDERS.map(|folder| Host { name: folder.to_owned(), port })),
        }
    }
    Ok(hosts)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse(text: &str) -> Result<Conninfo, String> {
        Conninfo::parse(text, |name| (name == "PGUSER").then(|| "env".to_owned()))
    }

    #[test]
    fn both_forms_give_hosts_login_and_database() {
        for (text, expected) in [
            ("postgres://u:p@db/shop", "db:5432 u p shop"),
            (" POSTGRESQL://a:1,b,[::1]:3/shop?sslmode=prefer ", "a:1,b:5432,[::1]:3 env - shop"),
            ("postgres://u:p@s/s?x@db:6/a%20b?application_name=x@y", "db:6 u p@s/s?x a b"),
            ("postgres:///shop?host=/run/pg&port=7", "/run/pg:7 env - shop"),
            ("postgres://%2Frun%2Fpg", "/run/pg:5432 env - env"),
            ("jdbc:postgresql://db/shop?user=u&password=p%26", "db:5432 u p& shop"),
            (r"host=a,b port = 9 user=u password='it\'s so' dbname=d", "a:9,b:9 u it's so d"),
            ("host=name hostaddr=127.0.0.1", "127.0.0.1:5432 env - env"),
            ("", "/var/run/postgresql:5432,/tmp:5432 env - env"),
        ] {
            let Conninfo { hosts, user, password, database, .. } = parse(text).unwrap();
            let hosts: Vec<_> = hosts.iter().map(Host::to_string).collect();
            let password = password.as_ref().map_or("-", Secret::expose);
            assert_eq!(format!("{} {user} {password} {database}", hosts.join(",")), expected, "{text}");
        }
    }

    #[test]
    fn a_mistake_is_named_without_quoting_the_text() {
        for (text, expected) in [
            ("postgres://u:hunter2/shop", "its port is not"),
            ("mysql://u:hunter2@db", "neither"),
            ("password=x hunter2=y", "does not know"),
            ("password='hunter2", "never closed"),
            ("postgres://u:hunter2@db?sslmod=disable", "meant to be sslmode"),
            ("postgres://u:hunter2@db?sslmode=verify-full", "cannot encrypt"),
            ("host=a,b,c port=1,2", "2 ports for 3 hosts"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(expected) && !error.contains("hunter2"), "{text}: {error}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_password_survives_substitution(password in "[ -~é]{1,12}") {
            for (before, after) in [("postgres://u:", "@db/d"), ("postgres://db?password=", ""), ("password=", " host=db"), ("password='", "'")] {
                let text = format!("{before}{}{after}", Conninfo::escape_after(before, &password));
                prop_assert_eq!(parse(&text).unwrap().password, Some(Secret::new(&*password)), "{}", text);
            }
        }
    }
}
