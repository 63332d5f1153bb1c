//! Asks the brokers about topics, over a client that is already connected.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::time::Duration;

use rdkafka::bindings::{self as sys, rd_kafka_AclOperation_t as Acl};
use rdkafka::error::RDKafkaErrorCode as Kafka;
use rdkafka::types::RDKafkaAdminOp;
use tokio::task::block_in_place;

use super::client::ClientRef;
use super::convert::{NO_ERROR, copy_string, milliseconds};
use crate::kafka::error::code_of;
use crate::kafka::permissions::Operation;

const LONGEST_TIMEOUT: Duration = Duration::from_secs(600);
/// How much longer than a request's timeout to wait for librdkafka to report that timeout.
const TIMEOUT_MARGIN: Duration = Duration::from_secs(1);

/// librdkafka frees a request for a group's coordinator when it times out, but still sends it once the coordinator is back, and
/// then aborts the process. So such a request gets the longest timeout that librdkafka allows. Its caller stops waiting
/// much earlier, and must then drop the client.
const COORDINATOR_REQUEST_TIMEOUT: Duration = Duration::from_secs(3600);

pub struct Description {
    /// The topic's id, as `kafka-topics.sh --describe` prints it. `None` if the broker reports no ids.
    pub id: Option<String>,
    /// What this client may do with the topic. `None` if the broker is too old to tell.
    pub allowed: Option<Vec<Operation>>,
}

/// Each topic's name, with its description or its own error.
pub type Descriptions = Vec<(String, Result<Description, Kafka>)>;

impl ClientRef<'_> {
    /// Returns `None` if the topic does not exist. If the client has `allow.auto.create.topics`, this request
    /// can make the broker create the topic.
    pub fn partition_count(self, topic: &str, timeout: Duration) -> Result<Option<i32>, Kafka> {
        let metadata = block_in_place(|| self.0.fetch_metadata(Some(topic), timeout));
        let metadata = metadata.map_err(|error| code_of(&error))?;
        let topic = metadata.topics().first().ok_or(Kafka::BadMessage)?;
        match topic.error().map(Kafka::from) {
            Some(Kafka::UnknownTopicOrPartition) => Ok(None),
            Some(code) => Err(code),
            None if topic.partitions().is_empty() => Err(Kafka::LeaderNotAvailable),
            None => Ok(Some(topic.partitions().len() as i32)),
        }
    }

    /// Never creates a topic. The names must differ from each other.
    pub fn describe_topics(self, topics: &[String], timeout: Duration) -> Result<Descriptions, Kafka> {
        let names: Vec<_> = topics.iter().filter_map(|topic| CString::new(topic.as_str()).ok()).collect();
        let mut name_pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        // SAFETY: the client, the names, the options and the queue are live. The request copies its arguments.
        let send = |options, queue| unsafe {
            let collection =
                sys::rd_kafka_TopicCollection_of_topic_names(name_pointers.as_mut_ptr(), name_pointers.len());
            let error = sys::rd_kafka_AdminOptions_set_include_authorized_operations(options, 1);
            sys::rd_kafka_error_destroy(error);
            sys::rd_kafka_DescribeTopics(self.0.native_ptr(), collection, options, queue);
            sys::rd_kafka_TopicCollection_destroy(collection);
        };
        // SAFETY: the event is the live result of the request above, and its list comes with its length.
        let read = |event| unsafe {
            let mut count = 0;
            let result = sys::rd_kafka_event_DescribeTopics_result(event);
            let list = sys::rd_kafka_DescribeTopics_result_topics(result, &mut count);
            Ok((0..count).map(|index| copy_description(*list.add(index))).collect())
        };
        self.admin_request(RDKafkaAdminOp::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS, timeout, send, read)
    }

    /// Needs the DescribeConfigs permission. Never creates the topic.
    pub fn topic_config(self, topic: &str, timeout: Duration) -> Result<BTreeMap<String, String>, Kafka> {
        let name = CString::new(topic).ok().filter(|name| !name.is_empty()).ok_or(Kafka::InvalidTopic)?;
        // SAFETY: the client, the name, the options and the queue are live. The resource is not null, since
        // the name is not empty. The request copies its arguments.
        let send = |options: *mut sys::rd_kafka_AdminOptions_t, queue| unsafe {
            let kind = sys::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC;
            let mut resource = sys::rd_kafka_ConfigResource_new(kind, name.as_ptr());
            sys::rd_kafka_DescribeConfigs(self.0.native_ptr(), &mut resource, 1, options, queue);
            sys::rd_kafka_ConfigResource_destroy(resource);
        };
        // SAFETY: the event is the live result of the request above, and each list comes with its length.
        let read = |event: *mut sys::rd_kafka_event_t| unsafe {
            let mut count = 0;
            let result = sys::rd_kafka_event_DescribeConfigs_result(event);
            let resources = sys::rd_kafka_DescribeConfigs_result_resources(result, &mut count);
            if count == 0 {
                return Err(Kafka::BadMessage);
            }
            let error = sys::rd_kafka_ConfigResource_error(*resources);
            if error != NO_ERROR {
                return Err(error.into());
            }
            let entries = sys::rd_kafka_ConfigResource_configs(*resources, &mut count);
            let mut config = BTreeMap::new();
            for index in 0..count {
                let entry = *entries.add(index);
                let name = copy_string(sys::rd_kafka_ConfigEntry_name(entry));
                config.insert(name, copy_string(sys::rd_kafka_ConfigEntry_value(entry)));
            }
            Ok(config)
        };
        self.admin_request(RDKafkaAdminOp::RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS, timeout, send, read)
    }

    /// Makes one admin request, and waits for its result on a queue of its own.
    /// The pointers that `send` and `read` receive are live only during those calls.
    pub(super) fn admin_request<T>(
        self,
        kind: RDKafkaAdminOp,
        timeout: Duration,
        send: impl FnOnce(*mut sys::rd_kafka_AdminOptions_t, *mut sys::rd_kafka_queue_t),
        read: impl FnOnce(*mut sys::rd_kafka_event_t) -> Result<T, Kafka>,
    ) -> Result<T, Kafka> {
        let timeout = timeout.min(LONGEST_TIMEOUT);
        let is_for_coordinator = kind == RDKafkaAdminOp::RD_KAFKA_ADMIN_OP_DESCRIBECONSUMERGROUPS;
        let request_timeout = if is_for_coordinator { COORDINATOR_REQUEST_TIMEOUT } else { timeout };
        let mut error_text = [0; 256];
        // SAFETY: the client is live, and the buffer is passed with its size. The queue, the options and the
        // event are each destroyed once, after their last use. Destroying a null event does nothing.
        block_in_place(|| unsafe {
            let queue = sys::rd_kafka_queue_new(self.0.native_ptr());
            let options = sys::rd_kafka_AdminOptions_new(self.0.native_ptr(), kind);
            sys::rd_kafka_AdminOptions_set_request_timeout(
                options,
                milliseconds(request_timeout),
                error_text.as_mut_ptr(),
                error_text.len(),
            );
            send(options, queue);
            sys::rd_kafka_AdminOptions_destroy(options);
            let event = sys::rd_kafka_queue_poll(queue, milliseconds(timeout + TIMEOUT_MARGIN));
            let outcome = if event.is_null() {
                Err(Kafka::OperationTimedOut)
            } else {
                match sys::rd_kafka_event_error(event) {
                    NO_ERROR => read(event),
                    error => Err(error.into()),
                }
            };
            sys::rd_kafka_event_destroy(event);
            sys::rd_kafka_queue_destroy(queue);
            outcome
        })
    }
}

/// # Safety
///
/// `topic` must belong to a live result of `DescribeTopics`.
unsafe fn copy_description(
    topic: *const sys::rd_kafka_TopicDescription_t,
) -> (String, Result<Description, Kafka>) {
    // SAFETY: the description owns its name, its error, its id and its list, which comes with its length.
    unsafe {
        let name = copy_string(sys::rd_kafka_TopicDescription_name(topic));
        let error = sys::rd_kafka_error_code(sys::rd_kafka_TopicDescription_error(topic));
        if error != NO_ERROR {
            return (name, Err(error.into()));
        }
        let mut count = 0;
        let list = sys::rd_kafka_TopicDescription_authorized_operations(topic, &mut count);
        let operations = (0..count).filter_map(|index| match *list.add(index) {
            Acl::RD_KAFKA_ACL_OPERATION_READ => Some(Operation::Read),
            Acl::RD_KAFKA_ACL_OPERATION_WRITE => Some(Operation::Write),
            Acl::RD_KAFKA_ACL_OPERATION_DESCRIBE_CONFIGS => Some(Operation::DescribeConfigs),
            _ => None,
        });
        let allowed = if list.is_null() { None } else { Some(operations.collect()) };
        let id = copy_string(sys::rd_kafka_Uuid_base64str(sys::rd_kafka_TopicDescription_topic_id(topic)));
        (name, Ok(Description { id: topic_id(&id), allowed }))
    }
}

/// Converts an id from standard Base64, which librdkafka writes, to the URL-safe Base64 that Kafka writes.
/// Returns `None` for the all-zero id, which means that the topic has none.
fn topic_id(base64: &str) -> Option<String> {
    let is_zero = base64.chars().all(|digit| digit == 'A');
    if is_zero { None } else { Some(base64.replace('+', "-").replace('/', "_")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_spelled_as_in_kafka_and_zero_is_none() {
        assert_eq!(topic_id("q1+/AAAAAAAAAAAAAAAAAw").as_deref(), Some("q1-_AAAAAAAAAAAAAAAAAw"));
        assert_eq!(topic_id("AAAAAAAAAAAAAAAAAAAAAA"), None);
        assert_eq!(topic_id(""), None);
    }
}
