//! The inbox alone, for a consumer that has its own loop and its own transactions.

use serde_json::json;
use tokio_postgres::types::Type;
use tokio_postgres::{Error, Transaction};

use crate::Event;

#[derive(Clone, Debug)]
pub struct Inbox {
    /// The baseline's consumer group.
    pub service: String,
    /// `None`: the baseline.
    pub sandbox: Option<String>,
    /// Lets each deliberate replay through once.
    pub replays: bool,
}

impl Inbox {
    /// A gate has both names: `Inbox::new(gate.baseline_group(), gate.sandbox())`.
    pub fn new(service: &str, sandbox: Option<&str>) -> Inbox {
        Inbox { service: service.to_owned(), sandbox: sandbox.map(str::to_owned), replays: false }
    }

    /// Whether to do the event's work, which must be in this transaction.
    pub async fn accept(&self, transaction: &Transaction<'_>, event: &Event) -> Result<bool, Error> {
        let sandbox = self.sandbox.as_deref().unwrap_or_default();
        let consumer =
            json!({ "service": self.service, "sandbox": sandbox, "replays": self.replays }).to_string();
        let headers = flatten(event);
        let arguments: [(&(dyn tokio_postgres::types::ToSql + Sync), Type); 5] = [
            (&consumer, Type::TEXT),
            (&event.topic, Type::TEXT),
            (&event.partition, Type::INT4),
            (&event.offset, Type::INT8),
            (&headers, Type::BYTEA_ARRAY),
        ];
        let rows =
            transaction.query_typed("SELECT outfall.accept($1::jsonb, $2, $3, $4, $5)", &arguments).await?;
        rows.first().map_or(Ok(false), |row| row.try_get(0))
    }
}

/// Names and values in turn.
pub(crate) fn flatten(event: &Event) -> Vec<Option<&[u8]>> {
    event.headers.iter().flat_map(|(name, value)| [Some(name.as_bytes()), value.as_deref()]).collect()
}
