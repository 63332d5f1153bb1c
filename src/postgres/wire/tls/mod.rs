//! Negotiates TLS in the way that libpq does. Every file is read for each connection, so rotating a certificate
//! needs no restart.
//!
//! The server's certificate chain is verified whenever a root certificate file exists, in any `sslmode`. Its host
//! name is verified only under `verify-full`, by `names`.

mod names;

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::pin::Pin;

use bytes::BytesMut;
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::ssl::{self, Ssl, SslContext, SslFiletype, SslMethod, SslVerifyMode};
use openssl::x509::store::{X509Lookup, X509StoreBuilder};
use openssl::x509::verify::X509VerifyFlags;
use openssl::x509::{X509Ref, X509VerifyResult};
use outfall_core::text::quoted;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_openssl::SslStream;

use super::conninfo::tls_options::{Preference, SslMode, TlsOptions};
use super::socket::Socket;
use crate::postgres::error::Error;
use crate::support::credentials::tls::{CertifiedKey, file_problem, first_reason, read_certificates};

/// The ALPN protocol name, preceded by its length.
const ALPN: &[u8] = b"\x0apostgresql";
const BAD_FILE_FIX: &str =
    "Correct that file, or sslrootcert, sslcert, sslkey or sslpassword in `postgres.url`.";

/// What the login needs to know about an encrypted connection.
pub struct Channel {
    /// The hash of the server's certificate, for SCRAM's channel binding. `None` if the certificate's signature
    /// algorithm names no hash function.
    pub certificate_hash: Option<Vec<u8>>,
    /// Whether the client had a certificate to present.
    pub sent_certificate: bool,
}

/// Encrypts the socket. If the server does not offer TLS, returns the same socket without a [`Channel`].
pub async fn start(
    mut socket: Socket,
    options: &TlsOptions,
    host: &str,
) -> Result<(Socket, Option<Channel>), Error> {
    if !options.is_direct {
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        socket.write_all(&request).await?;
        // Reading exactly one byte keeps any further cleartext from being taken for part of the encrypted stream.
        match socket.read_u8().await? {
            b'S' => {}
            b'N' => return Ok((socket, None)),
            // The error's text is not shown. Anyone could have sent it, since the server is not authenticated yet.
            b'E' => {
                return Err(Error::Connection(
                    "the server answered the request for TLS with an error".into(),
                ));
            }
            _ => return Err(Error::Protocol("an answer that is not part of the Postgres protocol")),
        }
    }
    let context = build_context(options)?;
    let verifies = context.verify_mode().contains(SslVerifyMode::PEER);
    let mut ssl = Ssl::new(&context)?;
    if options.sends_sni && host.parse::<std::net::IpAddr>().is_err() {
        ssl.set_hostname(host)?;
    }
    let mut stream = SslStream::new(ssl, socket)?;
    if let Err(error) = Pin::new(&mut stream).connect().await {
        return Err(match stream.ssl().verify_result() {
            verdict if verifies && verdict != X509VerifyResult::OK => Error::Tls {
                reason: format!("the server's certificate is not trusted: {}", verdict.error_string()),
                fix: "Set sslrootcert in `postgres.url` to a file with the CA that signed it, or renew the certificate.",
            },
            _ => Error::from_tls(&error),
        });
    }
    if options.is_direct && stream.ssl().selected_alpn_protocol() != Some(&ALPN[1..]) {
        return Err(Error::Protocol("a direct TLS handshake that does not name Postgres"));
    }
    let certificate = stream.ssl().peer_certificate().ok_or(Error::Protocol("no certificate"))?;
    if options.mode == SslMode::VerifyFull {
        names::check(&certificate, host).map_err(|names| Error::Tls {
            reason: format!("the server's certificate is for {names}, and not for {}", quoted(host)),
            fix: "Set `host` in `postgres.url` to a name in the certificate; `hostaddr` can give the address.",
        })?;
    }
    let sent_certificate = stream.ssl().certificate().is_some();
    Ok((
        Box::new(stream),
        Some(Channel { certificate_hash: certificate_hash(&certificate), sent_certificate }),
    ))
}

fn build_context(options: &TlsOptions) -> Result<SslContext, Error> {
    let mut context = SslContext::builder(SslMethod::tls_client())?;
    context.set_min_proto_version(Some(options.min_version))?;
    context.set_max_proto_version(options.max_version)?;
    context.set_alpn_protos(ALPN)?;
    context.set_mode(ssl::SslMode::ACCEPT_MOVING_WRITE_BUFFER | ssl::SslMode::ENABLE_PARTIAL_WRITE);
    context.set_read_ahead(true);
    if let Some(roots) = trusted_roots(options)? {
        context.set_cert_store(roots.build());
        context.set_verify(SslVerifyMode::PEER);
    }
    if options.client_certificate != Preference::Disable && !is_absent(&options.certificate) {
        require_private(&options.key)?;
        let identity = CertifiedKey::read(&options.certificate, &options.key, options.key_password.as_ref());
        identity.map_err(bad_file)?.install(&mut context)?;
    }
    Ok(context.build())
}

/// Loads the root certificates and revocation lists. Returns `None` if the server is not to be verified.
fn trusted_roots(options: &TlsOptions) -> Result<Option<X509StoreBuilder>, Error> {
    let mut store = X509StoreBuilder::new()?;
    let Some(roots) = &options.roots else {
        store.set_default_paths()?;
        return Ok(Some(store));
    };
    if !roots.exists() {
        return match options.mode {
            SslMode::VerifyCa | SslMode::VerifyFull => Err(Error::Tls {
                reason: file_problem("root certificate", roots, "does not exist"),
                fix: "Set sslrootcert in `postgres.url` to the CA's file, or to system for the machine's own CAs.",
            }),
            _ => Ok(None),
        };
    }
    for root in read_certificates("root certificate", roots).map_err(bad_file)? {
        store.add_cert(root)?;
    }
    // As in libpq, a revocation list that cannot be read is skipped.
    let mut has_revocation_lists = false;
    if let Some(file) = options.crl.as_ref().and_then(|file| file.to_str()) {
        has_revocation_lists =
            store.add_lookup(X509Lookup::file())?.load_crl_file(file, SslFiletype::PEM).is_ok();
    }
    if let Some(folder) = options.crl_folder.as_ref().and_then(|folder| folder.to_str()) {
        has_revocation_lists |=
            store.add_lookup(X509Lookup::hash_dir())?.add_dir(folder, SslFiletype::PEM).is_ok();
    }
    if has_revocation_lists {
        store.set_flags(X509VerifyFlags::CRL_CHECK | X509VerifyFlags::CRL_CHECK_ALL)?;
    }
    Ok(Some(store))
}

fn is_absent(path: &Path) -> bool {
    use std::io::ErrorKind::{NotADirectory, NotFound};
    path.metadata().is_err_and(|error| matches!(error.kind(), NotFound | NotADirectory))
}

/// Fails if other users can access the key file. A key that root owns may be readable by its group, because that is
/// how Kubernetes mounts secrets.
fn require_private(key: &Path) -> Result<(), Error> {
    // A missing file is reported when it is read.
    let Ok(file) = key.metadata() else { return Ok(()) };
    let forbidden_bits = if file.uid() == 0 { 0o037 } else { 0o077 };
    if file.mode() & forbidden_bits != 0 {
        return Err(Error::Tls {
            reason: file_problem("key", key, "is open to other users"),
            fix: "Run chmod 600 on it, or chmod 640 if root owns it.",
        });
    }
    Ok(())
}

fn bad_file(reason: String) -> Error {
    Error::Tls { reason, fix: BAD_FILE_FIX }
}

/// Computes `tls-server-end-point` of RFC 5929. It uses the hash function of the certificate's signature, or
/// SHA-256 in place of MD5 and SHA-1.
fn certificate_hash(certificate: &X509Ref) -> Option<Vec<u8>> {
    let digest = match certificate.signature_algorithm().object().nid().signature_algorithms()?.digest {
        Nid::MD5 | Nid::SHA1 => MessageDigest::sha256(),
        other => MessageDigest::from_nid(other)?,
    };
    Some(certificate.digest(digest).ok()?.to_vec())
}

impl From<ErrorStack> for Error {
    fn from(stack: ErrorStack) -> Error {
        bad_file(format!("OpenSSL refuses the settings: {}", first_reason(&stack)))
    }
}
