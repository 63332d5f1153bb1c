//! Opens a socket, negotiates TLS and logs in.
//!
//! SQL sessions and replication connections both start here, so they trust the same servers and send the same
//! credentials.

use bytes::BytesMut;
use outfall_core::event::Identifier;
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use tokio::io::AsyncWriteExt;

use super::cancel::CancelRequest;
use super::conninfo::tls_options::SslMode;
use super::conninfo::{Conninfo, Host, Password};
use super::frames::Frames;
use super::login::{ConnectionKind, Login};
use super::socket::{Address, Socket};
use super::tls;
use crate::postgres::error::{Error, within};
use crate::postgres::server_text;
use crate::postgres::sqlstate::{INSUFFICIENT_PRIVILEGE, INVALID_AUTHORIZATION_SPECIFICATION};

/// The function in Postgres that checks that the role exists and has the LOGIN attribute.
const ROLE_CHECK_ROUTINE: &str = "InitializeSessionUserId";
/// The function in Postgres that checks the CONNECT permission on the database.
const DATABASE_CHECK_ROUTINE: &str = "CheckMyDatabase";

/// One server, at a resolved address. All connections of a run use the same endpoint, even if DNS changes.
#[derive(Clone, Debug)]
pub struct Endpoint {
    pub conninfo: Conninfo,
    pub host: Host,
    pub address: Address,
}

/// A connection that has logged in, and is ready for a query.
pub struct Connection {
    pub socket: Socket,
    pub frames: Frames,
    pub cancel_request: CancelRequest,
}

struct FailedAttempt {
    error: Error,
    /// Whether libpq would try again, with TLS if this attempt had none, and without if it had.
    may_retry: bool,
}

impl<E: Into<Error>> From<E> for FailedAttempt {
    fn from(error: E) -> FailedAttempt {
        FailedAttempt { error: error.into(), may_retry: false }
    }
}

impl Endpoint {
    /// Connects and logs in, within the connection string's `connect_timeout`.
    pub async fn open(&self, kind: ConnectionKind) -> Result<Connection, Error> {
        let password = self.conninfo.password_for(&self.host).await.map_err(Error::Fault)?;
        let attempts = self.attempt_with_fallback(&password, kind);
        within(self.conninfo.connect_timeout, attempts).await.map_err(|error| self.add_fix(error))
    }

    /// The `sslmode` that applies to this address.
    fn ssl_mode(&self) -> SslMode {
        let configured = self.conninfo.tls.mode;
        match &self.address {
            Address::Unix(_) => SslMode::Disable,
            // An IAM token is sent as a cleartext password, so it must not cross a network without TLS.
            Address::Tcp(address) if self.conninfo.signer.is_some() && !address.ip().is_loopback() => {
                configured.max(SslMode::Require)
            }
            Address::Tcp(_) => configured,
        }
    }

    /// As in libpq, `allow` falls back to TLS, and `prefer` falls back to no TLS.
    async fn attempt_with_fallback(
        &self,
        password: &Password,
        kind: ConnectionKind,
    ) -> Result<Connection, Error> {
        let mode = self.ssl_mode();
        let wants_tls = mode >= SslMode::Prefer;
        let first = match self.attempt(wants_tls, password, kind).await {
            Ok(connection) => return Ok(connection),
            Err(failed) => failed,
        };
        if !first.may_retry || !matches!(mode, SslMode::Allow | SslMode::Prefer) {
            return Err(first.error);
        }
        let second = self.attempt(!wants_tls, password, kind).await;
        second.map_err(|second| more_useful_error(first.error, second.error))
    }

    async fn attempt(
        &self,
        wants_tls: bool,
        password: &Password,
        kind: ConnectionKind,
    ) -> Result<Connection, FailedAttempt> {
        let socket = self.address.open().await?;
        let (mut socket, channel) = if wants_tls {
            let started = tls::start(socket, &self.conninfo.tls, &self.host.name).await;
            started.map_err(|error| FailedAttempt { error, may_retry: true })?
        } else {
            (socket, None)
        };
        let is_encrypted = channel.is_some();
        if !is_encrypted && self.ssl_mode() >= SslMode::Require {
            return Err(FailedAttempt::from(Error::Tls {
                reason: "the server has no TLS, which this connection requires".into(),
                fix: "Set ssl = on in Postgres. Only on a network that you trust, lower sslmode in `postgres.url` instead.",
            }));
        }
        let mut out = BytesMut::new();
        let mut frames = Frames::new();
        let mut cancel_request = CancelRequest {
            address: self.address.clone(),
            host_name: self.host.name.clone(),
            tls: is_encrypted.then(|| self.conninfo.tls.clone()),
            message: BytesMut::new(),
        };
        let mut login = Login::start(&self.conninfo, password, channel, kind, &mut out)?;
        loop {
            // A server that rejects the client certificate closes the connection, so the write may fail.
            // The read then gives the reason, so its error comes first.
            let sent = socket.write_all_buf(&mut out).await;
            let received = frames.receive(&mut socket).await?;
            sent?;
            let message = received.ok_or(Error::Protocol("a stream before the login"))?;
            if let Message::ErrorResponse(body) = &message {
                let error = Error::from_fields(body.fields());
                let may_retry = error.is_refused_login() && !login.is_accepted() && is_encrypted == wants_tls;
                return Err(FailedAttempt { error, may_retry });
            }
            login.answer(&message, &mut out)?;
            match message {
                Message::BackendKeyData(key) => {
                    frontend::cancel_request(key.process_id(), key.secret_key(), &mut cancel_request.message)
                }
                Message::ReadyForQuery(_) => return Ok(Connection { socket, frames, cancel_request }),
                _ => {}
            }
        }
    }

    /// Adds a specific fix to a refused login, since Postgres's message does not say what to grant.
    fn add_fix(&self, error: Error) -> Error {
        let role = Identifier::quote_if_needed(&self.conninfo.user);
        let fix = if error.has_sqlstate(INVALID_AUTHORIZATION_SPECIFICATION)
            && error.is_raised_by(ROLE_CHECK_ROUTINE)
        {
            format!(
                "If the role exists, run ALTER ROLE {role} LOGIN; If not, correct the user in `postgres.url`."
            )
        } else if error.has_sqlstate(INSUFFICIENT_PRIVILEGE) && error.is_raised_by(DATABASE_CHECK_ROUTINE) {
            let database = Identifier::quote_if_needed(&self.conninfo.database);
            format!("Run GRANT CONNECT ON DATABASE {database} TO {role};")
        } else if let Some(signer) = &self.conninfo.signer
            && error.is_refused_login()
        {
            signer.invalidate_credentials();
            format!(
                "The AWS identity needs rds-db:connect on dbuser:RESOURCE-ID/{role}, the role needs GRANT rds_iam TO {role}; \
                 and the parameter group needs rds.iam_auth_for_replication = 1."
            )
        } else {
            return error;
        };
        Error::WithFix(Box::new(error), fix)
    }
}

/// Chooses between the errors of two attempts, of which one used TLS. If `pg_hba.conf` refused the second attempt,
/// that only shows that the first was of the right kind.
fn more_useful_error(first: Error, second: Error) -> Error {
    match &second {
        Error::Server { message, .. } if server_text::is_refusal_by_pg_hba(message) => first,
        _ => second,
    }
}
