//! Debezium's `ByLogicalTableRouter` sends several tables to one topic. It names their schemas after that topic, and
//! adds the original topic to each key, so that the keys of two tables stay apart.

use std::sync::Arc;

use super::unwrap::is_envelope;
use crate::capture::derived::{NameAdjustment, Part};
use crate::capture::pattern::Rewrite;
use crate::capture::transform::kind::{DEBEZIUM, Kind, Parsed, Transform};
use crate::capture::transform::options::Options;
use crate::capture::transform::recipe::Typed;
use crate::capture::transform::record::{Place, Record};
use crate::capture::typed::{Datum, Schema};

const OPTIONS: &[&str] = &[
    "topic.regex",
    "topic.replacement",
    "key.enforce.uniqueness",
    "key.field.name",
    "key.field.regex",
    "key.field.replacement",
    "schema.name.adjustment.mode",
    "logical.table.cache.size",
];
pub const KIND: Kind =
    Kind { name: "ByLogicalTableRouter", package: DEBEZIUM, has_parts: false, options: OPTIONS, parse };
/// The same class, under its name in newer releases.
pub const RENAMED_KIND: Kind = Kind { name: "ToLogicalTopicRouter", ..KIND };

#[derive(Debug)]
struct LogicalRouter {
    topic: Rewrite,
    /// The field that is added to each key, if there is one.
    key_field: Option<String>,
    /// Makes that field's value from the original topic.
    key_value: Option<Rewrite>,
    adjustment: NameAdjustment,
}

fn parse(options: &Options<'_>, _: Part) -> Parsed {
    let is_unique = options.choose("key.enforce.uniqueness", &[("true", true), ("false", false)])?;
    let key_field = options.get("key.field.name").unwrap_or("__dbz__physicalTableIdentifier");
    let key_value =
        options.get("key.field.regex").map(|_| options.rewrite("key.field.regex", "key.field.replacement"));
    Ok(Arc::new(LogicalRouter {
        topic: options.topic_rewrite("topic.regex", "topic.replacement")?,
        key_field: is_unique.then(|| key_field.to_owned()),
        key_value: key_value.transpose()?,
        adjustment: options.choose("schema.name.adjustment.mode", &NameAdjustment::NAMES)?,
    }))
}

impl Transform for LogicalRouter {
    fn apply(&self, place: &Place<'_>, record: &mut Record<'_>) -> Result<(), String> {
        let Some(topic) = place.new_topic else { return Ok(()) };
        let name = |suffix: &str| Some(self.adjustment.schema_name(&format!("{topic}.{suffix}")));
        record.reshape(Part::Key, place, |key| {
            let mut fields = key.fields()?;
            if let Some(field) = &self.key_field {
                let rewritten =
                    self.key_value.as_ref().map_or(Ok(None), |rewrite| rewrite.apply(place.topic))?;
                let table = Datum::text(rewritten.as_deref().unwrap_or(place.topic));
                fields.push((field.clone(), Typed::constant(Schema::of("string").required(), table)));
            }
            Typed::record_like(&Schema { name: name("Key"), ..key.schema }, fields)
        })?;
        if !is_envelope(&record.value.shape.schema) {
            return Ok(());
        }
        record.reshape(Part::Value, place, |mut envelope| {
            envelope.schema.name = name("Envelope");
            for (_, row) in
                envelope.schema.fields.iter_mut().filter(|(field, _)| field == "before" || field == "after")
            {
                row.name = name("Value");
            }
            Ok(envelope)
        })
    }

    fn rewrite(&self) -> Option<&Rewrite> {
        Some(&self.topic)
    }
}
