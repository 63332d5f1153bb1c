//! Reads typed values from a TOML table, and records each problem with its line.
//!
//! A method that returns `None` for a bad value has already recorded the problem in the [`Document`], so the
//! caller continues with the next key. serde is not used because it stops at the first problem, and because
//! its messages quote values, which may be passwords.

use std::cell::RefCell;

use outfall_core::capture::Pattern;
use outfall_core::event::Identifier;
use outfall_core::fault::{Code, Fault};
use outfall_core::secret::Secret;
use outfall_core::text::{closest_match, printable, quoted};
use toml::de::{DeTable, DeValue};

use super::environment::Environment;
use super::references::{Escape, Interpolation, verbatim};
use crate::support::credentials::ReloadingSecret;

/// A TOML text that is being read, and the problems found in it so far.
pub struct Document<'a> {
    /// What messages call the document.
    pub file: &'a str,
    pub text: &'a str,
    /// Empty for a file that the user wrote. Line numbers mean nothing in a text that Outfall generated, so
    /// there each entry gives an offset, and the Debezium option that the text from that offset on came from.
    /// If the option is empty, messages name no place.
    pub origins: &'a [(usize, String)],
    pub environment: &'a Environment<'a>,
    /// Each problem, with its offset in `text`.
    pub problems: RefCell<Vec<(usize, Fault)>>,
}

impl Document<'_> {
    /// Records a problem at an offset in the text.
    pub fn report(&self, offset: usize, cause: &str, fix: impl Into<String>) {
        let place = match self.origin(offset) {
            None => format!(", line {}", self.line_number(offset)),
            Some("") => String::new(),
            Some(option) => format!(", from {}", quoted(option)),
        };
        let fault = Fault::new(Code::File, format!("{}{place}: {cause}", self.file), fix);
        self.problems.borrow_mut().push((offset, fault));
    }

    /// Returns the Debezium option that the text at `offset` came from.
    pub fn origin(&self, offset: usize) -> Option<&str> {
        self.origins.iter().rfind(|(start, _)| *start <= offset).map(|(_, option)| option.as_str())
    }

    fn line_number(&self, offset: usize) -> usize {
        self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1
    }
}

/// Returns whether a key, as the user typed it, is `key`. Letter case does not matter, and `-` equals `_`.
pub(super) fn is_same_key(typed: &str, key: &str) -> bool {
    typed.trim().replace('-', "_").eq_ignore_ascii_case(key)
}

/// A TOML table. The caller takes each key that it knows, and then calls [`Section::finish`].
pub struct Section<'a> {
    document: &'a Document<'a>,
    /// The table's dotted path with a dot at the end, such as `kafka.`. Empty for the top of the file.
    prefix: String,
    offset: usize,
    /// The fields that have not been taken yet, in the order of the file.
    unread_fields: Vec<Field<'a>>,
    /// The keys that the caller has asked for. An unknown key may be a misspelling of one.
    known_keys: Vec<&'static str>,
    missing_keys: Vec<MissingKey>,
}

struct MissingKey {
    key: &'static str,
    example: &'static str,
}

impl<'a> Section<'a> {
    pub fn new(
        document: &'a Document<'a>,
        prefix: String,
        offset: usize,
        table: &'a DeTable<'a>,
    ) -> Section<'a> {
        let mut unread_fields = Vec::new();
        for (key, value) in table {
            unread_fields.push(Field {
                document,
                key: key.get_ref(),
                path: format!("{prefix}{}", key.get_ref().trim()),
                offset: key.span().start,
                value: value.get_ref(),
            });
        }
        unread_fields.sort_by_key(|field| field.offset);
        Section { document, prefix, offset, unread_fields, known_keys: Vec::new(), missing_keys: Vec::new() }
    }

    /// Takes a field out of the section, so a second call for the same key returns `None`.
    pub fn get(&mut self, key: &'static str) -> Option<Field<'a>> {
        self.known_keys.push(key);
        let mut matches = self.unread_fields.extract_if(.., |field| is_same_key(field.key, key));
        let first = matches.next();
        for duplicate in matches {
            duplicate.report("is set twice", "Remove one.");
        }
        first
    }

    /// Like [`Section::get`], but [`Section::finish`] reports the key if it is missing, and shows `example`.
    pub fn require(&mut self, key: &'static str, example: &'static str) -> Option<Field<'a>> {
        let field = self.get(key);
        if field.is_none() {
            self.missing_keys.push(MissingKey { key, example });
        }
        field
    }

    /// Takes a key that has a fixed set of values. The first choice is the default.
    pub fn choose<T: Copy>(&mut self, key: &'static str, choices: &[(&str, T)]) -> T {
        self.get(key).and_then(|field| field.choice(choices)).unwrap_or(choices[0].1)
    }

    pub fn flag(&mut self, key: &'static str) -> Option<bool> {
        self.get(key)?.boolean()
    }

    pub fn text(&mut self, key: &'static str) -> Option<String> {
        self.get(key)?.text()
    }

    pub fn list(&mut self, key: &'static str) -> Option<Vec<String>> {
        self.get(key)?.list()
    }

    pub fn column(&mut self, key: &'static str) -> Option<Identifier> {
        Some(Identifier::new(&self.text(key)?))
    }

    pub fn subsection(&mut self, key: &'static str) -> Option<Section<'a>> {
        self.get(key)?.section()
    }

    /// Takes a key whose value is a name. If `is_legal` rejects the name, `rule` is shown as the fix.
    pub fn legal_name(
        &mut self,
        key: &'static str,
        rule: &str,
        is_legal: impl Fn(&str) -> bool,
    ) -> Option<String> {
        let field = self.get(key)?;
        let name = field.text()?;
        if is_legal(&name) { Some(name) } else { field.refuse("is not a legal name", rule) }
    }

    /// Records a problem with the section as a whole. `cause` completes a sentence that starts with its name.
    pub fn report(&self, cause: &str, fix: &str) {
        self.document.report(self.offset, &format!("`{}` {cause}", self.prefix.trim_end_matches('.')), fix);
    }

    /// Reports the keys that nobody took, and the required keys that are missing.
    ///
    /// A misspelt required key is reported once, as unknown, and not also as missing.
    pub fn finish(mut self) {
        for field in &self.unread_fields {
            let suggestion = closest_match(field.key, self.known_keys.iter().copied());
            self.missing_keys.retain(|missing| Some(missing.key) != suggestion);
            let fix = match suggestion {
                Some(key) => format!("Did you mean `{key}`?"),
                None => format!("The keys here are {}.", self.known_keys.join(", ")),
            };
            self.document.report(field.offset, &format!("the key {} is unknown", quoted(&field.path)), fix);
        }
        for MissingKey { key, example } in self.missing_keys {
            let cause = format!("`{}{key}` is missing", self.prefix);
            self.document.report(self.offset, &cause, format!("Add it, as in: {example}"));
        }
    }
}

/// A key and its value.
#[derive(Clone)]
pub struct Field<'a> {
    document: &'a Document<'a>,
    /// The key as the user typed it.
    pub key: &'a str,
    /// The key with the names of its tables, such as `kafka.brokers`.
    path: String,
    offset: usize,
    value: &'a DeValue<'a>,
}

impl<'a> Field<'a> {
    /// Records a problem. `cause` completes a sentence that starts with the key, as in "is set twice".
    pub fn report(&self, cause: &str, fix: impl Into<String>) {
        self.report_without_key(&format!("`{}` {cause}", printable(self.path.as_bytes())), fix);
    }

    /// Records a problem at this field's line, without putting the key in front of `cause`.
    pub fn report_without_key(&self, cause: &str, fix: impl Into<String>) {
        self.document.report(self.offset, cause, fix);
    }

    /// Returns the Debezium option that this field was translated from, if it was.
    pub fn origin(&self) -> Option<&'a str> {
        self.document.origin(self.offset).filter(|option| !option.is_empty())
    }

    /// Like [`Field::report`], but returns `None` for the caller to return in place of the value.
    pub fn refuse<T>(&self, cause: &str, fix: &str) -> Option<T> {
        self.report(cause, fix);
        None
    }

    fn expected<T>(&self, description: &str) -> Option<T> {
        self.refuse(&format!("must be {description}"), "Correct its value.")
    }

    /// Returns the string, untrimmed, with its references resolved and their values passed through `escape`.
    ///
    /// If the string refers to files, the result reads them again each time it is used.
    pub fn reloading_text(&self, escape: Escape) -> Option<ReloadingSecret> {
        let DeValue::String(written) = self.value else { return self.expected("text in quotes") };
        let interpolation = match Interpolation::parse(written, self.document.environment) {
            Ok(interpolation) => interpolation,
            Err(error) => return self.refuse(&error.cause, error.fix),
        };
        let text = match interpolation.render(escape) {
            Ok(text) => text,
            Err(cause) => {
                return self.refuse(&cause, "A relative path starts at the connector file's folder.");
            }
        };
        if text.contains('\0') {
            return self.expected("text without a NUL character");
        }
        if !interpolation.can_reload() {
            return Some(ReloadingSecret::fixed(text));
        }
        let key = printable(self.path.as_bytes());
        let reload =
            move || interpolation.reload(escape).map(Secret::new).map_err(|why| format!("`{key}` {why}"));
        Some(ReloadingSecret::new(Secret::new(text), reload))
    }

    /// Like [`Field::scalar`], but the result reads the files that it refers to again each time it is used.
    pub fn reloading_scalar(&self) -> Option<ReloadingSecret> {
        match self.value {
            DeValue::String(_) => self.reloading_text(verbatim),
            _ => self.scalar().map(ReloadingSecret::fixed),
        }
    }

    fn untrimmed_text(&self) -> Option<String> {
        Some(self.reloading_text(verbatim)?.initial().to_owned())
    }

    /// Returns the string without the spaces around it. An empty string is a problem.
    pub fn text(&self) -> Option<String> {
        let text = self.untrimmed_text()?.trim().to_owned();
        if text.is_empty() { self.expected("text that is not empty") } else { Some(text) }
    }

    /// Returns a string, a number or a boolean as text.
    pub fn scalar(&self) -> Option<String> {
        match self.value {
            DeValue::String(_) => self.untrimmed_text(),
            DeValue::Boolean(flag) => Some(flag.to_string()),
            DeValue::Float(number) => Some(number.as_str().to_owned()),
            DeValue::Integer(number) => match i64::from_str_radix(number.as_str(), number.radix()) {
                Ok(number) => Some(number.to_string()),
                Err(_) => self.expected("a smaller number"),
            },
            _ => self.expected("a single value"),
        }
    }

    pub fn boolean(&self) -> Option<bool> {
        match self.scalar()?.trim().to_ascii_lowercase().parse() {
            Ok(flag) => Some(flag),
            Err(_) => self.expected("true or false"),
        }
    }

    /// Returns a whole number from 1 to `max`.
    pub fn count(&self, max: i32) -> Option<i32> {
        match self.scalar()?.trim().parse() {
            Ok(count) if (1..=max).contains(&count) => Some(count),
            _ => self.expected(&format!("a whole number from 1 to {max}")),
        }
    }

    /// Returns the choice that the value names. Letter case does not matter, and `_` equals `-`.
    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Option<T> {
        let text = self.scalar()?.trim().replace('_', "-");
        if let Some((_, choice)) = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&text)) {
            return Some(*choice);
        }
        let names: Vec<_> = choices.iter().map(|(name, _)| format!("\"{name}\"")).collect();
        self.expected(&names.join(" or "))
    }

    /// Returns the items of a list, which may be written as `["a", "b"]` or as `"a, b"`.
    pub fn list(&self) -> Option<Vec<String>> {
        let mut list = Vec::new();
        for item in self.items() {
            let text = item.text()?;
            list.extend(text.split(',').map(str::trim).filter(|part| !part.is_empty()).map(str::to_owned));
        }
        Some(list)
    }

    /// Compiles one regular expression, or an array of them, with `Pattern::new` or `Pattern::case_insensitive`.
    pub fn patterns(&self, compile: fn(&str) -> Result<Pattern, String>) -> Option<Vec<Pattern>> {
        let mut patterns = Vec::new();
        for item in self.items() {
            match compile(&item.text()?) {
                Ok(pattern) => patterns.push(pattern),
                Err(why) => {
                    return item.refuse(&format!("is not a regular expression: {why}"), "Correct it.");
                }
            }
        }
        Some(patterns)
    }

    /// Returns whether the value is the boolean `false`, which turns off a key that usually names a column.
    pub fn is_false(&self) -> bool {
        matches!(self.value, DeValue::Boolean(false))
    }

    /// Returns the items of an array. Any other value counts as an array with one item.
    pub fn items(&self) -> impl Iterator<Item = Field<'a>> + use<'a> {
        let items = match self.value {
            DeValue::Array(items) => items
                .iter()
                .map(|item| Field { offset: item.span().start, value: item.get_ref(), ..self.clone() })
                .collect(),
            _ => vec![self.clone()],
        };
        items.into_iter()
    }

    pub fn is_section(&self) -> bool {
        self.value.is_table()
    }

    pub fn section(&self) -> Option<Section<'a>> {
        let DeValue::Table(table) = self.value else { return self.expected("a table of keys") };
        Some(Section::new(self.document, format!("{}.", self.path), self.offset, table))
    }

    /// Flattens a table into its values and their dotted names, so that `linger.ms` equals `"linger.ms"`.
    ///
    /// The TOML parser limits the depth of nesting, and so of this recursion.
    pub fn leaves(&self) -> Vec<(String, Field<'a>)> {
        let Some(section) = self.section() else { return Vec::new() };
        let mut leaves = Vec::new();
        for field in section.unread_fields {
            if field.is_section() {
                for (name, leaf) in field.leaves() {
                    leaves.push((format!("{}.{name}", field.key), leaf));
                }
            } else {
                leaves.push((field.key.to_owned(), field));
            }
        }
        leaves
    }
}
