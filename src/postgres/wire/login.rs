//! The client's side of a login by trust, certificate, password, md5 or SCRAM. It does no I/O.
//!
//! The connection string can restrict how to log in, for example with `require_auth` or `channel_binding`. Those
//! rules are checked before any password is sent. They are also checked when the server accepts the login without
//! asking for anything, so a server cannot avoid a rule by skipping a step.

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use postgres_protocol::message::backend::{AuthenticationSaslBody, Message};
use postgres_protocol::message::frontend;

use super::conninfo::tls_options::Preference;
use super::conninfo::{Conninfo, Password};
use super::tls::Channel;
use crate::postgres::error::Error;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ConnectionKind {
    Sql,
    /// A connection to a walsender, for logical replication.
    Replication,
}

pub(super) struct Login<'a> {
    conninfo: &'a Conninfo,
    password: &'a Password,
    /// `None` if the connection is not encrypted.
    channel: Option<Channel>,
    step: Step,
}

enum Step {
    /// The startup message has been written.
    Started,
    /// A SCRAM exchange is under way. The server has yet to prove that it knows the password too.
    Scram(ScramSha256),
    /// The client has done its part, and waits for the server's decision.
    Answered,
    Accepted,
}

impl<'a> Login<'a> {
    /// Writes the startup message to `out`.
    pub fn start(
        conninfo: &'a Conninfo,
        password: &'a Password,
        channel: Option<Channel>,
        kind: ConnectionKind,
        out: &mut BytesMut,
    ) -> Result<Login<'a>, Error> {
        let mut parameters = vec![
            ("user", conninfo.user.as_str()),
            ("database", &conninfo.database),
            ("application_name", &conninfo.application_name),
            ("client_encoding", "UTF8"),
        ];
        if kind == ConnectionKind::Replication {
            parameters.push(("replication", "database"));
        }
        if let Some(options) = &conninfo.options {
            parameters.push(("options", options));
        }
        frontend::startup_message(parameters, out)?;
        Ok(Login { conninfo, password, channel, step: Step::Started })
    }

    pub fn is_accepted(&self) -> bool {
        matches!(self.step, Step::Accepted)
    }

    /// Handles a message from the server, and writes the answer to `out` if one is needed.
    pub fn answer(&mut self, message: &Message, out: &mut BytesMut) -> Result<(), Error> {
        let scram_failed = |error: std::io::Error| Error::Login(format!("SCRAM failed: {error}"));
        match (message, &mut self.step) {
            (Message::AuthenticationCleartextPassword, Step::Started) => {
                self.check_allowed("password", false)?;
                frontend::password_message(self.password()?, out)?;
                self.step = Step::Answered;
            }
            (Message::AuthenticationMd5Password(body), Step::Started) => {
                self.check_allowed("md5", false)?;
                let hash = md5_hash(self.conninfo.user.as_bytes(), self.password()?, body.salt());
                frontend::password_message(hash.as_bytes(), out)?;
                self.step = Step::Answered;
            }
            (Message::AuthenticationSasl(body), Step::Started) => self.start_scram(body, out)?,
            (Message::AuthenticationSaslContinue(body), Step::Scram(scram)) => {
                scram.update(body.data()).map_err(scram_failed)?;
                frontend::sasl_response(scram.message(), out)?;
            }
            (Message::AuthenticationSaslFinal(body), Step::Scram(scram)) => {
                scram.finish(body.data()).map_err(scram_failed)?;
                self.step = Step::Answered;
            }
            (Message::AuthenticationOk, Step::Started) => {
                self.check_allowed("none", false)?;
                self.step = Step::Accepted;
            }
            (Message::AuthenticationOk, Step::Answered) => self.step = Step::Accepted,
            (
                Message::ParameterStatus(_) | Message::BackendKeyData(_) | Message::ReadyForQuery(_),
                Step::Accepted,
            )
            | (Message::NoticeResponse(_), _) => {}
            (_, Step::Started) => return Err(unknown_method()),
            _ => return Err(Error::Protocol("a message that is out of turn in a login")),
        }
        Ok(())
    }

    fn start_scram(&mut self, body: &AuthenticationSaslBody, out: &mut BytesMut) -> Result<(), Error> {
        let offers = |wanted| body.mechanisms().any(|name| Ok(name == wanted));
        let channel =
            self.channel.as_ref().filter(|_| self.conninfo.tls.channel_binding != Preference::Disable);
        let (mechanism, channel_binding) = match channel.and_then(|channel| channel.certificate_hash.clone())
        {
            Some(hash) if offers(SCRAM_SHA_256_PLUS)? => {
                (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash))
            }
            _ if !offers(SCRAM_SHA_256)? => return Err(unknown_method()),
            // This says that the client supports channel binding. If the server did offer it, the server can tell
            // that an attacker removed the offer.
            Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
            None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
        };
        self.check_allowed("scram-sha-256", mechanism == SCRAM_SHA_256_PLUS)?;
        let scram = ScramSha256::new(self.password()?, channel_binding);
        frontend::sasl_initial_response(mechanism, scram.message(), out)?;
        self.step = Step::Scram(scram);
        Ok(())
    }

    /// Fails if the connection string forbids a login by `method`. `is_bound` says whether it uses channel binding.
    fn check_allowed(&self, method: &str, is_bound: bool) -> Result<(), Error> {
        let tls = &self.conninfo.tls;
        let request = match method {
            "none" => "the server asks for no password".to_owned(),
            _ => format!("the server asks for a login by {method}"),
        };
        if tls.channel_binding == Preference::Require && !is_bound {
            let obstacle = match self.channel {
                Some(_) => format!("{request}, without binding"),
                None => "the connection is not encrypted".to_owned(),
            };
            return Err(Error::InsecureLogin {
                reason: format!("channel_binding is require, but {obstacle}"),
                fix: "Binding needs TLS from end to end, and scram-sha-256 in pg_hba.conf.",
            });
        }
        if !self.conninfo.auth_methods.contains(&method) {
            return Err(Error::InsecureLogin {
                reason: format!("{request}, which require_auth does not allow"),
                fix: "Correct pg_hba.conf, or require_auth in `postgres.url`.",
            });
        }
        let sent_certificate = self.channel.as_ref().is_some_and(|channel| channel.sent_certificate);
        if tls.client_certificate == Preference::Require && !sent_certificate {
            return Err(Error::InsecureLogin {
                reason: "sslcertmode is require, but no client certificate was used".to_owned(),
                fix: "Set sslcert and sslkey in `postgres.url`.",
            });
        }
        Ok(())
    }

    fn password(&self) -> Result<&[u8], Error> {
        match self.password {
            Password::Found(password) => Ok(password.expose().as_bytes()),
            Password::Missing { why } => {
                Err(Error::Login(format!("the server asks for a password, and none is given: {why}")))
            }
        }
    }
}

fn unknown_method() -> Error {
    Error::Login("the server asks for a kind of login that Outfall does not support".into())
}
