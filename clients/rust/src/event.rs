//! The owned form of a Kafka record that handlers receive.

use std::fmt;

use crate::headers::{BaggageMembers, ROUTING_KEY};

/// The sequence guard has the same limit.
const MAX_SEQUENCE_DIGITS: usize = 18;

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
        BaggageMembers::read(self.raw_headers())
    }

    /// Returns the `id` header, which is the same in every copy of the event.
    pub fn id(&self) -> Option<&str> {
        self.header("id").filter(|id| !id.is_empty())
    }

    /// Returns the `type` header, such as `MoneyDeposited`.
    #[doc(alias = "type")]
    pub fn event_type(&self) -> Option<&str> {
        self.header("type").filter(|event_type| !event_type.is_empty())
    }

    /// Returns the `sequence` header, which numbers the events of an entity. Returns `None` if the header is
    /// absent, or is not a whole number of at most 18 digits.
    pub fn sequence(&self) -> Option<i64> {
        let digits = self.header("sequence")?;
        let is_number = digits.len() <= MAX_SEQUENCE_DIGITS && digits.bytes().all(|b| b.is_ascii_digit());
        if is_number { digits.parse().ok() } else { None }
    }

    pub(crate) fn raw_headers(&self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        self.headers.iter().map(|(name, value)| (name.as_bytes(), value.as_deref()))
    }
}

/// These methods build an event for a test, as in `Event::new("ana", "{}").with_sequence(1)`.
impl Event {
    /// Creates an event without headers, at the start of a topic named `test`.
    pub fn new(key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) -> Event {
        Event { topic: "test".into(), key: Some(key.into()), value: Some(value.into()), ..Event::default() }
    }

    /// Adds a header, such as `traceparent`.
    pub fn with_header(mut self, name: &str, value: impl Into<Vec<u8>>) -> Event {
        self.headers.push((name.to_owned(), Some(value.into())));
        self
    }

    pub fn with_id(self, id: &str) -> Event {
        self.with_header("id", id)
    }

    pub fn with_type(self, event_type: &str) -> Event {
        self.with_header("type", event_type)
    }

    pub fn with_sequence(self, sequence: i64) -> Event {
        self.with_header("sequence", sequence.to_string())
    }

    pub fn with_routing_key(self, routing_key: &str) -> Event {
        self.with_header(ROUTING_KEY, routing_key)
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
