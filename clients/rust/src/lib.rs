#![doc = include_str!("../README.md")]

#[cfg(feature = "baggage")]
pub mod baggage;
#[cfg(feature = "kafka")]
mod consumer;
#[cfg(feature = "gate")]
pub mod gate;
pub mod headers;
#[cfg(feature = "http")]
#[doc(hidden)]
pub mod http;
#[cfg(feature = "kafka")]
mod producer;
pub mod snapshot;

#[cfg(feature = "postgres")]
pub use baggage::set_baggage;
#[cfg(feature = "kafka")]
pub use consumer::{Error, GatedConsumer};
#[cfg(feature = "kafka")]
pub use producer::{StampingProducer, stamp};
