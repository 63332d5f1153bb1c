//! libpq's two forms of connection string, completed from the `PG*` variables.
//!
//! tokio-postgres has a parser, but it reads no variables and refuses keys that libpq accepts. No
//! error here quotes the text: a stray character can move part of a password anywhere in it.

mod syntax;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use outfall_core::fault::Fault;
use outfall_core::secret::Secret;
use outfall_core::text::printable;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use syntax::{read_pairs, url_body};

use super::login::METHODS;
use super::passfile;
use super::tls::options;
use crate::support::credentials::{ReloadingSecret, aws};

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const SOCKET_FOLDERS: [&str; 2] = ["/var/run/postgresql", "/tmp"];

/// The keys that matter, each with its variable, if it has one.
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

/// Accepted so that one string serves psql too. Outfall decides these itself, or has no use for them.
const IGNORED_KEYS: &str = "target_session_attrs load_balance_hosts client_encoding replication \
    fallback_application_name keepalives keepalives_idle keepalives_interval keepalives_count tcp_user_timeout \
    sslcompression krbsrvname gsslib gssdelegation";

#[derive(Clone, Debug)]
pub struct Conninfo {
    pub hosts: Vec<Host>,
    pub user: String,
    pub password: Option<Secret>,
    pub database: String,
    pub options: Option<String>,
    pub application_name: String,
    pub connect_timeout: Duration,
    /// Makes RDS IAM tokens, which take the place of any password.
    pub signer: Option<aws::Signer>,
    /// The text that this was read from, where the login in it may change.
    pub source: Option<ReloadingSecret>,
    pub(super) tls: options::Options,
    /// The ways of logging in that the server may ask for.
    pub(super) methods: Vec<&'static str>,
    passfile: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    /// A name, an IP address, or the folder of a Unix socket.
    pub name: String,
    /// Where to connect instead. Certificates and passwords still go by the name.
    pub address: Option<String>,
    pub port: u16,
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = printable(self.address.as_ref().unwrap_or(&self.name).as_bytes());
        if name.contains(':') {
            write!(f, "[{name}]:{}", self.port)
        } else {
            write!(f, "{name}:{}", self.port)
        }
    }
}

pub type Pairs = BTreeMap<String, String>;

impl Conninfo {
    /// `variable` looks up an environment variable.
    pub fn parse(text: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Conninfo, String> {
        let mut pairs = read_pairs(text)?;
        for (key, name) in KEYS {
            if !name.is_empty()
                && let (false, Some(value)) =
                    (pairs.contains_key(key), variable(name).filter(|v| !v.is_empty()))
            {
                pairs.insert(key.to_owned(), value);
            }
        }
        if pairs.get("requiressl").is_some_and(|flag| flag == "1") {
            pairs.entry("sslmode".into()).or_insert("require".into());
        }
        refuse_unsupported(&pairs)?;
        let home = variable("HOME").map(PathBuf::from).or_else(std::env::home_dir).unwrap_or("/".into());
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
        let tls = options::Options::new(&pairs, &home)?;
        Ok(Conninfo {
            hosts: hosts(&pairs, tls.mode == options::Mode::VerifyFull)?,
            tls,
            methods: methods(&pairs)?,
            passfile: pairs.get("passfile").map_or_else(|| home.join(".pgpass"), PathBuf::from),
            signer: None,
            source: None,
            password: pairs.remove("password").map(Secret::new),
            database: pairs.remove("dbname").unwrap_or_else(|| user.clone()),
            options: pairs.remove("options"),
            application_name: pairs.remove("application_name").unwrap_or_else(|| "outfall".into()),
            user,
            connect_timeout,
        })
    }

    /// With the user and the passwords that its files hold now. The server stays the same.
    pub fn current(&self) -> Conninfo {
        let mut now = self.clone();
        if let Some(mut pairs) =
            self.source.as_ref().and_then(|text| read_pairs(text.get().expose().trim()).ok())
        {
            now.user = pairs.remove("user").unwrap_or(now.user);
            now.password = pairs.remove("password").map(Secret::new).or(now.password);
            now.tls.key_password = pairs.remove("sslpassword").map(Secret::new);
        }
        now
    }

    /// A setting that works, and that lets somebody on the network take the login.
    pub fn warning(&self) -> Option<String> {
        let is_remote = self.hosts.iter().any(|host| !crate::support::credentials::is_loopback(&host.name));
        (self.signer.is_some() && is_remote && self.tls.mode < options::Mode::VerifyFull).then(|| {
            "whoever poses as the database gets its IAM token. Set sslmode=verify-full and sslrootcert in `postgres.url`.".into()
        })
    }

    /// The inner error says why there is none, which matters only if the server asks.
    pub(super) async fn password_for(&self, host: &Host) -> Result<Result<Secret, String>, Fault> {
        if let Some(signer) = &self.signer {
            return signer.rds_token(&host.name, host.port, &self.user).await.map(Ok);
        }
        Ok(self.password.clone().map_or_else(
            || {
                let name = if SOCKET_FOLDERS.contains(&&*host.name) { "localhost" } else { &host.name };
                passfile::find(&self.passfile, [name, &host.port.to_string(), &self.database, &self.user])
                    .map_err(|why| crate::support::credentials::tls::about("password", &self.passfile, &why))
            },
            Ok,
        ))
    }

    /// `value` as it must be written after `before`. A password is escaped, so that it may hold any
    /// character; anything else is left as it is.
    pub fn escape_after(before: &str, value: &str) -> String {
        let follows_key = before
            .trim_end_matches(['\'', ' '])
            .strip_suffix('=')
            .is_some_and(|key| key.trim_end().ends_with("password"));
        match url_body(before) {
            Some(body) if follows_key || (body.ends_with(':') && body.matches(':').count() == 1) => {
                utf8_percent_encode(value, NON_ALPHANUMERIC).to_string()
            }
            None if follows_key => value.chars().flat_map(|c| ['\\', c]).collect(),
            _ => value.to_owned(),
        }
    }

    /// `text` with each secret replaced by the name of a variable to hold it.
    pub fn replace_passwords(text: &str) -> Result<String, String> {
        let mut pairs = read_pairs(text)?;
        let secrets = [("sslpassword", "DB_KEY_PASSWORD"), ("password", "DB_PASSWORD")];
        let stand_ins: Vec<_> = (secrets.into_iter())
            .filter_map(|(key, variable)| pairs.remove(key).map(|_| format!("{key}=${{env:{variable}}}")))
            .collect();
        if stand_ins.is_empty() {
            return Ok(text.trim().to_owned());
        }
        let words = pairs.iter().map(|(key, value)| match value.contains([' ', '\'', '\\']) {
            true => format!("{key}='{}'", value.replace('\\', r"\\").replace('\'', r"\'")),
            false => format!("{key}={value}"),
        });
        Ok(words.chain(stand_ins).collect::<Vec<_>>().join(" "))
    }
}

fn known_keys() -> impl Iterator<Item = &'static str> + Clone {
    KEYS.iter().map(|(key, _)| *key).chain(IGNORED_KEYS.split(' '))
}

/// The error does not quote the value, which may be part of a password.
pub fn choice<T: Copy>(pairs: &Pairs, key: &str, choices: &[(&str, T)]) -> Result<Option<T>, String> {
    let Some(typed) = pairs.get(key) else { return Ok(None) };
    match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(typed.trim())) {
        Some((_, choice)) => Ok(Some(*choice)),
        None => {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            Err(format!("its {key} is not one of {}", names.join(", ")))
        }
    }
}

/// `require_auth` lists either the methods that are allowed or, each behind a `!`, those that are not.
fn methods(pairs: &Pairs) -> Result<Vec<&'static str>, String> {
    let Some(list) = pairs.get("require_auth").map(|list| list.trim().to_ascii_lowercase()) else {
        return Ok(METHODS.to_vec());
    };
    let prefix = if list.starts_with('!') { "!" } else { "" };
    let named =
        list.split(',').map(|name| name.trim().strip_prefix(prefix).filter(|name| METHODS.contains(name)));
    let named: Vec<_> = named.collect::<Option<_>>().ok_or_else(|| {
        format!("its require_auth is not a list of {}, with a ! before all or none", METHODS.join(", "))
    })?;
    Ok(METHODS.into_iter().filter(|method| named.contains(method) == prefix.is_empty()).collect())
}

fn refuse_unsupported(pairs: &Pairs) -> Result<(), String> {
    choice(pairs, "gssencmode", &[("disable", ()), ("prefer", ())])
        .map_err(|why| why + ", and Outfall has no GSSAPI")?;
    match pairs.contains_key("service") {
        true => Err("it names a service, and Outfall reads no service file".into()),
        false => Ok(()),
    }
}

fn hosts(pairs: &Pairs, checks_name: bool) -> Result<Vec<Host>, String> {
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
        let given = |list: &[&str]| list.get(at).filter(|text| !text.is_empty()).map(|text| text.to_string());
        match (given(&names), given(&addresses)) {
            (Some(name), address) => hosts.push(Host { name, address, port }),
            (None, Some(_)) if checks_name => {
                return Err("it has sslmode=verify-full and a hostaddr, but no host to verify".into());
            }
            (None, Some(name)) => hosts.push(Host { name, address: None, port }),
            (None, None) => {
                hosts.extend(SOCKET_FOLDERS.map(|folder| Host { name: folder.into(), address: None, port }))
            }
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
            ("user= password=hunter2", "its user seems to hold a secret"),
            ("postgres://db?user=u;password=hunter2", "its user seems to hold a secret"),
            ("postgres://db?sslkey=-----BEGIN hunter2", "stands for its path"),
            ("sslmode=hunter2", "sslmode is not one of disable, allow"),
            ("sslrootcert=system sslmode=require", "safe only with sslmode=verify-full"),
            ("sslnegotiation=direct", "needs sslmode=require"),
            ("gssencmode=require", "no GSSAPI"),
            ("require_auth=md5,!hunter2", "before all or none"),
            ("host=a,b,c port=1,2", "2 ports for 3 hosts"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(expected) && !error.contains("hunter2"), "{text}: {error}");
        }
    }

    #[test]
    fn ssl_true_never_lowers_the_mode() {
        for (text, expected) in [
            ("postgres://db?ssl=true", options::Mode::Require),
            ("jdbc:postgresql://db/d?ssl=true", options::Mode::VerifyFull),
            ("postgres://db?sslmode=verify-full&ssl=true", options::Mode::VerifyFull),
            ("jdbc:postgresql://db/d?ssl=true&sslmode=verify-ca", options::Mode::VerifyCa),
        ] {
            assert_eq!(parse(text).unwrap().tls.mode, expected, "{text}");
        }
    }

    proptest! {
        #![proptest_config(outfall_core::testing::seeded())]

        #[test]
        fn any_password_survives_substitution(password in "[ -~é]{1,12}") {
            for (before, after) in [("postgres://u:", "@db/d"), ("postgres://u@server:", "@db/d"), ("postgres://db?password=", ""), ("password=", " host=db"), ("password='", "'")] {
                let text = format!("{before}{}{after}", Conninfo::escape_after(before, &password));
                prop_assert_eq!(parse(&text).unwrap().password, Some(Secret::new(&*password)), "{}", text);
            }
        }
    }
}
