//! A chain that is resolved for the records of one topic.
//!
//! A rename and a topic's predicate depend on nothing but the topic. So their patterns are matched once, here.

use super::chain::{Chain, Condition, Predicate, Step};
use super::record::{Place, Record, Shape};
use crate::capture::bad_row::BadRow;
use crate::capture::format::Format;
use crate::capture::typed::Schema;

#[derive(Debug)]
pub struct Route {
    /// The steps that can apply.
    stops: Vec<Stop>,
    header_format: Format,
    /// The topic after the last step. It may not be a legal name.
    pub topic: String,
}

#[derive(Debug)]
struct Stop {
    step: Step,
    /// The topic with which a record reaches the step.
    topic: String,
    new_topic: Option<String>,
}

impl Route {
    pub fn new(chain: &Chain, topic: &str, header_format: Format) -> Result<Route, &'static str> {
        let mut route = Route { stops: Vec::new(), header_format, topic: topic.to_owned() };
        for step in &chain.steps {
            if step.skips_topic(&route.topic) {
                continue;
            }
            let new_topic = step.rename(&route.topic)?;
            let next_topic = new_topic.clone().unwrap_or_else(|| route.topic.clone());
            let topic = std::mem::replace(&mut route.topic, next_topic);
            route.stops.push(Stop { step: step.clone(), topic, new_topic });
        }
        Ok(route)
    }

    /// Returns the shape of a key or a value that enters this route. It serves either keys or values, and no other route.
    pub fn shape(&self, schema: Schema) -> Shape {
        Shape::new(schema, self.stops.len())
    }

    /// Returns `None` if a step drops the record.
    pub fn run<'a>(&self, mut record: Record<'a>) -> Result<Option<Record<'a>>, BadRow> {
        for (index, Stop { step, topic, new_topic }) in self.stops.iter().enumerate() {
            if step.condition.as_ref().is_some_and(|condition| !holds(condition, &record)) {
                continue;
            }
            let place = Place {
                step: index,
                topic,
                new_topic: new_topic.as_deref(),
                header_format: self.header_format,
            };
            step.transform
                .apply(&place, &mut record)
                .map_err(|why| BadRow(format!("its transform {} fails, because {why}", step.kind.name)))?;
            if record.is_dropped {
                return Ok(None);
            }
        }
        Ok(Some(record))
    }
}

fn holds(condition: &Condition, record: &Record<'_>) -> bool {
    let is_met = match &condition.predicate {
        Predicate::TopicMatches(_) => return true,
        Predicate::HasHeader(name) => record.headers.iter().any(|header| header.name == *name),
        Predicate::IsTombstone => record.value.is_null(),
    };
    is_met != condition.is_negated
}
