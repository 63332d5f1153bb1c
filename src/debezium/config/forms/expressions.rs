//! Expands the expressions in Debezium Server's properties: `${NAME}` and `${NAME:default}`.
//!
//! A name is that of an environment variable or of another property. A variable becomes the reference `${env:NAME}`, so that
//! a secret is not copied. `$$` and `\$` stand for a plain `$`.

use std::collections::BTreeMap;

use crate::debezium::config::connect_config::ConnectConfig;

/// The environment variables, by name.
pub type Variables = BTreeMap<String, String>;

const MAX_DEPTH: usize = 16;
/// How much text the expansions of one file may read in all. Properties that repeat each other could otherwise grow without end.
const MAX_READ_BYTES: usize = 4 << 20;

pub(super) struct Expander<'a> {
    properties: &'a ConnectConfig,
    variables: &'a Variables,
    read_bytes: usize,
}

impl<'a> Expander<'a> {
    pub fn new(properties: &'a ConnectConfig, variables: &'a Variables) -> Expander<'a> {
        Expander { properties, variables, read_bytes: 0 }
    }

    /// Returns a property's value, or `None` if neither the file nor a variable sets it.
    ///
    /// The error completes a sentence that starts with the property's name.
    pub fn value(&mut self, name: &str) -> Result<Option<String>, &'static str> {
        self.look_up(name, 0)
    }

    /// A variable wins over the file.
    fn look_up(&mut self, name: &str, depth: usize) -> Result<Option<String>, &'static str> {
        if let Some(variable) = variable_for(name, self.variables) {
            return Ok(Some(format!("${{env:{variable}}}")));
        }
        self.properties.get(name).map(|text| self.expand(text, depth)).transpose()
    }

    fn expand(&mut self, text: &str, depth: usize) -> Result<String, &'static str> {
        self.read_bytes += text.len() + 1;
        if depth > MAX_DEPTH || self.read_bytes > MAX_READ_BYTES {
            return Err("refers to itself, or expands to more than 16 levels or 4 MiB");
        }
        let mut expanded = String::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once('$') {
            rest = after;
            if let Some(unescaped) = before.strip_suffix('\\') {
                expanded += unescaped;
                expanded.push('$');
            } else if let Some(inside) = after.strip_prefix('{') {
                let expression;
                (expression, rest) = split_at_closing_brace(inside).ok_or("has a ${ without a }")?;
                expanded += before;
                expanded += &self.evaluate(expression, depth + 1)?;
            } else {
                expanded += before;
                expanded.push('$');
                rest = after.strip_prefix('$').unwrap_or(after);
            }
        }
        Ok(expanded + rest)
    }

    fn evaluate(&mut self, expression: &str, depth: usize) -> Result<String, &'static str> {
        let (name, default) = match expression.split_once(':') {
            // `${file::PATH}` is the content of a file. The translation refuses any other such handler by name.
            Some((handler, argument)) if argument.starts_with(':') => {
                return Ok(format!("${{{handler}{argument}}}"));
            }
            Some((name, default)) => (name, Some(default)),
            None => (expression, None),
        };
        match (self.look_up(name, depth)?, default) {
            (Some(value), _) => Ok(value),
            (None, Some(default)) => self.expand(default, depth),
            // The translation reports that the variable is not set, with the option that needs it.
            (None, None) => Ok(format!("${{env:{name}}}")),
        }
    }
}

/// Returns the variable that sets a property. For `a.b` it is `a.b`, `a_b` or `A_B`.
pub(super) fn variable_for(name: &str, variables: &Variables) -> Option<String> {
    let with_underscores = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    let upper_case = with_underscores.to_ascii_uppercase();
    [name.to_owned(), with_underscores, upper_case]
        .into_iter()
        .find(|variable| variables.contains_key(variable))
}

/// Splits the text that follows a `${` at the `}` that closes it.
fn split_at_closing_brace(text: &str) -> Option<(&str, &str)> {
    let mut open_braces = 1;
    for (index, brace) in text.match_indices(['{', '}']) {
        open_braces += if brace == "{" { 1 } else { -1 };
        if open_braces == 0 {
            return Some((&text[..index], &text[index + 1..]));
        }
    }
    None
}
