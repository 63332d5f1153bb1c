//! The owned form of a Kafka record that handlers receive.

use std::fmt;

use crate::headers::BaggageMembers;

/// A Kafka record, either just consumed or read back from the table `outfall.parked`.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Event {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
    /// The record's timestamp in milliseconds since the Unix epoch, or -1 if it has none.
    pub timestamp_ms: i64,
    /// The Kafka key. Together with the topic, it identifies the event's entity.
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    /// The headers in their original order. In a name, bytes that are not UTF-8 are replaced with U+FFFD.
    pub headers: Vec<(String, Option<Vec<u8>>)>,
}

impl Event {
    /// Returns the value of the last header with this name, or `None` if that value is missing or is not
    /// UTF-8.
    pub fn header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.headers.iter().rfind(|(header_name, _)| header_name == name)?;
        str::from_utf8(value.as_ref()?).ok()
    }

    /// Parses the event's baggage and routing key from its headers.
    pub fn members(&self) -> BaggageMembers<'_> {
        BaggageMembers::read(self.headers.iter().map(|(name, value)| (name.as_bytes(), value.as_deref())))
    }
}

#[cfg(feature = "kafka")]
impl From<&rdkafka::message::BorrowedMessage<'_>> for Event {
    fn from(message: &rdkafka::message::BorrowedMessage<'_>) -> Event {
        use rdkafka::Message;
        let to_owned = |(name, value): (&[u8], Option<&[u8]>)| {
            (String::from_utf8_lossy(name).into(), value.map(Vec::from))
        };
        Event {
            topic: message.topic().to_owned(),
            partition: message.partition(),
            offset: message.offset(),
            timestamp_ms: message.timestamp().to_millis().unwrap_or(-1),
            key: message.key().map(Vec::from),
            value: message.payload().map(Vec::from),
            headers: crate::raw_headers::raw_headers(message).map(to_owned).collect(),
        }
    }
}

/// Prints only the topic, partition and offset, so that logging an event does not reveal its payload.
impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{}] @{}", self.topic, self.partition, self.offset)
    }
}
