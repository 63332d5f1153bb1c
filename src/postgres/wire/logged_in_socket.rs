//! Hands a connection that has already logged in to tokio-postgres.
//!
//! tokio-postgres always performs a login of its own. This socket discards its startup message, and answers as
//! a server that needs no password. After that, bytes pass through unchanged.

use std::io::{self, Cursor};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::connection::Connection;
use super::socket::Socket;

/// The messages AuthenticationOk and ReadyForQuery.
const LOGIN_ACCEPTED: &[u8] = b"R\0\0\0\x08\0\0\0\0Z\0\0\0\x05I";

pub struct LoggedInSocket {
    /// What is read first: [`LOGIN_ACCEPTED`], and then any bytes that arrived after the real login.
    preamble: Cursor<Vec<u8>>,
    socket: Socket,
}

impl LoggedInSocket {
    pub fn new(connection: Connection) -> LoggedInSocket {
        let preamble = [LOGIN_ACCEPTED, connection.frames.unread()].concat();
        LoggedInSocket { preamble: Cursor::new(preamble), socket: connection.socket }
    }
}

impl AsyncRead for LoggedInSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.preamble.position() < self.preamble.get_ref().len() as u64 {
            Pin::new(&mut self.preamble).poll_read(cx, buffer)
        } else {
            Pin::new(&mut self.socket).poll_read(cx, buffer)
        }
    }
}

impl AsyncWrite for LoggedInSocket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        // The only thing that tokio-postgres writes before its first read is the startup message.
        if self.preamble.position() == 0 {
            return Poll::Ready(Ok(bytes.len()));
        }
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
