//! TLS as libpq does it. Every file is read for each connection, so rotation needs no restart.
//!
//! The chain is verified whenever a root file exists, in any mode, and the name only under
//! `verify-full`. The server's one-byte answer is read alone, so nothing that was sent in the clear
//! can pass for part of the encrypted stream.

mod names;
pub mod options;

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::pin::Pin;

use bytes::BytesMut;
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::ssl::{Ssl, SslContext, SslFiletype, SslMethod, SslMode, SslVerifyMode};
use openssl::x509::store::{X509Lookup, X509StoreBuilder};
use openssl::x509::verify::X509VerifyFlags;
use openssl::x509::{X509Ref, X509VerifyResult};
use options::{Mode, Options, Preference};
use outfall_core::text::quoted;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_openssl::SslStream;

use super::socket::Socket;
use crate::postgres::error::Error;
use crate::support::credentials::tls::{CertifiedKey, about, certificates, reason};

const ALPN: &[u8] = b"\x0apostgresql";
const FILES: &str = "Correct that file, or sslrootcert, sslcert, sslkey or sslpassword in `postgres.url`.";

/// What a login needs to know about the encryption beneath it.
pub struct Channel {
    /// The hash of the server's certificate, which SCRAM binds to. `None`: its kind has no hash.
    pub end_point: Option<Vec<u8>>,
    pub sent_certificate: bool,
}

/// `None` beside the socket: the server has no TLS.
pub async fn start(
    mut socket: Socket,
    options: &Options,
    host: &str,
) -> Result<(Socket, Option<Channel>), Error> {
    if !options.is_direct {
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        socket.write_all(&request).await?;
        match socket.read_u8().await? {
            b'S' => {}
            b'N' => return Ok((socket, None)),
            // Its text could be anybody's, since the server has not proved who it is.
            b'E' => {
                return Err(Error::Connection(
                    "the server answered the request for TLS with an error".into(),
                ));
            }
            _ => return Err(Error::Protocol("an answer that is not part of the Postgres protocol")),
        }
    }
    let (context, verifies) = context(options)?;
    let mut ssl = Ssl::new(&context)?;
    if options.sends_name && host.parse::<std::net::IpAddr>().is_err() {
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
    if options.mode == Mode::VerifyFull {
        names::check(&certificate, host).map_err(|names| Error::Tls {
            reason: format!("the server's certificate is for {names}, and not for {}", quoted(host)),
            fix: "Set `host` in `postgres.url` to a name in the certificate; `hostaddr` can give the address.",
        })?;
    }
    let sent_certificate = stream.ssl().certificate().is_some();
    Ok((Box::new(stream), Some(Channel { end_point: end_point(&certificate), sent_certificate })))
}

/// Also returns whether it verifies the server.
fn context(options: &Options) -> Result<(SslContext, bool), Error> {
    let mut context = SslContext::builder(SslMethod::tls_client())?;
    context.set_min_proto_version(Some(options.min_version))?;
    context.set_max_proto_version(options.max_version)?;
    context.set_alpn_protos(ALPN)?;
    context.set_mode(SslMode::ACCEPT_MOVING_WRITE_BUFFER | SslMode::ENABLE_PARTIAL_WRITE);
    context.set_read_ahead(true);
    let roots = trusted(options)?;
    let verifies = roots.is_some();
    if let Some(roots) = roots {
        context.set_cert_store(roots.build());
        context.set_verify(SslVerifyMode::PEER);
    }
    if options.client_certificate != Preference::Disable && !is_absent(&options.certificate) {
        require_private(&options.key)?;
        let identity = CertifiedKey::read(&options.certificate, &options.key, options.key_password.as_ref());
        identity.map_err(bad_file)?.install(&mut context)?;
    }
    Ok((context.build(), verifies))
}

fn trusted(options: &Options) -> Result<Option<X509StoreBuilder>, Error> {
    let mut store = X509StoreBuilder::new()?;
    let Some(roots) = &options.roots else {
        store.set_default_paths()?;
        return Ok(Some(store));
    };
    if !roots.exists() {
        return match options.mode {
            Mode::VerifyCa | Mode::VerifyFull => Err(Error::Tls {
                reason: about("root certificate", roots, "does not exist"),
                fix: "Set sslrootcert in `postgres.url` to the CA's file, or to system for the machine's own CAs.",
            }),
            _ => Ok(None),
        };
    }
    for root in certificates("root certificate", roots).map_err(bad_file)? {
        store.add_cert(root)?;
    }
    // As in libpq, a list that cannot be read is passed over.
    let mut has_lists = false;
    if let Some(file) = options.crl.as_ref().and_then(|file| file.to_str()) {
        has_lists = store.add_lookup(X509Lookup::file())?.load_crl_file(file, SslFiletype::PEM).is_ok();
    }
    if let Some(folder) = options.crl_folder.as_ref().and_then(|folder| folder.to_str()) {
        has_lists |= store.add_lookup(X509Lookup::hash_dir())?.add_dir(folder, SslFiletype::PEM).is_ok();
    }
    if has_lists {
        store.set_flags(X509VerifyFlags::CRL_CHECK | X509VerifyFlags::CRL_CHECK_ALL)?;
    }
    Ok(Some(store))
}

fn is_absent(path: &Path) -> bool {
    use std::io::ErrorKind::{NotADirectory, NotFound};
    path.metadata().is_err_and(|error| matches!(error.kind(), NotFound | NotADirectory))
}

/// A key that root owns may be readable by its group, as Kubernetes mounts them.
fn require_private(key: &Path) -> Result<(), Error> {
    match key.metadata() {
        Ok(file) if file.mode() & if file.uid() == 0 { 0o037 } else { 0o077 } != 0 => Err(Error::Tls {
            reason: about("key", key, "is open to other users"),
            fix: "Run chmod 600 on it, or chmod 640 if root owns it.",
        }),
        _ => Ok(()),
    }
}

fn bad_file(reason: String) -> Error {
    Error::Tls { reason, fix: FILES }
}

/// RFC 5929: the hash that signed the certificate, with MD5 and SHA-1 raised to SHA-256.
fn end_point(certificate: &X509Ref) -> Option<Vec<u8>> {
    let digest = match certificate.signature_algorithm().object().nid().signature_algorithms()?.digest {
        Nid::MD5 | Nid::SHA1 => MessageDigest::sha256(),
        other => MessageDigest::from_nid(other)?,
    };
    Some(certificate.digest(digest).ok()?.to_vec())
}

impl From<ErrorStack> for Error {
    fn from(stack: ErrorStack) -> Error {
        bad_file(format!("OpenSSL refuses the settings: {}", reason(&stack)))
    }
}
