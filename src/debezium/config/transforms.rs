//! Reads the chain of `transforms` with their predicates, and writes a part of it as the key `transforms`.
//!
//! Three of Debezium's transforms decide which kind of section a record belongs to, so the chain has each at most once.
//! All others become steps, whose options have the same names in a connector file.

use std::collections::BTreeMap;

use outfall_core::capture::Pattern;
use outfall_core::capture::derived::Part;
use outfall_core::capture::transform::{BadOption, Chain, Condition, Kind, Predicate, Step};
use toml_edit::{Array, InlineTable};

use super::option_reader::OptionReader;
use super::toml_builder::{SectionBuilder, literal};

const SPECIAL_CLASSES: [(&str, Role); 3] = [
    ("io.debezium.transforms.outbox.EventRouter", Role::OutboxRouter),
    ("io.debezium.transforms.ExtractNewRecordState", Role::Unwrap),
    ("io.debezium.connector.postgresql.transforms.DecodeLogicalDecodingMessageContent", Role::Decode),
];
const PREDICATES: &str = "org.apache.kafka.connect.transforms.predicates.";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    OutboxRouter,
    /// Replaces the envelope with the row.
    Unwrap,
    /// Parses the content of a WAL message.
    Decode,
    Step,
}

pub struct Transform {
    /// What the transform's options start with, such as `transforms.outbox.`.
    pub prefix: String,
    pub role: Role,
    pub condition: Option<Condition>,
    /// Set for [`Role::Step`].
    pub stock: Option<Stock>,
}

/// A transform that a connector file has as a step.
pub struct Stock {
    pub kind: &'static Kind,
    pub part: Part,
    /// The class without its package, such as `Cast$Value`.
    class: String,
    pub options: BTreeMap<String, String>,
    pub step: Step,
}

impl Transform {
    pub fn type_key(&self) -> String {
        format!("{}type", self.prefix)
    }

    /// Returns a pattern for the topics that the transform applies to, or `None` if its predicate is not about topics.
    pub fn topic_pattern(&self) -> Option<String> {
        let Some(Condition { predicate: Predicate::TopicMatches(pattern), is_negated }) = &self.condition
        else {
            return None;
        };
        Some(if *is_negated { all_but(pattern.text()) } else { pattern.text().to_owned() })
    }

    /// Whether the predicate rules out every record that reaches the transform with `topic`.
    pub fn skips_topic(&self, topic: &str) -> bool {
        self.condition.as_ref().and_then(|condition| condition.holds_for_topic(topic)) == Some(false)
    }

    pub fn is_only_for_tombstones(&self) -> bool {
        matches!(self.condition, Some(Condition { predicate: Predicate::IsTombstone, is_negated: false }))
    }

    pub fn renames_topics(&self) -> bool {
        self.stock.as_ref().is_some_and(|stock| Chain::new(vec![stock.step.clone()]).renames_topics())
    }
}

/// Returns a pattern for every text that `pattern` does not match.
pub fn all_but(pattern: &str) -> String {
    format!("(?!(?:{pattern})$).*")
}

pub struct Transforms(pub Vec<Transform>);

impl Transforms {
    /// Returns the transform with this role, with those before it and those after it.
    pub fn split_at(&self, role: Role) -> Option<(&[Transform], &Transform, &[Transform])> {
        let index = self.0.iter().position(|transform| transform.role == role)?;
        Some((&self.0[..index], &self.0[index], &self.0[index + 1..]))
    }

    pub fn find(&self, role: Role) -> Option<&Transform> {
        self.0.iter().find(|transform| transform.role == role)
    }
}

pub fn read(reader: &mut OptionReader<'_>) -> Transforms {
    let mut chain = Transforms(Vec::new());
    // A predicate is looked up through the transform that uses it. Any other has no effect.
    for alias in reader.list("predicates") {
        for option in ["type", "name", "pattern"] {
            reader.ignore(&format!("predicates.{alias}.{option}"));
        }
    }
    for alias in reader.list("transforms") {
        let prefix = format!("transforms.{alias}.");
        let condition = read_predicate(reader, &prefix);
        let Some(class) = reader.require(&format!("{prefix}type")) else { continue };
        let is_class = |full: &str| full == class || full.rsplit('.').next() == Some(&class);
        let role =
            SPECIAL_CLASSES.iter().find(|(full, _)| is_class(full)).map_or(Role::Step, |(_, role)| *role);
        let mut transform = Transform { prefix, role, condition, stock: None };
        let refusal = match role {
            Role::Step => {
                read_stock(reader, &class, &transform).map(|stock| transform.stock = Some(stock)).err()
            }
            _ => misplacement(&chain, &transform).map(|(cause, fix)| BadOption::new("type", cause, fix)),
        };
        let Some(BadOption { name, cause, fix }) = refusal else {
            chain.0.push(transform);
            continue;
        };
        for name in reader.names_under(&transform.prefix) {
            reader.ignore(&format!("{}{name}", transform.prefix));
        }
        reader.refuse(&format!("{}{name}", transform.prefix), &cause, &fix);
    }
    chain
}

/// Returns why one of Debezium's three transforms cannot follow `earlier`, with a fix.
fn misplacement(earlier: &Transforms, transform: &Transform) -> Option<(&'static str, &'static str)> {
    let all_are_unwrapped = earlier.find(Role::Unwrap).is_some_and(|unwrap| unwrap.condition.is_none());
    let is_for_all_but_tombstones = matches!(
        transform.condition,
        Some(Condition { predicate: Predicate::IsTombstone, is_negated: true })
    );
    if earlier.find(transform.role).is_some() {
        Some((
            "names a transform that is already in the chain",
            "Use a connector file, with one section for each use of the transform.",
        ))
    } else if transform.role == Role::OutboxRouter && all_are_unwrapped {
        Some((
            "names the router, which gets no envelope after ExtractNewRecordState",
            "Remove one of the two from \"transforms\".",
        ))
    } else if transform.condition.is_none()
        || (is_for_all_but_tombstones && transform.role != Role::OutboxRouter)
    {
        None
    } else if transform.topic_pattern().is_none() {
        Some((
            "names a transform whose predicate can only be about the topic",
            "Remove its predicate, or use TopicNameMatches.",
        ))
    } else if earlier.0.iter().any(Transform::renames_topics) {
        Some((
            "names a transform whose predicate follows a rename of the topics",
            "Put the rename after it in \"transforms\".",
        ))
    } else {
        None
    }
}

fn read_stock(reader: &mut OptionReader<'_>, class: &str, transform: &Transform) -> Result<Stock, BadOption> {
    let Some((kind, part)) = Kind::find(class) else {
        let fix = "Outfall has Kafka's stock transforms and Debezium's routers, and runs no scripts and no Java classes. \
                   Do this one's work in the application or in a consumer, and remove it from \"transforms\".";
        return Err(BadOption::new("type", "names a transform that Outfall does not have", fix));
    };
    let mut options = BTreeMap::new();
    for name in kind.options {
        let key = format!("{}{name}", transform.prefix);
        if *name == Kind::MISSING_FIELDS {
            options.insert(name.to_string(), "ignore".to_owned());
        } else if reader.is_present(&key) {
            options.insert(name.to_string(), reader.get(&key).unwrap_or_default());
        }
    }
    let step = Step::new((kind, part), &options, transform.condition.clone())?;
    let class = class.rsplit('.').next().unwrap_or(class).to_owned();
    Ok(Stock { kind, part, class, options, step })
}

fn read_predicate(reader: &mut OptionReader<'_>, prefix: &str) -> Option<Condition> {
    let is_negated = reader.flag(&format!("{prefix}negate")).unwrap_or(false);
    let name = reader.get(&format!("{prefix}predicate"))?;
    let key = |option: &str| format!("predicates.{name}.{option}");
    let class = reader.require(&key("type"))?;
    let predicate = match class.strip_prefix(PREDICATES).unwrap_or(&class) {
        "RecordIsTombstone" => Predicate::IsTombstone,
        "HasHeaderKey" => Predicate::HasHeader(reader.require(&key("name"))?),
        "TopicNameMatches" => match Pattern::new(&reader.require(&key("pattern"))?) {
            Ok(pattern) => Predicate::TopicMatches(pattern),
            Err(why) => {
                reader.refuse(&key("pattern"), &format!("is not a regular expression: {why}"), "Correct it.");
                return None;
            }
        },
        _ => {
            let fix = "Use TopicNameMatches, HasHeaderKey or RecordIsTombstone.";
            reader.refuse(&key("type"), "names a predicate that Outfall does not have", fix);
            return None;
        }
    };
    Some(Condition { predicate, is_negated })
}

/// Writes the steps among `transforms`. With `is_flat`, they include the place of `ExtractNewRecordState`.
pub fn write(section: &mut SectionBuilder, transforms: &[Transform], is_flat: bool) {
    let mut steps = Array::new();
    for transform in transforms {
        let step = match &transform.stock {
            Some(stock) => step_table(stock, transform.condition.as_ref()),
            // Without this mark, the rows are unwrapped before the first step.
            None if is_flat && transform.role == Role::Unwrap && !steps.is_empty() => {
                InlineTable::from_iter([("type", "ExtractNewRecordState")])
            }
            None => continue,
        };
        steps.push_formatted(toml_edit::Value::from(step).decorated("\n  ", ""));
    }
    if !steps.is_empty() {
        steps.set_trailing_comma(true);
        steps.set_trailing("\n");
        section.set("transforms", steps, "transforms");
    }
}

fn step_table(stock: &Stock, condition: Option<&Condition>) -> InlineTable {
    let mut table = InlineTable::from_iter([("type", literal(&stock.class))]);
    table.extend(stock.options.iter().map(|(name, value)| (name.replace('.', "_"), literal(value))));
    if let Some(Condition { predicate, is_negated }) = condition {
        let (subject, value) = match predicate {
            Predicate::TopicMatches(pattern) => ("topic", literal(pattern.text())),
            Predicate::HasHeader(name) => ("header", literal(name)),
            Predicate::IsTombstone => ("tombstone", true.into()),
        };
        table.insert(format!("{}_{subject}", if *is_negated { "unless" } else { "if" }), value);
    }
    table
}
