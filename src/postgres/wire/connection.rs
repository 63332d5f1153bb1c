//! A socket that has logged in. SQL sessions and replication connections both start here, so they
//! cannot differ in what they trust or in what they send.

use std::io::{self, Cursor};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::BytesMut;
use outfall_core::event::Identifier;
use outfall_core::secret::Secret;
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

use super::conninfo::{Conninfo, Host};
use super::frames::Frames;
use super::login::Login;
use super::socket::{Address, Socket};
use super::tls;
use super::tls::options::Mode;
use crate::postgres::error::{Error, within};

const CANCEL_TIMEOUT: Duration = Duration::from_secs(1);
/// AuthenticationOk and ReadyForQuery.
const WELCOME: &[u8] = b"R\0\0\0\x08\0\0\0\0Z\0\0\0\x05I";

/// One server. All connections of a run go to the same one, whatever DNS says meanwhile.
#[derive(Clone, Debug)]
pub struct Endpoint {
    pub conninfo: Conninfo,
    pub host: Host,
    pub address: Address,
}

pub struct Connection {
    pub socket: Socket,
    pub frames: Frames,
    pub canceller: Canceller,
}

/// A failed attempt, and whether libpq would make one of the other kind.
struct FailedAttempt {
    error: Error,
    may_retry: bool,
}

impl<E: Into<Error>> From<E> for FailedAttempt {
    fn from(error: E) -> FailedAttempt {
        FailedAttempt { error: error.into(), may_retry: false }
    }
}

impl Endpoint {
    pub async fn open(&self, replicates: bool) -> Result<Connection, Error> {
        let password = self.conninfo.password_for(&self.host).await.map_err(Error::Other)?;
        let mode = self.mode();
        let attempts = async {
            let first = match self.attempt(mode >= Mode::Prefer, &password, replicates).await {
                Err(FailedAttempt { error, may_retry: true })
                    if matches!(mode, Mode::Allow | Mode::Prefer) =>
                {
                    error
                }
                outcome => return outcome.map_err(|refusal| refusal.error),
            };
            let second = self.attempt(mode == Mode::Allow, &password, replicates).await;
            second.map_err(|refusal| first.or(refusal.error))
        };
        within(self.conninfo.connect_timeout, attempts).await.map_err(|error| self.advise(error))
    }

    fn mode(&self) -> Mode {
        match (&self.address, self.conninfo.tls.mode) {
            (Address::Unix(_), _) => Mode::Disable,
            // A token is as good as a password, and is sent as it is.
            (Address::Tcp(address), mode)
                if self.conninfo.signer.is_some() && !address.ip().is_loopback() =>
            {
                mode.max(Mode::Require)
            }
            (_, mode) => mode,
        }
    }

    async fn attempt(
        &self,
        wants_tls: bool,
        password: &Result<Secret, String>,
        replicates: bool,
    ) -> Result<Connection, FailedAttempt> {
        let (mut socket, channel) = match (self.address.open().await?, wants_tls) {
            (socket, false) => (socket, None),
            (socket, true) => tls::start(socket, &self.conninfo.tls, &self.host.name)
                .await
                .map_err(|error| FailedAttempt { error, may_retry: true })?,
        };
        if channel.is_none() && self.mode() >= Mode::Require {
            return Err(FailedAttempt::from(Error::Tls {
                reason: "the server has no TLS, which this connection requires".into(),
                fix: "Set ssl = on in Postgres. Only on a network that you trust, lower sslmode in `postgres.url` instead.",
            }));
        }
        let (is_encrypted, mut out, mut frames) = (channel.is_some(), BytesMut::new(), Frames::new());
        let mut canceller = Canceller { target: self.clone(), is_encrypted, request: BytesMut::new() };
        let mut login = Login::start(&self.conninfo, password, channel, replicates, &mut out)?;
        loop {
            // After refusing a client certificate the server hangs up. Its reason is there to be read.
            let sent = socket.write_all_buf(&mut out).await;
            let received = frames
                .receive(&mut socket)
                .await
                .and_then(|message| sent.map(|()| message).map_err(Error::from));
            let message = match received?.ok_or(Error::Protocol("a stream before the login"))? {
                Message::ErrorResponse(body) => {
                    let error = Error::from_fields(body.fields());
                    let may_retry =
                        error.is_refused_login() && !login.is_accepted() && is_encrypted == wants_tls;
                    return Err(FailedAttempt { error, may_retry });
                }
                message => message,
            };
            login.answer(&message, &mut out)?;
            match message {
                Message::BackendKeyData(key) => {
                    frontend::cancel_request(key.process_id(), key.secret_key(), &mut canceller.request)
                }
                Message::ReadyForQuery(_) => return Ok(Connection { socket, frames, canceller }),
                _ => {}
            }
        }
    }

    /// Postgres's own words for a refused login do not say which right is missing.
    fn advise(&self, error: Error) -> Error {
        let Conninfo { user, database, signer, .. } = &self.conninfo;
        let (role, database) = (Identifier::spell(user), Identifier::spell(database));
        let fix = match (&error, signer) {
            (Error::Server { message, .. }, _) if message.contains("not permitted to log in") => {
                format!("Run ALTER ROLE {role} LOGIN;")
            }
            (Error::Server { message, .. }, _) if message.contains("permission denied for database") => {
                format!("Run GRANT CONNECT ON DATABASE {database} TO {role};")
            }
            (_, Some(signer)) if error.is_refused_login() => {
                signer.doubt();
                format!(
                    "The AWS identity needs rds-db:connect on dbuser:RESOURCE-ID/{role}, the role needs GRANT rds_iam TO {role}; \
                     and the parameter group needs rds.iam_auth_for_replication = 1."
                )
            }
            _ => return error,
        };
        Error::Advised(Box::new(error), fix)
    }
}

impl Connection {
    /// tokio-postgres cannot be given a socket that has logged in. So it gets one that passes over
    /// its greeting and answers with a welcome.
    pub fn into_welcomed(self) -> impl AsyncRead + AsyncWrite + Unpin + Send {
        Welcomed { welcome: Cursor::new([WELCOME, self.frames.rest()].concat()), socket: self.socket }
    }
}

struct Welcomed {
    welcome: Cursor<Vec<u8>>,
    socket: Socket,
}

impl AsyncRead for Welcomed {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match self.welcome.position() < self.welcome.get_ref().len() as u64 {
            true => Pin::new(&mut self.welcome).poll_read(cx, buffer),
            false => Pin::new(&mut self.socket).poll_read(cx, buffer),
        }
    }
}

impl AsyncWrite for Welcomed {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        match self.welcome.position() {
            0 => Poll::Ready(Ok(bytes.len())),
            _ => Pin::new(&mut self.socket).poll_write(cx, bytes),
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

/// Ends the command that a link is running, through a connection of its own.
#[derive(Clone)]
pub struct Canceller {
    target: Endpoint,
    is_encrypted: bool,
    request: BytesMut,
}

impl Canceller {
    /// Blocks, so that a destructor can call it.
    pub fn cancel(&self) {
        let send = async {
            let Endpoint { conninfo, host, address } = &self.target;
            let mut socket = address.open().await?;
            if self.is_encrypted {
                socket = tls::start(socket, &conninfo.tls, &host.name).await?.0;
            }
            socket.write_all(&self.request).await?;
            // The server hangs up once it has acted.
            Ok::<_, Error>(tokio::io::copy(&mut socket, &mut tokio::io::sink()).await?)
        };
        let work = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.map(|runtime| drop(runtime.block_on(within(CANCEL_TIMEOUT, send))))
        };
        std::thread::scope(|scope| drop(std::thread::Builder::new().spawn_scoped(scope, work)));
    }
}
