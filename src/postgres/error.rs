//! What can go wrong with Postgres, and the one table that turns it into a [`Fault`].
//!
//! Only a server error's main message is kept. Its detail and context can quote rows.

use std::time::Duration;

use fallible_iterator::FallibleIterator;
use postgres_protocol::message::backend::ErrorFields;

use crate::event::text::printable;
use crate::event::{Code, Fault};

const MAX_MESSAGE_BYTES: usize = 500;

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
    /// The connection failed, closed or went silent.
    Connection(String),
    /// The login cannot go on, for a reason on our side.
    Login(String),
    /// The peer sent something that Postgres would not.
    Protocol(&'static str),
}

impl Error {
    pub fn silence(waited: Duration) -> Error {
        Error::Connection(format!("no answer in {} s", waited.as_secs()))
    }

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

    /// `doing` completes "could not ...".
    pub fn fault(&self, doing: &str) -> Fault {
        let (reason, (code, fix)) = match self {
            Error::Server { sqlstate, message } => {
                (format!("{message} (SQLSTATE {sqlstate})"), advice(sqlstate))
            }
            Error::Connection(reason) => (reason.clone(), advice("08")),
            Error::Login(reason) => (reason.clone(), advice("28")),
            Error::Protocol(what) => {
                let fix = "Check that `postgres.url` leads to Postgres 14 or later, with no proxy that alters the stream.";
                (format!("the server sent {what}"), (Code::Protocol, fix))
            }
        };
        Fault::new(code, format!("could not {doing}: {reason}"), fix)
    }
}

fn shorten(text: &[u8]) -> String {
    printable(&text[..text.len().min(MAX_MESSAGE_BYTES)])
}

fn advice(sqlstate: &str) -> (Code, &'static str) {
    match sqlstate {
        "42501" => (Code::PostgresDenied, "Grant the role that right."),
        "3D000" => (Code::PostgresSetup, "Correct the database's name in `postgres.url`."),
        "53400" => (
            Code::PostgresSetup,
            "Drop an unused replication slot, or raise max_replication_slots and restart Postgres.",
        ),
        "53300" => (Code::PostgresUnavailable, "If this lasts, raise max_connections or max_wal_senders."),
        _ => match sqlstate.get(..2).unwrap_or_default() {
            "28" => (
                Code::PostgresDenied,
                "Check the user and password in `postgres.url`, and that pg_hba.conf lets them in by trust, md5 or scram-sha-256.",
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

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Error {
        Error::Connection(error.to_string())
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
        let kind = error.to_string();
        let reason = std::error::Error::source(&error).map_or(kind.clone(), |source| source.to_string());
        // The library has no other way to tell its kinds of error apart.
        match &*kind {
            "invalid configuration" | "authentication error" => Error::Login(reason),
            _ => Error::Connection(reason),
        }
    }
}

/// Gives `work` a deadline.
pub async fn within<T, E: Into<Error>>(
    limit: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, Error> {
    tokio::time::timeout(limit, work).await.map_err(|_| Error::silence(limit))?.map_err(Into::into)
}
