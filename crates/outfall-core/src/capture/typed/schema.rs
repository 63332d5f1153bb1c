//! Kafka Connect's schemas, as its JSON converter writes them.

use super::datum::write_json_text;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Schema {
    pub kind: &'static str,
    pub is_optional: bool,
    pub name: Option<String>,
    pub version: Option<i32>,
    pub doc: Option<&'static str>,
    pub parameters: Vec<(&'static str, String)>,
    /// As JSON.
    pub default: Option<Vec<u8>>,
    pub items: Option<Box<Schema>>,
    pub fields: Vec<(String, Schema)>,
}

impl Schema {
    pub fn of(kind: &'static str) -> Schema {
        Schema { kind, is_optional: true, ..Schema::default() }
    }

    pub fn logical(kind: &'static str, name: String) -> Schema {
        Schema { name: Some(name), version: Some(1), ..Schema::of(kind) }
    }

    pub fn array(items: Schema) -> Schema {
        Schema { items: Some(Box::new(items)), ..Schema::of("array") }
    }

    pub fn record(name: Option<String>, fields: Vec<(String, Schema)>) -> Schema {
        Schema { name, fields, ..Schema::of("struct") }
    }

    pub fn required(self) -> Schema {
        Schema { is_optional: false, ..self }
    }

    pub fn with(mut self, parameter: &'static str, value: impl ToString) -> Schema {
        self.parameters.push((parameter, value.to_string()));
        self
    }

    pub fn with_fields(self, fields: impl IntoIterator<Item = (&'static str, Schema)>) -> Schema {
        Schema {
            fields: fields.into_iter().map(|(name, schema)| (name.to_owned(), schema)).collect(),
            ..self
        }
    }

    /// What stands before a value that carries its schema. A `}` closes it.
    pub fn preamble(&self) -> Vec<u8> {
        let mut out = b"{\"schema\":".to_vec();
        self.write(None, &mut out);
        out.extend_from_slice(b",\"payload\":");
        out
    }

    fn write(&self, field: Option<&str>, out: &mut Vec<u8>) {
        let text = |out: &mut Vec<u8>, before: &str, text: Option<&str>| {
            if let Some(text) = text {
                out.extend_from_slice(before.as_bytes());
                write_json_text(text.as_bytes(), out);
            }
        };
        text(out, "{\"type\":", Some(self.kind));
        if let Some(items) = &self.items {
            out.extend_from_slice(b",\"items\":");
            items.write(None, out);
        } else if self.kind == "struct" {
            out.extend_from_slice(b",\"fields\":[");
            for (at, (name, schema)) in self.fields.iter().enumerate() {
                out.extend((at > 0).then_some(b','));
                schema.write(Some(name), out);
            }
            out.push(b']');
        }
        out.extend_from_slice(if self.is_optional { b",\"optional\":true" } else { b",\"optional\":false" });
        text(out, ",\"name\":", self.name.as_deref());
        out.extend(self.version.iter().flat_map(|version| format!(",\"version\":{version}").into_bytes()));
        text(out, ",\"doc\":", self.doc);
        for (at, (name, value)) in self.parameters.iter().enumerate() {
            text(out, if at == 0 { ",\"parameters\":{" } else { "," }, Some(name));
            text(out, ":", Some(value));
        }
        out.extend((!self.parameters.is_empty()).then_some(b'}'));
        if let Some(default) = &self.default {
            out.extend_from_slice(b",\"default\":");
            out.extend_from_slice(default);
        }
        text(out, ",\"field\":", field);
        out.push(b'}');
    }
}
