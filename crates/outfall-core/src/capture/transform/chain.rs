//! The steps of a source's `transforms`, and the conditions under which they apply.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::kind::{Kind, Transform};
use super::options::{BadOption, Options};
use super::steps::{regex_router, unwrap};
use crate::capture::derived::Part;
use crate::capture::pattern::{Pattern, Rewrite};
use crate::capture::template::Template;

#[derive(Clone, Debug, Default)]
pub struct Chain {
    pub(super) steps: Vec<Step>,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub kind: &'static Kind,
    pub condition: Option<Condition>,
    pub(super) transform: Arc<dyn Transform>,
    /// A text that changes whenever the step's settings do.
    fingerprint: String,
}

#[derive(Clone, Debug)]
pub struct Condition {
    pub predicate: Predicate,
    pub is_negated: bool,
}

/// Kafka Connect's three predicates.
#[derive(Clone, Debug)]
pub enum Predicate {
    TopicMatches(Pattern),
    HasHeader(String),
    IsTombstone,
}

impl Condition {
    /// Returns `None` if the answer depends on more than the topic.
    pub fn holds_for_topic(&self, topic: &str) -> Option<bool> {
        match &self.predicate {
            Predicate::TopicMatches(pattern) => Some(pattern.matches(topic) != self.is_negated),
            Predicate::HasHeader(_) | Predicate::IsTombstone => None,
        }
    }

    fn fingerprint(&self) -> String {
        let predicate = match &self.predicate {
            Predicate::TopicMatches(pattern) => format!("topic {}", pattern.text()),
            Predicate::HasHeader(name) => format!("header {name}"),
            Predicate::IsTombstone => "tombstone".to_owned(),
        };
        format!("{predicate}\0{}", self.is_negated)
    }
}

impl Step {
    /// `options` has Kafka Connect's names, such as `header.name`. `part` is what `$Key` or `$Value` has chosen.
    pub fn new(
        (kind, part): (&'static Kind, Part),
        options: &BTreeMap<String, String>,
        condition: Option<Condition>,
    ) -> Result<Step, BadOption> {
        let transform = (kind.parse)(&Options::new(kind.name, kind.options, options)?, part)?;
        let depends_on_record = |it: &Condition| !matches!(it.predicate, Predicate::TopicMatches(_));
        if transform.rewrite().is_some() && condition.as_ref().is_some_and(depends_on_record) {
            return Err(BadOption::new(
                "type",
                "renames topics, so its condition can only be about the topic",
                "Remove the condition. A row's records must all go to one topic, or they would lose their order.",
            ));
        }
        let mut parts = vec![kind.name.to_owned(), part.name().to_owned()];
        parts.extend(options.iter().map(|(name, value)| format!("{name}={value}")));
        parts.extend(condition.iter().map(Condition::fingerprint));
        Ok(Step { kind, condition, transform, fingerprint: parts.join("\0") })
    }

    /// The step that `topic_rewrite` stands for.
    pub fn rewriting(rewrite: Rewrite) -> Step {
        let transform = Arc::new(regex_router::RegexRouter(rewrite));
        Step { kind: &regex_router::KIND, condition: None, transform, fingerprint: String::new() }
    }

    /// The names of the headers that the step adds or drops.
    pub fn header_names(&self) -> &[String] {
        self.transform.header_names()
    }

    /// Whether the step marks the place at which `format = "flat"` takes effect.
    pub fn is_unwrap(&self) -> bool {
        self.kind.name == unwrap::KIND.name
    }

    fn changes_records(&self) -> bool {
        self.kind.name != regex_router::KIND.name && !self.is_unwrap()
    }

    /// Whether the step hides fields or drops records.
    fn withholds(&self) -> bool {
        self.transform.hides_fields_of().is_some() || self.transform.drops_records()
    }

    /// Whether the condition rules out every record of `topic`.
    pub(super) fn skips_topic(&self, topic: &str) -> bool {
        self.condition.as_ref().and_then(|condition| condition.holds_for_topic(topic)) == Some(false)
    }

    /// Returns `None` if the step leaves the topic as it is.
    pub(super) fn rename(&self, topic: &str) -> Result<Option<String>, &'static str> {
        match self.transform.rewrite() {
            Some(rewrite) if !self.skips_topic(topic) => rewrite.apply(topic),
            _ => Ok(None),
        }
    }
}

impl Chain {
    pub const MAX_STEPS: usize = 64;

    pub fn new(steps: Vec<Step>) -> Chain {
        Chain { steps }
    }

    /// Whether a step does more than rename topics.
    pub fn changes_records(&self) -> bool {
        self.steps.iter().any(Step::changes_records)
    }

    pub fn renames_topics(&self) -> bool {
        self.rewrites().next().is_some()
    }

    pub(in crate::capture) fn may_drop_records(&self) -> bool {
        self.steps.iter().any(|step| step.transform.drops_records())
    }

    /// Whether the chain keeps a column of the table's key out of the record. No message or header may then show its value.
    pub(in crate::capture) fn hides_key_column(&self, column: &str) -> bool {
        let replaces_key = self.steps.iter().any(|step| step.transform.replaces_key());
        self.steps.iter().any(|step| match step.transform.hides_fields_of() {
            Some(Part::Key) => true,
            Some(Part::Value) => replaces_key && step.transform.hides(column),
            None => false,
        })
    }

    /// Whether a step keeps data out of some topics only.
    pub fn withholds_by_topic(&self) -> bool {
        let is_by_topic = |condition: &Condition| matches!(condition.predicate, Predicate::TopicMatches(_));
        self.steps.iter().any(|step| step.withholds() && step.condition.as_ref().is_some_and(is_by_topic))
    }

    /// Returns a step that keeps data out of the topic `other`, but not out of `topic`.
    pub(in crate::capture) fn withholds_only_from(
        &self,
        mut other: String,
        mut topic: String,
    ) -> Option<&Step> {
        for step in &self.steps {
            if step.withholds() && !step.skips_topic(&other) && step.skips_topic(&topic) {
                return Some(step);
            }
            for name in [&mut other, &mut topic] {
                if let Ok(Some(renamed)) = step.rename(name) {
                    *name = renamed;
                }
            }
        }
        None
    }

    /// The names of the headers that any step adds or drops.
    pub fn header_names(&self) -> impl Iterator<Item = &str> {
        self.steps.iter().flat_map(Step::header_names).map(String::as_str)
    }

    fn rewrites(&self) -> impl DoubleEndedIterator<Item = &Rewrite> {
        self.steps.iter().filter_map(|step| step.transform.rewrite())
    }

    /// Returns the topic of a record that enters the chain with `topic`.
    pub fn topic_of(&self, topic: &str) -> Result<String, &'static str> {
        self.steps.iter().try_fold(topic.to_owned(), |topic, step| Ok(step.rename(&topic)?.unwrap_or(topic)))
    }

    /// The template that describes the topics after the chain. A topic that the last rename does not match can differ
    /// from it.
    pub fn topic_template<'a>(&'a self, original: &'a Template) -> &'a Template {
        self.rewrites().next_back().map_or(original, |rewrite| &rewrite.to)
    }

    /// Returns the chain with a step that unwraps the envelope. It comes first, unless the chain gives it a place.
    pub(in crate::capture) fn with_unwrap(&self) -> Chain {
        let mut steps = self.steps.clone();
        if !steps.iter().any(Step::is_unwrap) {
            let transform = Arc::new(unwrap::Unwrap);
            steps.insert(
                0,
                Step { kind: &unwrap::KIND, condition: None, transform, fingerprint: String::new() },
            );
        }
        Chain { steps }
    }

    /// Whether a step works on the envelope of a source whose values are flat rows.
    pub(in crate::capture) fn reads_envelope_before_unwrap(&self) -> bool {
        let place = self.steps.iter().position(Step::is_unwrap).unwrap_or(0);
        self.steps[..place].iter().any(Step::changes_records)
    }

    /// Texts that change whenever the chain would give a row other contents. A chain that only renames topics has none.
    pub fn fingerprints(&self) -> impl Iterator<Item = String> {
        let steps = if self.changes_records() { &self.steps[..] } else { &[] };
        steps.iter().map(|step| step.fingerprint.clone())
    }
}
