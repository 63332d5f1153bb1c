//! The ways in which talking to Postgres can fail, and the [`Fault`] that each one becomes.
//!
//! The detail and the context of a server's error are not kept, because they can quote rows.

use std::time::Duration;

use fallible_iterator::FallibleIterator;
use outfall_core::fault::{Code, Fault, Reason};
use outfall_core::pgoutput::Malformed;
use outfall_core::text::printable;
use postgres_protocol::message::backend::ErrorFields;

use super::sqlstate;
use crate::support::credentials::tls;

const MAX_MESSAGE_BYTES: usize = 500;

const UNAVAILABLE_FIX: &str =
    "If this continues, check that Postgres is up, and that `postgres.url` leads to the primary.";
const LOGIN_FIX: &str =
    "Check the user and password in `postgres.url`, and that pg_hba.conf lets them in with this sslmode.";

/// OpenSSL's `ERR_LIB_SSL`. The reason codes below belong to this library.
const SSL_LIBRARY: i32 = 20;
/// OpenSSL's `SSL_R_UNEXPECTED_EOF_WHILE_READING`.
const UNEXPECTED_EOF: i32 = 294;
/// OpenSSL's reason codes for the TLS alerts with which a peer rejects a certificate. Each is 1000 plus the
/// alert's number.
const CERTIFICATE_ALERTS: [i32; 11] = [
    1041, // no_certificate
    1042, // bad_certificate
    1043, // unsupported_certificate
    1044, // certificate_revoked
    1045, // certificate_expired
    1046, // certificate_unknown
    1048, // unknown_ca
    1111, // certificate_unobtainable
    1113, // bad_certificate_status_response
    1114, // bad_certificate_hash_value
    1116, // certificate_required
];

#[derive(Debug)]
pub enum Error {
    /// The server sent an error or a warning.
    Server {
        sqlstate: String,
        /// The C function in Postgres that raised the error. Empty if the server did not say.
        routine: String,
        message: String,
    },
    /// The connection failed or closed.
    Connection(String),
    /// The server did not answer within this time.
    Timeout(Duration),
    /// Outfall cannot complete the login, for example because it has no password.
    Login(String),
    /// The login would be less secure than the connection string requires.
    InsecureLogin { reason: String, fix: &'static str },
    /// TLS could not be set up, and retrying will not help.
    Tls { reason: String, fix: &'static str },
    /// Another error, with a more specific fix than the one that it would get by default.
    WithFix(Box<Error>, String),
    /// A complete fault, which [`Error::fault`] returns unchanged.
    Fault(Fault),
    /// The peer sent something that Postgres would not. The text completes "the server sent ...".
    Protocol(&'static str),
}

impl Error {
    /// Reads an ErrorResponse or a NoticeResponse.
    pub fn from_fields(mut fields: ErrorFields<'_>) -> Error {
        let mut sqlstate = String::new();
        let mut routine = String::new();
        let mut message = String::new();
        while let Ok(Some(field)) = fields.next() {
            match field.type_() {
                b'C' => sqlstate = shorten(field.value_bytes()),
                b'R' => routine = shorten(field.value_bytes()),
                b'M' => message = shorten(field.value_bytes()),
                _ => {}
            }
        }
        Error::Server { sqlstate, routine, message }
    }

    /// Classifies a failed TLS handshake. A server that just closes the connection is an outage, which is retried.
    /// A server that rejects the handshake needs a person.
    pub fn from_tls(error: &openssl::ssl::Error) -> Error {
        match error.ssl_error() {
            Some(stack) if !has_tls_reason(error, &[UNEXPECTED_EOF]) => Error::Tls {
                reason: format!("the TLS handshake failed: {}", tls::first_reason(stack)),
                fix: "Check the client certificate and the TLS versions in `postgres.url`. Postgres's log may say more.",
            },
            _ => Error::Connection("the server closed the connection".into()),
        }
    }

    pub fn has_sqlstate(&self, wanted: &str) -> bool {
        matches!(self, Error::Server { sqlstate, .. } if sqlstate == wanted)
    }

    /// Whether this C function in Postgres raised the error. That tells apart errors that share an SQLSTATE,
    /// whatever the server's language.
    pub fn is_raised_by(&self, wanted: &str) -> bool {
        matches!(self, Error::Server { routine, .. } if routine == wanted)
    }

    pub fn is_refused_login(&self) -> bool {
        matches!(self, Error::Server { sqlstate, .. } if sqlstate.starts_with(sqlstate::INVALID_AUTHORIZATION_CLASS))
    }

    /// Describes the error for the user. `doing` completes "could not ...", as in "read the catalog".
    pub fn fault(&self, doing: &str) -> Fault {
        let fault = |code: Code, reason: &str, fix: &str| {
            Fault::new(code, format!("could not {doing}: {reason}"), fix)
        };
        match self {
            Error::Server { sqlstate, routine, message } => server_fault(doing, sqlstate, routine, message),
            Error::Timeout(waited) => fault(
                Code::PostgresUnavailable,
                &format!("no answer in {} s", waited.as_secs()),
                UNAVAILABLE_FIX,
            ),
            Error::Connection(reason) => fault(Code::PostgresUnavailable, reason, UNAVAILABLE_FIX),
            Error::Login(reason) => fault(Code::PostgresDenied, reason, LOGIN_FIX),
            Error::InsecureLogin { reason, fix } => fault(Code::PostgresDenied, reason, fix),
            Error::Tls { reason, fix } => fault(Code::Tls, reason, fix),
            Error::WithFix(error, fix) => {
                let mut fault = error.fault(doing);
                fault.fix = fix.clone();
                // `Reason::MissingPermission` would let `Fault::without_file` bring the default fix back.
                if error.has_sqlstate(sqlstate::INSUFFICIENT_PRIVILEGE) {
                    fault.reason = Reason::Other;
                }
                fault
            }
            Error::Fault(fault) => fault.clone(),
            Error::Protocol(what) => fault(
                Code::Protocol,
                &format!("the server sent {what}"),
                "Check that `postgres.url` leads to Postgres 14 or later, with no proxy that alters the stream.",
            ),
        }
    }
}

/// The function in Postgres that refuses a query which row-level security would limit.
const ROW_SECURITY_ROUTINE: &str = "check_enable_rls";

fn server_fault(doing: &str, sqlstate: &str, routine: &str, message: &str) -> Fault {
    let cause = format!("could not {doing}: {message} (SQLSTATE {sqlstate})");
    if sqlstate == sqlstate::INSUFFICIENT_PRIVILEGE {
        if routine == ROW_SECURITY_ROUTINE {
            let fix = "Row-level security may hide rows from the role. Run ALTER ROLE with BYPASSRLS for it.";
            return Fault::new(Code::PostgresDenied, cause, fix);
        }
        let grant = "Grant the role that permission.";
        return Fault::missing_permission(Code::PostgresDenied, cause, grant, "--format postgres --operator");
    }
    let (code, fix) = code_and_fix(sqlstate);
    Fault::new(code, cause, fix).with_reason(Reason::Sqlstate(sqlstate.into()))
}

/// Chooses the fault for an SQLSTATE. The fault's code decides whether the connector retries or stops.
fn code_and_fix(sqlstate: &str) -> (Code, &'static str) {
    let class = sqlstate.get(..2).unwrap_or_default();
    match sqlstate {
        sqlstate::INVALID_CATALOG_NAME => {
            (Code::PostgresSetup, "Correct the database's name in `postgres.url`.")
        }
        sqlstate::CONFIGURATION_LIMIT_EXCEEDED => (
            Code::PostgresSetup,
            "Drop an unused replication slot, or raise max_replication_slots and restart Postgres.",
        ),
        sqlstate::LOCK_NOT_AVAILABLE => {
            (Code::PostgresUnavailable, "End the transaction that holds the lock. pg_stat_activity shows it.")
        }
        sqlstate::TOO_MANY_CONNECTIONS => {
            (Code::PostgresUnavailable, "If this continues, raise max_connections or max_wal_senders.")
        }
        _ if class == sqlstate::INVALID_AUTHORIZATION_CLASS => (Code::PostgresDenied, LOGIN_FIX),
        _ if sqlstate::PERMANENT_CLASSES.contains(&class) => {
            (Code::PostgresSetup, "Fix the problem that Postgres reports. Its log has the details.")
        }
        _ => (Code::PostgresUnavailable, UNAVAILABLE_FIX),
    }
}

/// Makes a server's text safe to log: limited in length, and without control characters.
fn shorten(text: &[u8]) -> String {
    printable(&text[..text.len().min(MAX_MESSAGE_BYTES)])
}

/// Whether OpenSSL gives one of these reason codes for the error.
fn has_tls_reason(error: &openssl::ssl::Error, reason_codes: &[i32]) -> bool {
    let Some(stack) = error.ssl_error() else { return false };
    stack
        .errors()
        .iter()
        .any(|entry| entry.library_code() == SSL_LIBRARY && reason_codes.contains(&entry.reason_code()))
}

impl From<Malformed> for Error {
    fn from(Malformed(what): Malformed) -> Error {
        Error::Protocol(what)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Error {
        let Some(tls_error) = error.get_ref().and_then(|inner| inner.downcast_ref()) else {
            return Error::Connection(error.to_string());
        };
        // In TLS 1.3, the client learns that its certificate was rejected only when it reads after the handshake.
        // Any other TLS error on an open connection is an outage.
        match Error::from_tls(tls_error) {
            Error::Tls { .. } if !has_tls_reason(tls_error, &CERTIFICATE_ALERTS) => {
                Error::Connection(error.to_string())
            }
            classified => classified,
        }
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Error {
        if let Some(server_error) = error.as_db_error() {
            return Error::Server {
                sqlstate: server_error.code().code().to_owned(),
                routine: shorten(server_error.routine().unwrap_or_default().as_bytes()),
                message: shorten(server_error.message().as_bytes()),
            };
        }
        // tokio-postgres displays only a category, such as "error communicating with the server".
        match std::error::Error::source(&error) {
            Some(source) => Error::Connection(source.to_string()),
            None => Error::Connection(error.to_string()),
        }
    }
}

/// Runs `work`, and fails with [`Error::Timeout`] if it takes longer than `limit`.
pub async fn within<T, E: Into<Error>>(
    limit: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, Error> {
    tokio::time::timeout(limit, work).await.map_err(|_| Error::Timeout(limit))?.map_err(Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_without_a_connector_file_is_not_pointed_to_outfall_policy() {
        let denied = Error::Server {
            sqlstate: "42501".into(),
            routine: "aclcheck_error".into(),
            message: "permission denied".into(),
        };
        assert_eq!(
            denied.fault("read").without_file("See there.").fix,
            "Grant the role that permission. See there."
        );
    }
}
