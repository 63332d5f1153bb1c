//! Finds out how the records in a topic are compressed.

use outfall_core::fault::Fault;

use super::client_config::Isolation;
use super::codec_log::Codecs;
use super::consumer::Consumer;
use super::scan::Scan;
use super::settings::Settings;
use crate::support::credentials::ReloadingSecret;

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
