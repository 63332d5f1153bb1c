//! The queue that carries batches from the reader to the publisher.
//!
//! The queue is bounded in bytes. When it is full, the reader waits and stops reading its socket, and so Postgres
//! stops sending. A backlog therefore stays in the WAL, and never builds up in Outfall's memory.

use std::sync::Arc;

use outfall_core::event::Batch;
use outfall_core::fault::Fault;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

/// How much memory the queued batches may use together.
const MAX_BYTES: usize = 8 * 1024 * 1024;
/// A batch is sent as soon as it has grown beyond this size.
pub const BATCH_BYTES: usize = 256 * 1024;

pub enum Item {
    /// The batch counts against the queue's limit until the permit is dropped.
    Batch(Batch, OwnedSemaphorePermit),
    /// The reader has ended without a fault. Nothing follows.
    End,
    /// The reader has failed. Nothing follows, but the earlier batches are valid.
    Fault(Fault),
}

pub type Receiver = mpsc::UnboundedReceiver<Item>;

pub struct Sender {
    items: mpsc::UnboundedSender<Item>,
    /// Has one permit for each byte that the queue can still take.
    free_bytes: Arc<Semaphore>,
}

pub fn channel() -> (Sender, Receiver) {
    let (items, receiver) = mpsc::unbounded_channel();
    (Sender { items, free_bytes: Arc::new(Semaphore::new(MAX_BYTES)) }, receiver)
}

impl Sender {
    /// Waits until the queue has room for `batch`, and adds it. A batch that is larger than the whole queue
    /// waits until the queue is empty. Returns `false` if the publisher has ended.
    pub async fn send(&self, batch: Batch) -> bool {
        let bytes = batch.memory_bytes().min(MAX_BYTES) as u32;
        let Ok(permit) = self.free_bytes.clone().acquire_many_owned(bytes).await else { return false };
        self.items.send(Item::Batch(batch, permit)).is_ok()
    }

    /// Tells the publisher how the reader has ended.
    pub fn close(&self, outcome: Result<(), Fault>) {
        let last_item = match outcome {
            Ok(()) => Item::End,
            Err(fault) => Item::Fault(fault),
        };
        let _ = self.items.send(last_item);
    }
}
