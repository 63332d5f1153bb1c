//! `Cast` gives some fields, or a whole key or value, another primitive type.

use std::sync::Arc;

use crate::capture::derived::Part;
use crate::capture::transform::kind::{KAFKA, Kind, NULL_DEFAULTS, Parsed, Transform};
use crate::capture::transform::options::{BadOption, Options};
use crate::capture::transform::recipe::Typed;
use crate::capture::transform::record::{Place, Record};
use crate::capture::transform::scalar::Class;
use crate::capture::typed::Schema;

pub const KIND: Kind =
    Kind { name: "Cast", package: KAFKA, has_parts: true, options: &["spec", NULL_DEFAULTS], parse };

/// Each type's name in `spec`, and in a schema.
const TYPES: [(&str, &str); 8] = [
    ("int8", "int8"),
    ("int16", "int16"),
    ("int32", "int32"),
    ("int64", "int64"),
    ("float32", "float"),
    ("float64", "double"),
    ("boolean", "boolean"),
    ("string", "string"),
];

#[derive(Debug)]
struct Cast {
    part: Part,
    /// Each field with its new type. A single entry without a field is for the whole key or value.
    casts: Vec<(Option<String>, &'static str)>,
}

fn parse(options: &Options<'_>, part: Part) -> Parsed {
    let bad = || {
        let fix = "Write it like price:float64,count:int32. The types are int8 to int64, float32, float64, boolean and string.";
        BadOption::new("spec", "is not a type, or a list of fields with their types", fix)
    };
    let entries = options.require_list("spec")?;
    let mut casts = Vec::new();
    for entry in &entries {
        let (field, name) =
            entry.split_once(':').map_or((None, &**entry), |(field, name)| (Some(field.trim()), name));
        let kind = TYPES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim()));
        let (_, kind) = kind.filter(|_| field.is_some() || entries.len() == 1).ok_or_else(bad)?;
        casts.push((field.map(str::to_owned), *kind));
    }
    Ok(Arc::new(Cast { part, casts }))
}

impl Transform for Cast {
    fn apply(&self, place: &Place<'_>, record: &mut Record<'_>) -> Result<(), String> {
        record.reshape(self.part, place, |whole| {
            if let [(None, kind)] = self.casts[..] {
                let like = Schema { items: None, fields: Vec::new(), ..whole.schema.clone() };
                return Ok(cast(whole, None, Schema { kind, ..like }));
            }
            let mut fields = Vec::new();
            for (name, field) in whole.fields()? {
                let field = match self.casts.iter().rfind(|(wanted, _)| wanted.as_ref() == Some(&name)) {
                    Some((_, kind)) => cast(field, Some(&name), Schema::of(kind)),
                    None => field,
                };
                fields.push((name, field));
            }
            Typed::record_like(&whole.schema, fields)
        })
    }
}

fn cast(from: Typed, field: Option<&str>, schema: Schema) -> Typed {
    let class = Class::of(&from.schema);
    let kind = schema.kind;
    let default = from.schema.default.as_deref().and_then(|json| class.read_default(json)?.cast(kind).ok());
    let schema =
        Schema { is_optional: from.schema.is_optional, default: default.map(|it| it.to_json()), ..schema };
    from.convert(field, schema, Box::new(move |datum| class.read(datum)?.cast(kind)))
}
