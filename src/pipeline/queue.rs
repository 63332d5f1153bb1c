//! The queue between reader and publisher. When it holds `MAX_BYTES`, the reader waits, the socket
//! fills, and the backlog stays in Postgres's WAL.

use std::sync::Arc;

use outfall_core::event::Batch;
use outfall_core::fault::Fault;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

const MAX_BYTES: usize = 8 * 1024 * 1024;
/// A reader hands a batch over when it has grown to this.
pub const BATCH_BYTES: usize = 256 * 1024;

pub enum Item {
    /// Its room in the queue is free once the permit is dropped.
    Batch(Batch, OwnedSemaphorePermit),
    /// The reader was asked to stop, and has.
    End,
    Fault(Fault),
}

pub type Receiver = mpsc::UnboundedReceiver<Item>;

pub struct Sender {
    items: mpsc::UnboundedSender<Item>,
    room: Arc<Semaphore>,
}

pub fn channel() -> (Sender, Receiver) {
    let (items, receiver) = mpsc::unbounded_channel();
    (Sender { items, room: Arc::new(Semaphore::new(MAX_BYTES)) }, receiver)
}

impl Sender {
    /// A batch above the limit waits until it has the queue to itself. False: the publisher is gone.
    pub async fn send(&self, batch: Batch) -> bool {
        let room = self.room.clone().acquire_many_owned(batch.memory_bytes().min(MAX_BYTES) as u32).await;
        room.is_ok_and(|room| self.items.send(Item::Batch(batch, room)).is_ok())
    }

    pub fn close(&self, outcome: Result<(), Fault>) {
        let _ = self.items.send(outcome.map_or_else(Item::Fault, |()| Item::End));
    }
}
