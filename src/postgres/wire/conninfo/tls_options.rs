//! libpq's `ssl*` parameters, with libpq's defaults.

use std::path::{Path, PathBuf};

use openssl::ssl::SslVersion;
use outfall_core::secret::Secret;

use crate::postgres::wire::conninfo::{Pairs, choice};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// For `channel_binding` and `sslcertmode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preference {
    Disable,
    Prefer,
    Require,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub mode: Mode,
    pub channel_binding: Preference,
    pub client_certificate: Preference,
    /// `None`: the system's.
    pub roots: Option<PathBuf>,
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub key_password: Option<Secret>,
    pub crl: Option<PathBuf>,
    pub crl_folder: Option<PathBuf>,
    pub sends_name: bool,
    /// The handshake starts at once, as Postgres 17 allows.
    pub is_direct: bool,
    pub min_version: SslVersion,
    pub max_version: Option<SslVersion>,
}

impl Options {
    /// The error is a sentence about the connection string, which it calls "it".
    pub fn new(pairs: &Pairs, home: &Path) -> Result<Options, String> {
        use Mode::*;
        let modes = [
            ("disable", Disable),
            ("allow", Allow),
            ("prefer", Prefer),
            ("require", Require),
            ("verify-ca", VerifyCa),
            ("verify-full", VerifyFull),
        ];
        let versions = [
            ("TLSv1", SslVersion::TLS1),
            ("TLSv1.1", SslVersion::TLS1_1),
            ("TLSv1.2", SslVersion::TLS1_2),
            ("TLSv1.3", SslVersion::TLS1_3),
        ];
        let wish = |key, usual| {
            let wishes = [
                ("disable", Preference::Disable),
                (usual, Preference::Prefer),
                ("require", Preference::Require),
            ];
            choice(pairs, key, &wishes).map(|wish| wish.unwrap_or(Preference::Prefer))
        };
        let usual = |name| home.join(".postgresql").join(name);
        let file = |key, name| pairs.get(key).map_or_else(|| usual(name), PathBuf::from);
        let uses_system = pairs.get("sslrootcert").is_some_and(|roots| roots == "system");
        let crl_folder = pairs.get("sslcrldir").map(PathBuf::from);
        let options = Options {
            mode: choice(pairs, "sslmode", &modes)?.unwrap_or(if uses_system { VerifyFull } else { Prefer }),
            channel_binding: wish("channel_binding", "prefer")?,
            client_certificate: wish("sslcertmode", "allow")?,
            roots: (!uses_system).then(|| file("sslrootcert", "root.crt")),
            certificate: file("sslcert", "postgresql.crt"),
            key: file("sslkey", "postgresql.key"),
            key_password: pairs.get("sslpassword").map(Secret::new),
            crl: (pairs.contains_key("sslcrl") || crl_folder.is_none()).then(|| file("sslcrl", "root.crl")),
            crl_folder,
            sends_name: choice(pairs, "sslsni", &[("0", false), ("1", true)])?.unwrap_or(true),
            is_direct: choice(pairs, "sslnegotiation", &[("postgres", false), ("direct", true)])?
                .unwrap_or(false),
            min_version: choice(pairs, "ssl_min_protocol_version", &versions)?.unwrap_or(SslVersion::TLS1_2),
            max_version: choice(pairs, "ssl_max_protocol_version", &versions)?,
        };
        if uses_system && options.mode != VerifyFull {
            return Err("it has sslrootcert=system, which is safe only with sslmode=verify-full".into());
        }
        if options.is_direct && options.mode < Require {
            return Err("it has sslnegotiation=direct, which needs sslmode=require or stronger".into());
        }
        Ok(options)
    }
}
