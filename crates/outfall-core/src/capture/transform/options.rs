//! Reads the options of one step, which have the names and the syntax that they have in Kafka Connect.

use std::collections::BTreeMap;

use crate::capture::pattern::Rewrite;
use crate::capture::template::Template;
use crate::text::closest_match;

/// An option that cannot be used. No text here shows its value.
#[derive(Debug)]
pub struct BadOption {
    pub name: String,
    /// Completes a sentence that starts with the option's name.
    pub cause: String,
    pub fix: String,
}

impl BadOption {
    pub fn new(name: &str, cause: impl Into<String>, fix: impl Into<String>) -> BadOption {
        BadOption { name: name.to_owned(), cause: cause.into(), fix: fix.into() }
    }
}

pub(super) struct Options<'a>(&'a BTreeMap<String, String>);

impl<'a> Options<'a> {
    /// Fails if one of the options is not among those that `class` has.
    pub fn new(
        class: &str,
        known: &[&str],
        values: &'a BTreeMap<String, String>,
    ) -> Result<Options<'a>, BadOption> {
        let Some(unknown) = values.keys().find(|name| !known.contains(&name.as_str())) else {
            return Ok(Options(values));
        };
        let fix = match closest_match(unknown, known.iter().copied()) {
            Some(name) => format!("Did you mean `{name}`?"),
            None if known.is_empty() => "Remove it.".to_owned(),
            None => format!("Its options are {}.", known.join(", ")),
        };
        Err(BadOption::new(unknown, format!("is not an option of {class}"), fix))
    }

    /// Returns the value without the spaces around it, even if it is empty.
    pub fn text(&self, name: &str) -> Option<&'a str> {
        self.0.get(name).map(|value| value.trim())
    }

    /// Returns the value, unless it is empty.
    pub fn get(&self, name: &str) -> Option<&'a str> {
        self.text(name).filter(|value| !value.is_empty())
    }

    pub fn require(&self, name: &str) -> Result<&'a str, BadOption> {
        self.get(name).ok_or_else(|| missing(name))
    }

    pub fn list(&self, name: &str) -> Vec<String> {
        let items = self.get(name).unwrap_or_default().split(',').map(str::trim);
        items.filter(|item| !item.is_empty()).map(str::to_owned).collect()
    }

    pub fn require_list(&self, name: &str) -> Result<Vec<String>, BadOption> {
        Some(self.list(name)).filter(|list| !list.is_empty()).ok_or_else(|| missing(name))
    }

    /// Returns the choice that the value names in any letter case, or else the first choice.
    pub fn choose<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T, BadOption> {
        let Some(value) = self.get(name) else { return Ok(choices[0].1) };
        let found = choices.iter().find(|(choice, _)| choice.eq_ignore_ascii_case(&value.replace('_', "-")));
        found.map(|(_, choice)| *choice).ok_or_else(|| {
            let names = Vec::from_iter(choices.iter().map(|(choice, _)| *choice));
            BadOption::new(
                name,
                "has a value that is not supported",
                format!("Use one of: {}.", names.join(", ")),
            )
        })
    }

    /// Reads a regular expression and its replacement, which has Java's syntax.
    pub fn rewrite(&self, regex: &str, replacement: &str) -> Result<Rewrite, BadOption> {
        let pattern = self.require(regex)?;
        let to = Template::from_java(self.require(replacement)?).ok_or_else(|| {
            BadOption::new(replacement, "is not a valid replacement", "Write a group as $1 or ${name}.")
        })?;
        Rewrite::new(pattern, to)
            .map_err(|why| BadOption::new(regex, format!("cannot be used: {why}"), "Correct it."))
    }

    /// Like [`Options::rewrite`], for a replacement that gives a topic's name.
    pub fn topic_rewrite(&self, regex: &str, replacement: &str) -> Result<Rewrite, BadOption> {
        let rewrite = self.rewrite(regex, replacement)?;
        match rewrite.to.check() {
            Ok(()) => Ok(rewrite),
            Err(rule) => Err(BadOption::new(replacement, format!("cannot be used: {rule}"), "Correct it.")),
        }
    }
}

fn missing(name: &str) -> BadOption {
    BadOption::new(name, "is missing", "Set it.")
}
