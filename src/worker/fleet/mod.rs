//! Spreads connectors over the workers that have the same brokers and the same config topic.
//!
//! The workers are members of one consumer group, which is named after the config topic. Each subscribes to the checkpoint
//! topics of its connectors. Such a topic has one partition, so Kafka assigns it to one worker, the connector's *owner*.
//!
//! Two workers *try* each connector: one publishes, and the other waits for the slot. The rest leave the connector alone,
//! and have no connection to its database. A worker that publishes without being the owner hands the connector over, but
//! only once the owner is waiting for the slot.
//!
//! None of this is a lock. The slot and Kafka's fencing alone keep two workers from publishing, so outdated or wrong
//! information here can only cost time. A worker that knows too little tries all of its connectors.
//!
//! | File | Job |
//! |---|---|
//! | `group` | Stays in the consumer group, and reads who its members are and what they own |
//! | `announcement` | What a worker tells the others through the config topic, and its stored format |
//! | `announcer` | Keeps this worker's announcement up to date, and removes those of workers that have died |
//! | `duty` | Decides who tries a connector, without any I/O |
//! | `dispatcher` | Applies those decisions to this worker's connectors |
//! | `state` | What these parts share |

pub(super) mod announcement;
pub(super) mod announcer;
pub(super) mod dispatcher;
mod duty;
pub(super) mod group;
pub(super) mod state;
