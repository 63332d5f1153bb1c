//! `transforms` and their predicates.

use super::keys::Keys;

const ROUTER: &str = "io.debezium.transforms.outbox.EventRouter";
const UNWRAP: &str = "io.debezium.transforms.ExtractNewRecordState";
const RENAME: &str = "org.apache.kafka.connect.transforms.RegexRouter";
const TOPIC_MATCHES: &str = "org.apache.kafka.connect.transforms.predicates.TopicNameMatches";

pub struct Step {
    /// What its options start with.
    pub prefix: String,
    /// It applies only where the topic matches this.
    pub topics: Option<String>,
}

#[derive(Default)]
pub struct Chain {
    pub router: Option<Step>,
    pub unwrap: Option<Step>,
    pub rename: Option<Step>,
}

pub fn read(keys: &mut Keys<'_>) -> Chain {
    let mut chain = Chain::default();
    keys.get("predicates");
    for alias in keys.list("transforms") {
        let prefix = format!("transforms.{alias}.");
        let (key, topics) = (format!("{prefix}type"), predicate(keys, &prefix));
        let place = match keys.require(&key).as_deref() {
            Some(ROUTER | "EventRouter")
                if chain.unwrap.as_ref().is_none_or(|step| step.topics.is_some())
                    && chain.rename.is_none() =>
            {
                &mut chain.router
            }
            Some(UNWRAP | "ExtractNewRecordState") if topics.is_none() || chain.rename.is_none() => {
                &mut chain.unwrap
            }
            Some(RENAME | "RegexRouter") if topics.is_none() && chain.router.is_none() => &mut chain.rename,
            Some(_) => {
                keys.below(&prefix).iter().for_each(|name| drop(keys.spelling(&[format!("{prefix}{name}")])));
                keys.refuse(
                    &key,
                    "names a transform that Outfall does not have, or not at this place in the chain",
                    "Remove it from \"transforms\".",
                );
                continue;
            }
            None => continue,
        };
        if place.replace(Step { prefix, topics }).is_some() {
            keys.refuse(
                &key,
                "names a transform that comes twice",
                "Give each a section in a file of Outfall's own.",
            );
        }
    }
    chain
}

fn predicate(keys: &mut Keys<'_>, prefix: &str) -> Option<String> {
    let is_negated = keys.flag(&format!("{prefix}negate"), false);
    let name = keys.get(&format!("{prefix}predicate"))?;
    keys.require(&format!("predicates.{name}.type"));
    keys.choice(&format!("predicates.{name}.type"), &[TOPIC_MATCHES, "TopicNameMatches"]);
    let pattern = keys.require(&format!("predicates.{name}.pattern"))?;
    Some(if is_negated { negated(&pattern) } else { pattern })
}

pub fn negated(pattern: &str) -> String {
    format!("(?!(?:{pattern})$).*")
}
