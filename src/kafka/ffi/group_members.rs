//! Asks the brokers for the members of a consumer group. rdkafka's own call does not understand groups that use
//! Kafka 4's consumer protocol.

use std::ffi::CString;
use std::time::Duration;

use rdkafka::bindings as sys;
use rdkafka::error::RDKafkaErrorCode as Kafka;
use rdkafka::types::RDKafkaAdminOp;

use super::client::ClientRef;
use super::convert::{NO_ERROR, copy_string};

pub struct GroupMember {
    pub client_id: String,
    /// The member's address, as the broker sees it.
    pub host: String,
    /// The topic and the number of each partition that is assigned to the member.
    pub partitions: Vec<(String, i32)>,
}

impl ClientRef<'_> {
    /// Needs the Describe permission on the group. A group that does not exist has no members.
    pub fn group_members(self, group: &str, timeout: Duration) -> Result<Vec<GroupMember>, Kafka> {
        let name = CString::new(group).map_err(|_| Kafka::InvalidGroupId)?;
        let mut names = [name.as_ptr()];
        // SAFETY: the client, the name, the options and the queue are live. The request copies its arguments.
        let send = |options: *mut sys::rd_kafka_AdminOptions_t, queue| unsafe {
            sys::rd_kafka_DescribeConsumerGroups(self.0.native_ptr(), names.as_mut_ptr(), 1, options, queue);
        };
        // SAFETY: the event is the live result of the request above, and each list comes with its length.
        let read = |event: *mut sys::rd_kafka_event_t| unsafe {
            let mut count = 0;
            let result = sys::rd_kafka_event_DescribeConsumerGroups_result(event);
            let groups = sys::rd_kafka_DescribeConsumerGroups_result_groups(result, &mut count);
            if count == 0 {
                return Err(Kafka::BadMessage);
            }
            let description = *groups;
            let error = sys::rd_kafka_error_code(sys::rd_kafka_ConsumerGroupDescription_error(description));
            if error != NO_ERROR {
                return Err(error.into());
            }
            let member_count = sys::rd_kafka_ConsumerGroupDescription_member_count(description);
            let member =
                |index| copy_member(sys::rd_kafka_ConsumerGroupDescription_member(description, index));
            Ok((0..member_count).map(member).collect())
        };
        match self.admin_request(
            RDKafkaAdminOp::RD_KAFKA_ADMIN_OP_DESCRIBECONSUMERGROUPS,
            timeout,
            send,
            read,
        ) {
            Err(Kafka::GroupIdNotFound) => Ok(Vec::new()),
            outcome => outcome,
        }
    }
}

/// # Safety
///
/// `member` must belong to a live result of `DescribeConsumerGroups`.
unsafe fn copy_member(member: *const sys::rd_kafka_MemberDescription_t) -> GroupMember {
    // SAFETY: the description owns its strings and its list of partitions, which has `cnt` elements.
    unsafe {
        let assignment = sys::rd_kafka_MemberDescription_assignment(member);
        let mut partitions = Vec::new();
        if let Some(list) = sys::rd_kafka_MemberAssignment_partitions(assignment).as_ref() {
            for index in 0..list.cnt as usize {
                let element = &*list.elems.add(index);
                partitions.push((copy_string(element.topic), element.partition));
            }
        }
        GroupMember {
            client_id: copy_string(sys::rd_kafka_MemberDescription_client_id(member)),
            host: copy_string(sys::rd_kafka_MemberDescription_host(member)),
            partitions,
        }
    }
}
