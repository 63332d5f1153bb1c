//! `outfall policy`: the least rights that a connector file needs. It connects to nothing, since the
//! rights are wanted before any login exists.

mod acl;
pub mod command;
mod iam;
mod needs;
mod sql;

use iam::ClusterArn;
use outfall_core::capture::check_topic_name;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use crate::config::Connector;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Postgres,
    Acl,
    Iam,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    /// `run`, `check` and `status`.
    Connector,
    /// Every command.
    Operator,
    /// A reader of the topics. `repairs` adds what `outfall inbox` needs.
    Consumer { group: String, dead_letter_topic: Option<String>, repairs: bool },
}

#[derive(Clone, Debug)]
pub struct Request {
    pub format: Format,
    pub role: Role,
    /// Empty: every topic that the file's templates can make.
    pub topics: Vec<String>,
    pub principal: Option<String>,
    pub cluster: Option<ClusterArn>,
    pub db_resource_id: Option<String>,
}

#[derive(Debug, Default)]
pub struct Policy {
    pub text: String,
    /// What the reader must know before applying it.
    pub notes: Vec<String>,
}

pub fn policy(connector: &Connector, request: &Request) -> Result<Policy, Fault> {
    let refuse = |cause: String, fix: &str| Err(Fault::new(Code::File, cause, fix));
    let (group, dead_letters) = match &request.role {
        Role::Consumer { group, dead_letter_topic, .. } => (Some(group), dead_letter_topic.as_ref()),
        _ => (None, None),
    };
    for topic in request.topics.iter().chain(dead_letters) {
        if check_topic_name(topic.as_bytes()).is_err() {
            return refuse(
                format!("{} is not a topic's name", quoted(topic)),
                "Give one whole name at a time.",
            );
        }
    }
    // Both languages would read these as more than one name.
    for name in group.into_iter().chain(&request.principal).chain([&connector.kafka.transactional_id]) {
        if ["", "*"].contains(&name.rsplit(':').next().unwrap_or(name).trim())
            || name.contains(char::is_control)
        {
            return refuse(
                format!("{} does not name one group, id or principal", quoted(name)),
                "Give a plain name.",
            );
        }
    }
    let mut policy = match request.format {
        Format::Postgres => return Ok(sql::render(connector, request)),
        Format::Acl => acl::render(connector, request),
        Format::Iam => iam::render(connector, request),
    };
    for template in connector
        .kafka
        .event_topics
        .iter()
        .filter(|template| request.topics.is_empty() && template.constant().is_none())
    {
        let start = &*template.literals()[0];
        if start.is_empty() || connector.kafka.checkpoint_topic.starts_with(start) {
            policy.notes.push(format!(
                "the fixed start of {template} is so short that these rights may cover checkpoints or other people's topics. Name each topic with --topic instead."
            ));
        }
    }
    for topic in request
        .topics
        .iter()
        .filter(|topic| !connector.kafka.event_topics.iter().any(|template| template.matches(topic)))
    {
        policy.notes.push(format!("no outbox of this file publishes to {}.", quoted(topic)));
    }
    Ok(policy)
}

/// Completes "the rights of ...".
fn subject(connector: &Connector, role: &Role) -> String {
    let name = quoted(&connector.name);
    match role {
        Role::Connector => format!("the connector {name}"),
        Role::Operator => format!("the connector {name} and its repair commands"),
        Role::Consumer { group, .. } => {
            format!("the group {}, which reads the topics of the connector {name}", quoted(group))
        }
    }
}
