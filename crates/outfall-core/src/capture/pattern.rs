//! Regular expressions that select tables and rewrite topics. They follow Java's syntax, as Debezium's do.

use std::sync::Arc;

use fancy_regex::{Regex, RegexBuilder};

use super::template::Template;
use crate::event::{Identifier, TableName};
use crate::text::printable;

const MAX_PATTERN_BYTES: usize = 4096;
const MAX_BACKTRACKS: usize = 100_000;

/// A regular expression that must match the whole of a text.
#[derive(Clone, Debug)]
pub struct Pattern {
    /// Each table that a section matches gets a copy of the section, and they all share this.
    anchored: Arc<Regex>,
    /// The pattern as the user wrote it.
    text: String,
}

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
        // The text must be valid on its own. Otherwise `a)|(b` would escape from the anchors.
        compile(text)?;
        Ok(Pattern { anchored: Arc::new(compile(&format!("^(?:{text})$"))?), text: text.into() })
    }

    /// A pattern that ignores letter case.
    pub fn case_insensitive(text: &str) -> Result<Pattern, String> {
        compile(text)?;
        let pattern = Pattern::new(&format!("(?i:{text})"))?;
        Ok(Pattern { text: text.into(), ..pattern })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Whether the pattern matches all of `text`. Reaching the backtracking limit counts as a match, because
    /// a table that is selected by mistake is soon noticed.
    pub fn matches(&self, text: &str) -> bool {
        self.anchored.is_match(text).unwrap_or(true)
    }

    /// Whether the pattern matches `schema.table`, without quotes.
    pub fn matches_table(&self, table: &TableName) -> bool {
        self.matches(&format!("{}.{}", table.schema, table.name))
    }

    /// Whether the pattern matches a column, either as `column` or as `schema.table.column` for one of `tables`.
    pub fn matches_column(&self, tables: &[TableName], column: &str) -> bool {
        let qualified = |table: &TableName| format!("{}.{}.{column}", table.schema, table.name);
        self.matches(column) || tables.iter().any(|table| self.matches(&qualified(table)))
    }

    /// Whether the pattern is just a name, which may be qualified.
    pub fn is_plain_name(&self) -> bool {
        let unescaped = self.text.replace("[.]", ".").replace("\\.", ".");
        unescaped.chars().all(|c| c.is_alphanumeric() || "_.".contains(c))
    }
}

/// Selects tables by matching patterns against `schema.table`, without quotes.
#[derive(Clone, Debug)]
pub struct Selector {
    pub any_of: Vec<Pattern>,
    pub none_of: Vec<Pattern>,
    /// A prefix and one more pattern, which must match `prefix.schema.table`.
    pub prefixed: Option<(String, Pattern)>,
}

impl Selector {
    /// Whether the patterns could match several tables in one schema. For example, `app\.outbox_.*` could,
    /// and `.*\.outbox` could not.
    pub fn may_match_several_tables(&self) -> bool {
        let has_literal_table_name = |pattern: &Pattern| {
            let table = pattern.text().rsplit_once('.').map_or("", |(_, table)| table);
            !table.is_empty() && table.chars().all(|c| c.is_alphanumeric() || c == '_')
        };
        !self.any_of.iter().all(has_literal_table_name)
    }

    /// Whether the table is selected. The tables in Outfall's own schema never are.
    pub fn selects(&self, table: &TableName) -> bool {
        let name = format!("{}.{}", table.schema, table.name);
        let matches_any = |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.matches(&name));
        let matches_prefixed =
            |(prefix, pattern): &(String, Pattern)| pattern.matches(&format!("{prefix}.{name}"));
        table.schema != "outfall"
            && matches_any(&self.any_of)
            && !matches_any(&self.none_of)
            && self.prefixed.as_ref().is_none_or(matches_prefixed)
    }
}

/// The table that a section of the connector file refers to, by name or by patterns. Once the patterns have
/// found a table, its target has both the name and the patterns.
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

    /// Whether the target refers to `table` by name.
    pub fn is_named(&self, table: &TableName) -> bool {
        let refers_to = |identifier: &Identifier, name: &str| {
            // Thousands of sections may be compared with thousands of tables, so most pairs must be ruled out cheaply.
            let may_be_equal = identifier.text.eq_ignore_ascii_case(name) || !name.is_ascii();
            may_be_equal && identifier.find([name].into_iter()).is_some()
        };
        refers_to(&self.table, &table.name) && refers_to(&self.schema, &table.schema)
    }

    /// Whether the target's patterns select `table`.
    pub fn selects(&self, table: &TableName) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.selects(table))
    }

    /// Sets the name to that of a table that the patterns have found.
    pub fn narrow_to(&mut self, table: &TableName) {
        self.schema = Identifier::exact(&table.schema);
        self.table = Identifier::exact(&table.name);
    }
}

impl std::fmt::Display for SourceTarget {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.schema, self.table)
    }
}

/// Renames the topics that match a pattern, and leaves other topics unchanged.
#[derive(Clone, Debug)]
pub struct Rewrite {
    /// Decides whether a topic is rewritten.
    whole: Pattern,
    /// The same pattern without anchors. Its first match is the part of the topic that is replaced.
    unanchored: Regex,
    /// The replacement. Its placeholders are the names or numbers of the pattern's groups.
    pub to: Template,
    /// The group number for each placeholder of `to`.
    groups: Vec<usize>,
}

impl Rewrite {
    pub fn new(pattern: &str, to: Template) -> Result<Rewrite, String> {
        let whole = Pattern::new(pattern)?;
        let unanchored = compile(pattern)?;
        let find = |group: &str| {
            let numbered = group.parse().ok().filter(|number| *number < unanchored.captures_len());
            let found = numbered.or_else(|| unanchored.capture_names().position(|name| name == Some(group)));
            found.ok_or_else(|| format!("it has no group {}", crate::text::quoted(group)))
        };
        let groups = to.columns().iter().map(|group| find(&group.text)).collect::<Result<_, _>>()?;
        Ok(Rewrite { whole, unanchored, to, groups })
    }

    /// Returns the rewritten topic, or `None` if the topic does not match.
    pub fn apply(&self, topic: &str) -> Result<Option<String>, &'static str> {
        const TOO_SLOW: &str = "the pattern that renames its topic takes too long";
        if !self.whole.anchored.is_match(topic).map_err(|_| TOO_SLOW)? {
            return Ok(None);
        }
        let Some(found) = self.unanchored.captures(topic).map_err(|_| TOO_SLOW)? else { return Ok(None) };
        let span = found.get(0).map_or(0..0, |span| span.range());
        let mut out = Vec::from(&topic[..span.start]);
        self.to.render(&mut out, |n| {
            Ok::<_, &str>(found.get(self.groups[n]).map_or("", |group| group.as_str()).as_bytes())
        })?;
        out.extend_from_slice(&topic.as_bytes()[span.end..]);
        Ok(Some(String::from_utf8_lossy(&out).into_owned()))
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
            let rewritten = Rewrite::new(pattern, Template::parse(to).unwrap()).unwrap().apply(topic);
            assert_eq!(rewritten.unwrap().as_deref(), expected, "{pattern} {topic}");
        }
        assert!(Rewrite::new("(a)", Template::parse("{2}").unwrap()).unwrap_err().contains("no group"));
        assert!(Pattern::new("a)|(b").is_err());
    }
}
