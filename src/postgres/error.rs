//! What can go wrong with Postgres, and the one table that turns it into a [`Fault`].
//!
//! Only a server error's main message is kept. Its detail and context can quote rows.

use std::time::Duration;

use fallible_iterator::FallibleIterator;
use outfall_core::fault::{Code, Fault, Reason};
use outfall_core::pgoutput::Malformed;
use outfall_core::text::printable;
use postgres_protocol::message::backend::ErrorFields;

use crate::support::credentials::tls;

const MAX_MESSAGE_BYTES: usize = 500;

pub const CANNOT_CONNECT_NOW: &str = "57P03";
pub const INSUFFICIENT_PRIVILEGE: &str = "42501";
pub const DUPLICATE_OBJECT: &str = "42710";
pub const OBJECT_IN_USE: &str = "55006";
pub const SYNTAX_ERROR: &str = "42601";
pub const UNDEFINED_OBJECT: &str = "42704";
pub const WRONG_STATE: &str = "55000";

#[derive(Debug)]
pub enum Error {
    Server {
        sqlstate: String,
        message: String,
    },
    /// The connection failed or closed.
    Connection(String),
    /// The server sent nothing for this long.
    Silence(Duration),
    /// The login cannot go on, for a reason on our side.
    Login(String),
    /// The login would be weaker than the connection string demands.
    Unsafe {
        reason: String,
        fix: &'static str,
    },
    Tls {
        reason: String,
        fix: &'static str,
    },
    /// With a better fix than its own.
    Advised(Box<Error>, String),
    /// It needs no words added.
    Other(Fault),
    /// The peer sent something that Postgres would not.
    Protocol(&'static str),
}

impl Error {
    pub fn from_fields(mut fields: ErrorFields<'_>) -> Error {
        let (mut sqlstate, mut message) = (String::new(), String::new());
        while let Ok(Some(field)) = fields.next() {
            match field.type_() {
                b'C' => sqlstate = shorten(field.value_bytes()),
                b'M' => message = shorten(field.value_bytes()),
                _ => {}
            }
        }
        Error::Server { sqlstate, message }
    }

    pub fn is(&self, wanted: &str) -> bool {
        matches!(self, Error::Server { sqlstate, .. } if sqlstate == wanted)
    }

    pub fn is_refused_login(&self) -> bool {
        matches!(self, Error::Server { sqlstate, .. } if sqlstate.starts_with("28"))
    }

    /// A peer that hangs up is an outage. Only one that objects needs a person.
    pub fn from_tls(error: &openssl::ssl::Error) -> Error {
        match error.ssl_error().map(tls::reason) {
            Some(reason) if !reason.contains("unexpected eof") => Error::Tls {
                reason: format!("the TLS handshake failed: {reason}"),
                fix: "Check the client certificate and the TLS versions in `postgres.url`. Postgres's log has its side.",
            },
            _ => Error::Connection("the server closed the connection".into()),
        }
    }

    /// The more telling of two attempts, of which one had TLS. A missing line in `pg_hba.conf` only
    /// says that an attempt was of the wrong kind.
    pub fn or(self, second: Error) -> Error {
        match &second {
            Error::Server { message, .. } if message.contains("pg_hba.conf") => self,
            _ => second,
        }
    }

    /// `doing` completes "could not ...".
    pub fn fault(&self, doing: &str) -> Fault {
        let (reason, (code, fix)) = match self {
            Error::Server { sqlstate, message } => return server_fault(doing, sqlstate, message),
            Error::Silence(waited) => (format!("no answer in {} s", waited.as_secs()), advice("08")),
            Error::Connection(reason) => (reason.clone(), advice("08")),
            Error::Login(reason) => (reason.clone(), advice("28")),
            Error::Unsafe { reason, fix } => (reason.clone(), (Code::PostgresDenied, *fix)),
            Error::Tls { reason, fix } => (reason.clone(), (Code::Tls, *fix)),
            Error::Advised(error, fix) => {
                let fault = error.fault(doing);
                // Its own fix is gone, so `Fault::without_file` has nothing to adapt.
                let reason = if error.is(INSUFFICIENT_PRIVILEGE) { Reason::Other } else { fault.reason };
                return Fault { fix: fix.clone(), reason, ..fault };
            }
            Error::Other(fault) => return fault.clone(),
            Error::Protocol(what) => {
                let fix = "Check that `postgres.url` leads to Postgres 14 or later, with no proxy that alters the stream.";
                (format!("the server sent {what}"), (Code::Protocol, fix))
            }
        };
        Fault::new(code, format!("could not {doing}: {reason}"), fix)
    }
}

fn server_fault(doing: &str, sqlstate: &str, message: &str) -> Fault {
    let cause = format!("could not {doing}: {message} (SQLSTATE {sqlstate})");
    if sqlstate == INSUFFICIENT_PRIVILEGE {
        let grant = "Grant the role that permission.";
        return Fault::missing_permission(Code::PostgresDenied, cause, grant, "--format postgres --operator");
    }
    let (code, fix) = advice(sqlstate);
    Fault::new(code, cause, fix).because(Reason::Sqlstate(sqlstate.into()))
}

fn shorten(text: &[u8]) -> String {
    printable(&text[..text.len().min(MAX_MESSAGE_BYTES)])
}

fn advice(sqlstate: &str) -> (Code, &'static str) {
    match sqlstate {
        "3D000" => (Code::PostgresSetup, "Correct the database's name in `postgres.url`."),
        "53400" => (
            Code::PostgresSetup,
            "Drop an unused replication slot, or raise max_replication_slots and restart Postgres.",
        ),
        "55P03" => {
            (Code::PostgresUnavailable, "End the transaction that holds the lock. pg_stat_activity shows it.")
        }
        "53300" => (Code::PostgresUnavailable, "If this lasts, raise max_connections or max_wal_senders."),
        _ => match sqlstate.get(..2).unwrap_or_default() {
            "28" => (
                Code::PostgresDenied,
                "Check the user and password in `postgres.url`, and that pg_hba.conf lets them in with this sslmode.",
            ),
            "0A" | "22" | "3F" | "42" | "54" => {
                (Code::PostgresSetup, "Mend what Postgres names; its log has the details.")
            }
            _ => (
                Code::PostgresUnavailable,
                "If this lasts, check that Postgres is up, and that `postgres.url` leads to the primary.",
            ),
        },
    }
}

impl From<Malformed> for Error {
    fn from(Malformed(what): Malformed) -> Error {
        Error::Protocol(what)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Error {
        // TLS 1.3 refuses a client's certificate only after the handshake has seemed to pass.
        match error.get_ref().and_then(|inner| inner.downcast_ref()).map(Error::from_tls) {
            Some(Error::Tls { reason, .. }) if !reason.contains("cert") && !reason.contains("unknown ca") => {
                Error::Connection(error.to_string())
            }
            Some(error) => error,
            None => Error::Connection(error.to_string()),
        }
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Error {
        if let Some(db) = error.as_db_error() {
            return Error::Server {
                sqlstate: db.code().code().to_owned(),
                message: shorten(db.message().as_bytes()),
            };
        }
        Error::Connection(
            std::error::Error::source(&error).map_or(error.to_string(), |source| source.to_string()),
        )
    }
}

/// Gives `work` a deadline.
pub async fn within<T, E: Into<Error>>(
    limit: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, Error> {
    tokio::time::timeout(limit, work).await.map_err(|_| Error::Silence(limit))?.map_err(Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_without_a_file_is_not_sent_to_the_policy_of_one() {
        let denied = Error::Server { sqlstate: "42501".into(), message: "permission denied".into() };
        assert_eq!(
            denied.fault("read").without_file("See there.").fix,
            "Grant the role that permission. See there."
        );
    }
}
