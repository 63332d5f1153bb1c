//! Cuts the bytes from a server into messages, without copying them and without trusting their
//! stated length: of a message above the limit only the head is kept, and the rest is passed over.

use bytes::{Buf, BytesMut};
use futures_util::FutureExt;
use postgres_protocol::message::backend;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::postgres::error::Error;

const COPY_BOTH_RESPONSE: u8 = b'W';
const HEADER_BYTES: usize = 5;
const READ_BYTES: usize = 256 * 1024;
/// Enough of an oversized row to learn its table and, as a rule, its id.
const HEAD_BYTES: usize = 64 * 1024;

pub struct Frames {
    buffer: BytesMut,
    /// The bytes before this have been handed out.
    start: usize,
    to_skip: usize,
    pub limit_bytes: usize,
}

pub struct Frame<'a> {
    bytes: &'a [u8],
    /// The full size, where only the head was kept.
    pub cut_from: Option<usize>,
}

impl<'a> Frame<'a> {
    pub fn tag(&self) -> u8 {
        self.bytes[0]
    }

    pub fn body(&self) -> &'a [u8] {
        &self.bytes[HEADER_BYTES..]
    }

    /// For all but the stream's own messages, which are too many to copy.
    pub fn parse(&self) -> Result<backend::Message, Error> {
        let parsed = self
            .cut_from
            .is_none()
            .then(|| backend::Message::parse(&mut BytesMut::from(self.bytes)).ok().flatten());
        parsed.flatten().ok_or(Error::Protocol("a message that is not part of the Postgres protocol"))
    }
}

impl Frames {
    pub fn new() -> Frames {
        Frames { buffer: BytesMut::new(), start: 0, to_skip: 0, limit_bytes: 1024 * 1024 }
    }

    /// The next message, if all of it has arrived.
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
        let cut_from = (size > self.limit_bytes).then_some(size);
        let kept = if cut_from.is_some() { HEAD_BYTES.min(self.limit_bytes) } else { size };
        let Some(bytes) = rest.get(..kept) else { return Ok(None) };
        self.start += kept;
        self.to_skip = size - kept;
        Ok(Some(Frame { bytes, cut_from }))
    }

    /// The next message, outside the stream. `None` is the start of the stream.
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

    /// What has arrived and was not handed out.
    pub fn rest(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    /// Waits for bytes, and takes all that are there. Returns their count.
    pub async fn fill(&mut self, socket: &mut (impl AsyncRead + Unpin)) -> Result<usize, Error> {
        let was_large = self.start > 4 * READ_BYTES;
        self.buffer.advance(std::mem::take(&mut self.start));
        if was_large {
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        self.buffer.reserve(READ_BYTES);
        let mut count = socket.read_buf(&mut self.buffer).await?;
        if count == 0 {
            return Err(Error::Connection("the server closed the connection".into()));
        }
        // TLS gives one record for each read. An end that is met here is met again by the next call.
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
            let (mut frames, mut seen) = (Frames { limit_bytes: 35, ..Frames::new() }, Vec::new());
            for mut piece in wire.chunks(step) {
                frames.fill(&mut piece).now_or_never().unwrap().unwrap();
                while let Some(frame) = frames.next().unwrap() {
                    seen.push((frame.body().to_vec(), frame.cut_from));
                }
            }
            let expected: Vec<_> = sizes.iter().map(|&size| (vec![size as u8; size.min(30)], (size > 30).then_some(size + 5))).collect();
            prop_assert_eq!(seen, expected);
        }
    }
}
