//! Protobuf's JSON mapping. The library's own reads numbers as floating point, and its errors quote values and
//! name no path, so it is left only the well-known types.

use std::collections::{HashMap, HashSet};

use outfall_core::json::{Json, Violation};
use prost_reflect::{Cardinality, DynamicMessage, FieldDescriptor, Kind, MapKey, MessageDescriptor, Value};

pub fn message(descriptor: &MessageDescriptor, json: Json<'_>) -> Result<DynamicMessage, Violation> {
    let mut message = DynamicMessage::new(descriptor.clone());
    if descriptor.package_name() == "google.protobuf" {
        match descriptor.get_field(1).filter(|_| descriptor.parent_file().name().ends_with("wrappers.proto"))
        {
            Some(field) => message.set_field(&field, single(&field.kind(), json)?),
            None => {
                if descriptor.parent_file().name().ends_with("struct.proto") {
                    require_doubles(json)?;
                }
                message = DynamicMessage::deserialize(
                    descriptor.clone(),
                    &mut serde_json::Deserializer::from_str(json.raw()),
                )
                .map_err(|_| Violation::must_be(&format!("a {} in its JSON form", descriptor.full_name())))?
            }
        }
        return Ok(message);
    }
    let mut seen = HashSet::new();
    for (name, json) in json.members()? {
        let Some(field) =
            descriptor.get_field_by_name(&name).or_else(|| descriptor.get_field_by_json_name(&name))
        else {
            return Err(Violation::unknown(
                &name,
                descriptor.descriptor_proto().field.iter().map(|field| field.name()),
            ));
        };
        let takes_null = !field.is_list()
            && field.kind().as_message().is_some_and(|kind| kind.full_name() == "google.protobuf.Value");
        if !seen.insert(field.number()) {
            return Err(Violation::new("is there twice").within(name));
        } else if json.is_null() && !takes_null {
            continue;
        } else if field
            .containing_oneof()
            .is_some_and(|oneof| oneof.fields().any(|other| message.has_field(&other)))
        {
            return Err(Violation::new("is a second member of its oneof").within(name));
        }
        message.set_field(&field, value(&field, json).map_err(|breach| breach.within(name))?);
    }
    match descriptor
        .fields()
        .find(|field| field.cardinality() == Cardinality::Required && !message.has_field(field))
    {
        Some(field) => Err(Violation::missing(field.name())),
        None => Ok(message),
    }
}

/// A Struct holds each of its numbers as a double.
fn require_doubles(json: Json<'_>) -> Result<(), Violation> {
    if json.is_number() {
        return json.float::<f64>().map(drop);
    }
    let members = json.members().unwrap_or_default().into_iter().map(|(_, value)| value);
    members
        .chain(json.items().unwrap_or_default())
        .try_for_each(|part| require_doubles(part).map_err(|breach| breach.within('*')))
}

fn value(field: &FieldDescriptor, json: Json<'_>) -> Result<Value, Violation> {
    match field.kind() {
        Kind::Message(entry) if field.is_map() => {
            let (keys, values) = (entry.map_entry_key_field().kind(), entry.map_entry_value_field().kind());
            let mut map = HashMap::new();
            // A map's keys are data, so they are not named.
            for (name, json) in json.members()? {
                let key = match keys {
                    Kind::String => Some(MapKey::String(name.into())),
                    _ => Json::parse(name.as_bytes())
                        .and_then(|key| single(&keys, key))
                        .ok()
                        .and_then(Value::into_map_key),
                };
                let key = key.ok_or_else(|| Violation::new("has a key that is not of the map's type"))?;
                if map.insert(key, single(&values, json).map_err(|breach| breach.within('*'))?).is_some() {
                    return Err(Violation::new("has a key twice"));
                }
            }
            Ok(Value::Map(map))
        }
        kind if field.is_list() => {
            let item = |(at, json)| single(&kind, json).map_err(|breach| breach.within(at));
            json.items()?.into_iter().enumerate().map(item).collect::<Result<_, _>>().map(Value::List)
        }
        kind => single(&kind, json),
    }
}

fn single(kind: &Kind, json: Json<'_>) -> Result<Value, Violation> {
    Ok(match kind {
        Kind::Double => Value::F64(json.float::<f64>()?),
        Kind::Float => Value::F32(json.float::<f32>()?),
        Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => Value::I32(json.integer("a whole number of 32 bits")?),
        Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => Value::I64(json.integer("a whole number of 64 bits")?),
        Kind::Uint32 | Kind::Fixed32 => {
            Value::U32(json.integer("a whole number of 32 bits, without a sign")?)
        }
        Kind::Uint64 | Kind::Fixed64 => {
            Value::U64(json.integer("a whole number of 64 bits, without a sign")?)
        }
        Kind::Bool => Value::Bool(json.boolean()?),
        Kind::String => Value::String(json.text()?.into()),
        Kind::Bytes => Value::Bytes(json.bytes()?.into()),
        Kind::Message(descriptor) => Value::Message(message(descriptor, json)?),
        Kind::Enum(descriptor) => {
            let known = match json.is_number() {
                true => json.integer("").ok().and_then(|number| descriptor.get_value(number)),
                false => json.text().ok().and_then(|name| descriptor.get_value_by_name(&name)),
            };
            Value::EnumNumber(known.ok_or_else(|| Violation::must_be("one of the enum's values"))?.number())
        }
    })
}
