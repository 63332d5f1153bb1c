//! Gathers a connector's topics, headers and servers for `outfall contracts asyncapi`.

use std::collections::BTreeMap;

use outfall_contract::asyncapi::{self, Application, Channel, Header, Outbox};
use outfall_core::capture::{ColumnPath, Template, header};
use serde_json::Value;

use crate::config::{Connector, MISSING_SECRET};

/// The headers that Outfall writes, with their descriptions. The routing key's header is not among them,
/// because its name is a setting.
const STANDARD_HEADERS: [(&str, &str); 6] = [
    (header::ID, "The event's id. A duplicate of the event has the same id."),
    (header::TYPE, "The event's type."),
    (header::SEQUENCE, "The event's number within its entity, if the outbox provides one."),
    (
        header::POSITION,
        "The event's position in the database's history. Compared as bytes, positions increase within a partition.",
    ),
    (header::BAGGAGE, "W3C baggage, with the routing key first."),
    (header::REPLAY_ID, "Present only on an event that was deliberately replayed."),
];

/// Builds the AsyncAPI document. It leaves out any broker or registry whose address needs an unset variable.
pub fn document(connector: &Connector) -> Value {
    let kafka = &connector.kafka;
    let protocol = kafka.properties.get("security.protocol");
    let protocol_uses_tls =
        protocol.is_some_and(|protocol| protocol.initial().to_ascii_lowercase().contains("ssl"));
    let mut registry_urls = connector.registry.iter().flat_map(|registry| &registry.urls);
    asyncapi::document(&Application {
        name: &connector.name,
        brokers: kafka.brokers.split(',').filter(|broker| !broker.contains(MISSING_SECRET)).collect(),
        is_secure: kafka.signer().is_some() || protocol_uses_tls,
        registry_url: registry_urls.find(|url| !url.contains(MISSING_SECRET)).map(String::as_str),
        channels: channels(connector),
        contracts: &connector.contracts,
    })
}

/// Lists a channel for each contract's topic and for each outbox's topic template, in order of address.
fn channels(connector: &Connector) -> Vec<Channel> {
    let mut parameters_by_address = BTreeMap::new();
    for contract in connector.contracts.0.iter() {
        parameters_by_address.insert(contract.topic.clone(), Vec::new());
    }
    for outbox in connector.outbox_sections() {
        let template = outbox.topic_template();
        parameters_by_address
            .insert(address_of(template), template.paths().iter().map(parameter_name).collect());
    }
    parameters_by_address
        .into_iter()
        .map(|(address, parameters)| channel(connector, address, parameters))
        .collect()
}

fn address_of(template: &Template) -> String {
    let rename = |address: String, path: &ColumnPath| {
        address.replace(&format!("{{{path}}}"), &format!("{{{}}}", parameter_name(path)))
    };
    template.paths().iter().fold(template.to_string(), rename)
}

/// A parameter's name cannot have the operators of a path, so its parts are joined with underscores.
fn parameter_name(path: &ColumnPath) -> String {
    path.members.iter().fold(path.column.to_string(), |name, member| format!("{name}_{member}"))
}

fn channel(connector: &Connector, address: String, parameters: Vec<String>) -> Channel {
    let routing_header =
        (connector.routing.header.as_str(), "The routing key of the request that caused the event.");
    let mut headers: Vec<_> = STANDARD_HEADERS
        .into_iter()
        .chain([routing_header])
        .map(|(name, description)| Header { name: name.into(), description: description.into() })
        .collect();
    let mut outboxes = Vec::new();
    for outbox in connector.outbox_sections() {
        let template = outbox.topic_template();
        let publishes_here =
            address_of(template) == address || (parameters.is_empty() && template.matches(&address));
        if !publishes_here {
            continue;
        }
        outboxes.push(Outbox {
            table: outbox.target.to_string(),
            key_column: outbox.key.as_ref().map(ToString::to_string),
        });
        for (name, column) in &outbox.headers {
            headers.push(Header { name: name.clone(), description: format!("The column {}.", column.name) });
        }
    }
    Channel { address, parameters, outboxes, headers }
}
