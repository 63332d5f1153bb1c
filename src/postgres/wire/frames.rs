//! Splits the server's bytes into protocol messages, without copying them.
//!
//! A message's stated length is not trusted. If it is over the limit, only the start of the message is kept, and
//! the rest is skipped as it arrives.

use bytes::{Buf, BytesMut};
use futures_util::FutureExt;
use postgres_protocol::message::backend;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::postgres::error::Error;

const COPY_BOTH_RESPONSE: u8 = b'W';
/// A tag of one byte, and a length of four bytes that includes itself.
const HEADER_BYTES: usize = 5;
const READ_BYTES: usize = 256 * 1024;
/// How much of an oversized message is kept. That is enough to learn the row's table, and usually its id.
const TRUNCATED_BYTES: usize = 64 * 1024;

pub struct Frames {
    buffer: BytesMut,
    /// The offset in `buffer` of the first byte that has not been returned in a frame.
    start: usize,
    /// How many bytes of an oversized message are still to be skipped.
    to_skip: usize,
    /// The size above which a message is truncated.
    pub limit_bytes: usize,
}

/// One message, with its header.
pub struct Frame<'a> {
    bytes: &'a [u8],
    /// The message's full size, if it was truncated.
    pub untruncated_bytes: Option<usize>,
}

impl<'a> Frame<'a> {
    pub fn tag(&self) -> u8 {
        self.bytes[0]
    }

    pub fn body(&self) -> &'a [u8] {
        &self.bytes[HEADER_BYTES..]
    }

    /// Copies and parses the message. The stream's data messages are too many to copy, and do not use this.
    pub fn parse(&self) -> Result<backend::Message, Error> {
        if self.untruncated_bytes.is_none()
            && let Ok(Some(message)) = backend::Message::parse(&mut BytesMut::from(self.bytes))
        {
            return Ok(message);
        }
        Err(Error::Protocol("a message that is not part of the Postgres protocol"))
    }
}

impl Frames {
    pub fn new() -> Frames {
        Frames { buffer: BytesMut::new(), start: 0, to_skip: 0, limit_bytes: 1024 * 1024 }
    }

    /// Returns the next message, or `None` if it has not fully arrived.
    pub fn next(&mut self) -> Result<Option<Frame<'_>>, Error> {
        let skipped = self.to_skip.min(self.buffer.len() - self.start);
        self.to_skip -= skipped;
        self.start += skipped;
        let rest = &self.buffer[self.start..];
        let Some([_, length @ ..]) = rest.first_chunk::<HEADER_BYTES>() else { return Ok(None) };
        let size = match i32::from_be_bytes(*length) {
            ..4 => return Err(Error::Protocol("a message of impossible length")),
            length => length as usize + 1,
        };
        let untruncated_bytes = (size > self.limit_bytes).then_some(size);
        let kept = if untruncated_bytes.is_some() { TRUNCATED_BYTES.min(self.limit_bytes) } else { size };
        let Some(bytes) = rest.get(..kept) else { return Ok(None) };
        self.start += kept;
        self.to_skip = size - kept;
        Ok(Some(Frame { bytes, untruncated_bytes }))
    }

    /// Waits for the next message and parses it. Returns `None` for CopyBothResponse, which starts the replication
    /// stream.
    pub async fn receive(
        &mut self,
        socket: &mut (impl AsyncRead + Unpin),
    ) -> Result<Option<backend::Message>, Error> {
        loop {
            match self.next()? {
                Some(frame) if frame.tag() == COPY_BOTH_RESPONSE => return Ok(None),
                Some(frame) => return frame.parse().map(Some),
                None => self.fill(socket).await?,
            };
        }
    }

    /// The bytes that have arrived, and have not been returned in a frame.
    pub fn unread(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    /// Waits for bytes, reads those that are available, and returns their count.
    pub async fn fill(&mut self, socket: &mut (impl AsyncRead + Unpin)) -> Result<usize, Error> {
        let was_large = self.start > 4 * READ_BYTES;
        self.buffer.advance(std::mem::take(&mut self.start));
        if was_large {
            // Free the memory that a large message needed.
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        self.buffer.reserve(READ_BYTES);
        let mut count = socket.read_buf(&mut self.buffer).await?;
        if count == 0 {
            return Err(Error::Connection("the server closed the connection".into()));
        }
        // With TLS, each read returns only one record, so read on while that needs no wait. If the connection
        // ends here, the next call reports it.
        while count < READ_BYTES
            && let Some(Ok(more @ 1..)) = socket.read_buf(&mut self.buffer).now_or_never()
        {
            count += more;
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(outfall_core::testing::seeded())]

        #[test]
        fn messages_come_out_the_same_however_they_arrive(sizes in prop::collection::vec(0..60usize, 0..10), step in 1..40usize) {
            let message = |size: usize| [&b"d"[..], &(size as u32 + 4).to_be_bytes(), &vec![size as u8; size]].concat();
            let wire: Vec<u8> = sizes.iter().flat_map(|size| message(*size)).collect();
            let mut frames = Frames { limit_bytes: 35, ..Frames::new() };
            let mut seen = Vec::new();
            for mut piece in wire.chunks(step) {
                frames.fill(&mut piece).now_or_never().unwrap().unwrap();
                while let Some(frame) = frames.next().unwrap() {
                    seen.push((frame.body().to_vec(), frame.untruncated_bytes));
                }
            }
            let expected: Vec<_> = sizes.iter().map(|&size| (vec![size as u8; size.min(30)], (size > 30).then_some(size + 5))).collect();
            prop_assert_eq!(seen, expected);
        }
    }
}
