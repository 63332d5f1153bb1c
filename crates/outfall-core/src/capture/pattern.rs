//! Regular expressions as Java has them, which choose tables and make topics.

use fancy_regex::{Regex, RegexBuilder};

use super::template::Template;
use crate::event::{Identifier, TableName};
use crate::text::printable;

const MAX_PATTERN_BYTES: usize = 4096;
const MAX_BACKTRACKS: usize = 100_000;

/// It must match the whole of a text.
#[derive(Clone, Debug)]
pub struct Pattern(Regex, String);

fn compile(text: &str) -> Result<Regex, String> {
    if text.len() > MAX_PATTERN_BYTES {
        return Err(format!("it is longer than {MAX_PATTERN_BYTES} bytes"));
    }
    RegexBuilder::new(text)
        .backtrack_limit(MAX_BACKTRACKS)
        .build()
        .map_err(|error| printable(error.to_string().as_bytes()))
}

impl Pattern {
    pub fn new(text: &str) -> Result<Pattern, String> {
        compile(text).and_then(|_| compile(&format!("^(?:{text})$"))).map(|regex| Pattern(regex, text.into()))
    }

    pub fn in_any_case(text: &str) -> Result<Pattern, String> {
        compile(text).and_then(|_| Pattern::new(&format!("(?i:{text})"))).map(|it| Pattern(it.0, text.into()))
    }

    pub fn text(&self) -> &str {
        &self.1
    }

    /// One that takes too long matches, since a table that is taken by mistake is soon noticed.
    pub fn matches(&self, text: &str) -> bool {
        self.0.is_match(text).unwrap_or(true)
    }
}

/// Tables by their names, as `schema.table` without quotes.
#[derive(Clone, Debug)]
pub struct Selector {
    pub any_of: Vec<Pattern>,
    pub none_of: Vec<Pattern>,
    /// It must match the name with this and a dot in front.
    pub prefixed: Option<(String, Pattern)>,
}

impl Selector {
    /// Whether it could match a second table in a schema, as `app\.outbox_.*` could and `.*\.outbox` could not.
    pub fn has_open_table_name(&self) -> bool {
        let is_closed = |pattern: &Pattern| {
            let table = pattern.text().rsplit_once('.').map_or("", |(_, table)| table);
            !table.is_empty() && table.chars().all(|c| c.is_alphanumeric() || c == '_')
        };
        !self.any_of.iter().all(is_closed)
    }

    pub fn selects(&self, table: &TableName) -> bool {
        let name = format!("{}.{}", table.schema, table.name);
        let is_among = |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.matches(&name));
        table.schema != "outfall"
            && is_among(&self.any_of)
            && !is_among(&self.none_of)
            && self
                .prefixed
                .as_ref()
                .is_none_or(|(prefix, pattern)| pattern.matches(&format!("{prefix}.{name}")))
    }
}

/// The table of a section, or its patterns. A table that they have found has both.
#[derive(Clone, Debug, Default)]
pub struct SourceTarget {
    pub schema: Identifier,
    pub table: Identifier,
    pub selector: Option<Selector>,
}

impl SourceTarget {
    pub fn named(schema: Identifier, table: Identifier) -> SourceTarget {
        SourceTarget { schema, table, selector: None }
    }

    pub fn names(&self, table: &TableName) -> bool {
        let is = |typed: &Identifier, name: &str| typed.find([name].into_iter()).is_some();
        is(&self.schema, &table.schema) && is(&self.table, &table.name)
    }

    pub fn selects(&self, table: &TableName) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.selects(table))
    }

    pub fn narrow_to(&mut self, table: &TableName) {
        (self.schema, self.table) = (Identifier::exact(&table.schema), Identifier::exact(&table.name));
    }
}

impl std::fmt::Display for SourceTarget {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.schema, self.table)
    }
}

/// Changes the topics that match a pattern, and leaves the others as they are.
#[derive(Clone, Debug)]
pub struct Rewrite {
    whole: Pattern,
    first: Regex,
    /// Its columns are the pattern's groups.
    pub to: Template,
    groups: Vec<usize>,
}

impl Rewrite {
    pub fn new(pattern: &str, to: Template) -> Result<Rewrite, String> {
        let (whole, first) = (Pattern::new(pattern)?, compile(pattern)?);
        let find = |group: &str| {
            let numbered = group.parse().ok().filter(|number| *number < first.captures_len());
            let found = numbered.or_else(|| first.capture_names().position(|name| name == Some(group)));
            found.ok_or_else(|| format!("it has no group {}", crate::text::quoted(group)))
        };
        let groups = to.columns().iter().map(|group| find(&group.text)).collect::<Result<_, _>>()?;
        Ok(Rewrite { whole, first, to, groups })
    }

    /// `None`: it stays as it is.
    pub fn apply(&self, topic: &[u8]) -> Result<Option<Vec<u8>>, &'static str> {
        const SLOW: &str = "the pattern of `topic_rewrite` takes too long";
        let Ok(topic) = str::from_utf8(topic) else { return Ok(None) };
        if !self.whole.0.is_match(topic).map_err(|_| SLOW)? {
            return Ok(None);
        }
        let Some(found) = self.first.captures(topic).map_err(|_| SLOW)? else { return Ok(None) };
        let span = found.get(0).map_or(0..0, |span| span.range());
        let mut out = Vec::from(&topic[..span.start]);
        self.to.render(&mut out, |n| {
            Ok::<_, &str>(found.get(self.groups[n]).map_or("", |group| group.as_str()).as_bytes())
        })?;
        out.extend_from_slice(&topic.as_bytes()[span.end..]);
        Ok(Some(out))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rewrite_needs_the_whole_topic_to_match_and_replaces_the_first_match() {
        for (pattern, to, topic, expected) in [
            (r"(?<kind>\w+)-v(\d)", "events.{kind}.{2}", "order-v2", Some("events.order.2")),
            (r"(?<kind>\w+)-v(\d)", "events.{kind}", "order-v22", None),
            ("(a+?)", "x{1}", "aaa", Some("xaaa")),
            ("(?!internal).*", "all", "order", Some("all")),
        ] {
            let rewritten =
                Rewrite::new(pattern, Template::parse(to).unwrap()).unwrap().apply(topic.as_bytes());
            assert_eq!(rewritten.unwrap().as_deref(), expected.map(str::as_bytes), "{pattern} {topic}");
        }
        assert!(Rewrite::new("(a)", Template::parse("{2}").unwrap()).unwrap_err().contains("no group"));
        assert!(Pattern::new("a)|(b").is_err());
    }
}
