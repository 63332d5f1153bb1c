//! Reads a batch's codec from librdkafka's debug log.
//!
//! librdkafka decompresses each batch, and names its codec only in a line of its debug log. `Cargo.toml` pins its version.

use std::collections::BTreeMap;

const CODECS: [&str; 4] = ["gzip", "snappy", "lz4", "zstd"];

/// The codec of each topic's last compressed batch.
pub type Codecs = BTreeMap<String, &'static str>;

/// Returns the topic and the codec in a line like `Enqueue 3 message(s) (...) on orders [0] fetch queue (..., gzip)`.
pub fn in_log_line(line: &str) -> Option<(String, &'static str)> {
    let (_, rest) = line.split_once("Enqueue ")?.1.split_once(") on ")?;
    let (topic, _) = rest.split_once(" [")?;
    let last_word = rest.strip_suffix(')')?.rsplit(' ').next()?;
    Some((topic.to_owned(), CODECS.into_iter().find(|codec| *codec == last_word)?))
}
