//! The names of subjects, and the contexts that they are in.
//!
//! Confluent's registry can be divided into contexts, each of which has its own subjects and counts its own ids.
//! The subject `:.staging:orders-value` is in the context `.staging`. A subject without such a prefix is in the
//! context that the registry's URL names, as `http://registry/contexts/.staging` does, or else in the default one.

use outfall_contract::Contracts;

use crate::support::urls::escape;

/// Splits a subject into its context's prefix, which may be empty, and the rest.
pub fn split_context(subject: &str) -> (&str, &str) {
    let name_length = subject.strip_prefix(":.").and_then(|rest| rest.find(':'));
    subject.split_at(name_length.map_or(0, |length| length + ":.:".len()))
}

/// Puts `subject` into the context of `parent`, unless it names a context itself.
pub fn in_context_of(parent: &str, subject: &str) -> String {
    match split_context(subject) {
        ("", _) => format!("{}{subject}", split_context(parent).0),
        _ => subject.to_owned(),
    }
}

/// Escapes a subject for a URL. A registry may look for the `:.` of a context before it decodes the URL, so those
/// two characters stay as they are.
pub fn escape_subject(subject: &str) -> String {
    match subject.strip_prefix(":.") {
        Some(rest) => format!(":.{}", escape(rest)),
        None => escape(subject).to_string(),
    }
}

/// The subject with which to fetch the schema of a record's value. An event that no contract covers may have had one
/// earlier, so another contract of its topic gives the context. With none, this is Confluent's default subject.
pub fn value_subject(contracts: &Contracts, topic: &[u8], event_type: Option<&[u8]>) -> String {
    let any_of_topic = || contracts.0.iter().find(|contract| contract.topic.as_bytes() == topic);
    let contract = contracts.find(topic, event_type).or_else(any_of_topic);
    match contract.and_then(|contract| contract.subject.clone()) {
        Some(subject) => subject,
        None => format!("{}-value", String::from_utf8_lossy(topic)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subject_takes_its_parents_context_unless_it_has_one() {
        for (parent, subject, expected) in [
            ("orders-value", "money.json", "money.json"),
            (":.prod:orders-value", "money.json", ":.prod:money.json"),
            (":.prod.eu:a:b", "money.json", ":.prod.eu:money.json"),
            (":.prod:orders-value", ":.shared:money.json", ":.shared:money.json"),
            (":.prod:orders-value", ":.:money.json", ":.:money.json"),
            (":.é", "money.json", "money.json"),
        ] {
            assert_eq!(in_context_of(parent, subject), expected);
        }
    }
}
