//! The client's half of logging in: trust, password, md5 and SCRAM-SHA-256. No I/O.

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;

use super::Conninfo;
use super::error::Error;

pub struct Login<'a> {
    conninfo: &'a Conninfo,
    /// Present until the server has proved that it knows the password too.
    scram: Option<ScramSha256>,
}

impl<'a> Login<'a> {
    pub fn start(conninfo: &'a Conninfo, out: &mut BytesMut) -> Result<Login<'a>, Error> {
        let parameters = [
            ("user", &*conninfo.user),
            ("database", &conninfo.database),
            ("application_name", &conninfo.application_name),
            ("replication", "database"),
            ("client_encoding", "UTF8"),
        ];
        let options = conninfo.options.as_deref().map(|options| ("options", options));
        frontend::startup_message(parameters.into_iter().chain(options), out)?;
        Ok(Login { conninfo, scram: None })
    }

    /// Writes the answer to `message`, if it needs one.
    pub fn answer(&mut self, message: &Message, out: &mut BytesMut) -> Result<(), Error> {
        let password = self.conninfo.password.as_ref().map(|password| password.expose().as_bytes());
        let password =
            || password.ok_or(Error::Login("the server asks for a password, and none is given".into()));
        let refused = |error: std::io::Error| Error::Login(format!("SCRAM failed: {error}"));
        match (message, &mut self.scram) {
            (Message::AuthenticationCleartextPassword, None) => frontend::password_message(password()?, out)?,
            (Message::AuthenticationMd5Password(body), None) => {
                frontend::password_message(
                    md5_hash(self.conninfo.user.as_bytes(), password()?, body.salt()).as_bytes(),
                    out,
                )?;
            }
            (Message::AuthenticationSasl(body), None)
                if body.mechanisms().any(|name| Ok(name == SCRAM_SHA_256))? =>
            {
                let scram = self.scram.insert(ScramSha256::new(password()?, ChannelBinding::unsupported()));
                frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out)?;
            }
            (Message::AuthenticationSaslContinue(body), Some(scram)) => {
                scram.update(body.data()).map_err(refused)?;
                frontend::sasl_response(scram.message(), out)?;
            }
            (Message::AuthenticationSaslFinal(body), Some(scram)) => {
                scram.finish(body.data()).map_err(refused)?;
                self.scram = None;
            }
            (Message::AuthenticationOk | Message::ReadyForQuery(_), None) => {}
            (Message::ParameterStatus(_) | Message::NoticeResponse(_) | Message::BackendKeyData(_), _) => {}
            _ => {
                return Err(Error::Login(
                    "the server asks for a kind of login that Outfall does not have".into(),
                ));
            }
        }
        Ok(())
    }
}
