//! What the outbox encoder needs from a connector's contracts.

use std::fmt::Debug;

use crate::capture::bad_row::Unwritten;

/// The contracts of one connector.
pub trait PayloadContracts: Debug + Send + Sync {
    /// Returns the topic's name if the topic has any contract.
    fn covered_topic(&self, topic: &[u8]) -> Option<&str>;

    /// Checks the event against its contract, and appends the record's value to `out`. It leaves `out` as it was,
    /// unless the result is [`ContractUse::Applied`].
    fn write(&self, event: &ContractEvent<'_>, out: &mut Vec<u8>) -> Result<ContractUse, Unwritten>;
}

/// An event of a topic that has contracts.
pub struct ContractEvent<'a> {
    /// The topic that the event goes to, if that topic has contracts.
    pub topic: Option<&'a str>,
    /// If a replay has redirected the event, the row's own topic, if that topic has contracts.
    pub original_topic: Option<&'a str>,
    pub event_type: Option<&'a [u8]>,
    pub payload: &'a [u8],
    /// When the row was committed. It is `None` for an old row that a backfill or a replay has copied.
    pub commit_time_ms: Option<i64>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum ContractUse {
    Applied,
    /// No contract applies to the event, and it may be published without one.
    NotNeeded,
}
