//! The inbox without a processor, for a consumer that has its own poll loop and transactions.

use serde_json::json;
use tokio_postgres::types::Type;
use tokio_postgres::{Error, Transaction};

use crate::event::Event;

/// Drops duplicate events, by storing their ids in the table `outfall.inbox` of the consumer's database.
#[derive(Clone, Debug)]
pub struct Inbox {
    /// The baseline's consumer group. Each service has its own set of ids.
    pub service: String,
    /// The sandbox's id, or `None` for the baseline.
    pub sandbox: Option<String>,
    /// Whether to accept each replay from `outfall replay` once. By default, replays are dropped.
    pub replays: bool,
}

impl Inbox {
    /// Creates an inbox that drops replays. With a gate, call `Inbox::new(gate.baseline_group(),
    /// gate.sandbox())`.
    pub fn new(service: &str, sandbox: Option<&str>) -> Inbox {
        Inbox { service: service.to_owned(), sandbox: sandbox.map(str::to_owned), replays: false }
    }

    /// Stores the event's id, and returns `true` if the event is new or `false` if you must drop it.
    ///
    /// Do the event's work in the same transaction, so that the id and the work commit together.
    pub async fn accept(&self, transaction: &Transaction<'_>, event: &Event) -> Result<bool, Error> {
        let sandbox = self.sandbox.as_deref().unwrap_or_default();
        let consumer =
            json!({ "service": self.service, "sandbox": sandbox, "replays": self.replays }).to_string();
        let headers = flatten_headers(event);
        let arguments: [(&(dyn tokio_postgres::types::ToSql + Sync), Type); 5] = [
            (&consumer, Type::TEXT),
            (&event.topic, Type::TEXT),
            (&event.partition, Type::INT4),
            (&event.offset, Type::INT8),
            (&headers, Type::BYTEA_ARRAY),
        ];
        let rows =
            transaction.query_typed("SELECT outfall.accept($1::jsonb, $2, $3, $4, $5)", &arguments).await?;
        match rows.first() {
            Some(row) => row.try_get(0),
            None => Ok(false),
        }
    }
}

/// Returns the headers as `[name, value, name, value, ...]`, which is the form that the SQL functions take.
pub(crate) fn flatten_headers(event: &Event) -> Vec<Option<&[u8]>> {
    event.headers.iter().flat_map(|(name, value)| [Some(name.as_bytes()), value.as_deref()]).collect()
}
