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
#[cfg(all(feature = "kafka", feature = "postgres"))]
mod process;
#[cfg(feature = "kafka")]
mod producer;
#[cfg(feature = "kafka")]
mod raw_headers;
pub mod snapshot;
#[cfg(feature = "kafka")]
mod subscription;

#[cfg(feature = "postgres")]
pub use baggage::set_baggage;
#[cfg(feature = "kafka")]
pub use consumer::{Error, GatedConsumer};
pub use event::Event;
#[cfg(feature = "postgres")]
pub use inbox::Inbox;
#[cfg(all(feature = "kafka", feature = "postgres"))]
pub use process::{BoxError, OnGap, Options, Processor, Stopped, Stopper};
#[cfg(feature = "kafka")]
pub use producer::{StampingProducer, stamp};
