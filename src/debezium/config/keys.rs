//! Reads options out of a config, follows their references, and accounts for those that nobody read.
//!
//! No message shows a value that could be a secret.

use std::collections::BTreeSet;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{nearest, quoted};

use super::options::{self, Treatment};
use super::{ConnectConfig, draft};
use crate::config::Environment;

pub struct Keys<'a> {
    config: &'a ConnectConfig,
    source: &'a str,
    pub environment: &'a Environment<'a>,
    hides_secrets: bool,
    asked: BTreeSet<String>,
    problems: Vec<(String, Fault)>,
    warnings: Vec<String>,
    differences: Vec<String>,
}

impl<'a> Keys<'a> {
    pub fn new(
        config: &'a ConnectConfig,
        source: &'a str,
        environment: &'a Environment<'a>,
        hides_secrets: bool,
    ) -> Keys<'a> {
        let (asked, problems, warnings, differences) = Default::default();
        Keys { config, source, environment, hides_secrets, asked, problems, warnings, differences }
    }

    /// `cause` completes the option's name.
    pub fn refuse(&mut self, key: &str, cause: &str, fix: &str) {
        let fault = Fault::new(Code::File, format!("{}: {} {cause}", self.source, quoted(key)), fix);
        if self.problems.iter().all(|(known, _)| known != key) {
            self.problems.push((key.to_owned(), fault));
        }
    }

    /// A difference that is also worth a warning at each start.
    pub fn warn(&mut self, text: String) {
        self.warnings.extend((!self.warnings.contains(&text)).then(|| text.clone()));
        self.differ(text);
    }

    pub fn differ(&mut self, text: impl Into<String>) {
        let text = text.into();
        self.differences.extend((!self.differences.contains(&text)).then_some(text));
    }

    pub fn is_set(&self, key: &str) -> bool {
        self.config.contains_key(key)
    }

    /// An empty value counts as none.
    pub fn has(&self, key: &str) -> bool {
        self.config.get(key).is_some_and(|value| !value.trim().is_empty())
    }

    /// The first of an option's spellings that is set, or else the first.
    pub fn spelling<S: AsRef<str>>(&mut self, names: &[S]) -> String {
        self.asked.extend(names.iter().map(|name| name.as_ref().to_owned()));
        names.iter().map(S::as_ref).find(|name| self.has(name)).unwrap_or(names[0].as_ref()).to_owned()
    }

    /// The rest of each key that starts so.
    pub fn below(&self, prefix: &str) -> Vec<String> {
        self.config.keys().filter_map(|key| key.strip_prefix(prefix)).map(str::to_owned).collect()
    }

    /// In the syntax of a connector file.
    fn portable(&mut self, key: &str) -> Option<String> {
        self.asked.insert(key.to_owned());
        self.translate(key, Some(self.written(key)).filter(|value| !value.trim().is_empty())?)
    }

    /// As it stands in the config.
    pub fn written(&self, key: &str) -> &'a str {
        self.config.get(key).map_or("", |value| value)
    }

    /// A part of the value of `key`, in the syntax of a connector file.
    pub fn translate(&mut self, key: &str, mut rest: &str) -> Option<String> {
        let mut out = String::new();
        while let Some((before, provider, path, after)) = next_reference(rest) {
            let reference = match (provider.to_ascii_lowercase(), path.split_once(':')) {
                (kind, _) if kind.starts_with("env") => format!("env:{}", path.trim_start_matches(':')),
                (kind, Some(_)) if kind.starts_with("file") => format!("properties:{path}"),
                (kind, None) if kind == "file" => format!("file:{path}"),
                (kind, Some((folder, file))) if kind.starts_with("dir") => format!("file:{folder}/{file}"),
                _ => {
                    self.refuse(
                        key,
                        "refers to a config provider that Outfall does not have",
                        "Use ${env:NAME}, ${file:PATH:KEY} or ${directory:FOLDER:FILE}.",
                    );
                    return None;
                }
            };
            // After a `$` a reference would read as an escape, so a NUL keeps them apart until it is resolved.
            out += &format!(
                "{}{}${{{reference}}}",
                draft::inert(before),
                if before.ends_with('$') { "\0" } else { "" }
            );
            rest = after;
        }
        Some(out + &draft::inert(rest))
    }

    fn resolve(&mut self, key: &str, portable: &str) -> Option<String> {
        let recipe = self.environment.recipe(portable);
        let text = recipe.and_then(|it| {
            it.render(|_, value| value.to_owned(), false).map_err(|why| (why, "Correct the reference."))
        });
        text.map(|text| text.replace("$\0", "$")).map_err(|(cause, fix)| self.refuse(key, &cause, fix)).ok()
    }

    /// With its references followed, and without the spaces around it. Empty counts as absent.
    pub fn get(&mut self, key: &str) -> Option<String> {
        let portable = self.portable(key)?;
        Some(self.resolve(key, &portable)?.trim().to_owned()).filter(|text| !text.is_empty())
    }

    pub fn require(&mut self, key: &str) -> Option<String> {
        let value = self.get(key);
        if value.is_none() {
            self.refuse(key, "is missing", "Set it.");
        }
        value
    }

    /// For the connector file's text. A value that is just one reference stays one, so that it is
    /// neither shown nor frozen. Any other goes through `escape`. `variable` marks a secret.
    pub fn carry(&mut self, key: &str, variable: Option<&str>, escape: fn(&str) -> String) -> Option<String> {
        let portable = self.portable(key)?;
        let text = self.resolve(key, &portable)?;
        Some(match variable {
            _ if is_one_reference(&self.config[key]) => portable.trim().to_owned(),
            Some(variable) => self.secret(&escape(&text), variable),
            None => draft::inert(&escape(text.trim())),
        })
    }

    pub fn secret(&self, text: &str, variable: &str) -> String {
        if self.hides_secrets { format!("${{env:{variable}}}") } else { draft::inert(text) }
    }

    /// One of `choices`, in its spelling there. The first is the default.
    pub fn choice(&mut self, key: &str, choices: &[&'static str]) -> &'static str {
        let Some(value) = self.get(key) else { return choices[0] };
        choices.iter().copied().find(|choice| choice.eq_ignore_ascii_case(&value)).unwrap_or_else(|| {
            self.refuse(
                key,
                "has a value that Outfall does not support",
                &format!("Use one of: {}.", choices.join(", ")),
            );
            choices[0]
        })
    }

    pub fn flag(&mut self, key: &str, default: bool) -> bool {
        self.choice(key, &if default { ["true", "false"] } else { ["false", "true"] }) == "true"
    }

    /// A backslash keeps a comma inside an item, as a pattern may need.
    pub fn list(&mut self, key: &str) -> Vec<String> {
        let text = self.get(key).unwrap_or_default().replace("\\,", "\0");
        text.split(',').map(|item| item.trim().replace('\0', ",")).filter(|item| !item.is_empty()).collect()
    }

    /// Returns the problems, the warnings and the differences.
    pub fn finish(mut self) -> (Vec<(String, Fault)>, Vec<String>, Vec<String>) {
        for key in self.config.keys() {
            let (is_read, shown) = (self.asked.contains(key), quoted(key));
            match options::find(key).map(|group| (group.treatment, group.note)) {
                _ if is_read || !self.has(key) => {}
                Some((Treatment::Refused, note)) if !options::is_default(key, &self.config[key]) => {
                    self.refuse(key, "would change the records, and is not supported", note)
                }
                Some((Treatment::Unheeded, note)) if !options::is_default(key, &self.config[key]) => {
                    self.warn(format!("{shown} has no effect. {note}"))
                }
                Some(_) => {}
                None => {
                    let known = self.asked.iter().map(|key| &**key).chain(options::names());
                    let hint = nearest(key, known)
                        .filter(|near| strsim::levenshtein(&key.to_lowercase(), near) <= 3);
                    let hint = hint.map_or(String::new(), |near| format!(" Did you mean \"{near}\"?"));
                    self.warnings.push(format!(
                        "the key {shown} is unknown, and is ignored as Kafka Connect ignores it.{hint}"
                    ));
                }
            }
        }
        (self.problems, self.warnings, self.differences)
    }
}

/// What stands before it, its provider, the rest of it, and what follows. `${name}` is no reference.
fn next_reference(text: &str) -> Option<(&str, &str, &str, &str)> {
    let mut from = 0;
    loop {
        let at = from + text[from..].find("${")?;
        let (inside, after) = text[at + 2..].split_once('}')?;
        match inside.split_once(':') {
            Some((provider, path)) => return Some((&text[..at], provider, path, after)),
            None => from = at + 3 + inside.len(),
        }
    }
}

pub fn is_one_reference(text: &str) -> bool {
    matches!(next_reference(text.trim()), Some(("", _, _, "")))
}

/// A file's value as the API may show it.
pub fn shown(key: &str, value: &str) -> String {
    let key = key.to_ascii_lowercase();
    let is_secret = ["pass", "secret", "jaas", "keystore.key", "user.info", "token", "credential", "salt"]
        .iter()
        .any(|part| key.contains(part));
    let is_known =
        options::find(&key).is_some() || key.starts_with("transforms.") || key.starts_with("predicates.");
    if (is_secret || !is_known) && !is_one_reference(value) { "********".into() } else { value.to_owned() }
}
