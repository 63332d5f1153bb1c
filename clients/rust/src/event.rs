//! A record as a handler gets it, whether it comes from Kafka or was parked.

use std::fmt;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Event {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
    pub timestamp_ms: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
}

impl Event {
    /// The last of this name, if it is text.
    pub fn header(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.headers.iter().rfind(|(known, _)| known == name)?.1.as_ref()?).ok()
    }

    pub fn members(&self) -> crate::headers::Members<'_> {
        crate::headers::Members::read(
            self.headers.iter().map(|(name, value)| (name.as_bytes(), value.as_deref())),
        )
    }
}

#[cfg(feature = "kafka")]
impl From<&rdkafka::message::BorrowedMessage<'_>> for Event {
    fn from(message: &rdkafka::message::BorrowedMessage<'_>) -> Event {
        use rdkafka::Message;
        let own = |(name, value): (&[u8], Option<&[u8]>)| {
            (String::from_utf8_lossy(name).into(), value.map(Vec::from))
        };
        Event {
            topic: message.topic().to_owned(),
            partition: message.partition(),
            offset: message.offset(),
            timestamp_ms: message.timestamp().to_millis().unwrap_or(-1),
            key: message.key().map(Vec::from),
            value: message.payload().map(Vec::from),
            headers: crate::subscription::headers(message).map(own).collect(),
        }
    }
}

/// Its place alone, so that it can be logged.
impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{}] @{}", self.topic, self.partition, self.offset)
    }
}
