//! Validates a request, and renders the policy in the requested format.

use outfall_core::capture::check_topic_name;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::request::{Consumer, Format, Policy, Request, Role};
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
    if let Role::Consumer(Consumer { sandboxes_of: Some(_), .. }) = request.role {
        let note = "these permissions do not cover the baseline's group. For that, leave out --sandboxes.";
        policy.notes.push(note.into());
    }
    Ok(policy)
}

/// Rejects any name that an ACL or an IAM policy would read as a wildcard, or as several names.
fn validate_names(connector: &Connector, request: &Request) -> Result<(), Fault> {
    let mut topics: Vec<&String> = request.topics.iter().collect();
    let mut groups: Vec<&String> = Vec::new();
    match &request.role {
        Role::Consumer(consumer) => {
            topics.extend(&consumer.dead_letter_topic);
            groups.push(&consumer.group);
        }
        Role::RouteMap(route_map) => groups.extend(&route_map.other_baseline_groups),
        Role::Connector | Role::Operator => {}
    }
    for topic in topics {
        if check_topic_name(topic.as_bytes()).is_err() {
            let cause = format!("{} is not a valid topic name", quoted(topic));
            return Err(Fault::new(Code::File, cause, "Give one full topic name, without wildcards."));
        }
    }
    for name in groups.into_iter().chain(&request.principal).chain([&connector.kafka.transactional_id]) {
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
