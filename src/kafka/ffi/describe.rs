//! Asks the brokers about topics, over a client that is already connected. No call here creates a topic.

use std::collections::BTreeMap;
use std::ffi::{CString, c_int};
use std::time::Duration;

use rdkafka::bindings::{self as sys, rd_kafka_AclOperation_t as Acl};
use rdkafka::client::Client;
use rdkafka::error::RDKafkaErrorCode as Kafka;
use rdkafka::types::RDKafkaAdminOp;

use super::{NO_ERROR, text};
use crate::kafka::context::Context;
use crate::kafka::permissions::Operation;

pub struct Description {
    /// As `kafka-topics.sh --describe` prints it. `None`: the broker reports no ids.
    pub id: Option<String>,
    /// What this client may do with the topic. `None`: the broker is too old to tell.
    pub allowed: Option<Vec<Operation>>,
}

/// Each topic's name, with its description or its own error.
pub type Descriptions = Vec<(String, Result<Description, Kafka>)>;

/// Blocks.
pub fn describe_topics(
    client: &Client<Context>,
    topics: &[String],
    timeout: Duration,
) -> Result<Descriptions, Kafka> {
    let names: Vec<_> = topics.iter().filter_map(|topic| CString::new(&**topic).ok()).collect();
    let mut names: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
    // SAFETY: the client and the names are live, and the request copies its arguments.
    let send = |options, queue| unsafe {
        let wanted = sys::rd_kafka_TopicCollection_of_topic_names(names.as_mut_ptr(), names.len());
        sys::rd_kafka_error_destroy(sys::rd_kafka_AdminOptions_set_include_authorized_operations(options, 1));
        sys::rd_kafka_DescribeTopics(client.native_ptr(), wanted, options, queue);
        sys::rd_kafka_TopicCollection_destroy(wanted);
    };
    // SAFETY: the answer is live and of this request's kind, and its list comes with its length.
    let read = |answer| unsafe {
        let mut count = 0;
        let result = sys::rd_kafka_event_DescribeTopics_result(answer);
        let list = sys::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        Ok((0..count).map(|at| read_description(*list.add(at))).collect())
    };
    request(client, RDKafkaAdminOp::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS, timeout, send, read)
}

/// Blocks. Needs the right DescribeConfigs.
pub fn topic_config(
    client: &Client<Context>,
    topic: &str,
    timeout: Duration,
) -> Result<BTreeMap<String, String>, Kafka> {
    let name = CString::new(topic).ok().filter(|name| !name.is_empty()).ok_or(Kafka::InvalidTopic)?;
    // SAFETY: the client and the name are live, and the request copies its arguments.
    let send = |options: *mut sys::rd_kafka_AdminOptions_t, queue| unsafe {
        let kind = sys::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC;
        let mut wanted = sys::rd_kafka_ConfigResource_new(kind, name.as_ptr());
        sys::rd_kafka_DescribeConfigs(client.native_ptr(), &mut wanted, 1, options, queue);
        sys::rd_kafka_ConfigResource_destroy(wanted);
    };
    // SAFETY: the answer is live and of this request's kind, and each list comes with its length.
    let read = |answer: *mut sys::rd_kafka_event_t| unsafe {
        let mut count = 0;
        let result = sys::rd_kafka_event_DescribeConfigs_result(answer);
        let resources = sys::rd_kafka_DescribeConfigs_result_resources(result, &mut count);
        if count == 0 {
            return Err(Kafka::BadMessage);
        }
        let error = sys::rd_kafka_ConfigResource_error(*resources);
        if error != NO_ERROR {
            return Err(error.into());
        }
        let entries = sys::rd_kafka_ConfigResource_configs(*resources, &mut count);
        let pair = |entry: *const sys::rd_kafka_ConfigEntry_t| {
            (text(sys::rd_kafka_ConfigEntry_name(entry)), text(sys::rd_kafka_ConfigEntry_value(entry)))
        };
        Ok((0..count).map(|at| pair(*entries.add(at))).collect())
    };
    request(client, RDKafkaAdminOp::RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS, timeout, send, read)
}

/// Makes one admin request. The pointers that `send` and `read` get are live only during those calls.
fn request<T>(
    client: &Client<Context>,
    kind: RDKafkaAdminOp,
    timeout: Duration,
    send: impl FnOnce(*mut sys::rd_kafka_AdminOptions_t, *mut sys::rd_kafka_queue_t),
    read: impl FnOnce(*mut sys::rd_kafka_event_t) -> Result<T, Kafka>,
) -> Result<T, Kafka> {
    const LONGEST_TIMEOUT_MS: u128 = 600_000;
    let timeout_ms = timeout.as_millis().min(LONGEST_TIMEOUT_MS) as c_int;
    let mut complaint = [0; 256];
    // SAFETY: the client is live, and each thing that is made here is destroyed once.
    unsafe {
        let queue = sys::rd_kafka_queue_new(client.native_ptr());
        let options = sys::rd_kafka_AdminOptions_new(client.native_ptr(), kind);
        sys::rd_kafka_AdminOptions_set_request_timeout(
            options,
            timeout_ms,
            complaint.as_mut_ptr(),
            complaint.len(),
        );
        send(options, queue);
        sys::rd_kafka_AdminOptions_destroy(options);
        let answer = sys::rd_kafka_queue_poll(queue, timeout_ms + 1000);
        let outcome = match (!answer.is_null()).then(|| sys::rd_kafka_event_error(answer)) {
            None => Err(Kafka::OperationTimedOut),
            Some(NO_ERROR) => read(answer),
            Some(error) => Err(error.into()),
        };
        sys::rd_kafka_event_destroy(answer);
        sys::rd_kafka_queue_destroy(queue);
        outcome
    }
}

unsafe fn read_description(
    topic: *const sys::rd_kafka_TopicDescription_t,
) -> (String, Result<Description, Kafka>) {
    // SAFETY: the caller's description is live, and owns its name, its error, its id and its list.
    unsafe {
        let name = text(sys::rd_kafka_TopicDescription_name(topic));
        let error = sys::rd_kafka_error_code(sys::rd_kafka_TopicDescription_error(topic));
        if error != NO_ERROR {
            return (name, Err(error.into()));
        }
        let mut count = 0;
        let list = sys::rd_kafka_TopicDescription_authorized_operations(topic, &mut count);
        let operations = (0..count).filter_map(|at| match *list.add(at) {
            Acl::RD_KAFKA_ACL_OPERATION_READ => Some(Operation::Read),
            Acl::RD_KAFKA_ACL_OPERATION_WRITE => Some(Operation::Write),
            Acl::RD_KAFKA_ACL_OPERATION_DESCRIBE_CONFIGS => Some(Operation::DescribeConfigs),
            _ => None,
        });
        let allowed = (!list.is_null()).then(|| operations.collect());
        let id = text(sys::rd_kafka_Uuid_base64str(sys::rd_kafka_TopicDescription_topic_id(topic)));
        (name, Ok(Description { id: topic_id(&id), allowed }))
    }
}

/// Kafka writes an id in the URL alphabet of Base64, and an id of zero stands for none.
fn topic_id(base64: &str) -> Option<String> {
    base64.contains(|digit| digit != 'A').then(|| base64.replace('+', "-").replace('/', "_"))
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
