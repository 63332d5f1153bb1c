//! What the gated consumer, the processor and the producer have in common in their use of rdkafka.

use std::ffi::CStr;
use std::time::Duration;

use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::types::RDKafkaHeaders;
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR as NO_ERROR;
use rdkafka::{ClientConfig, TopicPartitionList, bindings};

use crate::gate::{Gate, Settings, SetupError};

pub const SEEK_TIMEOUT: Duration = Duration::from_secs(10);

/// With the config for this version's consumer, which commits only the offsets that are stored.
pub async fn open_gate(
    config: &ClientConfig,
    settings: Settings,
) -> Result<(Gate, ClientConfig), SetupError> {
    let refuse = |why: &str| SetupError(why.into());
    if config.get("isolation.level").is_some_and(|level| !level.trim().eq_ignore_ascii_case("read_committed"))
    {
        return Err(refuse(
            "isolation.level must be read_committed, or aborted events are handled. Remove it.",
        ));
    }
    let group = config.get("group.id").map(str::to_owned).or_else(|| settings.service.clone());
    let group = group.ok_or_else(|| refuse("neither group.id nor OUTFALL_SERVICE is set. Set one."))?;
    let (done, opened) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || done.send(Gate::open(&settings, &group)).is_ok());
    let gate = opened.await.map_err(|_| refuse("the gate could not be opened"))??;
    let mut config = config.clone();
    config.set("group.id", gate.group()).set("isolation.level", "read_committed");
    config.set("enable.auto.commit", "true").set("enable.auto.offset.store", "false");
    if gate.sandbox().is_some() {
        // Its group is pinned, so this is only for new partitions. A release waits for its commits.
        config.set("auto.offset.reset", "earliest").set("auto.commit.interval.ms", "200");
    }
    Ok((gate, config))
}

pub fn only(topic: &str, partition: i32) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    list.add_partition(topic, partition);
    list
}

/// librdkafka gets over the others by itself.
pub fn is_final(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::{AutoOffsetReset, GroupAuthorizationFailed, TopicAuthorizationFailed};
    matches!(error, KafkaError::MessageConsumptionFatal(_))
        || matches!(
            error.rdkafka_error_code(),
            Some(AutoOffsetReset | GroupAuthorizationFailed | TopicAuthorizationFailed)
        )
}

pub type RawHeader<'a> = (&'a [u8], Option<&'a [u8]>);

/// rdkafka's own reader panics on a name that is not UTF-8, which any producer could send.
pub fn headers<'a>(message: &'a BorrowedMessage<'_>) -> impl Iterator<Item = RawHeader<'a>> {
    let mut list = std::ptr::null_mut();
    // SAFETY: the message is live while it is borrowed, and owns the list, which stays null if there is none.
    unsafe {
        bindings::rd_kafka_message_headers(message.ptr(), &mut list);
        read(list)
    }
}

/// # Safety
/// `list` is null, or lives for `'a`.
pub unsafe fn read<'a>(list: *const RDKafkaHeaders) -> impl Iterator<Item = RawHeader<'a>> {
    (0..).map_while(move |at| {
        let (mut name, mut value, mut size) = (std::ptr::null(), std::ptr::null(), 0);
        // SAFETY: the list is live. Each name ends in NUL, and each value comes with its size.
        unsafe {
            (!list.is_null()
                && bindings::rd_kafka_header_get_all(list, at, &mut name, &mut value, &mut size) == NO_ERROR)
                .then(|| {
                    (
                        CStr::from_ptr(name).to_bytes(),
                        (!value.is_null()).then(|| std::slice::from_raw_parts(value.cast(), size)),
                    )
                })
        }
    })
}
