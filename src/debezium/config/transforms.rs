//! Reads the chain of `transforms`, and their predicates.
//!
//! Outfall has no general chain. It supports three transforms, each at most once, and only in the orders whose
//! effect it can reproduce.

use super::option_reader::OptionReader;

const OUTBOX_ROUTER: &str = "io.debezium.transforms.outbox.EventRouter";
const UNWRAP: &str = "io.debezium.transforms.ExtractNewRecordState";
const REGEX_ROUTER: &str = "org.apache.kafka.connect.transforms.RegexRouter";
const TOPIC_NAME_MATCHES: &str = "org.apache.kafka.connect.transforms.predicates.TopicNameMatches";

pub struct Transform {
    /// What the transform's options start with, such as `transforms.outbox.`.
    pub prefix: String,
    /// The transform applies only to the topics that match this pattern. `None` if it has no predicate.
    pub topic_pattern: Option<String>,
}

#[derive(Default)]
pub struct Transforms {
    /// Debezium's Outbox Event Router.
    pub outbox_router: Option<Transform>,
    /// Debezium's `ExtractNewRecordState`, which replaces the envelope with the row.
    pub unwrap: Option<Transform>,
    /// Kafka's `RegexRouter`, which renames topics.
    pub regex_router: Option<Transform>,
}

pub fn read(reader: &mut OptionReader<'_>) -> Transforms {
    let mut chain = Transforms::default();
    // The list of predicates is not needed, because each is looked up through the transform that uses it.
    reader.get("predicates");
    for alias in reader.list("transforms") {
        let prefix = format!("transforms.{alias}.");
        let type_key = format!("{prefix}type");
        let topic_pattern = read_predicate(reader, &prefix);
        let Some(class) = reader.require(&type_key) else { continue };

        let has_predicate = topic_pattern.is_some();
        let all_are_unwrapped = chain.unwrap.as_ref().is_some_and(|unwrap| unwrap.topic_pattern.is_none());
        let topics_are_renamed = chain.regex_router.is_some();
        let entry = match class.as_str() {
            // The outbox router needs Debezium's envelope and the original topic.
            OUTBOX_ROUTER | "EventRouter" if !all_are_unwrapped && !topics_are_renamed => {
                &mut chain.outbox_router
            }
            // Outfall matches a predicate against the original topic.
            UNWRAP | "ExtractNewRecordState" if !(has_predicate && topics_are_renamed) => &mut chain.unwrap,
            // Outfall renames the topics of all ordinary tables, and of no outbox.
            REGEX_ROUTER | "RegexRouter" if !has_predicate && chain.outbox_router.is_none() => {
                &mut chain.regex_router
            }
            _ => {
                for name in reader.names_under(&prefix) {
                    reader.ignore(&format!("{prefix}{name}"));
                }
                reader.refuse(
                    &type_key,
                    "names a transform that Outfall does not have, or not at this place in the chain",
                    "Remove it from \"transforms\".",
                );
                continue;
            }
        };
        if entry.replace(Transform { prefix, topic_pattern }).is_some() {
            reader.refuse(
                &type_key,
                "names a transform that is already in the chain",
                "Use a connector file, with one section for each use of the transform.",
            );
        }
    }
    chain
}

/// Returns the pattern for the topics that a transform applies to, or `None` if it has no predicate.
fn read_predicate(reader: &mut OptionReader<'_>, prefix: &str) -> Option<String> {
    let is_negated = reader.flag(&format!("{prefix}negate")).unwrap_or(false);
    let name = reader.get(&format!("{prefix}predicate"))?;
    let type_key = format!("predicates.{name}.type");
    reader.require(&type_key);
    reader.allow_only(&type_key, &[TOPIC_NAME_MATCHES, "TopicNameMatches"]);
    let pattern = reader.require(&format!("predicates.{name}.pattern"))?;
    Some(if is_negated { format!("(?!(?:{pattern})$).*") } else { pattern })
}
