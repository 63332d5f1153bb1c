//! Reads the options of one converter, which all start with the name of the option that names its class.

use outfall_core::text::quoted;

use super::super::option_reader::OptionReader;

pub struct ConverterOptions<'r, 'a> {
    pub reader: &'r mut OptionReader<'a>,
    /// For example `value.converter.`.
    prefix: String,
}

impl<'r, 'a> ConverterOptions<'r, 'a> {
    pub fn new(reader: &'r mut OptionReader<'a>, class_key: &str) -> ConverterOptions<'r, 'a> {
        ConverterOptions { reader, prefix: format!("{class_key}.") }
    }

    /// Returns the key under which the config has the option `name`.
    pub fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn get(&mut self, name: &str) -> Option<String> {
        self.reader.get(&self.key(name))
    }

    pub fn flag(&mut self, name: &str) -> Option<bool> {
        self.reader.flag(&self.key(name))
    }

    /// Returns the option's key if it is set to `value`.
    pub fn key_if(&mut self, name: &str, value: bool) -> Option<String> {
        (self.flag(name) == Some(value)).then(|| self.key(name))
    }

    pub fn refuse(&mut self, name: &str, cause: &str, fix: &str) {
        self.reader.refuse(&self.key(name), cause, fix);
    }

    /// Refuses the option if it is set to anything but one of `supported`. A class is given without its package.
    pub fn allow_only(&mut self, name: &str, supported: &[&str], cause: &str, fix: &str) {
        let is_supported =
            |value: &str| supported.iter().any(|it| it.eq_ignore_ascii_case(class_name(value)));
        if self.get(name).is_some_and(|value| !is_supported(&value)) {
            self.refuse(name, cause, fix);
        }
    }

    /// Refuses every option that is set and whose name starts with `start`.
    pub fn refuse_all(&mut self, start: &str, cause: &str, fix: &str) {
        for rest in self.reader.names_under(&self.key(start)) {
            self.allow_only(&format!("{start}{rest}"), &[], cause, fix);
        }
    }

    /// Accepts every option whose name starts with one of `starts`, which are separated by spaces.
    pub fn ignore_all(&mut self, starts: &str) {
        for start in starts.split(' ') {
            for rest in self.reader.names_under(&self.key(start)) {
                self.reader.ignore(&self.key(&format!("{start}{rest}")));
            }
        }
    }

    /// Call this last. A converter ignores the options that it does not know.
    pub fn warn_of_unknown(&mut self) {
        for name in self.reader.names_under(&self.prefix) {
            let key = self.key(&name);
            if self.reader.is_set(&key) && !self.reader.was_read(&key) {
                self.reader.warn(&format!(
                    "{} is not a known option of this converter, and is ignored.",
                    quoted(&key)
                ));
            }
        }
    }
}

/// Returns the name of a Java class without its package.
pub fn class_name(class: &str) -> &str {
    class.rsplit('.').next().unwrap_or(class)
}
