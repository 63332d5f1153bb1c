//! Reads a `[[messages]]` section, which is an outbox without a table.

use outfall_core::capture::side_topic::MessageForm;
use outfall_core::capture::{Expand, OutboxConfig, Pattern, SourceTarget, Trust};
use outfall_core::event::Identifier;

use super::outbox::read_record_keys;
use super::side_topics::{Surroundings, read_side_topic};
use crate::config::defaults::DEFAULT_MESSAGE_PREFIX;
use crate::config::section::{Field, Section};
use crate::pipeline::signal;
use crate::wal_messages::content;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Outbox,
    TypedOutbox,
    Bytes,
    Decoded,
}

/// The section's prefix must differ from those of the `earlier` sections.
pub fn read_messages(
    mut section: Section<'_>,
    surroundings: Surroundings<'_>,
    earlier: &[OutboxConfig],
) -> Option<OutboxConfig> {
    let prefix = match section.get("prefix") {
        Some(field) => read_message_prefix(&field, earlier),
        None if earlier.iter().any(|other| other.target.table.text == DEFAULT_MESSAGE_PREFIX) => {
            section.report("has the same prefix as an earlier section", "Give it a `prefix` of its own.");
            None
        }
        None => Some(DEFAULT_MESSAGE_PREFIX.into()),
    };
    let forms = [
        ("outbox", Form::Outbox),
        ("typed-outbox", Form::TypedOutbox),
        ("bytes", Form::Bytes),
        ("decoded", Form::Decoded),
    ];
    let form = section.choose("format", &forms);
    let is_decoded = matches!(form, Form::TypedOutbox | Form::Decoded);
    let keeps_nulls = is_decoded && section.choose("null_members", &[("drop", false), ("keep", true)]);
    let decoding = Expand { keeps_nulls, ..Expand::default() };
    let mut outbox = match form {
        Form::Outbox | Form::TypedOutbox => {
            read_record_keys(&mut section, String::new(), surroundings.routing, surroundings.types)
        }
        Form::Bytes => read_copy(&mut section, surroundings, MessageForm::Bytes),
        Form::Decoded => read_copy(&mut section, surroundings, MessageForm::Decoded(decoding)),
    };
    outbox.messages.typed_members = (form == Form::TypedOutbox).then_some(decoding);
    let mut read_patterns =
        |key| section.get(key).and_then(|field| field.patterns(Pattern::case_insensitive));
    outbox.messages.prefixes = read_patterns("prefixes").unwrap_or_default();
    if !outbox.messages.prefixes.is_empty() {
        outbox.messages.except_prefixes = read_patterns("except").unwrap_or_default();
    }
    let trust_choices = [("signed", Trust::Signed), ("every-role", Trust::EveryRole)];
    outbox.trust = section.get("trust").and_then(|field| field.choice(&trust_choices));
    section.finish();
    outbox.target = SourceTarget::named(Identifier::exact(content::SCHEMA), Identifier::exact(&prefix?));
    Some(outbox)
}

/// Reads the keys of a section that copies its messages to one topic.
fn read_copy(section: &mut Section<'_>, surroundings: Surroundings<'_>, form: MessageForm) -> OutboxConfig {
    let side_topic = read_side_topic(section, "source_name", surroundings, |name| format!("{name}.message"));
    let mut outbox = OutboxConfig::with_defaults(SourceTarget::default());
    outbox.topic = side_topic.final_topic().unwrap_or(outbox.topic);
    outbox.layout.key = side_topic.key_format;
    outbox.layout.payload = side_topic.value_format;
    outbox.messages.copy = Some(Box::new((side_topic, form)));
    outbox
}

fn read_message_prefix(field: &Field<'_>, earlier: &[OutboxConfig]) -> Option<String> {
    let prefix = field.text()?;
    if [signal::PREFIX, signal::CONTEXT_PREFIX].contains(&prefix.as_str()) {
        return field.refuse("is reserved for Outfall's own messages", "Choose another.");
    }
    if earlier.iter().any(|other| other.target.table.text == prefix) {
        return field.refuse("is already used by another section", "Remove one.");
    }
    Some(prefix)
}
