//! Calls that work on any kind of client.

use std::ffi::{CStr, CString, c_int};
use std::ptr;
use std::time::{Duration, SystemTime};

use rdkafka::bindings::{self as sys, rd_kafka_AclOperation_t as Acl};
use rdkafka::client::Client;
use rdkafka::error::RDKafkaErrorCode as Kafka;
use rdkafka::types::{RDKafkaAdminOp, RDKafkaConfRes};

use super::{NO_ERROR, serve, text};
use crate::credentials::aws::Token;
use crate::kafka::context::Context;
use crate::kafka::rights::Operation;

const MAX_SETTING_BYTES: usize = 4096;

/// Blocks until a broker has answered. It asks about no topic, so it needs no right and makes none.
pub fn greet(client: &Client<Context>, timeout: Duration) -> bool {
    let (mut metadata, timeout_ms) = (ptr::null(), timeout.as_millis() as c_int);
    // SAFETY: the client is live, and the answer, where there is one, is destroyed once.
    unsafe {
        let outcome =
            sys::rd_kafka_metadata(client.native_ptr(), 0, ptr::null_mut(), &mut metadata, timeout_ms);
        if outcome == NO_ERROR {
            sys::rd_kafka_metadata_destroy(metadata);
        }
        outcome == NO_ERROR
    }
}

/// Hands the client's complaints to its context. It discards any record or delivery report that waits.
pub fn listen(client: &Client<Context>) {
    // SAFETY: the client is live, and the reference to its queue is given back.
    unsafe {
        let queue = sys::rd_kafka_queue_get_main(client.native_ptr());
        serve(queue, client.context());
        sys::rd_kafka_queue_destroy(queue);
    }
}

/// Whether the client took it. One that has expired is refused.
pub fn set_token(client: &Client<Context>, token: &Token) -> bool {
    let Ok(value) = CString::new(token.text.expose()) else { return false };
    let expiry_ms =
        token.expires_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as i64;
    let mut complaint = [0; 256];
    // SAFETY: the client and the strings are live, librdkafka copies them, and the buffer comes with its size.
    let outcome = unsafe {
        sys::rd_kafka_oauthbearer_set_token(
            client.native_ptr(),
            value.as_ptr(),
            expiry_ms,
            c"outfall".as_ptr(),
            ptr::null_mut(),
            0,
            complaint.as_mut_ptr(),
            complaint.len(),
        )
    };
    outcome == NO_ERROR
}

/// A setting as the running client has it, after librdkafka's own adjustments. `None`: it has no value.
pub fn setting(client: &Client<Context>, name: &str) -> Option<String> {
    let (name, mut value, mut size) =
        (CString::new(name).ok()?, [0u8; MAX_SETTING_BYTES], MAX_SETTING_BYTES - 1);
    // SAFETY: the client and the name are live, and the buffer comes with its size.
    let outcome = unsafe {
        sys::rd_kafka_conf_get(
            sys::rd_kafka_conf(client.native_ptr()),
            name.as_ptr(),
            value.as_mut_ptr().cast(),
            &mut size,
        )
    };
    let value =
        CStr::from_bytes_until_nul(&value).ok().filter(|_| outcome == RDKafkaConfRes::RD_KAFKA_CONF_OK)?;
    Some(value.to_string_lossy().into_owned()).filter(|value| !value.is_empty())
}

/// `None` inside: the broker is too old to tell.
pub type Allowed = Result<Option<Vec<Operation>>, Kafka>;

/// Blocks. What the broker says that this client may do with each topic. It makes no topic.
pub fn allowed_on(
    client: &Client<Context>,
    topics: &[String],
    timeout: Duration,
) -> Result<Vec<(String, Allowed)>, Kafka> {
    let names: Vec<_> = topics.iter().filter_map(|topic| CString::new(&**topic).ok()).collect();
    let mut names: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
    let (client, timeout_ms, mut complaint) = (client.native_ptr(), timeout.as_millis() as c_int, [0; 256]);
    // SAFETY: the client is live. The request copies its arguments, each thing that is made here is
    // destroyed once, and nothing that the answer owns is used after it is.
    unsafe {
        let (queue, wanted) = (
            sys::rd_kafka_queue_new(client),
            sys::rd_kafka_TopicCollection_of_topic_names(names.as_mut_ptr(), names.len()),
        );
        let options =
            sys::rd_kafka_AdminOptions_new(client, RDKafkaAdminOp::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS);
        sys::rd_kafka_AdminOptions_set_request_timeout(
            options,
            timeout_ms,
            complaint.as_mut_ptr(),
            complaint.len(),
        );
        sys::rd_kafka_error_destroy(sys::rd_kafka_AdminOptions_set_include_authorized_operations(options, 1));
        sys::rd_kafka_DescribeTopics(client, wanted, options, queue);
        sys::rd_kafka_AdminOptions_destroy(options);
        sys::rd_kafka_TopicCollection_destroy(wanted);
        let answer = sys::rd_kafka_queue_poll(queue, timeout_ms + 1000);
        let outcome = match (!answer.is_null()).then(|| sys::rd_kafka_event_error(answer)) {
            None => Err(Kafka::OperationTimedOut),
            Some(NO_ERROR) => {
                let mut count = 0;
                let list = sys::rd_kafka_DescribeTopics_result_topics(
                    sys::rd_kafka_event_DescribeTopics_result(answer),
                    &mut count,
                );
                Ok((0..count).map(|at| read_description(*list.add(at))).collect())
            }
            Some(error) => Err(error.into()),
        };
        sys::rd_kafka_event_destroy(answer);
        sys::rd_kafka_queue_destroy(queue);
        outcome
    }
}

unsafe fn read_description(topic: *const sys::rd_kafka_TopicDescription_t) -> (String, Allowed) {
    // SAFETY: the caller's description is live, and owns its name, its error and its list.
    unsafe {
        let (name, mut count) = (text(sys::rd_kafka_TopicDescription_name(topic)), 0);
        let error = sys::rd_kafka_error_code(sys::rd_kafka_TopicDescription_error(topic));
        let list = sys::rd_kafka_TopicDescription_authorized_operations(topic, &mut count);
        let operations = (0..count).filter_map(|at| match *list.add(at) {
            Acl::RD_KAFKA_ACL_OPERATION_READ => Some(Operation::Read),
            Acl::RD_KAFKA_ACL_OPERATION_WRITE => Some(Operation::Write),
            Acl::RD_KAFKA_ACL_OPERATION_DESCRIBE_CONFIGS => Some(Operation::DescribeConfigs),
            _ => None,
        });
        (
            name,
            if error == NO_ERROR {
                Ok((!list.is_null()).then(|| operations.collect()))
            } else {
                Err(error.into())
            },
        )
    }
}
