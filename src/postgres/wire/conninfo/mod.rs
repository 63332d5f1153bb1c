//! Parses libpq's connection strings, both URLs and `key=value` lists, and completes them from the `PG*` variables.
//!
//! tokio-postgres has a parser, but it reads no variables, and refuses keys that libpq accepts.
//!
//! An error in this module is a clause about the connection string, such as "it names no user". No error quotes the
//! string, because one stray character can move part of a password into any parameter.
//!
//! - `syntax` splits the text into parameters, and `parameters` lists the known ones.
//! - `hosts` and `tls_options` interpret their share of the parameters, and this file interprets the rest.

mod hosts;
mod parameters;
mod syntax;
pub(super) mod tls_options;

use std::path::PathBuf;
use std::time::Duration;

pub use hosts::Host;
use outfall_core::fault::Fault;
use outfall_core::secret::Secret;
use parameters::{Parameters, choice};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tls_options::{SslMode, TlsOptions};

use super::passfile;
use crate::support::credentials::{self, ReloadingSecret, aws};

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The authentication methods, under the names that libpq's `require_auth` uses.
const AUTH_METHODS: [&str; 7] = ["none", "password", "md5", "scram-sha-256", "gss", "sspi", "oauth"];

#[derive(Clone, Debug)]
pub struct Conninfo {
    pub hosts: Vec<Host>,
    pub user: String,
    pub password: Option<Secret>,
    pub database: String,
    pub options: Option<String>,
    pub application_name: String,
    pub connect_timeout: Duration,
    /// Creates RDS IAM tokens, which are used in place of any password.
    pub signer: Option<aws::Signer>,
    /// The connection string itself, if its credentials may change. See [`Conninfo::with_current_credentials`].
    pub source: Option<ReloadingSecret>,
    pub(super) tls: TlsOptions,
    /// The authentication methods that the server may ask for.
    pub(super) auth_methods: Vec<&'static str>,
    passfile: PathBuf,
}

/// The password for one login.
pub(super) enum Password {
    Found(Secret),
    /// This is an error only if the server asks for a password.
    Missing {
        why: String,
    },
}

impl Conninfo {
    /// `variable` looks up an environment variable.
    pub fn parse(text: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Conninfo, String> {
        let mut parameters = syntax::parse(text)?;
        parameters::add_from_environment(&mut parameters, &variable);
        if parameters.get("requiressl").is_some_and(|flag| flag == "1") {
            parameters.entry("sslmode".into()).or_insert("require".into());
        }
        refuse_unsupported(&parameters)?;
        let home = variable("HOME").map(PathBuf::from).or_else(std::env::home_dir).unwrap_or("/".into());
        let user = parameters
            .remove("user")
            .or_else(|| variable("USER"))
            .ok_or("it names no user, and PGUSER is not set")?;
        let connect_timeout = connect_timeout(&parameters)?;
        let tls = TlsOptions::new(&parameters, &home)?;
        Ok(Conninfo {
            hosts: hosts::parse(&parameters, tls.mode)?,
            tls,
            auth_methods: allowed_auth_methods(&parameters)?,
            passfile: parameters.get("passfile").map_or_else(|| home.join(".pgpass"), PathBuf::from),
            signer: None,
            source: None,
            password: parameters.remove("password").map(Secret::new),
            database: parameters.remove("dbname").unwrap_or_else(|| user.clone()),
            options: parameters.remove("options"),
            application_name: parameters.remove("application_name").unwrap_or_else(|| "outfall".into()),
            user,
            connect_timeout,
        })
    }

    /// Returns a copy with the user and the passwords that `source` has at this moment, so that rotated credentials
    /// need no restart. The hosts and all other parameters stay the same.
    pub fn with_current_credentials(&self) -> Conninfo {
        let mut current = self.clone();
        if let Some(source) = &self.source
            && let Ok(mut parameters) = syntax::parse(source.get().expose().trim())
        {
            current.user = parameters.remove("user").unwrap_or(current.user);
            current.password = parameters.remove("password").map(Secret::new).or(current.password);
            current.tls.key_password = parameters.remove("sslpassword").map(Secret::new);
        }
        current
    }

    /// Returns a warning if the settings work, but would let an attacker on the network steal the IAM token.
    pub fn warning(&self) -> Option<String> {
        let is_remote = self.hosts.iter().any(|host| !credentials::is_loopback(&host.name));
        (self.signer.is_some() && is_remote && self.tls.mode < SslMode::VerifyFull).then(|| {
            "whoever poses as the database gets its IAM token. Set sslmode=verify-full and sslrootcert in `postgres.url`.".into()
        })
    }

    /// Returns an IAM token, the connection string's password or the password file's, in that order of preference.
    /// It fails only if a token cannot be created.
    pub(super) async fn password_for(&self, host: &Host) -> Result<Password, Fault> {
        if let Some(signer) = &self.signer {
            return Ok(Password::Found(signer.rds_token(&host.name, host.port, &self.user).await?));
        }
        if let Some(password) = &self.password {
            return Ok(Password::Found(password.clone()));
        }
        // As in libpq, the password file calls the default Unix socket `localhost`.
        let name = if hosts::SOCKET_FOLDERS.contains(&host.name.as_str()) { "localhost" } else { &host.name };
        Ok(match passfile::find(&self.passfile, [name, &host.port.to_string(), &self.database, &self.user]) {
            Ok(password) => Password::Found(password),
            Err(why) => {
                Password::Missing { why: credentials::tls::file_problem("password", &self.passfile, &why) }
            }
        })
    }

    /// Prepares `value` for substitution into a connection string, after the text `before`.
    ///
    /// A value in the place of a password is escaped, so that it may contain any character. For example, `p@ss`
    /// becomes `p%40ss` after `postgres://user:`. Any other value is returned unchanged.
    pub fn escape_after(before: &str, value: &str) -> String {
        let follows_password_key = before
            .trim_end_matches(['\'', ' '])
            .strip_suffix('=')
            .is_some_and(|key| key.trim_end().ends_with("password"));
        let follows_user = |url_body: &str| url_body.ends_with(':') && url_body.matches(':').count() == 1;
        match syntax::url_body(before) {
            Some(body) if follows_password_key || follows_user(body) => {
                utf8_percent_encode(value, NON_ALPHANUMERIC).to_string()
            }
            None if follows_password_key => value.chars().flat_map(|c| ['\\', c]).collect(),
            _ => value.to_owned(),
        }
    }

    /// Replaces each password in `text` with a reference to an environment variable, such as `${env:DB_PASSWORD}`.
    /// If there is one to replace, the result is in `key=value` form.
    pub fn replace_passwords(text: &str) -> Result<String, String> {
        let mut parameters = syntax::parse(text)?;
        let mut placeholders = Vec::new();
        for (key, variable) in [("sslpassword", "DB_KEY_PASSWORD"), ("password", "DB_PASSWORD")] {
            if parameters.remove(key).is_some() {
                placeholders.push(format!("{key}=${{env:{variable}}}"));
            }
        }
        if placeholders.is_empty() {
            return Ok(text.trim().to_owned());
        }
        let others = parameters.iter().map(|(key, value)| syntax::keyword_pair(key, value));
        Ok(others.chain(placeholders).collect::<Vec<_>>().join(" "))
    }
}

/// In libpq, zero or less means no limit. Here it means the default, since every wait has a limit.
fn connect_timeout(parameters: &Parameters) -> Result<Duration, String> {
    match parameters.get("connect_timeout").map(|seconds| seconds.trim().parse::<i32>()) {
        None | Some(Ok(..=0)) => Ok(DEFAULT_CONNECT_TIMEOUT),
        Some(Ok(seconds)) => Ok(Duration::from_secs(seconds as u64)),
        Some(Err(_)) => Err("its connect_timeout is not a number of seconds".into()),
    }
}

/// Reads `require_auth`. It lists either the allowed methods (`md5,password`) or the forbidden ones (`!md5,!none`).
fn allowed_auth_methods(parameters: &Parameters) -> Result<Vec<&'static str>, String> {
    let Some(list) = parameters.get("require_auth") else { return Ok(AUTH_METHODS.to_vec()) };
    let list = list.trim().to_ascii_lowercase();
    let lists_forbidden = list.starts_with('!');
    let prefix = if lists_forbidden { "!" } else { "" };
    let mut listed = Vec::new();
    for entry in list.split(',') {
        match entry.trim().strip_prefix(prefix) {
            Some(method) if AUTH_METHODS.contains(&method) => listed.push(method),
            _ => {
                let methods = AUTH_METHODS.join(", ");
                return Err(format!(
                    "its require_auth is not a list of {methods}, with a ! before all or none"
                ));
            }
        }
    }
    Ok(AUTH_METHODS.into_iter().filter(|method| listed.contains(method) != lists_forbidden).collect())
}

fn refuse_unsupported(parameters: &Parameters) -> Result<(), String> {
    choice(parameters, "gssencmode", &[("disable", ()), ("prefer", ())])
        .map_err(|why| why + ", and Outfall has no GSSAPI")?;
    if parameters.contains_key("service") {
        return Err("it names a service, and Outfall reads no service file".into());
    }
    Ok(())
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
            ("postgres://db?ssl=true", SslMode::Require),
            ("jdbc:postgresql://db/d?ssl=true", SslMode::VerifyFull),
            ("postgres://db?sslmode=verify-full&ssl=true", SslMode::VerifyFull),
            ("jdbc:postgresql://db/d?ssl=true&sslmode=verify-ca", SslMode::VerifyCa),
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
