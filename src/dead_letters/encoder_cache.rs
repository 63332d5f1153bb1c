//! Builds the encoders for dead letters, each of which has the columns that its table had at the time.

use outfall_core::capture::{BadRow, OutboxEncoder};
use outfall_core::event::DeadLetter;

use crate::pipeline::Decoder;

/// Keeps the last encoder, because most rows have the same columns as the row before.
#[derive(Default)]
pub struct EncoderCache {
    last: Option<OutboxEncoder>,
}

impl EncoderCache {
    pub fn get(&mut self, decoder: &Decoder, dead_letter: &DeadLetter) -> Result<&OutboxEncoder, BadRow> {
        let encoder = match self.last.take() {
            Some(last) if *last.shape() == dead_letter.shape => last,
            _ => decoder.relations.encoder_for_shape(&dead_letter.shape)?,
        };
        Ok(self.last.insert(encoder))
    }
}
