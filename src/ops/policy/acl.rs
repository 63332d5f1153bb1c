//! A policy as `kafka-acls.sh` commands.

use outfall_core::text::shell_word;

use super::needs::{self, Weight};
use super::{Policy, Request, Role, subject};
use crate::config::Connector;
use crate::kafka::Delivery;

pub fn render(connector: &Connector, request: &Request) -> Policy {
    let (settings, mut notes) = (&connector.kafka, Vec::new());
    let principal = match (&request.principal, &request.role, settings.properties.get("sasl.username")) {
        (Some(typed), ..) if typed.starts_with("User:") || typed.starts_with("Group:") => typed.clone(),
        (Some(typed), ..) => format!("User:{}", typed.trim()),
        (None, Role::Connector | Role::Operator, Some(name)) => format!("User:{}", name.first()),
        (None, role, _) => {
            notes.push("the principal is a guess. Give the real one with --principal. For a certificate, it is User: and the subject.".into());
            format!("User:{}", if let Role::Consumer { group, .. } = role { group } else { "outfall" })
        }
    };
    let command = format!(
        "kafka-acls.sh --bootstrap-server {} --add --allow-principal {}",
        shell_word(&settings.brokers),
        shell_word(&principal)
    );
    let mut text = format!(
        "# The Kafka ACLs of {}.\n# Apply them with: sh -e FILE --command-config admin.properties\n",
        subject(connector, &request.role)
    );
    for need in needs::of(connector, request).iter().filter(|need| need.in_acl != Weight::Unneeded) {
        text += &format!(
            "\n# {}{}\n",
            if need.in_acl == Weight::Precaution { "Precaution: " } else { "" },
            need.purpose
        );
        text.extend(need.rights.iter().map(|right| format!("{command} {} \"$@\"\n", right.acl())));
    }
    if settings.delivery == Delivery::AtLeastOnce && !matches!(request.role, Role::Consumer { .. }) {
        text += "\n# Brokers older than Kafka 2.8 also need: --operation IdempotentWrite --cluster\n";
    }
    Policy { text, notes }
}
