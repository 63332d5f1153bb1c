//! The text of a connector file in the making. A TOML serializer would lose the order of its keys.

#[derive(Default)]
pub struct Draft {
    pub text: String,
    pub origins: Vec<(usize, String)>,
}

impl Draft {
    pub fn section(&mut self, heading: &str) {
        self.text += &format!("\n{heading}\n");
    }

    /// `value` is TOML.
    pub fn set(&mut self, key: &str, value: impl std::fmt::Display, origin: &str) {
        self.origins.push((self.text.len(), origin.to_owned()));
        self.text += &format!("{} = {value}\n", name(key));
    }

    pub fn text(&mut self, key: &str, text: &str, origin: &str) {
        self.set(key, literal(text), origin);
    }
}

/// A string in which references are followed.
pub fn string(text: &str) -> String {
    toml::Value::from(text).to_string()
}

/// Text in which nothing counts as a reference.
pub fn inert(text: &str) -> String {
    text.replace("${", "$${")
}

pub fn literal(text: &str) -> String {
    string(&inert(text))
}

/// JSON's escapes are TOML's, but that JSON leaves DEL as it is.
fn name(key: &str) -> String {
    let is_bare = !key.is_empty() && key.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b));
    if is_bare { key.to_owned() } else { serde_json::Value::from(key).to_string().replace('\x7f', "\\u007f") }
}

pub fn list(items: impl IntoIterator<Item = String>) -> String {
    format!("[{}]", Vec::from_iter(items).join(", "))
}

pub fn table<K: AsRef<str>>(members: impl IntoIterator<Item = (K, String)>) -> String {
    let members = members.into_iter().map(|(key, value)| format!("{} = {value}", name(key.as_ref())));
    format!("{{ {} }}", Vec::from_iter(members).join(", "))
}

/// A column by its exact name, as Debezium takes it.
pub fn column(name: &str) -> String {
    literal(&if name.starts_with('"') {
        outfall_core::event::Identifier::quote(name)
    } else {
        name.to_owned()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_character_survives_in_a_key_and_in_a_value() {
        for text in ('\0'..='\u{a0}').chain(['\u{2028}', '\u{feff}', '😀']).map(|it| format!("a{it}")) {
            let mut draft = Draft::default();
            draft.set(&text, table([(&text, string(&text))]), "");
            assert_eq!(draft.text.parse::<toml::Table>().unwrap()[&text][&text].as_str(), Some(&*text));
        }
    }
}
