#![doc = include_str!("../README.md")]

#[cfg(feature = "baggage")]
pub mod baggage;
#[cfg(feature = "kafka")]
mod baggage_cache;
#[cfg(feature = "kafka")]
mod consumer;
mod event;
#[cfg(feature = "gate")]
pub mod gate;
pub mod headers;
#[cfg(feature = "postgres")]
mod inbox;
#[cfg(feature = "postgres")]
mod outbox;
#[cfg(all(feature = "kafka", feature = "postgres"))]
mod process;
#[cfg(feature = "kafka")]
mod producer;
#[cfg(feature = "kafka")]
mod raw_headers;
pub mod snapshot;
#[cfg(feature = "baggage")]
mod span;
#[cfg(feature = "kafka")]
mod subscription;
#[cfg(feature = "baggage")]
pub mod testing;
#[cfg(feature = "baggage")]
#[cfg_attr(
    not(any(feature = "kafka", feature = "postgres")),
    allow(dead_code, reason = "nothing writes a trace")
)]
mod trace;
#[cfg(feature = "postgres")]
mod transaction;

#[cfg(feature = "kafka")]
pub use consumer::{Error, GatedConsumer};
pub use event::Event;
#[cfg(feature = "postgres")]
pub use inbox::Inbox;
#[cfg(feature = "postgres")]
pub use outbox::{EmitError, OutboxEvent, emit};
#[cfg(all(feature = "kafka", feature = "postgres"))]
pub use process::{BoxError, OnGap, Options, Processor, Stopped, Stopper};
#[cfg(feature = "kafka")]
pub use producer::{StampingProducer, stamp};
#[cfg(feature = "postgres")]
pub use transaction::set_baggage;
