//! `outfall policy` prints the minimum permissions that a connector, its consumers or their route map need: as SQL,
//! as Kafka ACLs or as an IAM policy. It works from the connector file alone, because permissions are granted before
//! any login exists.
//! The exception is the SQL for a file with table patterns, where `command` first looks up the matching tables.
//!
//! - `command`: the arguments and the output.
//! - `request`: what was asked for, and the `Policy` that answers it.
//! - `service`: the consumer groups of a service's sandboxes.
//! - `render`: validates a request, and passes it to one of the formats.
//! - `needs`: the Kafka permissions of each role. `acl` and `iam` print them.
//! - `cluster_arn`: the ARN of an MSK cluster.
//! - `sql`: the Postgres script.

mod acl;
mod cluster_arn;
pub mod command;
mod iam;
mod needs;
mod render;
mod request;
mod service;
mod sql;
