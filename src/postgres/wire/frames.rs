//! Splits the server's bytes into protocol messages, without copying them.
//!
//! A message's stated length is not trusted. If it is over the limit, a change to a row loses its largest values as
//! they arrive. Of any other message only the start is kept, and the rest is skipped.

use bytes::{Buf, BytesMut};
use futures_util::FutureExt;
use postgres_protocol::message::backend;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::large_row::LargeRow;
use crate::postgres::error::Error;

const COPY_BOTH_RESPONSE: u8 = b'W';
/// A tag of one byte, and a length of four bytes that includes itself.
const HEADER_BYTES: usize = 5;
const READ_BYTES: usize = 256 * 1024;
/// How much of an oversized message is kept. That is enough to learn a WAL message's prefix.
const TRUNCATED_BYTES: usize = 64 * 1024;

pub struct Frames {
    buffer: BytesMut,
    /// The offset in `buffer` of the first byte that has not been returned in a frame.
    start: usize,
    /// How many bytes of an oversized message are still to be skipped.
    to_skip: usize,
    /// The oversized change that is arriving.
    large_row: Option<LargeRow>,
    /// What is left of an oversized change, while a frame borrows it.
    shrunk_row: Vec<u8>,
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
        Frames {
            buffer: BytesMut::new(),
            start: 0,
            to_skip: 0,
            large_row: None,
            shrunk_row: Vec::new(),
            limit_bytes: 1024 * 1024,
        }
    }

    /// Returns the next message, or `None` if it has not fully arrived.
    pub fn next(&mut self) -> Result<Option<Frame<'_>>, Error> {
        if self.large_row.is_some() {
            return self.continue_large_row();
        }
        self.shrunk_row = Vec::new();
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
        if untruncated_bytes.is_some()
            && let Some(row) = LargeRow::recognize(bytes, size, self.limit_bytes)
        {
            self.large_row = Some(row);
            return self.continue_large_row();
        }
        self.start += kept;
        self.to_skip = size - kept;
        Ok(Some(Frame { bytes: &self.buffer[self.start - kept..self.start], untruncated_bytes }))
    }

    fn continue_large_row(&mut self) -> Result<Option<Frame<'_>>, Error> {
        if let Some(row) = &mut self.large_row {
            self.start += row.consume(&self.buffer[self.start..])?;
        }
        let Some(row) = self.large_row.take_if(|row| row.is_complete()) else { return Ok(None) };
        let untruncated_bytes = Some(row.size);
        self.shrunk_row = row.into_message();
        Ok(Some(Frame { bytes: &self.shrunk_row, untruncated_bytes }))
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
    use outfall_core::event::{RowChange, Value};
    use outfall_core::pgoutput::{self, Change};
    use proptest::prelude::*;

    use super::*;

    /// An update whose old and new rows have values of these sizes. `None` is NULL.
    fn update(rows: &[Vec<Option<usize>>; 2]) -> Vec<u8> {
        let mut body = [&b"w"[..], &[0; 24], b"U\0\0\0\x07"].concat();
        for (tag, row) in [b'O', b'N'].into_iter().zip(rows) {
            body.extend([tag, 0, row.len() as u8]);
            for size in row {
                match *size {
                    Some(size) => body
                        .extend([&b"t"[..], &(size as u32).to_be_bytes(), &vec![size as u8; size]].concat()),
                    None => body.push(b'n'),
                }
            }
        }
        [&b"d"[..], &(body.len() as u32 + 4).to_be_bytes(), &body].concat()
    }

    #[test]
    fn a_large_change_that_ends_inside_a_row_is_refused() {
        let whole = update(&[vec![Some(60)], vec![Some(3), None]]);
        for missing in 1..12 {
            let mut wire = whole[..whole.len() - missing].to_vec();
            wire[4] -= missing as u8;
            let mut frames = Frames { limit_bytes: 40, ..Frames::new() };
            frames.fill(&mut &wire[..]).now_or_never().unwrap().unwrap();
            assert!(frames.next().is_err(), "{missing}");
        }
    }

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

        #[test]
        fn a_large_change_loses_only_its_huge_values_wherever_they_are(
            rows in prop::array::uniform2(prop::collection::vec(prop::option::of(prop_oneof![0..10usize, 90..250usize]), 0..5)),
            step in 1..300usize,
        ) {
            let mut frames = Frames { limit_bytes: 100, ..Frames::new() };
            let mut bodies = Vec::new();
            for mut piece in update(&rows).repeat(2).chunks(step) {
                frames.fill(&mut piece).now_or_never().unwrap().unwrap();
                while let Some(frame) = frames.next().unwrap() {
                    bodies.push(frame.body()[25..].to_vec());
                }
            }
            prop_assert!(bodies.len() == 2 && bodies[0] == bodies[1]);
            let Ok(Change::Row { change: RowChange::Update(Some(old), new), .. }) = pgoutput::read(&bodies[0], true) else {
                panic!("the message is no longer an update");
            };
            prop_assert_eq!([old.values.len(), new.len()], rows.each_ref().map(Vec::len));
            let mut kept_bytes = 0;
            for (value, size) in old.values.iter().chain(&new).zip(rows.concat()) {
                match (value, size) {
                    (Value::Null, None) | (Value::Omitted, Some(90..)) => {}
                    (Value::Text(text), Some(size)) if *text == vec![size as u8; size] => kept_bytes += size,
                    other => panic!("{other:?}"),
                }
            }
            prop_assert!(kept_bytes <= 100);
        }
    }
}
