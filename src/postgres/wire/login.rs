//! The client's half of logging in: trust, certificate, password, md5 and SCRAM. No I/O.
//!
//! It fails closed. What the connection string demands is checked before any password leaves, and
//! again when the server says yes, so a server cannot skip a step by not asking for it.

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use outfall_core::secret::Secret;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use postgres_protocol::message::backend::{AuthenticationSaslBody, Message};
use postgres_protocol::message::frontend;

use super::conninfo::Conninfo;
use super::tls::Channel;
use super::tls::options::Preference;
use crate::postgres::error::Error;

/// libpq's names for them, as in `require_auth`.
pub const METHODS: [&str; 7] = ["none", "password", "md5", "scram-sha-256", "gss", "sspi", "oauth"];

pub struct Login<'a> {
    conninfo: &'a Conninfo,
    /// Or why there is none.
    password: &'a Result<Secret, String>,
    channel: Option<Channel>,
    step: Step,
}

enum Step {
    Started,
    /// The server has yet to prove that it knows the password too.
    Scram(ScramSha256),
    Answered,
    Accepted,
}

impl<'a> Login<'a> {
    pub fn start(
        conninfo: &'a Conninfo,
        password: &'a Result<Secret, String>,
        channel: Option<Channel>,
        replicates: bool,
        out: &mut BytesMut,
    ) -> Result<Login<'a>, Error> {
        let parameters = [
            ("user", &*conninfo.user),
            ("database", &conninfo.database),
            ("application_name", &conninfo.application_name),
            ("client_encoding", "UTF8"),
        ];
        let options = conninfo.options.as_deref().map(|options| ("options", options));
        let replication = replicates.then_some(("replication", "database"));
        frontend::startup_message(parameters.into_iter().chain(replication).chain(options), out)?;
        Ok(Login { conninfo, password, channel, step: Step::Started })
    }

    pub fn is_accepted(&self) -> bool {
        matches!(self.step, Step::Accepted)
    }

    /// Writes the answer to `message`, if it needs one.
    pub fn answer(&mut self, message: &Message, out: &mut BytesMut) -> Result<(), Error> {
        let refused = |error: std::io::Error| Error::Login(format!("SCRAM failed: {error}"));
        match (message, &mut self.step) {
            (Message::AuthenticationCleartextPassword, Step::Started) => {
                self.permit("password", false)?;
                frontend::password_message(self.password()?, out)?;
                self.step = Step::Answered;
            }
            (Message::AuthenticationMd5Password(body), Step::Started) => {
                self.permit("md5", false)?;
                let hash = md5_hash(self.conninfo.user.as_bytes(), self.password()?, body.salt());
                frontend::password_message(hash.as_bytes(), out)?;
                self.step = Step::Answered;
            }
            (Message::AuthenticationSasl(body), Step::Started) => self.start_scram(body, out)?,
            (Message::AuthenticationSaslContinue(body), Step::Scram(scram)) => {
                scram.update(body.data()).map_err(refused)?;
                frontend::sasl_response(scram.message(), out)?;
            }
            (Message::AuthenticationSaslFinal(body), Step::Scram(scram)) => {
                scram.finish(body.data()).map_err(refused)?;
                self.step = Step::Answered;
            }
            (Message::AuthenticationOk, Step::Started) => {
                self.permit("none", false)?;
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
        let (name, binding) = match channel.and_then(|channel| channel.end_point.clone()) {
            Some(hash) if offers(SCRAM_SHA_256_PLUS)? => {
                (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash))
            }
            _ if !offers(SCRAM_SHA_256)? => return Err(unknown_method()),
            // A server that did offer binding learns from this that the offer was removed on the way.
            Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
            None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
        };
        self.permit("scram-sha-256", name == SCRAM_SHA_256_PLUS)?;
        let scram = ScramSha256::new(self.password()?, binding);
        frontend::sasl_initial_response(name, scram.message(), out)?;
        self.step = Step::Scram(scram);
        Ok(())
    }

    fn permit(&self, method: &str, is_bound: bool) -> Result<(), Error> {
        let (tls, channel) = (&self.conninfo.tls, self.channel.as_ref());
        let fact = match method {
            "none" => "the server asks for no password".to_owned(),
            _ => format!("the server asks for a login by {method}"),
        };
        let (reason, fix) = if tls.channel_binding == Preference::Require && !is_bound {
            let fact = if channel.is_some() {
                format!("{fact}, without binding")
            } else {
                "the connection is not encrypted".into()
            };
            (
                format!("channel_binding is require, but {fact}"),
                "Binding needs TLS from end to end, and scram-sha-256 in pg_hba.conf.",
            )
        } else if !self.conninfo.methods.contains(&method) {
            (
                format!("{fact}, which require_auth does not allow"),
                "Correct pg_hba.conf, or require_auth in `postgres.url`.",
            )
        } else if tls.client_certificate == Preference::Require
            && !channel.is_some_and(|channel| channel.sent_certificate)
        {
            (
                "sslcertmode is require, but no client certificate was used".to_owned(),
                "Set sslcert and sslkey in `postgres.url`.",
            )
        } else {
            return Ok(());
        };
        Err(Error::Unsafe { reason, fix })
    }

    fn password(&self) -> Result<&[u8], Error> {
        match self.password {
            Ok(password) => Ok(password.expose().as_bytes()),
            Err(why) => {
                Err(Error::Login(format!("the server asks for a password, and none is given: {why}")))
            }
        }
    }
}

fn unknown_method() -> Error {
    Error::Login("the server asks for a kind of login that Outfall does not have".into())
}
