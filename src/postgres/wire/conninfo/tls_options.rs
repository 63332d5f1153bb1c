//! The TLS parameters of a connection string, with libpq's defaults.

use std::path::{Path, PathBuf};

use openssl::ssl::SslVersion;
use outfall_core::secret::Secret;

use super::parameters::{Parameters, choice};

/// The values of `sslmode`, from the weakest to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// The values of `channel_binding` and `sslcertmode`. The latter calls the middle one `allow`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preference {
    Disable,
    Prefer,
    Require,
}

const SSL_MODES: [(&str, SslMode); 6] = [
    ("disable", SslMode::Disable),
    ("allow", SslMode::Allow),
    ("prefer", SslMode::Prefer),
    ("require", SslMode::Require),
    ("verify-ca", SslMode::VerifyCa),
    ("verify-full", SslMode::VerifyFull),
];
const CHANNEL_BINDINGS: [(&str, Preference); 3] =
    [("disable", Preference::Disable), ("prefer", Preference::Prefer), ("require", Preference::Require)];
const CERTIFICATE_MODES: [(&str, Preference); 3] =
    [("disable", Preference::Disable), ("allow", Preference::Prefer), ("require", Preference::Require)];
const VERSIONS: [(&str, SslVersion); 4] = [
    ("TLSv1", SslVersion::TLS1),
    ("TLSv1.1", SslVersion::TLS1_1),
    ("TLSv1.2", SslVersion::TLS1_2),
    ("TLSv1.3", SslVersion::TLS1_3),
];

#[derive(Clone, Debug)]
pub struct TlsOptions {
    pub mode: SslMode,
    pub channel_binding: Preference,
    /// Whether to send a client certificate (`sslcertmode`).
    pub client_certificate: Preference,
    /// The file of trusted root certificates. `None` means the system's roots.
    pub roots: Option<PathBuf>,
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub key_password: Option<Secret>,
    /// A file of certificate revocation lists.
    pub crl: Option<PathBuf>,
    pub crl_folder: Option<PathBuf>,
    /// Whether to send the host name in the handshake (`sslsni`).
    pub sends_sni: bool,
    /// Whether to start the handshake without an SSLRequest (`sslnegotiation=direct`). This needs Postgres 17.
    pub is_direct: bool,
    pub min_version: SslVersion,
    pub max_version: Option<SslVersion>,
}

impl TlsOptions {
    /// The default files are in `.postgresql` under `home`.
    pub fn new(parameters: &Parameters, home: &Path) -> Result<TlsOptions, String> {
        let file = |key, default_name| match parameters.get(key) {
            Some(path) => PathBuf::from(path),
            None => home.join(".postgresql").join(default_name),
        };
        let uses_system_roots = parameters.get("sslrootcert").is_some_and(|roots| roots == "system");
        let default_mode = if uses_system_roots { SslMode::VerifyFull } else { SslMode::Prefer };
        let crl_folder = parameters.get("sslcrldir").map(PathBuf::from);
        let uses_crl_file = parameters.contains_key("sslcrl") || crl_folder.is_none();
        let options = TlsOptions {
            mode: choice(parameters, "sslmode", &SSL_MODES)?.unwrap_or(default_mode),
            channel_binding: choice(parameters, "channel_binding", &CHANNEL_BINDINGS)?
                .unwrap_or(Preference::Prefer),
            client_certificate: choice(parameters, "sslcertmode", &CERTIFICATE_MODES)?
                .unwrap_or(Preference::Prefer),
            roots: (!uses_system_roots).then(|| file("sslrootcert", "root.crt")),
            certificate: file("sslcert", "postgresql.crt"),
            key: file("sslkey", "postgresql.key"),
            key_password: parameters.get("sslpassword").map(Secret::new),
            crl: uses_crl_file.then(|| file("sslcrl", "root.crl")),
            crl_folder,
            sends_sni: choice(parameters, "sslsni", &[("0", false), ("1", true)])?.unwrap_or(true),
            is_direct: choice(parameters, "sslnegotiation", &[("postgres", false), ("direct", true)])?
                .unwrap_or(false),
            min_version: choice(parameters, "ssl_min_protocol_version", &VERSIONS)?
                .unwrap_or(SslVersion::TLS1_2),
            max_version: choice(parameters, "ssl_max_protocol_version", &VERSIONS)?,
        };
        if uses_system_roots && options.mode != SslMode::VerifyFull {
            return Err("it has sslrootcert=system, which is safe only with sslmode=verify-full".into());
        }
        if options.is_direct && options.mode < SslMode::Require {
            return Err("it has sslnegotiation=direct, which needs sslmode=require or stronger".into());
        }
        Ok(options)
    }
}
