//! Translates a Java replacement string, such as `events.$1` or `events.${name}`, into a topic template.

use toml_edit::InlineTable;

use super::option_reader::OptionReader;
use super::toml_builder::{SectionBuilder, literal};

pub struct Replacement {
    pieces: Vec<Piece>,
}

enum Piece {
    Character(char),
    /// The name or number of a group in the regular expression.
    Group(String),
}

impl Replacement {
    /// Parses `text`, which is the value of the option `key`, and refuses that option if it is malformed.
    pub fn read(reader: &mut OptionReader<'_>, key: &str, text: &str) -> Option<Replacement> {
        let replacement = Replacement::parse(text);
        if replacement.is_none() {
            reader.refuse(key, "is not a valid replacement", "Write a group as ${name} or $1.");
        }
        replacement
    }

    /// A literal `{` is rejected. No topic can contain one, and in a template it would start a placeholder.
    fn parse(text: &str) -> Option<Replacement> {
        let mut pieces = Vec::new();
        let mut characters = text.chars();
        while let Some(c) = characters.next() {
            pieces.push(match c {
                '\\' => Piece::Character(characters.next().filter(|escaped| *escaped != '{')?),
                '{' => return None,
                '$' => match characters.next()? {
                    '{' => {
                        let (name, rest) = characters.as_str().split_once('}')?;
                        characters = rest.chars();
                        Piece::Group(name.to_owned())
                    }
                    digit @ '0'..='9' => Piece::Group(digit.to_string()),
                    _ => return None,
                },
                c => Piece::Character(c),
            });
        }
        Some(Replacement { pieces })
    }

    pub fn groups(&self) -> impl Iterator<Item = &str> {
        self.pieces.iter().filter_map(|piece| match piece {
            Piece::Group(group) => Some(group.as_str()),
            Piece::Character(_) => None,
        })
    }

    /// Returns a template in which each group has become `{placeholder}`, with the name that `placeholder` gives.
    pub fn to_template<'a>(&'a self, placeholder: impl Fn(&'a str) -> &'a str) -> String {
        let mut template = String::new();
        for piece in &self.pieces {
            match piece {
                Piece::Character(c) => template.push(*c),
                Piece::Group(group) => template += &format!("{{{}}}", placeholder(group)),
            }
        }
        template
    }

    /// Writes `topic_rewrite`, which applies this replacement to the topics that match `pattern`.
    pub fn write_rewrite(&self, section: &mut SectionBuilder, pattern: &str, origin: &str) {
        let template = self.to_template(|group| group);
        let rewrite = InlineTable::from_iter([("pattern", literal(pattern)), ("to", literal(&template))]);
        section.set("topic_rewrite", rewrite, origin);
    }
}
