//! Parses an Avro schema into an [`AvroSchema`] and a [`Model`].
//!
//! If the schema uses a type that it does not define, the parser loads that type's file. It also replaces the
//! name with the definition in the schema's JSON, which in this way becomes [`AvroSchema::bundled`].

use std::collections::{HashMap, HashSet};

use outfall_core::text::quoted;
use serde_json::Value;

use super::encode::check_defaults;
use super::logical_type;
use super::types::{AvroSchema, Branch, MovedDefault, RecordField, Type, Union};
use crate::documents::{DocumentCollector, parse_json};
use crate::model::{Field, MOVED_DEFAULT, Model, NodeId, Record, Scalar, Shape, TypeName, unit_attribute};

/// Each primitive's name, the other types that Avro promotes to it, and its encoding.
const PRIMITIVES: [(&str, &[&str], Type); 8] = [
    ("null", &[], Type::Null),
    ("boolean", &[], Type::Boolean),
    ("int", &[], Type::Int(None)),
    ("long", &["int"], Type::Long(None)),
    ("float", &["int", "long"], Type::Float),
    ("double", &["int", "long", "float"], Type::Double),
    ("bytes", &["string"], Type::Bytes { fixed_size: None }),
    ("string", &["bytes"], Type::String { is_uuid: false }),
];
const MAX_FIXED_BYTES: u64 = 1 << 20;
/// How deeply types may nest, counted across all the schema's files.
const MAX_DEPTH: usize = 128;

struct Parser<'a, 'b> {
    documents: &'a mut DocumentCollector<'b>,
    types: Vec<Type>,
    model: Model,
    /// The named types, by full name.
    definitions: HashMap<String, Definition>,
    depth: usize,
}

struct Definition {
    id: NodeId,
    /// The name of the document that defines the type.
    document: String,
}

pub fn parse(text: &str, documents: &mut DocumentCollector<'_>) -> Result<(AvroSchema, Model), String> {
    let mut parser = Parser {
        documents,
        types: Vec::new(),
        model: Model::default(),
        definitions: HashMap::new(),
        depth: 0,
    };
    let mut bundled = parse_json(text)?;
    let root = parser.parse_type(&mut bundled, "")?;
    let Parser { types, model, definitions, .. } = parser;
    let name = definitions.into_iter().find(|(_, definition)| definition.id == root).map(|(name, _)| name);
    let schema = AvroSchema { types, root, name, bundled };
    check_defaults(&schema)?;
    Ok((schema, Model { root, ..model }))
}

impl Parser<'_, '_> {
    /// Adds a type to the schema and to the model, so that it has the same id in both.
    fn add(&mut self, avro_type: Type, shape: Shape) -> NodeId {
        self.types.push(avro_type);
        self.model.add(shape)
    }

    fn parse_type(&mut self, schema: &mut Value, namespace: &str) -> Result<NodeId, String> {
        if self.depth == MAX_DEPTH {
            return Err(format!("it nests deeper than {MAX_DEPTH} types"));
        }
        self.depth += 1;
        let id = match schema {
            Value::String(_) => self.parse_name(schema, namespace),
            Value::Array(branches) => self.parse_union(branches, namespace),
            Value::Object(_) => self.parse_object(schema, namespace),
            _ => Err("a type is missing, or is neither a name, an array nor an object".into()),
        };
        self.depth -= 1;
        id
    }

    /// Parses a type that is written as a string: a primitive, or a reference to a named type.
    fn parse_name(&mut self, schema: &mut Value, namespace: &str) -> Result<NodeId, String> {
        let written = schema.as_str().unwrap_or_default().to_owned();
        if let Some((name, also_reads, primitive)) =
            PRIMITIVES.into_iter().find(|(name, ..)| *name == written)
        {
            return Ok(self.add(primitive, Shape::Scalar(Scalar { name, also_reads })));
        }
        let full_name = qualify(&written, namespace);
        if !is_valid_full_name(&full_name) {
            return Err(format!("{} is not the name of a type", quoted(&written)));
        }
        if !self.definitions.contains_key(&full_name) && !self.definitions.contains_key(&written) {
            self.inline_file(schema, &full_name)?;
        }
        let definition = self.definitions.get(&full_name).unwrap_or_else(|| &self.definitions[&written]);
        self.documents.add_reference(&definition.document, &definition.document);
        Ok(definition.id)
    }

    /// Loads and parses the file that defines a type, and replaces `reference` with that definition.
    fn inline_file(&mut self, reference: &mut Value, full_name: &str) -> Result<(), String> {
        *reference = parse_json(&self.documents.open(full_name)?)?;
        let id = self.parse_type(reference, "")?;
        if self.definitions.get(full_name).is_none_or(|definition| definition.id != id) {
            return Err("the file defines a type with a different full name".into());
        }
        self.documents.close();
        Ok(())
    }

    fn parse_union(&mut self, branches: &mut [Value], namespace: &str) -> Result<NodeId, String> {
        let mut ids = Vec::new();
        for branch in branches {
            ids.push(self.parse_type(branch, namespace)?);
        }
        let mut seen = HashSet::new();
        for id in &ids {
            let name = match &self.model.nodes[*id].shape {
                Shape::Scalar(scalar) => scalar.name,
                Shape::Fixed { name, .. } | Shape::Enum { name, .. } | Shape::Record(Record { name, .. }) => {
                    &name.full
                }
                Shape::Array(_) => "array",
                Shape::Map(_) => "map",
                _ => return Err("a union contains another union".into()),
            };
            if !seen.insert(name) {
                return Err(format!("a union has {} twice", quoted(name)));
            }
        }
        let mut branches: Vec<_> =
            ids.iter().enumerate().map(|(index, &type_id)| Branch { index, type_id }).collect();
        branches.sort_by_key(|branch| branch_priority(&self.types[branch.type_id]));
        // The description comes from the model, so the type is a placeholder until its node exists.
        let id = self.add(Type::Null, Shape::Union(ids));
        self.types[id] = Type::Union(Union { branches, description: self.model.describe(id) });
        Ok(id)
    }

    fn parse_object(&mut self, schema: &mut Value, namespace: &str) -> Result<NodeId, String> {
        let first_new_id = self.types.len();
        let id = match schema["type"].as_str().unwrap_or_default() {
            "array" => {
                let items = self.parse_type(&mut schema["items"], namespace)?;
                self.add(Type::Array(items), Shape::Array(items))
            }
            "map" => {
                let values = self.parse_type(&mut schema["values"], namespace)?;
                self.add(Type::Map(values), Shape::Map(values))
            }
            "record" | "error" | "enum" | "fixed" => self.parse_definition(schema, namespace)?,
            "" => return Err("an object's \"type\" is missing, or is not a name".into()),
            _ => self.parse_type(&mut schema["type"], namespace)?,
        };
        // An object that only refers to an earlier type must not change that type for its other users.
        if id >= first_new_id {
            let node = &mut self.model.nodes[id];
            if let Some(unit) = unit_attribute(schema) {
                node.unit = Some(unit);
            }
            logical_type::apply(schema, &mut self.types[id], node)?;
        }
        Ok(id)
    }

    /// Parses the definition of a record, an enum or a `fixed`.
    fn parse_definition(&mut self, schema: &mut Value, enclosing_namespace: &str) -> Result<NodeId, String> {
        let full_name = qualify(
            schema["name"].as_str().unwrap_or_default(),
            schema["namespace"].as_str().unwrap_or(enclosing_namespace),
        );
        if !is_valid_full_name(&full_name) {
            return Err(format!("{} is not a legal name for a type", quoted(&full_name)));
        }
        // A record's fields can refer to the record, so its name is defined first, with a placeholder type.
        let id = self.add(Type::Null, Shape::Any);
        let definition = Definition { id, document: self.documents.current_name().to_owned() };
        if self.definitions.insert(full_name.clone(), definition).is_some() {
            return Err(format!("it defines {} twice", quoted(&full_name)));
        }
        let (namespace, short_name) = full_name.rsplit_once('.').unwrap_or(("", &full_name));
        let aliases = strings(&schema["aliases"]).iter().map(|alias| qualify(alias, namespace)).collect();
        let name = TypeName { full: full_name.clone(), significant: short_name.into(), aliases };

        // Prepare the definition for the bundled schema. It needs its own namespace there, or it would inherit
        // that of the file into which it is inlined. AsyncAPI does not allow a dot in a name.
        schema["name"] = short_name.into();
        schema["namespace"] = namespace.into();
        if let Some(attributes) = schema.as_object_mut() {
            attributes.remove("aliases");
        }

        let (avro_type, shape) = match schema["type"].as_str() {
            Some("fixed") => parse_fixed(schema, name)?,
            Some("enum") => parse_enum(schema, name)?,
            _ => self.parse_record(id, schema, name, namespace)?,
        };
        self.types[id] = avro_type;
        self.model.nodes[id].shape = shape;
        Ok(id)
    }

    fn parse_record(
        &mut self,
        id: NodeId,
        schema: &mut Value,
        name: TypeName,
        namespace: &str,
    ) -> Result<(Type, Shape), String> {
        let Some(field_schemas) = schema["fields"].as_array_mut() else {
            return Err(format!("{} needs \"fields\"", quoted(&name.full)));
        };
        let mut record = Record { name, fields: Vec::new(), additional_fields: None };
        // If a field is a union that contains this record, `parse_union` reads the record's name from the model.
        self.model.nodes[id].shape = Shape::Record(record.clone());

        let mut fields = Vec::new();
        let mut seen = HashSet::new();
        let mut moved_defaults = Vec::new();
        for field in field_schemas {
            let name = field["name"].as_str().unwrap_or_default().to_owned();
            if !is_valid_name(&name) || !seen.insert(name.clone()) {
                return Err(format!("the field {} has an illegal name, or is there twice", quoted(&name)));
            }
            if field.get("logicalType").is_some() {
                return Err(format!(
                    "the field {} has \"logicalType\" beside its type, where Avro ignores it. Move it inside",
                    quoted(&name)
                ));
            }
            let type_id = self.parse_type(&mut field["type"], namespace)?;
            let default = field.get("default").map(Value::to_string);
            let is_null = |branch: &usize| matches!(&self.model.nodes[*branch].shape, Shape::Scalar(scalar) if scalar.name == "null");
            let implied_default = self.model.branches(type_id).iter().any(is_null).then_some(Value::Null);
            moved_defaults.extend(field.get(MOVED_DEFAULT).map(|moved| (fields.len(), moved.clone())));
            record.fields.push(Field {
                name: name.clone(),
                aliases: strings(&field["aliases"]),
                node: type_id,
                is_required: default.is_none(),
                is_always_written: true,
                has_default_value: field.get("default").is_some_and(|default| !default.is_null()),
                default: field.get("default").cloned().or(implied_default),
                unit: unit_attribute(field),
                ..Field::default()
            });
            fields.push(RecordField { name, type_id, default, moved_default: None });
        }
        for (from, moved) in moved_defaults {
            let old_name = fields[from].name.clone();
            let to = fields.iter().position(|field| moved["to"] == field.name).filter(|to| *to != from);
            let (Some(to), Some(value)) = (to, moved.get("value")) else {
                return Err(format!(
                    "the \"{MOVED_DEFAULT}\" of the field {} needs a \"value\", and another field's name in \"to\"",
                    quoted(&old_name)
                ));
            };
            fields[to].moved_default = Some(MovedDefault { from, value: value.to_string() });
            record.fields[from].default = Some(value.clone());
            record.fields[to].default = Some(value.clone());
            record.fields[to].default_from = Some(old_name);
        }
        Ok((Type::Record(fields), Shape::Record(record)))
    }
}

fn parse_fixed(schema: &Value, name: TypeName) -> Result<(Type, Shape), String> {
    let Some(size) = schema["size"].as_u64().filter(|size| *size <= MAX_FIXED_BYTES) else {
        return Err(format!("{} needs a \"size\" of at most 1 MiB", quoted(&name.full)));
    };
    let size = size as usize;
    Ok((Type::Bytes { fixed_size: Some(size) }, Shape::Fixed { name, size }))
}

fn parse_enum(schema: &Value, name: TypeName) -> Result<(Type, Shape), String> {
    let symbols = strings(&schema["symbols"]);
    let valid_symbols: HashSet<_> = symbols.iter().filter(|symbol| is_valid_name(symbol)).collect();
    let all_are_valid = schema["symbols"].as_array().is_some_and(|all| all.len() == valid_symbols.len());
    let default = schema.get("default");
    let default_is_valid = default.is_none_or(|default| symbols.iter().any(|symbol| default == symbol));
    if !all_are_valid || !default_is_valid {
        return Err(format!(
            "{} needs \"symbols\" that are distinct names, with any default among them",
            quoted(&name.full)
        ));
    }
    Ok((Type::Enum(symbols.clone()), Shape::Enum { name, symbols, has_default: default.is_some() }))
}

/// Ranks a union's branch for the encoder, which tries the lowest rank first.
///
/// Plain JSON does not say which branch a value belongs to. With this order, a number goes to an exact type
/// before a floating point one, and the string `"7"` stays a string even if the union also has a `long`.
fn branch_priority(branch: &Type) -> u8 {
    match branch {
        Type::Enum(_) => 0,
        Type::String { .. } => 1,
        Type::Bytes { .. } | Type::Double => 3,
        Type::Float => 4,
        _ => 2,
    }
}

fn is_valid_name(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn is_valid_full_name(text: &str) -> bool {
    text.split('.').all(is_valid_name)
}

/// Puts the namespace before a name, unless the name already has one.
fn qualify(name: &str, namespace: &str) -> String {
    if name.contains('.') || namespace.is_empty() { name.to_owned() } else { format!("{namespace}.{name}") }
}

/// Returns the strings in a JSON array, and ignores anything else.
fn strings(list: &Value) -> Vec<String> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).map(str::to_owned).collect()
}
