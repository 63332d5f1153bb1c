//! Works out what the transforms before the Outbox Event Router do to an outbox.
//!
//! The router builds a new topic, key and value from the envelope's `after`. So an earlier transform matters only if it
//! drops the record, changes its headers, or takes the envelope apart.

use outfall_core::capture::derived::Part;
use outfall_core::capture::transform::{Condition, Predicate};

use super::common_keys::FixedHeaders;
use super::option_reader::OptionReader;
use super::transforms::{Transform, all_but};

/// The transforms that leave the envelope's `after` and the headers as they are.
const HARMLESS: [&str; 5] =
    ["RegexRouter", "ByLogicalTableRouter", "ToLogicalTopicRouter", "ValueToKey", "InsertField"];

/// Returns a pattern for the topics that reach the router and that it applies to, or `None` if those are all topics.
pub fn routed_topics(before: &[Transform], router: &Transform) -> Option<String> {
    let filters = before
        .iter()
        .take_while(|transform| !transform.renames_topics())
        .filter(|transform| is_filter(transform));
    let passing = filters.filter_map(|filter| Some(all_but(&filter.topic_pattern()?)));
    passing.chain(router.topic_pattern()).reduce(|first, second| format!("(?=(?:{first})$)(?:{second})"))
}

fn is_filter(transform: &Transform) -> bool {
    transform.stock.as_ref().is_some_and(|stock| stock.kind.name == "Filter")
}

/// Applies `before` to the headers of an outbox, and refuses the transforms that would do more to it. `topic` is Debezium's
/// topic for the outbox, if it is known.
pub fn apply(
    reader: &mut OptionReader<'_>,
    (before, router): (&[Transform], &Transform),
    topic: Option<&str>,
    headers: &mut FixedHeaders,
) {
    let mut is_renamed = false;
    for transform in before {
        let Some(stock) = &transform.stock else { continue };
        let follows_rename = is_renamed;
        is_renamed |= transform.renames_topics();
        let is_certain = match &transform.condition {
            None => true,
            // The router drops tombstones.
            Some(_) if transform.is_only_for_tombstones() => continue,
            Some(Condition { predicate: Predicate::IsTombstone, .. }) => true,
            Some(Condition { predicate: Predicate::HasHeader(_), .. }) => false,
            Some(_) if follows_rename => false,
            Some(_) if is_filter(transform) || is_opposite(transform, router) => continue,
            Some(_) if topic.is_some_and(|topic| transform.skips_topic(topic)) => continue,
            Some(_) => topic.is_some() || transform.topic_pattern() == router.topic_pattern(),
        };
        // Kafka Connect would print a number afresh.
        let is_plain = |text: &&String| {
            text.parse::<f64>().is_err() || text.parse::<i64>().is_ok_and(|it| it.to_string() == **text)
        };
        let names = stock.step.header_names();
        match (stock.kind.name, stock.options.get("value.literal").filter(is_plain)) {
            (name, _) if names.is_empty() && (stock.part == Part::Key || HARMLESS.contains(&name)) => {}
            ("InsertHeader", Some(text)) if is_certain => headers.extend(names.iter().map(|name| (name.clone(), text.clone()))),
            ("DropHeaders", _) if is_certain => headers.retain(|(name, _)| !names.contains(name)),
            _ => reader.refuse(
                &transform.type_key(),
                "names a transform that Outfall cannot apply to an outbox before the router",
                "Put it after the router in \"transforms\", or give it a predicate that leaves the outbox out.",
            ),
        }
    }
}

/// Whether one of the two applies to exactly those topics that the other does not.
fn is_opposite(first: &Transform, second: &Transform) -> bool {
    let (Some(first), Some(second)) = (first.topic_pattern(), second.topic_pattern()) else { return false };
    first == all_but(&second) || second == all_but(&first)
}
