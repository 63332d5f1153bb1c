//! Lets only a few of a worker's connectors connect to the same servers at a time.
//!
//! Hundreds at once would slow the servers down until every attempt timed out, and would then all try again. Connectors with
//! other servers have other queues, so an outage delays only the connectors that it affects anyway.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use crate::config::Connector;

const CONCURRENT_TURNS: usize = 4;
/// A turn ends after this long, because its connector may be waiting for a lock that concerns no other.
const MAX_TURN: Duration = Duration::from_secs(10);

static QUEUES: Mutex<BTreeMap<String, Weak<Semaphore>>> = Mutex::new(BTreeMap::new());

/// Waits for the connector's turn, which lasts until the result is dropped.
pub async fn take(connector: &Connector) -> AbortOnDropHandle<()> {
    let permit = queue_of(connector).acquire_owned().await;
    AbortOnDropHandle::new(tokio::spawn(async move {
        tokio::time::sleep(MAX_TURN).await;
        drop(permit);
    }))
}

fn queue_of(connector: &Connector) -> Arc<Semaphore> {
    let hosts = connector.postgres.conninfo.hosts.iter().map(|host| format!("{host},"));
    let servers = String::from_iter(hosts) + &connector.kafka.brokers;
    let mut queues = QUEUES.lock().unwrap_or_else(PoisonError::into_inner);
    queues.retain(|_, queue| queue.strong_count() > 0);
    queues.get(&servers).and_then(Weak::upgrade).unwrap_or_else(|| {
        let queue = Arc::new(Semaphore::new(CONCURRENT_TURNS));
        queues.insert(servers, Arc::downgrade(&queue));
        queue
    })
}
