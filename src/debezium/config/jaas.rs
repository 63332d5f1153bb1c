//! Parses a JAAS entry, such as `a.LoginModule required username="u" password="p";`.

use std::collections::BTreeMap;

pub type JaasOptions = BTreeMap<String, String>;

/// Returns the options of the entry. As in Java, the last of two options with one name wins.
pub fn options(entry: &str) -> JaasOptions {
    let mut options = JaasOptions::new();
    let mut rest = entry;
    while let Some((before, after)) = rest.split_once('=')
        && let Some(name) = before.split_whitespace().next_back()
        && let Some((value, after_value)) = split_value(after.trim_start())
    {
        options.insert(name.to_owned(), value);
        rest = after_value;
    }
    options
}

/// Returns the value at the start of `text`, without its quotes and escapes, and the text after it.
fn split_value(text: &str) -> Option<(String, &str)> {
    let quote = text.chars().next().filter(|c| matches!(c, '"' | '\''));
    let is_end = |c: char| match quote {
        Some(quote) => c == quote,
        None => c == ';' || c.is_whitespace(),
    };
    let mut characters = text.chars();
    if quote.is_some() {
        characters.next();
    }
    let mut value = String::new();
    while let Some(c) = characters.next()
        && !is_end(c)
    {
        value.push(if c == '\\' { unescape(characters.next()?) } else { c });
    }
    Some((value, characters.as_str()))
}

/// Returns the character that a backslash and `c` stand for.
fn unescape(c: char) -> char {
    match c {
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        _ => c,
    }
}
