//! Reads an Avro schema into a plan and a model. A name that it does not define is looked for on the shelf.

use std::collections::{HashMap, HashSet};

use outfall_core::decimal;
use outfall_core::json::MAX_DIGITS;
use outfall_core::text::quoted;
use serde_json::Value;

use super::{Plan, Slot, Time, Type};
use crate::model::{Field, Id, Model, Name, Rest, Scalar, Shape};
use crate::schema::{DocumentCollector, parse_json};

const PRIMITIVES: [(&str, &[&str], Type); 8] = [
    ("null", &[], Type::Null),
    ("boolean", &[], Type::Boolean),
    ("int", &[], Type::Int(Time::None)),
    ("long", &["int"], Type::Long(Time::None)),
    ("float", &["int", "long"], Type::Float),
    ("double", &["int", "long", "float"], Type::Double),
    ("bytes", &["string"], Type::Bytes(None)),
    ("string", &["bytes"], Type::String { is_uuid: false }),
];
const MAX_FIXED_BYTES: u64 = 1 << 20;
/// Through all of its files.
const MAX_DEPTH: usize = 128;

struct Parser<'a, 'b> {
    shelf: &'a mut DocumentCollector<'b>,
    types: Vec<Type>,
    model: Model,
    /// With the document that defines it.
    named: HashMap<String, (Id, String)>,
    depth: usize,
}

pub fn parse(text: &str, shelf: &mut DocumentCollector<'_>) -> Result<(Plan, Model), String> {
    let mut parser =
        Parser { shelf, types: Vec::new(), model: Model::default(), named: HashMap::new(), depth: 0 };
    let mut whole = parse_json(text)?;
    let root = parser.read(&mut whole, "")?;
    let Parser { types, model, named, .. } = parser;
    let name = named.into_iter().find(|(_, (id, _))| *id == root).map(|(name, _)| name);
    let plan = Plan { types, root, name, whole };
    plan.check_defaults()?;
    Ok((plan, Model { root, ..model }))
}

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn qualify(name: &str, namespace: &str) -> String {
    if name.contains('.') || namespace.is_empty() { name.to_owned() } else { format!("{namespace}.{name}") }
}

fn texts(list: &Value) -> Vec<String> {
    list.as_array().into_iter().flatten().filter_map(|item| Some(item.as_str()?.to_owned())).collect()
}

fn unit(of: &Value) -> Option<String> {
    of.get("x-unit").map(|unit| unit.as_str().map_or_else(|| unit.to_string(), str::to_owned))
}

impl Parser<'_, '_> {
    fn add(&mut self, kind: Type, shape: Shape) -> Id {
        self.types.push(kind);
        self.model.add(shape)
    }

    fn read(&mut self, schema: &mut Value, namespace: &str) -> Result<Id, String> {
        self.depth += 1;
        let id = match schema {
            _ if self.depth > MAX_DEPTH => Err(format!("it nests deeper than {MAX_DEPTH} types")),
            Value::String(_) => self.by_name(schema, namespace),
            Value::Array(branches) => self.union(branches, namespace),
            Value::Object(_) => self.object(schema, namespace),
            _ => Err("a type is missing, or is neither a name, an array nor an object".into()),
        };
        self.depth -= 1;
        id
    }

    fn by_name(&mut self, schema: &mut Value, namespace: &str) -> Result<Id, String> {
        let typed = schema.as_str().unwrap_or_default().to_owned();
        if let Some((name, reads, kind)) = PRIMITIVES.into_iter().find(|(name, ..)| *name == typed) {
            return Ok(self.add(kind, Shape::Scalar(Scalar { name, reads })));
        }
        let full = qualify(&typed, namespace);
        if !full.split('.').all(is_name) {
            return Err(format!("{} is not the name of a type", quoted(&typed)));
        } else if !self.named.contains_key(&full) && !self.named.contains_key(&typed) {
            *schema = parse_json(&self.shelf.open(&full)?)?;
            let id = self.read(schema, "")?;
            if self.named.get(&full).is_none_or(|(defined, _)| *defined != id) {
                return Err("the file defines a type of another full name".into());
            }
            self.shelf.close();
        }
        let (id, document) = self.named.get(&full).unwrap_or_else(|| &self.named[&typed]).clone();
        self.shelf.refer(&document, &document);
        Ok(id)
    }

    fn union(&mut self, branches: &mut [Value], namespace: &str) -> Result<Id, String> {
        let ids =
            branches.iter_mut().map(|branch| self.read(branch, namespace)).collect::<Result<Vec<_>, _>>()?;
        let mut seen = HashSet::new();
        for id in &ids {
            let name = match &self.model.nodes[*id].shape {
                Shape::Scalar(scalar) => scalar.name,
                Shape::Fixed(name, _) | Shape::Enum(name, ..) | Shape::Record(name, ..) => &name.full,
                Shape::Array(_) => "array",
                Shape::Map(_) => "map",
                _ => return Err("a union holds another union".into()),
            };
            if !seen.insert(name) {
                return Err(format!("a union has {} twice", quoted(name)));
            }
        }
        // A number goes where it stays exact, and a string stays one.
        let mut order: Vec<_> = ids.iter().copied().enumerate().collect();
        order.sort_by_key(|(_, id)| match self.types[*id] {
            Type::Enum(_) => 0,
            Type::String { .. } => 1,
            Type::Bytes(_) | Type::Double => 3,
            Type::Float => 4,
            _ => 2,
        });
        let id = self.add(Type::Null, Shape::Union(ids));
        self.types[id] = Type::Union(order, self.model.kind(id));
        Ok(id)
    }

    fn object(&mut self, schema: &mut Value, namespace: &str) -> Result<Id, String> {
        let first_new = self.types.len();
        let id = match schema["type"].as_str().unwrap_or_default() {
            "array" => self
                .read(&mut schema["items"], namespace)
                .map(|id| self.add(Type::Array(id), Shape::Array(id)))?,
            "map" => self
                .read(&mut schema["values"], namespace)
                .map(|id| self.add(Type::Map(id), Shape::Map(id)))?,
            "record" | "error" | "enum" | "fixed" => self.definition(schema, namespace)?,
            "" => return Err("an object's \"type\" is missing, or is not a name".into()),
            _ => self.read(&mut schema["type"], namespace)?,
        };
        if id >= first_new {
            self.model.nodes[id].unit = unit(schema).or(self.model.nodes[id].unit.take());
            self.logical(id, schema)?;
        }
        Ok(id)
    }

    fn definition(&mut self, schema: &mut Value, outer: &str) -> Result<Id, String> {
        let full = qualify(
            schema["name"].as_str().unwrap_or_default(),
            schema["namespace"].as_str().unwrap_or(outer),
        );
        let (namespace, short) = full.rsplit_once('.').unwrap_or(("", &full));
        let id = self.add(Type::Null, Shape::Any);
        if !full.split('.').all(is_name) {
            return Err(format!("{} is not a legal name for a type", quoted(&full)));
        } else if self.named.insert(full.clone(), (id, self.shelf.current().to_owned())).is_some() {
            return Err(format!("it defines {} twice", quoted(&full)));
        }
        let aliases = texts(&schema["aliases"]).iter().map(|alias| qualify(alias, namespace)).collect();
        let (name, refuse) = (Name { full: full.clone(), significant: short.into(), aliases }, |why| {
            format!("{} {why}", quoted(&full))
        });
        // Written out in another file it must not take on the namespace there, and AsyncAPI takes no dot in a name.
        (schema["name"], schema["namespace"]) = (short.into(), namespace.into());
        schema.as_object_mut().map(|keys| keys.remove("aliases"));
        (self.types[id], self.model.nodes[id].shape) = if schema["type"] == "fixed" {
            let size = schema["size"].as_u64().filter(|size| *size <= MAX_FIXED_BYTES);
            let size = size.ok_or_else(|| refuse("needs a \"size\" of at most 1 MiB"))? as usize;
            (Type::Bytes(Some(size)), Shape::Fixed(name, size))
        } else if schema["type"] == "enum" {
            let (symbols, default) = (texts(&schema["symbols"]), schema.get("default"));
            let sound = HashSet::<&String>::from_iter(symbols.iter().filter(|symbol| is_name(symbol)));
            if schema["symbols"].as_array().map(Vec::len) != Some(sound.len())
                || default.is_some_and(|it| !symbols.iter().any(|symbol| it == symbol))
            {
                return Err(refuse("needs \"symbols\" that are distinct names, with any default among them"));
            }
            (Type::Enum(symbols.clone()), Shape::Enum(name, symbols, default.is_some()))
        } else {
            // A union within may already name it.
            self.model.nodes[id].shape = Shape::Record(name.clone(), Vec::new(), Rest::Skipped);
            let fields = schema["fields"].as_array_mut().ok_or_else(|| refuse("needs \"fields\""))?;
            let (slots, fields) = self.fields(fields, namespace)?.into_iter().unzip();
            (Type::Record(slots), Shape::Record(name, fields, Rest::Skipped))
        };
        Ok(id)
    }

    fn fields(&mut self, fields: &mut [Value], namespace: &str) -> Result<Vec<(Slot, Field)>, String> {
        let mut seen = HashSet::new();
        let read = |field: &mut Value| {
            let name = field["name"].as_str().unwrap_or_default().to_owned();
            if !is_name(&name) || !seen.insert(name.clone()) {
                return Err(format!("the field {} has an illegal name, or is there twice", quoted(&name)));
            } else if field.get("logicalType").is_some() {
                return Err(format!(
                    "the field {} has \"logicalType\" beside its type, where Avro ignores it. Move it inside",
                    quoted(&name)
                ));
            }
            let id = self.read(&mut field["type"], namespace)?;
            let (default, aliases) = (field.get("default").map(Value::to_string), texts(&field["aliases"]));
            let (is_needed, unit) = (default.is_none(), unit(field));
            let modelled = Field {
                name: name.clone(),
                aliases,
                node: id,
                is_needed,
                is_always_written: true,
                unit,
                ..Field::default()
            };
            Ok((Slot { name, id, default }, modelled))
        };
        fields.iter_mut().map(read).collect()
    }

    /// One that is unknown is passed over, as Avro has it.
    fn logical(&mut self, id: Id, schema: &Value) -> Result<(), String> {
        let Some(name) = schema["logicalType"].as_str() else { return Ok(()) };
        let (family, unit) = name.rsplit_once('-').unwrap_or((name, ""));
        let unit = [("millis", 1_000_000), ("micros", 1000), ("nanos", 1)]
            .into_iter()
            .find(|(known, _)| *known == unit);
        let mut meaning = Some(name.to_owned());
        self.types[id] = match (&self.types[id], family, unit.map(|(_, nanoseconds)| nanoseconds)) {
            (Type::Int(_), "date", _) => Type::Int(Time::Date),
            (Type::Int(_), "time", Some(unit @ 1_000_000)) => Type::Int(Time::OfDay(unit)),
            (Type::Long(_), "time", Some(unit @ 1000)) => Type::Long(Time::OfDay(unit)),
            (Type::Long(_), "timestamp", Some(unit)) => Type::Long(Time::Instant(unit)),
            (Type::Long(_), "local-timestamp", Some(unit)) => Type::Long(Time::Local(unit)),
            (Type::Bytes(size), "decimal", _) => {
                let (precision, scale) = (
                    schema["precision"].as_u64().unwrap_or(0),
                    schema.get("scale").map_or(Some(0), Value::as_u64),
                );
                let fits =
                    |size| decimal::to_bytes(std::iter::repeat_n(9, precision as usize), false).len() <= size;
                let Some(scale) = scale.filter(|scale| {
                    *scale <= precision
                        && (1..=MAX_DIGITS as u64).contains(&precision)
                        && size.is_none_or(fits)
                }) else {
                    return Err("a decimal needs a precision from 1 to 1000 that its size can hold, and a scale within that".into());
                };
                meaning = Some(format!("decimal with scale {scale}"));
                Type::Decimal { size: *size, precision: precision as usize, scale: scale as u32 }
            }
            (kind, "uuid", _) => {
                meaning = None;
                if matches!(kind, Type::String { .. }) {
                    Type::String { is_uuid: true }
                } else {
                    kind.clone()
                }
            }
            (kind, ..) => kind.clone(),
        };
        self.model.nodes[id].meaning = meaning;
        Ok(())
    }
}
