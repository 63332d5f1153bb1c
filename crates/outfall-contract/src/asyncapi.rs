//! An AsyncAPI 3 document of what a connector publishes.
//!
//! Such a document describes one application, so the readers, which are others, stand in `x-readers`.

use serde_json::{Map, Value, json};

use crate::contract::{Contract, Contracts};
use crate::schema::Format;

const BINDING_VERSION: &str = "0.5.0";

pub struct Application<'a> {
    pub name: &'a str,
    pub brokers: Vec<&'a str>,
    pub is_secure: bool,
    pub registry_url: Option<&'a str>,
    pub channels: Vec<Channel>,
    pub contracts: &'a Contracts,
}

/// A topic, or a template of topics with its parameters.
pub struct Channel {
    pub address: String,
    pub parameters: Vec<String>,
    /// The outboxes that publish to it, each with its key's column.
    pub tables: Vec<(String, String)>,
    /// Each with what it holds.
    pub headers: Vec<(String, String)>,
}

/// A legal key that `taken` does not have yet.
fn new_key(name: &str, taken: &Map<String, Value>) -> String {
    let stem: String =
        name.chars().map(|c| if c.is_ascii_alphanumeric() || "._-".contains(c) { c } else { '_' }).collect();
    let mut keys = (1..).map(|number| if number == 1 { stem.clone() } else { format!("{stem}_{number}") });
    keys.find(|key| !taken.contains_key(key)).unwrap_or_default()
}

pub fn document(application: &Application<'_>) -> Value {
    let (mut channels, mut operations, mut servers) = (Map::new(), Map::new(), Map::new());
    for host in &application.brokers {
        let mut server =
            json!({ "host": host, "protocol": if application.is_secure { "kafka-secure" } else { "kafka" } });
        if let Some(url) = application.registry_url {
            server["bindings"] =
                json!({ "kafka": { "schemaRegistryUrl": url, "bindingVersion": BINDING_VERSION } });
        }
        servers.insert(new_key("broker", &servers), server);
    }
    for channel in &application.channels {
        let (key, mut messages) = (new_key(&channel.address, &channels), Map::new());
        let contracts =
            || application.contracts.0.iter().filter(|contract| contract.topic == channel.address);
        let has_others = contracts().all(|contract| contract.event_type.is_some());
        for contract in contracts().map(Some).chain(has_others.then_some(None)) {
            let name = contract
                .map_or(Some("unchecked"), |contract| contract.event_type.as_deref())
                .unwrap_or("event");
            let name = new_key(name, &messages);
            let message = message(
                application,
                channel,
                contract,
                &format!("/channels/{key}/messages/{name}/payload/schema"),
            );
            messages.insert(name, message);
        }
        let place = format!("#/channels/{key}");
        let sent =
            Vec::from_iter(messages.keys().map(|name| json!({ "$ref": format!("{place}/messages/{name}") })));
        let tables = Vec::from_iter(channel.tables.iter().map(|(table, _)| table));
        let producer = json!({ "connector": application.name, "outboxes": tables });
        operations.insert(format!("publish.{key}"), json!({ "action": "send", "channel": { "$ref": place }, "messages": sent, "x-producer": producer }));
        let mut entry = json!({ "address": channel.address, "messages": messages });
        for name in &channel.parameters {
            entry["parameters"][name] = json!({ "description": "The outbox's column of this name." });
        }
        channels.insert(key, entry);
    }
    let info = json!({ "title": application.name, "version": "1", "description": "The events that Outfall publishes from this database's outboxes." });
    json!({ "asyncapi": "3.0.0", "info": info, "servers": servers, "channels": channels, "operations": operations })
}

fn message(
    application: &Application<'_>,
    channel: &Channel,
    contract: Option<&Contract>,
    place: &str,
) -> Value {
    let text = |description: &str| json!({ "type": "string", "description": description });
    let headers = Map::from_iter(channel.headers.iter().map(|(name, about)| (name.clone(), text(about))));
    let columns =
        Vec::from_iter(channel.tables.iter().map(|(table, key)| format!("{table}.{key}"))).join(" or ");
    let key = text(&format!("The entity, from {columns}. Events with one key are in order."));
    let mut message = json!({
        "headers": { "type": "object", "properties": headers, "required": ["position"] },
        "bindings": { "kafka": { "key": key, "bindingVersion": BINDING_VERSION } },
    });
    let Some(contract) = contract else {
        message["summary"] = "An event under no contract, with its payload as the outbox has it.".into();
        return message;
    };
    let (content_type, schema_format) = match contract.schema.format() {
        Format::Avro => ("application/avro", "application/vnd.apache.avro;version=1.9.0"),
        Format::Json => ("application/json", "application/schema+json;version=draft-07"),
        Format::Protobuf => ("application/x-protobuf", "application/vnd.google.protobuf;version=3"),
    };
    message["contentType"] = content_type.into();
    message["payload"] = json!({ "schemaFormat": schema_format, "schema": contract.schema.whole(place) });
    message["x-readers"] = contract
        .readers
        .iter()
        .map(|it| json!({ "service": it.service, "owner": it.owner, "reads": it.reads }))
        .collect();
    if let Some(name) = &contract.event_type {
        (message["name"], message["headers"]["properties"]["type"]["const"]) = (json!(name), json!(name));
    }
    if let [imports @ .., _] = &contract.schema.documents[..]
        && contract.schema.format() == Format::Protobuf
    {
        let imports = Map::from_iter(imports.iter().map(|import| (import.name.clone(), json!(import.text))));
        message["x-protobuf"] = json!({ "message": contract.schema.record_name(), "imports": imports });
    }
    if let Some(subject) = &contract.subject {
        message["x-registry"] =
            json!({ "subject": subject, "compatibility": contract.level.map(|level| level.name()) });
        // The binding allows these only beside a server that names its registry.
        if application.registry_url.is_some() && !application.brokers.is_empty() {
            message["bindings"]["kafka"]["schemaIdLocation"] = "payload".into();
            message["bindings"]["kafka"]["schemaIdPayloadEncoding"] = "confluent".into();
        }
    }
    message
}
