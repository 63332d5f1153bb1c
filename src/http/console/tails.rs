//! Live tails. A connection carries one request, so a tail lives here between the page's polls, and
//! ends when they stop. Pages with the same filter share one.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::extract::{Query, State};
use axum::http::StatusCode;
use outfall_core::capture::header;
use outfall_core::fault::Fault;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Console, SHOWN_BYTES, Shared, operate};
use crate::config::Connector;
use crate::debezium::connect_api::{Answer, ApiError, ok};
use crate::kafka::Record;
use crate::ops::{tail, views};
use crate::pipeline;

const MAX_TAILS: usize = 8;
const MAX_RECORDS: usize = 100;
const LOOK_BACK: i64 = 20_000;
const LIFE: Duration = Duration::from_secs(5);

#[derive(Clone, Deserialize, PartialEq, Eq, Hash)]
pub struct Filter {
    connector: String,
    key: Option<String>,
    routing_key: Option<String>,
}

/// Time, position, topic, partition and offset.
type Order = (Option<i64>, Vec<u8>, String, i32, i64);

struct Tail {
    asked_at: Instant,
    newest: BTreeMap<Order, Value>,
    matched: u64,
    /// It has had the time to read what was there.
    is_following: bool,
    problem: Option<String>,
}

#[derive(Default)]
pub struct Tails(Mutex<HashMap<Filter, Tail>>);

impl Tails {
    fn lock(&self) -> MutexGuard<'_, HashMap<Filter, Tail>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_watched(&self, filter: &Filter) -> bool {
        self.lock().get(filter).is_some_and(|tail| tail.asked_at.elapsed() < LIFE)
    }

    fn change(&self, filter: &Filter, change: impl FnOnce(&mut Tail)) {
        if let Some(tail) = self.lock().get_mut(filter) {
            change(tail);
        }
    }

    fn add(&self, filter: &Filter, record: &Record, schema_id: Option<u32>) {
        let position = record.header(header::POSITION).unwrap_or_default();
        let position = position[..position.len().min(64)].to_vec();
        let order = (record.timestamp_ms, position, record.topic.clone(), record.partition, record.offset);
        let shown = views::record(record, schema_id, SHOWN_BYTES);
        self.change(filter, |tail| {
            tail.matched += 1;
            tail.newest.insert(order, shown);
            if tail.newest.len() > MAX_RECORDS {
                tail.newest.pop_first();
            }
        });
    }
}

pub async fn read(State(console): Shared, Query(filter): Query<Filter>) -> Answer {
    let (connector, mut tails) = (console.connector(&filter.connector)?, console.tails.lock());
    if !tails.contains_key(&filter) && tails.len() >= MAX_TAILS {
        let why =
            format!("This worker has {MAX_TAILS} live tails already. Close one, or use `outfall tail`.");
        return Err(ApiError(StatusCode::TOO_MANY_REQUESTS, why));
    }
    let tail = tails.entry(filter.clone()).or_insert_with(|| {
        tokio::spawn(follow(console.clone(), connector, filter));
        Tail {
            asked_at: Instant::now(),
            newest: BTreeMap::new(),
            matched: 0,
            is_following: false,
            problem: None,
        }
    });
    tail.asked_at = Instant::now();
    let records = Vec::from_iter(tail.newest.values().rev());
    let Tail { matched, is_following, problem, .. } = &*tail;
    ok(json!({ "records": records, "matched": matched, "is_following": is_following, "problem": problem }))
}

/// A tail that has failed starts anew after a pause, and shows why until it works again.
async fn follow(console: Arc<Console>, connector: Arc<Connector>, filter: Filter) {
    while let Err(ApiError(_, why)) = read_while_watched(&console, connector.clone(), &filter).await {
        console.tails.change(&filter, |tail| tail.problem = Some(why));
        tokio::time::sleep(LIFE).await;
        if !console.tails.is_watched(&filter) {
            break;
        }
        console.tails.change(&filter, |tail| (tail.matched, tail.newest) = Default::default());
    }
    console.tails.lock().remove(&filter);
}

async fn read_while_watched(
    console: &Arc<Console>,
    connector: Arc<Connector>,
    filter: &Filter,
) -> Result<(), ApiError> {
    let (owner, wanted, whole) = (console.clone(), filter.clone(), connector.clone());
    let work = async move |_: &Connector| {
        let Filter { key, routing_key, .. } = wanted.clone();
        let request = tail::Request { key, routing_key, look_back: LOOK_BACK, until_end: false };
        let show = |record: &Record, schema_id| {
            owner.tails.add(&wanted, record, schema_id);
            true
        };
        let heed = |fault: Option<Fault>| {
            let problem = fault.map(|fault| ApiError::from(fault).1);
            owner.tails.change(&wanted, |tail| (tail.is_following, tail.problem) = (true, problem));
        };
        let reading = async { tail::tail(&*pipeline::resolve(&whole).await?, &request, show, heed).await };
        let leaving = async {
            while owner.tails.is_watched(&wanted) {
                tokio::time::sleep(LIFE / 5).await;
            }
        };
        tokio::select! { outcome = reading => outcome, () = leaving => Ok(()) }
    };
    operate(connector, work).await
}
