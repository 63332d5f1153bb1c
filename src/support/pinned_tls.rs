//! TLS connections that trust exactly one certificate, whatever its host name, issuer or expiry date.
//!
//! `outfall status` reaches a worker by IP address, which the worker's certificate rarely names. ureq can
//! check a certificate only against a CA and a host name, so this file gives it a connector that compares
//! the certificate itself. The comparison happens before any request is sent.

use std::io::{Read, Write};

use openssl::ssl::{Ssl, SslContext, SslMethod, SslStream, SslVerifyMode};
use openssl::x509::X509;
use ureq::config::Config;
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, TcpConnector, Transport,
    TransportAdapter,
};
use ureq::{Agent, Error, Timeout};

const NOT_PINNED: &str = "the server did not present the expected certificate";

/// Returns an agent that opens every connection with TLS, and requires `certificate` of the server.
pub fn agent(config: Config, certificate: X509) -> Agent {
    let connector = ().chain(TcpConnector::default()).chain(PinnedConnector { certificate });
    Agent::with_parts(config, connector, DefaultResolver::default())
}

#[derive(Debug)]
struct PinnedConnector {
    certificate: X509,
}

impl<Tcp: Transport> Connector<Tcp> for PinnedConnector {
    type Out = PinnedTransport;

    fn connect(&self, details: &ConnectionDetails, tcp: Option<Tcp>) -> Result<Option<Self::Out>, Error> {
        let Some(tcp) = tcp else { return Ok(None) };
        let mut socket = TransportAdapter::new(tcp.boxed(), details.current_time.clone());
        socket.set_timeout(details.timeout);
        let stream = handshake(socket)?;
        if stream.ssl().peer_certificate().as_ref() != Some(&self.certificate) {
            return Err(Error::Tls(NOT_PINNED));
        }
        let buffers =
            LazyBuffers::new(details.config.input_buffer_size(), details.config.output_buffer_size());
        Ok(Some(PinnedTransport { stream, buffers }))
    }
}

/// Accepts any certificate. The handshake still proves that the server has that certificate's private key.
fn handshake(socket: TransportAdapter) -> Result<SslStream<TransportAdapter>, Error> {
    let setup = || {
        let mut context = SslContext::builder(SslMethod::tls_client())?;
        context.set_verify(SslVerifyMode::NONE);
        SslStream::new(Ssl::new(&context.build())?, socket)
    };
    let mut stream = setup().map_err(|error| Error::Other(error.into()))?;
    let Err(error) = stream.connect() else { return Ok(stream) };
    match error.into_io_error().map(Error::from) {
        // The server accepted the TCP connection, so this is a silent server and not an unreachable one.
        Ok(Error::Timeout(_)) => Err(Error::Timeout(Timeout::RecvResponse)),
        _ => Err(Error::Tls(NOT_PINNED)),
    }
}

struct PinnedTransport {
    stream: SslStream<TransportAdapter>,
    buffers: LazyBuffers,
}

impl Transport for PinnedTransport {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        self.stream.get_mut().set_timeout(timeout);
        Ok(self.stream.write_all(&self.buffers.output()[..amount])?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.stream.get_mut().set_timeout(timeout);
        let amount = self.stream.read(self.buffers.input_append_buf())?;
        self.buffers.input_appended(amount);
        Ok(amount > 0)
    }

    fn is_open(&mut self) -> bool {
        self.stream.get_mut().get_mut().is_open()
    }

    fn is_tls(&self) -> bool {
        true
    }
}

impl std::fmt::Debug for PinnedTransport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PinnedTransport").finish_non_exhaustive()
    }
}
