//! Builds a Protobuf message from a payload in Protobuf's JSON mapping.
//!
//! prost-reflect has its own reader for this mapping. It reads any number that has a fraction or an exponent as
//! floating point, so it would store `9007199254740993.0` in an `int64` as a different number. Its errors also
//! quote payload values, and do not give the field's path. So it is only used for the well-known types.

use std::collections::{HashMap, HashSet};

use outfall_core::json::{Json, Violation};
use prost_reflect::{
    Cardinality, DynamicMessage, EnumDescriptor, FieldDescriptor, Kind, MapKey, MessageDescriptor, Value,
};

pub fn message(descriptor: &MessageDescriptor, json: Json<'_>) -> Result<DynamicMessage, Violation> {
    if descriptor.package_name() == "google.protobuf" {
        return well_known_message(descriptor, json);
    }
    let mut message = DynamicMessage::new(descriptor.clone());
    let mut seen = HashSet::new();
    for (name, json) in json.members()? {
        let field = find_field(descriptor, &name)?;
        if !seen.insert(field.number()) {
            return Err(Violation::new("is there twice").within(name));
        }
        if json.is_null() && !can_hold_null(&field) {
            continue;
        }
        if let Some(oneof) = field.containing_oneof()
            && oneof.fields().any(|member| message.has_field(&member))
        {
            return Err(Violation::new("is a second member of its oneof").within(name));
        }
        let value = field_value(&field, json).map_err(|violation| violation.within(name))?;
        message.set_field(&field, value);
    }
    for field in descriptor.fields() {
        if field.cardinality() == Cardinality::Required && !message.has_field(&field) {
            return Err(Violation::missing(field.name()));
        }
    }
    Ok(message)
}

/// Finds a field by its name in the schema, or by its JSON name, which is normally in camel case.
fn find_field(descriptor: &MessageDescriptor, name: &str) -> Result<FieldDescriptor, Violation> {
    let field = descriptor.get_field_by_name(name).or_else(|| descriptor.get_field_by_json_name(name));
    field.ok_or_else(|| {
        let known_names = descriptor.descriptor_proto().field.iter().map(|field| field.name());
        Violation::unknown(name, known_names)
    })
}

/// Only a `google.protobuf.Value` can hold a JSON null. For any other field, null means that it is not set.
fn can_hold_null(field: &FieldDescriptor) -> bool {
    !field.is_list()
        && field.kind().as_message().is_some_and(|kind| kind.full_name() == "google.protobuf.Value")
}

/// Builds one of Google's well-known types, such as `Timestamp`, each of which has a JSON form of its own.
fn well_known_message(descriptor: &MessageDescriptor, json: Json<'_>) -> Result<DynamicMessage, Violation> {
    let file = descriptor.parent_file();
    // A wrapper such as `Int64Value` is written as its only field, which must be read exactly.
    if file.name().ends_with("wrappers.proto")
        && let Some(field) = descriptor.get_field(1)
    {
        let mut wrapper = DynamicMessage::new(descriptor.clone());
        wrapper.set_field(&field, single_value(&field.kind(), json)?);
        return Ok(wrapper);
    }
    if file.name().ends_with("struct.proto") {
        check_numbers_are_doubles(json)?;
    }
    DynamicMessage::deserialize(descriptor.clone(), &mut serde_json::Deserializer::from_str(json.raw()))
        .map_err(|_| Violation::must_be(&format!("a {} in its JSON form", descriptor.full_name())))
}

/// A `Struct` stores every number as a double, so this refuses any number that a double would round.
fn check_numbers_are_doubles(json: Json<'_>) -> Result<(), Violation> {
    if json.is_number() {
        json.float::<f64>()?;
        return Ok(());
    }
    let members = json.members().unwrap_or_default().into_iter().map(|(_, value)| value);
    let items = json.items().unwrap_or_default();
    for child in members.chain(items) {
        check_numbers_are_doubles(child).map_err(|violation| violation.within('*'))?;
    }
    Ok(())
}

fn field_value(field: &FieldDescriptor, json: Json<'_>) -> Result<Value, Violation> {
    match field.kind() {
        Kind::Message(entry) if field.is_map() => map_value(&entry, json),
        kind if field.is_list() => list_value(&kind, json),
        kind => single_value(&kind, json),
    }
}

fn map_value(entry: &MessageDescriptor, json: Json<'_>) -> Result<Value, Violation> {
    let key_kind = entry.map_entry_key_field().kind();
    let value_kind = entry.map_entry_value_field().kind();
    let mut map = HashMap::new();
    // A map's keys are payload data, so no error shows them.
    for (name, json) in json.members()? {
        let key = match key_kind {
            Kind::String => MapKey::String(name.into()),
            _ => parse_map_key(&key_kind, &name)
                .ok_or_else(|| Violation::new("has a key that is not of the map's type"))?,
        };
        let value = single_value(&value_kind, json).map_err(|violation| violation.within('*'))?;
        if map.insert(key, value).is_some() {
            return Err(Violation::new("has a key twice"));
        }
    }
    Ok(Value::Map(map))
}

/// Parses an integer or boolean key, which JSON has to write as a string.
fn parse_map_key(kind: &Kind, text: &str) -> Option<MapKey> {
    let json = Json::parse(text.as_bytes()).ok()?;
    single_value(kind, json).ok()?.into_map_key()
}

fn list_value(kind: &Kind, json: Json<'_>) -> Result<Value, Violation> {
    let items = json.items()?;
    let mut values = Vec::with_capacity(items.len());
    for (index, item) in items.into_iter().enumerate() {
        values.push(single_value(kind, item).map_err(|violation| violation.within(index))?);
    }
    Ok(Value::List(values))
}

fn single_value(kind: &Kind, json: Json<'_>) -> Result<Value, Violation> {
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
        Kind::Enum(descriptor) => Value::EnumNumber(enum_number(descriptor, json)?),
    })
}

/// Reads an enum's value by its name or its number. Either must be declared in the schema.
fn enum_number(descriptor: &EnumDescriptor, json: Json<'_>) -> Result<i32, Violation> {
    let value = if json.is_number() {
        json.integer("").ok().and_then(|number| descriptor.get_value(number))
    } else {
        json.text().ok().and_then(|name| descriptor.get_value_by_name(&name))
    };
    value.map(|value| value.number()).ok_or_else(|| Violation::must_be("one of the enum's values"))
}
