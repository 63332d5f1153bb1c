//! Builds a connector file with `toml_edit`, and remembers which Debezium option each key came from.
//!
//! The user has not seen the generated file. So when the parser finds a problem in it, the message names that
//! option in place of a line number.

use outfall_core::event::Identifier;
use toml::de::{DeTable, DeValue};
use toml_edit::{ArrayOfTables, DocumentMut, Table, Value};

use crate::config::references::escape_references;

/// A section of a connector file, or the whole file. Keys and sections keep the order in which they are added.
///
/// Set each key once, and set all keys before adding the first subsection, which is how TOML orders them.
#[derive(Default)]
pub struct SectionBuilder {
    table: Table,
    /// The option behind each key of this section and its subsections, in the order of the text.
    origins: Vec<String>,
}

pub struct RenderedFile {
    pub text: String,
    /// The offset of each key in `text`, and the option that the key came from.
    pub origins: Vec<(usize, String)>,
}

impl SectionBuilder {
    /// Sets a key that was translated from the option `origin`. In a string, `${...}` counts as a reference.
    pub fn set(&mut self, key: &str, value: impl Into<Value>, origin: &str) {
        self.table.insert(key, toml_edit::value(value));
        self.origins.push(origin.to_owned());
    }

    /// Sets a key to a string in which nothing counts as a reference.
    pub fn set_literal(&mut self, key: &str, text: &str, origin: &str) {
        self.set(key, literal(text), origin);
    }

    /// Adds the section `[name]`.
    pub fn add_section(&mut self, name: &str, section: SectionBuilder) {
        self.table.insert(name, section.table.into());
        self.origins.extend(section.origins);
    }

    /// Adds one `[[name]]` for each of `sections`.
    pub fn add_sections(&mut self, name: &str, sections: Vec<SectionBuilder>) {
        let mut array = ArrayOfTables::new();
        for section in sections {
            array.push(section.table);
            self.origins.extend(section.origins);
        }
        self.table.insert(name, array.into());
    }

    pub fn render(self) -> RenderedFile {
        let text = DocumentMut::from(self.table).to_string();
        // `toml_edit` does not say where it wrote each key, but the parser can find them.
        let mut offsets = Vec::new();
        if let Ok(root) = DeTable::parse(&text) {
            collect_key_offsets(root.get_ref(), &text, &mut offsets);
        }
        offsets.sort_unstable();
        debug_assert_eq!(offsets.len(), self.origins.len(), "each key is set once");
        let origins = offsets.into_iter().zip(self.origins).collect();
        RenderedFile { text, origins }
    }
}

/// Collects the offsets of the keys that start a line. Those are the keys from [`SectionBuilder::set`], since
/// a section's name follows a bracket, and the keys of an inline table follow a brace or a comma.
fn collect_key_offsets(table: &DeTable<'_>, text: &str, offsets: &mut Vec<usize>) {
    for (key, value) in table {
        let offset = key.span().start;
        if offset == 0 || text[..offset].ends_with('\n') {
            offsets.push(offset);
            continue;
        }
        match value.get_ref() {
            DeValue::Table(section) => collect_key_offsets(section, text, offsets),
            DeValue::Array(sections) => {
                for section in sections.iter().filter_map(|section| section.get_ref().as_table()) {
                    collect_key_offsets(section, text, offsets);
                }
            }
            _ => {}
        }
    }
}

/// Returns a string in which nothing counts as a reference.
pub fn literal(text: &str) -> Value {
    escape_references(text).into()
}

/// Returns an array of [`literal`] strings.
pub fn literals(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Value {
    texts.into_iter().map(|text| literal(text.as_ref())).collect()
}

/// Returns a column's name. Debezium takes a leading `"` as part of the name, so such a name is quoted.
pub fn column(name: &str) -> Value {
    if name.starts_with('"') { literal(&Identifier::quote(name)) } else { literal(name) }
}

/// Outfall tries a pattern on `schema.table.column` and on the bare column, and Debezium only on the first. The
/// lookahead for a dot rules out the bare column.
pub fn qualified_columns(patterns: &[String]) -> Value {
    literals(patterns.iter().map(|pattern| format!("(?=.*[.])(?:{pattern})")))
}

#[cfg(test)]
mod tests {
    use toml_edit::InlineTable;

    use super::*;

    #[test]
    fn any_character_survives_in_a_key_and_in_a_value() {
        for character in ('\0'..='\u{a0}').chain(['\u{2028}', '\u{feff}', '😀']) {
            let text = &*format!("a{character}");
            let mut file = SectionBuilder::default();
            file.set(text, InlineTable::from_iter([(text, text)]), "");
            let rendered = file.render().text;
            let root = DeValue::Table(DeTable::parse(&rendered).unwrap().into_inner());
            let value = root.get(text).unwrap().get_ref().get(text).unwrap();
            assert_eq!(value.get_ref().as_str(), Some(text));
        }
    }

    #[test]
    fn each_key_is_traced_to_its_option() {
        let mut outbox = SectionBuilder::default();
        outbox.set("z", InlineTable::from_iter([("inner", "two\nlines = 1")]), "second");
        outbox.set("a.b", true, "third");
        let mut file = SectionBuilder::default();
        file.set_literal("name", "${x}", "first");
        file.add_sections("outbox", vec![outbox]);
        file.add_sections("table", Vec::new());

        let RenderedFile { text, origins } = file.render();
        let options: Vec<_> = origins.iter().map(|(_, option)| option).collect();
        assert_eq!(options, ["first", "second", "third"]);
        for ((offset, _), start) in
            origins.iter().zip(["name = \"$${x}\"\n\n[[outbox]]\n", "z = {", "\"a.b\" = true"])
        {
            assert!(text[*offset..].starts_with(start), "{text}");
        }
    }
}
