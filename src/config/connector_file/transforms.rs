//! Reads `transforms`, which lists steps in the terms of Kafka Connect, and `topic_rewrite`, which is a short form of one.

use std::collections::BTreeMap;

use outfall_core::capture::transform::{BadOption, Chain, Condition, Kind, Predicate, Step};
use outfall_core::capture::{Pattern, Rewrite, Routing, header};
use outfall_core::text::{closest_match, quoted};

use super::source_keys::read_topic_template;
use crate::config::section::{Field, Section};

/// What a section allows its steps to do.
pub struct StepRules<'a> {
    pub routing: &'a Routing,
    /// The records have the header `id`, by which Outfall and the consumer kits recognise them.
    pub has_id: bool,
    pub has_position: bool,
    /// The section has `format = "flat"`.
    pub is_flat: bool,
}

impl StepRules<'_> {
    fn reserves_header(&self, name: &str) -> bool {
        let always =
            [header::REPLAY_ID, header::WRITER, header::MOVED, header::BAGGAGE, &self.routing.header];
        always.contains(&name)
            || (self.has_id && name == header::ID)
            || (self.has_position && [header::POSITION, header::COMMIT_TIME].contains(&name))
    }
}

pub fn read_chain(section: &mut Section<'_>, rules: &StepRules<'_>) -> Chain {
    let mut steps = Vec::from_iter(read_topic_rewrite(section).map(Step::rewriting));
    let Some(field) = section.get("transforms") else { return Chain::new(steps) };
    if field.items().count() > Chain::MAX_STEPS {
        field.report(&format!("has more than {} steps", Chain::MAX_STEPS), "Combine some of them.");
        return Chain::default();
    }
    for item in field.items() {
        let Some(step) = read_step(&item) else { continue };
        if step.is_unwrap()
            && (!rules.is_flat || step.condition.is_some() || steps.iter().any(Step::is_unwrap))
        {
            let fix = "It only marks where `format = \"flat\"` takes effect. List it once, without a condition, in a flat [[table]].";
            item.report("has an ExtractNewRecordState that cannot be used", fix);
        } else if let Some(name) = step.header_names().iter().find(|name| rules.reserves_header(name)) {
            item.report(
                &format!("adds or drops the header {}, which Outfall relies on", quoted(name)),
                "Choose another header.",
            );
        }
        steps.push(step);
    }
    Chain::new(steps)
}

fn read_step(item: &Field<'_>) -> Option<Step> {
    // As with other keys, `topic_regex` and `Topic-Regex` are the same. Kafka Connect's `topic.regex` is too.
    let mut fields = BTreeMap::new();
    for (name, field) in item.leaves() {
        if let Some(twin) = fields.insert(name.trim().to_lowercase().replace(['_', '-'], "."), field) {
            twin.report("is set twice", "Remove one.");
        }
    }
    let Some(class) = fields.remove("type") else {
        let fix = "Write each step like { type = \"Cast$Value\", spec = \"price:float64\" }.";
        return item.is_section().then(|| item.refuse("has a step without a `type`", fix))?;
    };
    let name = class.text()?;
    let Some(kind) = Kind::find(&name) else {
        let fix = match closest_match(name.split('$').next().unwrap_or_default(), Kind::names()) {
            Some(name) => format!("Did you mean {name}?"),
            None => format!("The transforms are {}.", Vec::from_iter(Kind::names()).join(", ")),
        };
        return class.refuse("is not a transform that Outfall has", &fix);
    };
    let condition = read_condition(&mut fields)?;
    let text_of = |field: &Field<'_>| {
        Some(field.items().map(|item| item.scalar()).collect::<Option<Vec<_>>>()?.join(","))
    };
    let options =
        fields.iter().map(|(name, field)| Some((name.clone(), text_of(field)?))).collect::<Option<_>>()?;
    Step::new(kind, &options, condition).map_or_else(
        |BadOption { name, cause, fix }| match fields.get(&name) {
            Some(field) => field.refuse(&cause, &fix),
            None => item.refuse(&format!("has a {} whose `{name}` {cause}", kind.0.name), &fix),
        },
        Some,
    )
}

/// Takes the keys of the step's condition out of `fields`. The outer `None` means that a problem was reported.
fn read_condition(fields: &mut BTreeMap<String, Field<'_>>) -> Option<Option<Condition>> {
    let mut conditions = Vec::new();
    for (word, is_negated) in [("if", false), ("unless", true)] {
        if let Some(field) = fields.remove(&format!("{word}.topic")) {
            let predicate = Predicate::TopicMatches(
                field.patterns(Pattern::new)?.pop().filter(|_| field.text().is_some())?,
            );
            conditions.push((field, Condition { predicate, is_negated }));
        }
        if let Some(field) = fields.remove(&format!("{word}.header")) {
            let predicate = Predicate::HasHeader(field.text()?);
            conditions.push((field, Condition { predicate, is_negated }));
        }
        if let Some(field) = fields.remove(&format!("{word}.tombstone")) {
            let is_negated = field.boolean()? == is_negated;
            conditions.push((field, Condition { predicate: Predicate::IsTombstone, is_negated }));
        }
    }
    if let Some((second, _)) = conditions.get(1) {
        return second.refuse("is a second condition of its step", "Keep only one.");
    }
    Some(conditions.pop().map(|(_, condition)| condition))
}

fn read_topic_rewrite(source: &mut Section<'_>) -> Option<Rewrite> {
    const EXAMPLE: &str = "topic_rewrite = { pattern = '(.*)-v\\d', to = 'events.{1}' }";
    let mut section = source.subsection("topic_rewrite")?;
    let pattern = section.require("pattern", EXAMPLE);
    let to = section.require("to", EXAMPLE);
    section.finish();
    let pattern = pattern?;
    let to = read_topic_template(&to?)?;
    match Rewrite::new(&pattern.text()?, to) {
        Ok(rewrite) => Some(rewrite),
        Err(why) => pattern.refuse(&format!("cannot be used: {why}"), &format!("Write it like {EXAMPLE}.")),
    }
}
