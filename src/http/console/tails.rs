//! Live tails of a connector's topics.
//!
//! The listener serves one request for each connection, so it cannot stream records. Instead a background task
//! collects the newest records, and the page polls for them. The task ends soon after the polls stop. Pages with
//! the same filter share one tail.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::extract::{Query, State};
use axum::http::StatusCode;
use outfall_core::capture::header;
use serde::Deserialize;
use serde_json::{Value, json};

use super::operations::{MAX_SHOWN_BYTES, find_connector, look_back, run_operation};
use crate::config::Connector;
use crate::http::api::{ApiError, ApiResult, ok};
use crate::kafka::Record;
use crate::ops::record_json;
use crate::ops::tail::{self, Reach, Start, Update};
use crate::pipeline;
use crate::worker::Worker;

const MAX_TAILS: usize = 8;
/// A tail keeps this many of the newest records that match.
const MAX_RECORDS: usize = 100;
/// A tail starts about this many offsets before the end, summed over all partitions. The page can ask for more.
const LOOK_BACK: u64 = 20_000;
/// Any producer can set the position header, so only this much of it is kept for sorting.
const MAX_POSITION_BYTES: usize = 64;
/// A tail ends when no page has polled it for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone, Deserialize, PartialEq, Eq, Hash)]
pub struct Filter {
    connector: String,
    key: Option<String>,
    routing_key: Option<String>,
    /// How many times the user has asked to look further.
    #[serde(default)]
    further: u32,
}

/// Records are sorted by these fields, in this order. The position comes first, because a retried dead letter has a new
/// position, but may have its old timestamp.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SortKey {
    position: Vec<u8>,
    timestamp_ms: Option<i64>,
    topic: String,
    partition: i32,
    offset: i64,
}

struct Tail {
    polled_at: Instant,
    newest: BTreeMap<SortKey, Value>,
    /// The number of records that have matched, including those that have been dropped from `newest`.
    matched: u64,
    /// `None` until the tail has read the existing records. Until then, an empty tail means nothing.
    reach: Option<Reach>,
    /// Why some values are shown as bytes.
    decoding_problem: Option<String>,
    /// Why the tail cannot read at the moment.
    problem: Option<String>,
}

pub struct Tails {
    worker: Arc<Worker>,
    by_filter: Mutex<HashMap<Filter, Tail>>,
}

impl Tails {
    pub fn new(worker: Arc<Worker>) -> Tails {
        Tails { worker, by_filter: Mutex::default() }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Filter, Tail>> {
        self.by_filter.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_polled(&self, filter: &Filter) -> bool {
        self.lock().get(filter).is_some_and(|tail| tail.polled_at.elapsed() < IDLE_TIMEOUT)
    }

    fn update(&self, filter: &Filter, update: impl FnOnce(&mut Tail)) {
        if let Some(tail) = self.lock().get_mut(filter) {
            update(tail);
        }
    }

    fn add_record(&self, filter: &Filter, record: &Record, schema_id: Option<u32>) {
        let position = record.header(header::POSITION).unwrap_or_default();
        let sort_key = SortKey {
            timestamp_ms: record.timestamp_ms,
            position: position[..position.len().min(MAX_POSITION_BYTES)].to_vec(),
            topic: record.topic.clone(),
            partition: record.partition,
            offset: record.offset,
        };
        let view = record_json::record(record, schema_id, MAX_SHOWN_BYTES);
        self.update(filter, |tail| {
            tail.matched += 1;
            tail.newest.insert(sort_key, view);
            if tail.newest.len() > MAX_RECORDS {
                tail.newest.pop_first();
            }
        });
    }
}

/// Replies with the records of the filter's tail, newest first. The first poll starts the tail.
pub async fn poll(State(tails): State<Arc<Tails>>, Query(filter): Query<Filter>) -> ApiResult {
    let connector = find_connector(&tails.worker, &filter.connector)?;
    let mut by_filter = tails.lock();
    if !by_filter.contains_key(&filter) && by_filter.len() >= MAX_TAILS {
        let message =
            format!("This worker has {MAX_TAILS} live tails already. Close one, or use `outfall tail`.");
        return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message));
    }
    let tail = by_filter.entry(filter.clone()).or_insert_with(|| {
        tokio::spawn(run_tail(tails.clone(), connector, filter));
        Tail {
            polled_at: Instant::now(),
            newest: BTreeMap::new(),
            matched: 0,
            reach: None,
            decoding_problem: None,
            problem: None,
        }
    });
    tail.polled_at = Instant::now();
    ok(json!({
        "records": Vec::from_iter(tail.newest.values().rev()),
        "matched": tail.matched,
        "reach": tail.reach.map(|reach| reach.to_string()),
        "can_look_further": tail.reach.is_some_and(|reach| !reach.is_whole),
        "decoding_problem": tail.decoding_problem,
        "problem": tail.problem,
    }))
}

/// Runs a tail until the polls stop. After a failure it pauses and starts over, and the page shows the problem
/// until the tail works again.
async fn run_tail(tails: Arc<Tails>, connector: Arc<Connector>, filter: Filter) {
    while let Err(error) = read_while_polled(tails.clone(), connector.clone(), filter.clone()).await {
        tails.update(&filter, |tail| tail.problem = Some(error.message));
        tokio::time::sleep(RETRY_PAUSE).await;
        if !tails.is_polled(&filter) {
            break;
        }
        tails.update(&filter, |tail| {
            tail.matched = 0;
            tail.reach = None;
            tail.newest.clear();
        });
    }
    tails.lock().remove(&filter);
}

async fn read_while_polled(
    tails: Arc<Tails>,
    connector: Arc<Connector>,
    filter: Filter,
) -> Result<(), ApiError> {
    let operation = run_operation(connector.clone(), async move |_: Arc<Connector>| {
        let request = tail::Request {
            key: filter.key.clone(),
            routing_key: filter.routing_key.clone(),
            start: Start::LookBack(look_back(LOOK_BACK, filter.further)),
            ..tail::Request::default()
        };
        let on_update = |update: Update<'_>| {
            let message = |fault| ApiError::from(fault).message;
            match update {
                Update::Record(record, schema_id) => tails.add_record(&filter, record, schema_id),
                Update::CaughtUp(reach) => {
                    tails.update(&filter, |tail| (tail.reach, tail.problem) = (Some(reach), None))
                }
                Update::Health(fault) => tails.update(&filter, |tail| tail.problem = fault.map(message)),
                Update::Undecoded(fault) => {
                    tails.update(&filter, |tail| tail.decoding_problem = Some(message(fault)))
                }
            }
            true
        };
        let read = async {
            let resolved = pipeline::resolve(&connector).await?;
            tail::tail(&resolved, &request, on_update).await
        };
        let polls_stopped = async {
            while tails.is_polled(&filter) {
                tokio::time::sleep(IDLE_CHECK_INTERVAL).await;
            }
        };
        tokio::select! {
            outcome = read => outcome,
            () = polls_stopped => Ok(()),
        }
    });
    operation.await
}
