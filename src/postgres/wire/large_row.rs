//! Shrinks an insert, update or delete that is too large to keep, while its bytes arrive.
//!
//! The largest values are left out until the rest fits the limit, because they are the least likely to be in a
//! record that Kafka accepts. The result is the same message, with [`OMITTED_VALUE`] in the place of each such value.

use std::collections::BinaryHeap;

use outfall_core::pgoutput::OMITTED_VALUE;

use crate::postgres::error::Error;

/// The offset of the pgoutput message. It follows the frame's header, the tag `w`, two LSNs and a time.
const CHANGE_OFFSET: usize = 5 + 1 + 3 * 8;
/// The offset of the first row. It follows the kind of change and the table's OID.
const ROWS_OFFSET: usize = CHANGE_OFFSET + 1 + 4;
/// A row starts with a tag and the number of its values.
const ROW_HEADER_BYTES: usize = 1 + 2;
/// A value starts with the tag `t` and its length.
const VALUE_HEADER_BYTES: usize = 1 + 4;
/// An update has an old row and a new row.
const MAX_ROWS: usize = 2;

const MALFORMED: Error = Error::Protocol("a change whose rows do not fill its message");

/// One change that has partly arrived.
pub struct LargeRow {
    /// The size of the whole message.
    pub size: usize,
    /// How many bytes of the message have not been consumed.
    bytes_left: usize,
    rows_left: usize,
    /// How many values of the current row have not begun.
    values_left: u16,
    /// How many bytes of the current value have not been consumed.
    text_left: usize,
    /// The headers and values so far, in order.
    pieces: Vec<Vec<u8>>,
    /// The size of each value that is kept, with its index in `pieces`.
    kept: BinaryHeap<(usize, usize)>,
    kept_bytes: usize,
    limit_bytes: usize,
}

impl LargeRow {
    /// Returns `None` unless `start` is the beginning of a message with rows. It consumes nothing of `start`.
    pub fn recognize(start: &[u8], size: usize, limit_bytes: usize) -> Option<LargeRow> {
        let is_wal_data = matches!(start, [b'd', _, _, _, _, b'w', ..]);
        let has_rows = matches!(start.get(CHANGE_OFFSET), Some(b'I' | b'U' | b'D'));
        (is_wal_data && has_rows).then(|| LargeRow {
            size,
            bytes_left: size,
            rows_left: MAX_ROWS,
            values_left: 0,
            text_left: 0,
            pieces: Vec::new(),
            kept: BinaryHeap::new(),
            kept_bytes: 0,
            limit_bytes,
        })
    }

    /// Consumes as much of `input` as it can, and returns the number of bytes.
    pub fn consume(&mut self, input: &[u8]) -> Result<usize, Error> {
        let input = &input[..input.len().min(self.bytes_left)];
        let mut consumed = 0;
        while consumed < input.len() {
            match self.consume_piece(&input[consumed..])? {
                Some(count) => consumed += count,
                None if input.len() == self.bytes_left => return Err(MALFORMED),
                None => break,
            }
        }
        self.bytes_left -= consumed;
        if self.is_complete() && (self.text_left > 0 || self.values_left > 0) {
            return Err(MALFORMED);
        }
        Ok(consumed)
    }

    pub fn is_complete(&self) -> bool {
        self.bytes_left == 0
    }

    /// Returns the message without the values that were left out. Its header still states the full size.
    pub fn into_message(self) -> Vec<u8> {
        let mut message = Vec::with_capacity(self.pieces.iter().map(Vec::len).sum());
        for piece in self.pieces {
            message.extend(piece);
        }
        message
    }

    /// Consumes one header, or some of a value's text. Returns `None` if a header has not fully arrived.
    fn consume_piece(&mut self, input: &[u8]) -> Result<Option<usize>, Error> {
        if self.text_left > 0 {
            let text = &input[..input.len().min(self.text_left)];
            if let Some(value) = self.pieces.last_mut().filter(|value| **value != [OMITTED_VALUE]) {
                value.extend_from_slice(text);
            }
            self.text_left -= text.len();
            return Ok(Some(text.len()));
        }
        let header_bytes = match input {
            _ if self.pieces.is_empty() => ROWS_OFFSET,
            _ if self.values_left == 0 => ROW_HEADER_BYTES,
            [b't', ..] => VALUE_HEADER_BYTES,
            _ => 1,
        };
        let Some(header) = input.get(..header_bytes) else { return Ok(None) };
        self.pieces.push(header.to_vec());
        match *header {
            [_, high, low] => {
                self.rows_left = self.rows_left.checked_sub(1).ok_or(MALFORMED)?;
                self.values_left = u16::from_be_bytes([high, low]);
            }
            [_, a, b, c, d] => self.begin_text(u32::from_be_bytes([a, b, c, d]) as usize),
            [b'n' | b'u'] => self.values_left -= 1,
            [_] => return Err(Error::Protocol("a value that is not text")),
            _ => {}
        }
        Ok(Some(header_bytes))
    }

    /// Makes room for the value whose header is the last piece, or leaves that value out.
    fn begin_text(&mut self, length: usize) {
        self.values_left -= 1;
        self.text_left = length;
        self.kept.push((length, self.pieces.len() - 1));
        self.kept_bytes += length;
        while self.kept_bytes > self.limit_bytes
            && let Some((largest, index)) = self.kept.pop()
        {
            self.pieces[index] = vec![OMITTED_VALUE];
            self.kept_bytes -= largest;
        }
    }
}
