//! Validates a request, and renders the policy in the requested format.

use outfall_core::capture::check_topic_name;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::request::{Format, Policy, Request, Role};
use super::{acl, iam, sql};
use crate::config::Connector;

pub fn render(connector: &Connector, request: &Request) -> Result<Policy, Fault> {
    validate_names(connector, request)?;
    let mut policy = match request.format {
        Format::Postgres => return Ok(sql::render(connector, request)),
        Format::Acl => acl::render(connector, request),
        Format::Iam => iam::render(connector, request),
    };
    policy.notes.extend(topic_notes(connector, request));
    Ok(policy)
}

/// Rejects any name that an ACL or an IAM policy would read as a wildcard, or as several names.
fn validate_names(connector: &Connector, request: &Request) -> Result<(), Fault> {
    let (group, dead_letter_topic) = match &request.role {
        Role::Consumer { group, dead_letter_topic, .. } => (Some(group), dead_letter_topic.as_ref()),
        _ => (None, None),
    };
    for topic in request.topics.iter().chain(dead_letter_topic) {
        if check_topic_name(topic.as_bytes()).is_err() {
            let cause = format!("{} is not a valid topic name", quoted(topic));
            return Err(Fault::new(Code::File, cause, "Give one full topic name, without wildcards."));
        }
    }
    for name in group.into_iter().chain(&request.principal).chain([&connector.kafka.transactional_id]) {
        // A principal starts with its type, as in `User:*`.
        let bare_name = name.rsplit(':').next().unwrap_or(name).trim();
        if bare_name.is_empty() || bare_name == "*" || name.contains(char::is_control) {
            let cause = format!("{} does not name one group, id or principal", quoted(name));
            return Err(Fault::new(Code::File, cause, "Give one full name, without wildcards."));
        }
    }
    Ok(())
}

/// Warns if the policy covers too many topics, or a topic that the connector does not publish to.
fn topic_notes(connector: &Connector, request: &Request) -> Vec<String> {
    let templates = &connector.kafka.event_topics;
    let mut notes = Vec::new();
    if request.topics.is_empty() {
        for template in templates.iter().filter(|template| template.constant().is_none()) {
            let prefix = &*template.literals()[0];
            if prefix.is_empty() || connector.kafka.checkpoint_topic.starts_with(prefix) {
                notes.push(format!(
                    "the fixed prefix of {template} is so short that these permissions may cover checkpoints \
                     or other people's topics. Name each topic with --topic instead."
                ));
            }
        }
    }
    for topic in &request.topics {
        if !templates.iter().any(|template| template.matches(topic)) {
            notes.push(format!("no outbox of this file publishes to {}.", quoted(topic)));
        }
    }
    notes
}
