//! Renders a policy as `kafka-acls.sh` commands.

use outfall_core::text::shell_word;

use super::needs::{Necessity, Need, kafka_needs};
use super::request::{Policy, Request};
use crate::config::Connector;
use crate::kafka::Delivery;

pub fn render(connector: &Connector, request: &Request) -> Policy {
    let mut notes = Vec::new();
    let principal = known_principal(connector, request).unwrap_or_else(|| {
        notes.push(
            "the principal is a guess. Give the real one with --principal. \
             For a client certificate, the principal is User: followed by the certificate's subject. \
             For OAuth, it is usually User: followed by the token's subject."
                .into(),
        );
        format!("User:{}", request.role.own_user().unwrap_or("outfall"))
    });
    let command = format!(
        "kafka-acls.sh --bootstrap-server {} --add --allow-principal {}",
        shell_word(&connector.kafka.brokers),
        shell_word(&principal)
    );

    let mut text = format!(
        "# The Kafka ACLs of {}.\n# Apply them with: sh -e FILE --command-config admin.properties\n",
        request.role.describe(connector)
    );
    for need in kafka_needs(connector, request) {
        let label = match need.in_acl {
            Necessity::Required => "",
            Necessity::Precaution => "Precaution: ",
            Necessity::Unneeded => continue,
        };
        text += &format!("\n# {label}{}\n", need.purpose);
        for acl in distinct_acls(&need) {
            text += &format!("{command} {acl} \"$@\"\n");
        }
    }
    if connector.kafka.delivery == Delivery::AtLeastOnce && request.role.uses_connector_logins() {
        text += "\n# Brokers older than Kafka 2.8 also need: --operation IdempotentWrite --cluster\n";
    }
    Policy { text, notes }
}

/// The principal from `--principal`, or else from the connector's SASL user name.
fn known_principal(connector: &Connector, request: &Request) -> Option<String> {
    match &request.principal {
        Some(given) if given.starts_with("User:") || given.starts_with("Group:") => Some(given.clone()),
        Some(given) => Some(format!("User:{}", given.trim())),
        None if !request.role.uses_connector_logins() => None,
        None => {
            connector.kafka.properties.get("sasl.username").map(|name| format!("User:{}", name.initial()))
        }
    }
}

/// An ACL matches only a prefix, so the topics `shop.{kind}` and `shop.{kind}.v2` need the same one.
fn distinct_acls(need: &Need) -> Vec<String> {
    let mut acls = Vec::new();
    for permission in &need.permissions {
        let acl = permission.acl();
        if !acls.contains(&acl) {
            acls.push(acl);
        }
    }
    acls
}
