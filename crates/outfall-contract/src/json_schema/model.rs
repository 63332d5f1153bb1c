//! A JSON Schema as a model. Whatever that cannot express is kept as it is written, so that a change to it shows.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Map, Value};

use crate::model::{Field, Id, Model, Name, Rest, Scalar, Shape};

const NUMERIC: &[&str] = &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
/// Each with the keywords that limit it.
const TYPES: [(&str, &[&str]); 7] = [
    ("null", &[]),
    ("boolean", &[]),
    ("integer", NUMERIC),
    ("number", NUMERIC),
    ("string", &["minLength", "maxLength", "pattern", "format"]),
    ("array", &["minItems", "maxItems", "uniqueItems"]),
    ("object", &["minProperties", "maxProperties"]),
];
const STRUCTURAL: [&str; 7] =
    ["type", "enum", "const", "items", "properties", "required", "additionalProperties"];
/// Each is understood where it stands alone.
const COMBINING: [&str; 4] = ["$ref", "anyOf", "oneOf", "allOf"];
const BEYOND: &str = "not if then else patternProperties propertyNames dependencies dependentRequired dependentSchemas \
    contains minContains maxContains prefixItems additionalItems unevaluatedItems unevaluatedProperties $dynamicRef \
    $recursiveRef contentEncoding contentMediaType";
const MAX_CHAIN: usize = 64;

struct Builder<'a> {
    whole: &'a Value,
    model: Model,
    /// By a schema's address.
    known: HashMap<*const Value, Id>,
    open: Vec<(Id, &'a Value)>,
}

pub fn of(whole: &Value) -> Result<Model, String> {
    let mut builder = Builder { whole, model: Model::default(), known: HashMap::new(), open: Vec::new() };
    let root = builder.node(whole);
    while let Some((id, schema)) = builder.open.pop() {
        builder.fill(id, schema);
    }
    let (model, mut heights) = (Model { root, ..builder.model }, HashMap::new());
    // The validator follows these by recursion.
    match (0..model.nodes.len()).all(|id| height(&model, id, MAX_CHAIN, &mut heights).is_some()) {
        true => Ok(model),
        false => Err(format!("its $refs lead in a circle, or through more than {MAX_CHAIN} steps")),
    }
}

/// The narrowest first.
pub fn type_of(value: &Value) -> &'static [&'static str] {
    match value {
        Value::Null => &["null"],
        Value::Bool(_) => &["boolean"],
        Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => {
            &["integer", "number"]
        }
        Value::Number(_) => &["number"],
        Value::String(_) => &["string"],
        Value::Array(_) => &["array"],
        Value::Object(_) => &["object"],
    }
}

/// How many unions lie between the node and a type. `None`: more than `most`.
fn height(model: &Model, id: Id, most: usize, known: &mut HashMap<Id, usize>) -> Option<usize> {
    let Shape::Union(branches) = &model.nodes[id].shape else { return Some(0) };
    if !known.contains_key(&id) {
        let below = branches
            .iter()
            .try_fold(0, |top, branch| Some(top.max(height(model, *branch, most.checked_sub(1)?, known)?)))?;
        known.insert(id, below + 1);
    }
    Some(known[&id]).filter(|height| *height <= most)
}

impl<'a> Builder<'a> {
    fn node(&mut self, schema: &'a Value) -> Id {
        *self.known.entry(schema).or_insert_with(|| {
            self.open.push((self.model.nodes.len(), schema));
            self.model.add(Shape::Any)
        })
    }

    fn fill(&mut self, id: Id, schema: &'a Value) {
        let Some(keywords) = schema.as_object() else {
            self.model.nodes[id].shape = if *schema == false { Shape::Union(Vec::new()) } else { Shape::Any };
            return;
        };
        let is_plain = |keyword: &str| {
            STRUCTURAL.contains(&keyword) || TYPES.iter().any(|(_, bounds)| bounds.contains(&keyword))
        };
        let is_beyond = |keyword: &str, value: &Value| {
            COMBINING.contains(&keyword)
                || BEYOND.split(' ').any(|known| known == keyword)
                || (keyword == "items" && value.is_array())
        };
        let has_plain = keywords.keys().any(|keyword| is_plain(keyword));
        let mut opaque: BTreeMap<_, _> = keywords
            .iter()
            .filter(|(keyword, value)| is_beyond(keyword, value))
            .map(|(keyword, value)| (keyword.clone(), value.clone()))
            .collect();
        if keywords.contains_key("enum") || keywords.contains_key("const") {
            let limits = keywords.iter().filter(|(keyword, _)| {
                is_plain(keyword) && !["type", "enum", "const"].contains(&&***keyword)
            });
            opaque.extend(limits.map(|(keyword, value)| (keyword.clone(), value.clone())));
        }
        let branches = Some(keywords)
            .filter(|_| !has_plain && opaque.len() == 1)
            .and_then(|keywords| self.combined(keywords));
        self.model.nodes[id].shape = match branches {
            Some(branches) => {
                opaque.clear();
                Shape::Union(branches)
            }
            None if has_plain => Shape::Union(self.by_type(keywords)),
            None => Shape::Any,
        };
        self.model.nodes[id].opaque = opaque;
        self.model.nodes[id].unit =
            keywords.get("x-unit").map(|unit| unit.as_str().map_or_else(|| unit.to_string(), str::to_owned));
    }

    fn combined(&mut self, keywords: &'a Map<String, Value>) -> Option<Vec<Id>> {
        if let Some(reference) = keywords.get("$ref") {
            let pointer = percent_encoding::percent_decode_str(reference.as_str()?.strip_prefix('#')?)
                .decode_utf8_lossy();
            return Some(vec![self.node(self.whole.pointer(&pointer)?)]);
        }
        let (keyword, schemas) =
            COMBINING.into_iter().find_map(|keyword| Some((keyword, keywords.get(keyword)?.as_array()?)))?;
        (keyword != "allOf" || schemas.len() == 1)
            .then(|| schemas.iter().map(|schema| self.node(schema)).collect())
    }

    /// A schema that names no type takes every one, each within its own limits.
    fn by_type(&mut self, keywords: &'a Map<String, Value>) -> Vec<Id> {
        let is_named = |name: &str| match keywords.get("type") {
            Some(Value::Array(names)) => names.iter().any(|one| one == name),
            Some(one) => one == name,
            None => name != "integer",
        };
        if let Some(values) = keywords
            .get("const")
            .map(std::slice::from_ref)
            .or_else(|| Some(keywords.get("enum")?.as_array()?))
        {
            return vec![
                self.model.add(Shape::Values(
                    values
                        .iter()
                        .filter(|value| type_of(value).iter().any(|name| is_named(name)))
                        .cloned()
                        .collect(),
                )),
            ];
        }
        let make = |(name, bounds): (&'static str, &[&'static str])| {
            let shape = match name {
                "array" => Shape::Array(self.part(keywords.get("items"))),
                "object" => Shape::Record(
                    Name::default(),
                    self.fields(keywords),
                    Rest::Held(self.part(keywords.get("additionalProperties"))),
                ),
                _ => Shape::Scalar(Scalar { name, reads: if name == "number" { &["integer"] } else { &[] } }),
            };
            let (id, limit) =
                (self.model.add(shape), |bound: &&'static str| Some((*bound, keywords.get(*bound)?.clone())));
            self.model.nodes[id].bounds =
                bounds.iter().filter_map(limit).filter(|(_, limit)| *limit != false).collect();
            id
        };
        TYPES.into_iter().filter(|(name, _)| is_named(name)).map(make).collect()
    }

    fn part(&mut self, schema: Option<&'a Value>) -> Id {
        self.node(schema.unwrap_or(&Value::Bool(true)))
    }

    fn fields(&mut self, keywords: &'a Map<String, Value>) -> Vec<Field> {
        let required = keywords
            .get("required")
            .and_then(Value::as_array)
            .into_iter()
            .flatten()
            .filter_map(Value::as_str);
        let mut all: BTreeMap<_, _> =
            required.map(|name| (name, (keywords.get("additionalProperties"), true))).collect();
        for (name, schema) in keywords.get("properties").and_then(Value::as_object).into_iter().flatten() {
            all.entry(name).or_default().0 = Some(schema);
        }
        let field = |(name, (schema, is_needed)): (&str, _)| Field {
            name: name.into(),
            node: self.part(schema),
            is_needed,
            is_always_written: is_needed,
            ..Field::default()
        };
        all.into_iter().map(field).collect()
    }
}
