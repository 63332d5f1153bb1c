//! Finds out how the records in a topic are compressed.
//!
//! librdkafka decompresses each batch, and names its codec only in a line of its debug log. `Cargo.toml` pins its version.

use std::collections::BTreeMap;

use outfall_core::fault::Fault;

use super::client_config::Isolation;
use super::consumer::Consumer;
use super::scan::Scan;
use super::settings::Settings;
use crate::support::credentials::ReloadingSecret;

const CODECS: [&str; 4] = ["gzip", "snappy", "lz4", "zstd"];

/// The codec of each topic's last compressed batch.
pub type Codecs = BTreeMap<String, &'static str>;

impl Consumer {
    /// Returns a consumer of committed records, whose scan can tell its [`Scan::codecs`].
    pub async fn connect_noting_codecs(settings: &Settings) -> Result<Consumer, Fault> {
        let mut settings = settings.clone();
        settings.properties.insert("debug".into(), ReloadingSecret::fixed("msg"));
        Consumer::connect(&settings, Isolation::Committed).await
    }
}

impl Scan {
    /// The codecs of the records that have been read. A topic whose records were not compressed is left out.
    pub fn codecs(&self) -> Codecs {
        self.consumer.client.client_ref().collect_errors();
        self.consumer.client.context().codecs().clone()
    }
}

/// Returns the topic and the codec in a line like `Enqueue 3 message(s) (...) on orders [0] fetch queue (..., gzip)`.
pub(super) fn in_log_line(line: &str) -> Option<(String, &'static str)> {
    let (_, rest) = line.split_once("Enqueue ")?.1.split_once(") on ")?;
    let (topic, _) = rest.split_once(" [")?;
    let last_word = rest.strip_suffix(')')?.rsplit(' ').next()?;
    Some((topic.to_owned(), CODECS.into_iter().find(|codec| *codec == last_word)?))
}
