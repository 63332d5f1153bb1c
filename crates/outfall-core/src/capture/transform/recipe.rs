//! How a step builds a value from the one before it.

use crate::capture::typed::{Datum, Schema, time};
use crate::text::quoted;

/// Converts a value that is not null. An error is a clause such as "is not a number", and must not show the value.
pub type Conversion = Box<dyn Fn(&Datum<'_>) -> Result<Datum<'static>, &'static str> + Send + Sync>;

/// A schema, and the way to build a value of it.
pub struct Typed {
    pub schema: Schema,
    pub recipe: Recipe,
}

pub enum Recipe {
    /// A part of the previous value. An empty path takes all of it.
    Take(Vec<FieldPlace>),
    Constant(Datum<'static>),
    Struct(Vec<(String, Recipe)>),
    /// `subject` is what an error calls the value, such as `the field "price"`.
    Convert {
        from: Box<Recipe>,
        subject: String,
        conversion: Conversion,
    },
    /// The record's partition.
    Partition,
    /// The record's timestamp.
    Timestamp,
}

/// Where a field is in its struct.
#[derive(Clone, Copy)]
pub struct FieldPlace {
    index: usize,
    field_count: usize,
}

/// What a recipe can read from a record besides the previous value.
#[derive(Clone, Copy)]
pub struct RecordFacts {
    pub partition: Option<i32>,
    pub timestamp_ms: Option<i64>,
    /// A conversion that fails gives an empty text.
    pub is_lenient: bool,
}

impl Typed {
    /// The previous value, unchanged.
    pub fn whole(schema: Schema) -> Typed {
        Typed { schema, recipe: Recipe::Take(Vec::new()) }
    }

    pub fn constant(schema: Schema, datum: Datum<'static>) -> Typed {
        Typed { schema, recipe: Recipe::Constant(datum) }
    }

    /// A struct of `fields`. It has the name, the version, the description and the parameters of `like`, and is required.
    pub fn record(like: &Schema, fields: Vec<(String, Typed)>) -> Result<Typed, String> {
        let mut schema = Schema { is_optional: false, default: None, fields: Vec::new(), ..like.clone() };
        let mut recipes = Vec::new();
        for (name, field) in fields {
            if schema.fields.iter().any(|(earlier, _)| *earlier == name) {
                return Err(format!("two fields would have the name {}", quoted(&name)));
            }
            schema.fields.push((name.clone(), field.schema));
            recipes.push((name, field.recipe));
        }
        Ok(Typed { schema, recipe: Recipe::Struct(recipes) })
    }

    /// Like [`Typed::record`], but the struct is optional if `like` is.
    pub fn record_like(like: &Schema, fields: Vec<(String, Typed)>) -> Result<Typed, String> {
        let mut record = Typed::record(like, fields)?;
        record.schema.is_optional = like.is_optional;
        Ok(record)
    }

    /// The fields of a struct that is taken from the previous value.
    pub fn fields(&self) -> Result<Vec<(String, Typed)>, String> {
        let (Recipe::Take(path), "struct") = (&self.recipe, self.schema.kind) else {
            return Err(format!("it needs a struct with fields, and has the type {}", self.schema.kind));
        };
        let field_count = self.schema.fields.len();
        let field = |(index, (name, schema)): (usize, &(String, Schema))| {
            let path = path.iter().copied().chain([FieldPlace { index, field_count }]).collect();
            (name.clone(), Typed { schema: schema.clone(), recipe: Recipe::Take(path) })
        };
        Ok(self.schema.fields.iter().enumerate().map(field).collect())
    }

    pub fn field(&self, name: &str) -> Result<Typed, String> {
        let found = self.fields()?.into_iter().find(|(other, _)| other == name);
        found.map(|(_, field)| field).ok_or_else(|| format!("there is no field {}", quoted(name)))
    }

    /// Converts the value to one of `schema`. `field` is its name, if it is a field. A null stays null.
    pub fn convert(self, field: Option<&str>, schema: Schema, conversion: Conversion) -> Typed {
        let subject = field.map_or("the value".to_owned(), |name| format!("the field {}", quoted(name)));
        Typed { schema, recipe: Recipe::Convert { from: Box::new(self.recipe), subject, conversion } }
    }
}

impl Recipe {
    /// Builds the value from `previous`, which is a key or a value.
    pub fn follow<'a>(&'a self, previous: &Datum<'a>, record: RecordFacts) -> Result<Datum<'a>, String> {
        Ok(match self {
            Recipe::Take(path) => take(previous, path)?.clone(),
            Recipe::Constant(datum) => datum.clone(),
            Recipe::Struct(fields) => {
                let field = |(name, recipe): &'a (String, Recipe)| {
                    Ok::<_, String>((name.as_str().into(), recipe.follow(previous, record)?))
                };
                Datum::Struct(fields.iter().map(field).collect::<Result<_, _>>()?)
            }
            Recipe::Convert { from, subject, conversion } => match from.follow(previous, record)? {
                Datum::Null => Datum::Null,
                datum => match conversion(&datum) {
                    Ok(converted) => converted,
                    Err(_) if record.is_lenient => Datum::text(""),
                    Err(why) => return Err(format!("{subject} {why}")),
                },
            },
            Recipe::Partition => record.partition.map_or(Datum::Null, Datum::number),
            Recipe::Timestamp => record.timestamp_ms.and_then(time::connect_timestamp).unwrap_or(Datum::Null),
        })
    }
}

/// A field of a null struct is null.
fn take<'d, 'a>(mut datum: &'d Datum<'a>, path: &[FieldPlace]) -> Result<&'d Datum<'a>, String> {
    for place in path {
        datum = match datum {
            Datum::Null => break,
            Datum::Struct(fields) if fields.len() == place.field_count => &fields[place.index].1,
            _ => return Err("a struct holds a placeholder or a special value in place of its fields".into()),
        };
    }
    Ok(datum)
}
