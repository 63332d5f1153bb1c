//! What `outfall policy` is asked for, and what it returns.

use outfall_core::text::quoted;

use super::cluster_arn::ClusterArn;
use super::service::Service;
use crate::config::Connector;

const ROUTE_MAP_USER: &str = "routes";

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
    /// Reads the event topics.
    Consumer(Consumer),
    /// Runs `routes serve` for the consumers of the event topics.
    RouteMap(RouteMap),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Consumer {
    /// The baseline's consumer group.
    pub group: String,
    /// If this is set, the consumer runs in this service's sandboxes, and does not join `group`.
    pub sandboxes_of: Option<Service>,
    pub dead_letter_topic: Option<String>,
    /// Whether the consumer writes events to an outbox in its own database.
    pub emits: bool,
    /// Whether to add the permissions that `outfall inbox` needs.
    pub repairs: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RouteMap {
    pub services: Vec<Service>,
    /// The groups of those baselines whose group is not named after their service.
    pub other_baseline_groups: Vec<String>,
}

impl Role {
    /// The user name that a role has by default if it does not use the logins of the connector file.
    pub fn own_user(&self) -> Option<&str> {
        match self {
            Role::Connector | Role::Operator => None,
            Role::Consumer(consumer) => Some(&consumer.group),
            Role::RouteMap(_) => Some(ROUTE_MAP_USER),
        }
    }

    pub fn uses_connector_logins(&self) -> bool {
        self.own_user().is_none()
    }

    /// Completes a heading such as "The Kafka ACLs of ...".
    pub fn describe(&self, connector: &Connector) -> String {
        let name = quoted(&connector.name);
        match self {
            Role::Connector => format!("the connector {name}"),
            Role::Operator => format!("the connector {name} and its repair commands"),
            Role::Consumer(Consumer { sandboxes_of: Some(service), .. }) => {
                format!(
                    "the sandboxes of {}, which read the topics of the connector {name}",
                    quoted(&service.name)
                )
            }
            Role::Consumer(Consumer { group, .. }) => {
                format!("the group {}, which reads the topics of the connector {name}", quoted(group))
            }
            Role::RouteMap(_) => format!("the route map, for the topics of the connector {name}"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub format: Format,
    pub role: Role,
    /// The config topic, if the workers have brokers of their own. Their group has the same name.
    pub fleet: Option<String>,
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
