//! What `outfall policy` is asked for, and what it returns.

use outfall_core::text::quoted;

use super::cluster_arn::ClusterArn;
use crate::config::Connector;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Postgres,
    Acl,
    Iam,
}

/// Who the permissions are for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    /// Can use `run`, `check` and `status`.
    Connector,
    /// Can use every command.
    Operator,
    /// Reads the event topics. `repairs` adds the permissions that `outfall inbox` needs.
    Consumer { group: String, dead_letter_topic: Option<String>, repairs: bool },
}

impl Role {
    pub fn is_consumer(&self) -> bool {
        matches!(self, Role::Consumer { .. })
    }

    /// Completes a heading such as "The Kafka ACLs of ...".
    pub fn describe(&self, connector: &Connector) -> String {
        let name = quoted(&connector.name);
        match self {
            Role::Connector => format!("the connector {name}"),
            Role::Operator => format!("the connector {name} and its repair commands"),
            Role::Consumer { group, .. } => {
                format!("the group {}, which reads the topics of the connector {name}", quoted(group))
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub format: Format,
    pub role: Role,
    /// The event topics to cover. If this is empty, the policy covers every topic that the file's templates
    /// can produce.
    pub topics: Vec<String>,
    pub principal: Option<String>,
    pub cluster: Option<ClusterArn>,
    pub db_resource_id: Option<String>,
}

#[derive(Debug)]
pub struct Policy {
    pub text: String,
    /// What the user must know before applying the policy.
    pub notes: Vec<String>,
}
