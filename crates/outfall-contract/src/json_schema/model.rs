//! Builds the [`Model`] of a bundled JSON Schema.
//!
//! The model cannot express every keyword. It keeps the others as opaque keywords, exactly as they are written,
//! so that a comparison can at least tell whether they have changed.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

use crate::model::{Field, Model, NodeId, Record, Scalar, Shape, TypeName, unit_attribute};

type Keywords = Map<String, Value>;

const NUMERIC_BOUNDS: &[&str] = &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
/// Each JSON type, with the keywords that set bounds on its values.
const TYPES: [(&str, &[&str]); 7] = [
    ("null", &[]),
    ("boolean", &[]),
    ("integer", NUMERIC_BOUNDS),
    ("number", NUMERIC_BOUNDS),
    ("string", &["minLength", "maxLength", "pattern", "format"]),
    ("array", &["minItems", "maxItems", "uniqueItems"]),
    ("object", &["minProperties", "maxProperties"]),
];
const STRUCTURAL_KEYWORDS: [&str; 7] =
    ["type", "enum", "const", "items", "properties", "required", "additionalProperties"];
/// The model expresses one of these as a union, but only if the schema has no other keyword that validates.
const COMBINING_KEYWORDS: [&str; 4] = ["$ref", "anyOf", "oneOf", "allOf"];
/// The keywords that validate, and that the model can never express.
const UNSUPPORTED_KEYWORDS: &[&str] = &[
    "not",
    "if",
    "then",
    "else",
    "patternProperties",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "contains",
    "minContains",
    "maxContains",
    "prefixItems",
    "additionalItems",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
    "contentEncoding",
    "contentMediaType",
];
/// How many unions may nest directly within each other. Each `$ref` is a union with one branch.
const MAX_UNION_DEPTH: usize = 64;

struct Builder<'a> {
    bundled: &'a Value,
    model: Model,
    /// The node of each subschema that has been seen, by its address in memory. So all the references to one
    /// subschema share one node.
    node_ids: HashMap<*const Value, NodeId>,
    /// The subschemas whose nodes are still placeholders.
    pending: Vec<(NodeId, &'a Value)>,
}

pub fn build(bundled: &Value) -> Result<Model, String> {
    let mut builder =
        Builder { bundled, model: Model::default(), node_ids: HashMap::new(), pending: Vec::new() };
    builder.model.root = builder.node(bundled);
    while let Some((id, schema)) = builder.pending.pop() {
        builder.fill_in(id, schema);
    }
    let model = builder.model;
    // The validator follows references by recursion, so a cycle or a long chain could overflow the stack.
    let mut depths = HashMap::new();
    if (0..model.nodes.len()).any(|id| union_depth(&model, id, MAX_UNION_DEPTH, &mut depths).is_none()) {
        return Err(format!("its $refs lead in a circle, or through more than {MAX_UNION_DEPTH} steps"));
    }
    Ok(model)
}

/// Lists the JSON Schema types that a value belongs to, with the narrowest first.
pub fn types_of(value: &Value) -> &'static [&'static str] {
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

/// Measures the longest chain of nested unions that starts at a node. Returns `None` if it is longer than
/// `limit`, as a cycle always is. `depths` caches the results.
fn union_depth(
    model: &Model,
    id: NodeId,
    limit: usize,
    depths: &mut HashMap<NodeId, usize>,
) -> Option<usize> {
    let Shape::Union(branches) = &model.nodes[id].shape else { return Some(0) };
    if !depths.contains_key(&id) {
        let mut deepest = 0;
        for branch in branches {
            deepest = deepest.max(union_depth(model, *branch, limit.checked_sub(1)?, depths)?);
        }
        depths.insert(id, deepest + 1);
    }
    Some(depths[&id]).filter(|depth| *depth <= limit)
}

impl<'a> Builder<'a> {
    /// Returns a subschema's node. A new node is filled in later, so that a recursive schema needs no recursion.
    fn node(&mut self, schema: &'a Value) -> NodeId {
        *self.node_ids.entry(schema).or_insert_with(|| {
            let id = self.model.add(Shape::Any);
            self.pending.push((id, schema));
            id
        })
    }

    /// Like [`Builder::node`]. An absent subschema allows any value.
    fn node_or_any(&mut self, schema: Option<&'a Value>) -> NodeId {
        self.node(schema.unwrap_or(&Value::Bool(true)))
    }

    fn fill_in(&mut self, id: NodeId, schema: &'a Value) {
        let Some(keywords) = schema.as_object() else {
            // The schema `false` allows no value, and `true` allows any.
            self.model.nodes[id].shape = if *schema == false { Shape::Union(Vec::new()) } else { Shape::Any };
            return;
        };
        let mut opaque = opaque_keywords(keywords);
        let shape = if keywords.keys().any(|keyword| is_modelled(keyword)) {
            Shape::Union(self.branches_by_type(keywords))
        } else if opaque.len() == 1
            && let Some(branches) = self.combined_branches(keywords)
        {
            opaque.clear();
            Shape::Union(branches)
        } else {
            Shape::Any
        };
        let node = &mut self.model.nodes[id];
        node.shape = shape;
        node.opaque_keywords = opaque;
        node.unit = unit_attribute(schema);
    }

    /// Returns the subschemas of a `$ref`, an `anyOf`, a `oneOf`, or an `allOf` with one entry. Returns `None` for
    /// anything else, including a `$ref` that is not a JSON pointer into the bundle.
    fn combined_branches(&mut self, keywords: &'a Keywords) -> Option<Vec<NodeId>> {
        if let Some(reference) = keywords.get("$ref") {
            let target = self.target_of(reference)?;
            return Some(vec![self.node(target)]);
        }
        let keyword = COMBINING_KEYWORDS.into_iter().find(|keyword| keywords.contains_key(*keyword))?;
        let schemas = keywords[keyword].as_array()?;
        if keyword == "allOf" && schemas.len() != 1 {
            return None;
        }
        Some(schemas.iter().map(|schema| self.node(schema)).collect())
    }

    /// Adds a node for each type that the schema allows, or a single node if the schema lists its values.
    fn branches_by_type(&mut self, keywords: &'a Keywords) -> Vec<NodeId> {
        if let Some(values) = listed_values(keywords) {
            let is_allowed = |value: &&Value| types_of(value).iter().any(|name| allows_type(keywords, name));
            let values = values.iter().filter(is_allowed).cloned().collect();
            return vec![self.model.add(Shape::Values(values))];
        }
        let mut branches = Vec::new();
        for (type_name, bound_keywords) in TYPES {
            if !allows_type(keywords, type_name) {
                continue;
            }
            let shape = self.shape_of_type(type_name, keywords);
            let id = self.model.add(shape);
            for keyword in bound_keywords {
                // A value of `false`, as in `"uniqueItems": false`, sets no bound.
                if let Some(bound) = keywords.get(*keyword).filter(|bound| **bound != false) {
                    self.model.nodes[id].bounds.insert(keyword, bound.clone());
                }
            }
            branches.push(id);
        }
        branches
    }

    fn shape_of_type(&mut self, name: &'static str, keywords: &'a Keywords) -> Shape {
        match name {
            "array" => Shape::Array(self.node_or_any(keywords.get("items"))),
            "object" => Shape::Record(Record {
                name: TypeName::default(),
                fields: self.fields(keywords),
                additional_fields: Some(self.node_or_any(keywords.get("additionalProperties"))),
            }),
            "number" => Shape::Scalar(Scalar { name, also_reads: &["integer"] }),
            _ => Shape::Scalar(Scalar { name, also_reads: &[] }),
        }
    }

    /// The schema that a `$ref` points to.
    fn target_of(&self, reference: &Value) -> Option<&'a Value> {
        let fragment = reference.as_str()?.strip_prefix('#')?;
        self.bundled.pointer(&percent_decode_str(fragment).decode_utf8_lossy())
    }

    /// The `default` of a property, or of the schema that it refers to.
    fn default_of(&self, property: &'a Value) -> Option<&'a Value> {
        const MAX_REFERENCES: usize = 16;
        let target = |schema: &&'a Value| self.target_of(schema.get("$ref")?);
        let chain = std::iter::successors(Some(property), target);
        chain.take(MAX_REFERENCES).find_map(|schema| schema.get("default"))
    }

    /// Lists an object's fields in order of name. A name that is only in `required` is a field too, and its type
    /// is that of `additionalProperties`.
    fn fields(&mut self, keywords: &'a Keywords) -> Vec<Field> {
        let properties = keywords.get("properties").and_then(Value::as_object);
        let required = keywords.get("required").and_then(Value::as_array);
        let required: BTreeSet<_> = required.into_iter().flatten().filter_map(Value::as_str).collect();
        let mut names = required.clone();
        names.extend(properties.into_iter().flat_map(Map::keys).map(String::as_str));

        let mut fields = Vec::new();
        for name in names {
            let declared = properties.and_then(|properties| properties.get(name));
            let is_required = required.contains(name);
            let default = declared.and_then(|declared| self.default_of(declared));
            fields.push(Field {
                name: name.into(),
                node: self.node_or_any(declared.or(keywords.get("additionalProperties"))),
                is_required,
                is_always_written: is_required,
                has_default_value: default.is_some_and(|default| !default.is_null()),
                default: default.cloned(),
                ..Field::default()
            });
        }
        fields
    }
}

/// Whether the model expresses this keyword as a type, a field or a bound.
fn is_modelled(keyword: &str) -> bool {
    STRUCTURAL_KEYWORDS.contains(&keyword) || TYPES.iter().any(|(_, bounds)| bounds.contains(&keyword))
}

/// Collects the keywords of a schema that [`Builder::branches_by_type`] does not express.
fn opaque_keywords(keywords: &Keywords) -> BTreeMap<String, Value> {
    let lists_values = keywords.contains_key("enum") || keywords.contains_key("const");
    let mut opaque = BTreeMap::new();
    for (keyword, value) in keywords {
        let keyword = keyword.as_str();
        let is_tuple = keyword == "items" && value.is_array();
        // The model filters listed values only by `type`, so it cannot apply a `maximum` to an `enum`.
        let restricts_values =
            lists_values && is_modelled(keyword) && !["type", "enum", "const"].contains(&keyword);
        if COMBINING_KEYWORDS.contains(&keyword)
            || UNSUPPORTED_KEYWORDS.contains(&keyword)
            || is_tuple
            || restricts_values
        {
            opaque.insert(keyword.to_owned(), value.clone());
        }
    }
    opaque
}

/// The values of the schema's `const` or `enum`.
fn listed_values(keywords: &Keywords) -> Option<&[Value]> {
    match keywords.get("const") {
        Some(value) => Some(std::slice::from_ref(value)),
        None => keywords.get("enum")?.as_array().map(Vec::as_slice),
    }
}

fn allows_type(keywords: &Keywords, type_name: &str) -> bool {
    match keywords.get("type") {
        Some(Value::Array(names)) => names.iter().any(|name| name == type_name),
        Some(name) => name == type_name,
        // A schema with no `type` allows every type. `integer` is left out because `number` includes it.
        None => type_name != "integer",
    }
}
