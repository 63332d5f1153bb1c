//! Describes the topics that a connector publishes as an AsyncAPI 3 document.
//!
//! An AsyncAPI document describes one application. The consumers are other applications, so they are listed in
//! the extension field `x-readers`.

use serde_json::{Map, Value, json};

use crate::contract::{Contract, Contracts};
use crate::schema::{Format, Schema};

/// The version of AsyncAPI's Kafka bindings.
const BINDING_VERSION: &str = "0.5.0";

/// What the document needs to know about a connector.
pub struct Application<'a> {
    pub name: &'a str,
    pub brokers: Vec<&'a str>,
    /// Whether the connections to the brokers use TLS.
    pub is_secure: bool,
    pub registry_url: Option<&'a str>,
    pub channels: Vec<Channel>,
    pub contracts: &'a Contracts,
}

/// A topic, or a template for the names of topics.
pub struct Channel {
    pub address: String,
    /// The names of the template's placeholders.
    pub parameters: Vec<String>,
    /// The outboxes that publish to this channel.
    pub outboxes: Vec<Outbox>,
    pub headers: Vec<Header>,
}

pub struct Outbox {
    pub table: String,
    /// `None` if the records have no key.
    pub key_column: Option<String>,
}

pub struct Header {
    pub name: String,
    pub description: String,
}

pub fn document(application: &Application<'_>) -> Value {
    let mut channels = Map::new();
    let mut operations = Map::new();
    for channel in &application.channels {
        let key = unique_key(&channel.address, &channels);
        let messages = messages(application, channel, &key);
        operations.insert(format!("publish.{key}"), send_operation(application, channel, &key, &messages));
        let mut entry = json!({ "address": channel.address, "messages": messages });
        for name in &channel.parameters {
            entry["parameters"][name] = json!({ "description": "The outbox's column of this name." });
        }
        channels.insert(key, entry);
    }
    json!({
        "asyncapi": "3.0.0",
        "info": {
            "title": application.name,
            "version": "1",
            "description": "The events that Outfall publishes from this database's outboxes.",
        },
        "servers": servers(application),
        "channels": channels,
        "operations": operations,
    })
}

fn servers(application: &Application<'_>) -> Map<String, Value> {
    let protocol = if application.is_secure { "kafka-secure" } else { "kafka" };
    let mut servers = Map::new();
    for host in &application.brokers {
        let mut server = json!({ "host": host, "protocol": protocol });
        if let Some(url) = application.registry_url {
            server["bindings"] =
                json!({ "kafka": { "schemaRegistryUrl": url, "bindingVersion": BINDING_VERSION } });
        }
        servers.insert(unique_key("broker", &servers), server);
    }
    servers
}

fn send_operation(
    application: &Application<'_>,
    channel: &Channel,
    channel_key: &str,
    messages: &Map<String, Value>,
) -> Value {
    let channel_ref = format!("#/channels/{channel_key}");
    let message_refs: Vec<_> =
        messages.keys().map(|key| json!({ "$ref": format!("{channel_ref}/messages/{key}") })).collect();
    let tables: Vec<_> = channel.outboxes.iter().map(|outbox| &outbox.table).collect();
    json!({
        "action": "send",
        "channel": { "$ref": channel_ref },
        "messages": message_refs,
        "x-producer": { "connector": application.name, "outboxes": tables },
    })
}

/// Describes one message for each of the channel's contracts, and one for any events that no contract covers.
fn messages(application: &Application<'_>, channel: &Channel, channel_key: &str) -> Map<String, Value> {
    let mut messages = Map::new();
    let mut covers_every_event = false;
    for contract in application.contracts.0.iter().filter(|contract| contract.topic == channel.address) {
        covers_every_event |= contract.event_type.is_none();
        let key = unique_key(contract.event_type.as_deref().unwrap_or("event"), &messages);
        let schema_location = format!("/channels/{channel_key}/messages/{key}/payload/schema");
        messages.insert(key, contract_message(application, channel, contract, &schema_location));
    }
    if !covers_every_event {
        let mut message = base_message(channel);
        message["summary"] =
            "An event that has no contract. Its payload is published as it is in the outbox.".into();
        messages.insert(unique_key("unchecked", &messages), message);
    }
    messages
}

/// Describes the headers and the key, which are the same for all of a channel's messages.
fn base_message(channel: &Channel) -> Value {
    let string = |description: &str| json!({ "type": "string", "description": description });
    let headers: Map<_, _> =
        channel.headers.iter().map(|header| (header.name.clone(), string(&header.description))).collect();
    let key_column = |outbox: &Outbox| Some(format!("{}.{}", outbox.table, outbox.key_column.as_ref()?));
    let key_columns: Vec<_> = channel.outboxes.iter().filter_map(key_column).collect();
    let key = if key_columns.is_empty() && !channel.outboxes.is_empty() {
        json!({ "type": "null", "description": "The events have no key, and no order." })
    } else {
        string(&format!("The entity, from {}. Events with one key are in order.", key_columns.join(" or ")))
    };
    json!({
        "headers": { "type": "object", "properties": headers, "required": ["position"] },
        "bindings": { "kafka": { "key": key, "bindingVersion": BINDING_VERSION } },
    })
}

/// `schema_location` is the JSON pointer at which the message's schema will be in the document.
fn contract_message(
    application: &Application<'_>,
    channel: &Channel,
    contract: &Contract,
    schema_location: &str,
) -> Value {
    let schema = &contract.schema;
    let (content_type, schema_format) = match schema.format() {
        Format::Avro => ("application/avro", "application/vnd.apache.avro;version=1.9.0"),
        Format::Json => ("application/json", "application/schema+json;version=draft-07"),
        Format::Protobuf => ("application/x-protobuf", "application/vnd.google.protobuf;version=3"),
    };
    let mut message = base_message(channel);
    message["contentType"] = content_type.into();
    message["payload"] =
        json!({ "schemaFormat": schema_format, "schema": schema.embedded_at(schema_location) });
    message["x-readers"] = contract
        .readers
        .iter()
        .map(|reader| json!({ "service": reader.service, "owner": reader.owner, "reads": reader.reads }))
        .collect();
    if let Some(event_type) = &contract.event_type {
        message["name"] = json!(event_type);
        message["headers"]["properties"]["type"]["const"] = json!(event_type);
    }
    if schema.format() == Format::Protobuf {
        message["x-protobuf"] =
            json!({ "message": schema.record_name(), "imports": protobuf_imports(schema) });
    }
    if let Some(subject) = &contract.subject {
        message["x-registry"] =
            json!({ "subject": subject, "compatibility": contract.level.map(|level| level.name()) });
        // The Kafka bindings allow these fields only if the document has a server that names its registry.
        if application.registry_url.is_some() && !application.brokers.is_empty() {
            message["bindings"]["kafka"]["schemaIdLocation"] = "payload".into();
            message["bindings"]["kafka"]["schemaIdPayloadEncoding"] = "confluent".into();
        }
    }
    message
}

/// The text of each file that a `.proto` file imports, by its name.
fn protobuf_imports(schema: &Schema) -> Map<String, Value> {
    let imports = &schema.documents[..schema.documents.len() - 1];
    imports.iter().map(|import| (import.name.clone(), json!(import.text))).collect()
}

/// Turns a name into a valid AsyncAPI key. If `existing` already has that key, it adds `_2`, `_3` and so on.
fn unique_key(name: &str, existing: &Map<String, Value>) -> String {
    let stem = name.replace(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c), "_");
    let mut key = stem.clone();
    let mut number = 1;
    while existing.contains_key(&key) {
        number += 1;
        key = format!("{stem}_{number}");
    }
    key
}
