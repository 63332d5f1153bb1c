//! Topic templates such as `outbox.event.{aggregatetype}`, and Kafka's rule for topic names.

use std::fmt;

use super::column_path::ColumnPath;
use crate::event::Identifier;

const MAX_TOPIC_BYTES: usize = 249;

/// A topic name with placeholders in braces, each of which names a column.
#[derive(Clone, Debug, Default)]
pub struct Template {
    /// The text before, between and after the placeholders. So this has one more element than `columns`.
    literals: Vec<String>,
    columns: Vec<Identifier>,
}

impl Template {
    pub fn parse(text: &str) -> Result<Template, String> {
        let mut literals = Vec::new();
        let mut columns = Vec::new();
        let mut rest = text.trim();
        while let Some((literal, after)) = rest.split_once('{') {
            let (column, after) = after.split_once('}').ok_or("it has a { without a }")?;
            if column.trim().is_empty() {
                return Err("it has a {} with no column name inside".into());
            }
            literals.push(literal.to_owned());
            columns.push(Identifier::new(column));
            rest = after;
        }
        literals.push(rest.to_owned());
        let template = Template { literals, columns };
        template.check()?;
        Ok(template)
    }

    /// Parses the replacement of a Java regular expression, such as `events.$1` or `events.${name}`. Each group becomes a
    /// placeholder. The result need not be a legal topic name.
    pub fn from_java(text: &str) -> Option<Template> {
        let mut template = Template::default();
        let mut literal = String::new();
        let mut characters = text.chars();
        while let Some(character) = characters.next() {
            if character != '$' {
                literal.push(if character == '\\' { characters.next()? } else { character });
                continue;
            }
            let rest = characters.as_str();
            let (group, after) = match rest.strip_prefix('{') {
                Some(named) => named.split_once('}')?,
                None => rest.split_at_checked(1).filter(|(digit, _)| digit.parse::<u8>().is_ok())?,
            };
            characters = after.chars();
            template.literals.push(std::mem::take(&mut literal));
            template.columns.push(Identifier::new(group));
        }
        template.literals.push(literal);
        Some(template)
    }

    /// Fails unless the template gives a legal topic name when each placeholder is a single letter.
    pub fn check(&self) -> Result<(), &'static str> {
        check_topic_name(self.literals.join("x").as_bytes())
    }

    pub fn literals(&self) -> &[String] {
        &self.literals
    }

    pub fn columns(&self) -> &[Identifier] {
        &self.columns
    }

    /// Reads each placeholder as a path, which it is in the topic of an outbox.
    pub fn paths(&self) -> Vec<ColumnPath> {
        self.columns.iter().map(ColumnPath::new).collect()
    }

    /// The topic, if it does not depend on the row.
    pub fn constant(&self) -> Option<&str> {
        self.columns.is_empty().then(|| &*self.literals[0])
    }

    /// Appends the topic to `out`. `value(n)` returns the value for the n-th placeholder.
    pub fn render<'a, E>(
        &self,
        out: &mut Vec<u8>,
        value: impl Fn(usize) -> Result<&'a [u8], E>,
    ) -> Result<(), E> {
        for (n, literal) in self.literals.iter().enumerate() {
            if n > 0 {
                out.extend_from_slice(value(n - 1)?);
            }
            out.extend_from_slice(literal.as_bytes());
        }
        Ok(())
    }

    /// Whether some row could be sent to `topic`.
    pub fn matches(&self, topic: &str) -> bool {
        let Some(mut rest) = topic.strip_prefix(&self.literals[0]) else { return false };
        let Some((last, middle)) = self.literals[1..].split_last() else { return rest.is_empty() };
        for literal in middle {
            let Some((_, after)) = rest.split_once(literal.as_str()) else { return false };
            rest = after;
        }
        rest.ends_with(last.as_str())
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (literal, column) in self.literals.iter().zip(&self.columns) {
            write!(f, "{literal}{{{column}}}")?;
        }
        f.write_str(self.literals.last().map_or("", |last| last))
    }
}

/// Checks Kafka's rules for a topic name. An illegal name is rejected and not corrected, because two
/// different names could be corrected to the same topic.
pub fn check_topic_name(name: &[u8]) -> Result<(), &'static str> {
    if name.is_empty() || name == b"." || name == b".." {
        Err("a topic name cannot be empty, \".\" or \"..\"")
    } else if name.len() > MAX_TOPIC_BYTES {
        Err("a topic name has at most 249 characters")
    } else if !name.iter().all(|b| b.is_ascii_alphanumeric() || matches!(b, b'.' | b'_' | b'-')) {
        Err("a topic name has only ASCII letters, digits, '.', '_' and '-'")
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn templates_match_the_topics_that_they_can_produce() {
        for (template, topic, expected) in [
            ("events", "events", true),
            ("events", "events.x", false),
            ("outbox.{kind}", "outbox.order", true),
            ("outbox.{kind}", "inbox.order", false),
            ("{a}.to.{b}.v1", "x.to.y.v1", true),
            ("{a}.to.{b}.v1", "x.to.v1", false),
        ] {
            let parsed = Template::parse(template).unwrap();
            assert_eq!(parsed.matches(topic), expected, "{template} {topic}");
            assert_eq!(parsed.to_string(), template);
        }
    }

    #[test]
    fn templates_that_can_make_no_legal_topic_are_refused() {
        for text in ["", "a b.{kind}", "a.{kind", "a.{}", "a}", "events.${kind}", &"x".repeat(250)] {
            assert!(Template::parse(text).is_err(), "{text}");
        }
    }
}
