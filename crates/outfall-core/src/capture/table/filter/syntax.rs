//! Parses a row filter.
//!
//! ```text
//! filter    = all { OR all }
//! all       = negation { AND negation }
//! negation  = NOT negation | "(" filter ")" | column [ test ]
//! test      = operator literal | [ NOT ] IN "(" literal { "," literal } ")" | IS [ NOT ] ( NULL | TRUE | FALSE )
//! ```

use std::cmp::Ordering;

use crate::event::Identifier;

const MAX_BYTES: usize = 8192;
/// How many parentheses and `NOT`s may enclose a test. This bounds every recursion over a filter.
const MAX_DEPTH: usize = 32;
const KEYWORDS: [&str; 8] = ["and", "or", "not", "in", "is", "null", "true", "false"];

/// A filter as the connector file has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RowFilter {
    pub(super) condition: Condition<(Identifier, Test<Literal>)>,
}

/// Tests of the type `T`, combined with `NOT`, `AND` and `OR`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Condition<T> {
    Test(T),
    Not(Box<Condition<T>>),
    All(Vec<Condition<T>>),
    Any(Vec<Condition<T>>),
}

/// A question about one column's value. `L` is the type of a literal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Test<L> {
    IsNull,
    /// `IS TRUE` or `IS FALSE`. Unlike a comparison, it is false for NULL.
    Is(L),
    Compare(Operator, L),
    In(Vec<L>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operator {
    Equal,
    NotEqual,
    Less,
    AtMost,
    Greater,
    AtLeast,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Literal {
    Boolean(bool),
    Number(String),
    Text(String),
}

impl Operator {
    /// A symbol comes before any symbol that it starts with.
    const SYMBOLS: [(&str, Operator); 7] = [
        ("<>", Operator::NotEqual),
        ("!=", Operator::NotEqual),
        ("<=", Operator::AtMost),
        (">=", Operator::AtLeast),
        ("=", Operator::Equal),
        ("<", Operator::Less),
        (">", Operator::Greater),
    ];

    pub fn holds(self, ordering: Ordering) -> bool {
        match self {
            Operator::Equal => ordering.is_eq(),
            Operator::NotEqual => ordering.is_ne(),
            Operator::Less => ordering.is_lt(),
            Operator::AtMost => ordering.is_le(),
            Operator::Greater => ordering.is_gt(),
            Operator::AtLeast => ordering.is_ge(),
        }
    }

    pub fn needs_order(self) -> bool {
        !matches!(self, Operator::Equal | Operator::NotEqual)
    }
}

impl<T> Condition<T> {
    pub fn tests(&self) -> Vec<&T> {
        match self {
            Condition::Test(test) => vec![test],
            Condition::Not(inner) => inner.tests(),
            Condition::All(parts) | Condition::Any(parts) => {
                parts.iter().flat_map(Condition::tests).collect()
            }
        }
    }

    /// Returns the same condition, with each test converted.
    pub fn try_map<U, E>(&self, convert: &mut impl FnMut(&T) -> Result<U, E>) -> Result<Condition<U>, E> {
        let mut convert_all =
            |parts: &[Self]| parts.iter().map(|part| part.try_map(convert)).collect::<Result<Vec<_>, E>>();
        Ok(match self {
            Condition::All(parts) => Condition::All(convert_all(parts)?),
            Condition::Any(parts) => Condition::Any(convert_all(parts)?),
            Condition::Not(inner) => Condition::Not(Box::new(inner.try_map(convert)?)),
            Condition::Test(test) => Condition::Test(convert(test)?),
        })
    }

    fn negated_if(self, is_negated: bool) -> Condition<T> {
        if is_negated { Condition::Not(Box::new(self)) } else { self }
    }
}

impl RowFilter {
    /// An error completes a sentence that starts with the filter's key. It does not quote the filter, whose literals may
    /// be values of a withheld column.
    pub fn parse(text: &str) -> Result<RowFilter, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("is longer than {MAX_BYTES} bytes"));
        }
        let mut parser = Parser { text, rest: text.trim_ascii_start() };
        let condition = parser.any(0)?;
        if !parser.rest.is_empty() {
            return Err(parser.expected("AND, OR or its end"));
        }
        Ok(RowFilter { condition })
    }

    pub fn reads(&self, column: &str) -> bool {
        self.condition.tests().iter().any(|(name, _)| name.find([column].into_iter()).is_some())
    }

    /// Returns a text that differs between any two filters, except in their spacing and the case of their keywords.
    /// Checkpoints store a digest of it, so its form must not change.
    pub fn fingerprint(&self) -> String {
        fingerprint(&self.condition)
    }
}

fn fingerprint(condition: &Parsed) -> String {
    let list = |parts: &[Parsed]| Vec::from_iter(parts.iter().map(fingerprint)).join(",");
    let literal = |literal: &Literal| match literal {
        Literal::Boolean(value) => value.to_string(),
        Literal::Number(digits) => digits.clone(),
        Literal::Text(text) => Identifier::quote(text),
    };
    match condition {
        Condition::Not(inner) => format!("not({})", fingerprint(inner)),
        Condition::All(parts) => format!("all({})", list(parts)),
        Condition::Any(parts) => format!("any({})", list(parts)),
        Condition::Test((column, test)) => {
            let test = match test {
                Test::IsNull => "null".to_owned(),
                Test::Is(value) => format!("is({})", literal(value)),
                Test::Compare(operator, value) => format!("{}({})", *operator as u8, literal(value)),
                Test::In(values) => format!("in({})", Vec::from_iter(values.iter().map(literal)).join(",")),
            };
            Identifier::quote(&column.text) + &test
        }
    }
}

type Parsed = Condition<(Identifier, Test<Literal>)>;

struct Parser<'a> {
    text: &'a str,
    /// The text that has not been read. It never starts with a space.
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn any(&mut self, depth: usize) -> Result<Parsed, String> {
        let mut parts = vec![self.all(depth)?];
        while self.take_keyword("or") {
            parts.push(self.all(depth)?);
        }
        Ok(if parts.len() == 1 { parts.remove(0) } else { Condition::Any(parts) })
    }

    fn all(&mut self, depth: usize) -> Result<Parsed, String> {
        let mut parts = vec![self.negation(depth)?];
        while self.take_keyword("and") {
            parts.push(self.negation(depth)?);
        }
        Ok(if parts.len() == 1 { parts.remove(0) } else { Condition::All(parts) })
    }

    fn negation(&mut self, depth: usize) -> Result<Parsed, String> {
        if depth > MAX_DEPTH {
            return Err(format!("is nested more than {MAX_DEPTH} levels deep"));
        }
        if self.take_keyword("not") {
            return Ok(self.negation(depth + 1)?.negated_if(true));
        }
        if self.take_symbol("(") {
            let inner = self.any(depth + 1)?;
            self.require_symbol(")")?;
            return Ok(inner);
        }
        let column = self.column()?;
        let (test, is_negated) = self.test()?;
        Ok(Condition::Test((column, test)).negated_if(is_negated))
    }

    /// Reads what follows a column. Also returns whether the test has a `NOT`.
    fn test(&mut self) -> Result<(Test<Literal>, bool), String> {
        if let Some((_, operator)) = Operator::SYMBOLS.iter().find(|(symbol, _)| self.take_symbol(symbol)) {
            return Ok((Test::Compare(*operator, self.literal()?), false));
        }
        if self.take_keyword("is") {
            let is_negated = self.take_keyword("not");
            if self.take_keyword("null") {
                return Ok((Test::IsNull, is_negated));
            }
            let value = self.boolean().ok_or_else(|| self.expected("NULL, TRUE or FALSE"))?;
            return Ok((Test::Is(value), is_negated));
        }
        let is_negated = self.take_keyword("not");
        if self.take_keyword("in") {
            self.require_symbol("(")?;
            let mut values = vec![self.literal()?];
            while self.take_symbol(",") {
                values.push(self.literal()?);
            }
            self.require_symbol(")")?;
            return Ok((Test::In(values), is_negated));
        }
        if is_negated {
            return Err(self.expected("IN"));
        }
        Ok((Test::Compare(Operator::Equal, Literal::Boolean(true)), false))
    }

    fn column(&mut self) -> Result<Identifier, String> {
        if self.rest.starts_with('"') {
            return Ok(Identifier::exact(&self.quoted('"')?));
        }
        let name = self.word().to_ascii_lowercase();
        if !name.starts_with(|c: char| !c.is_ascii_digit()) || KEYWORDS.contains(&&*name) {
            return Err(self.expected("a column"));
        }
        self.advance(name.len());
        Ok(Identifier::new(&name))
    }

    fn literal(&mut self) -> Result<Literal, String> {
        if self.rest.starts_with('\'') {
            return Ok(Literal::Text(self.quoted('\'')?));
        }
        if let Some(value) = self.boolean() {
            return Ok(value);
        }
        let unsigned = self.rest.strip_prefix('-').unwrap_or(self.rest);
        let length = unsigned.find(|c| !is_word_character(c) && c != '.').unwrap_or(unsigned.len());
        let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
        if !unsigned[..length].splitn(2, '.').all(is_digits) {
            return Err(self.expected("a number, text in single quotes, TRUE or FALSE"));
        }
        let number = &self.rest[..self.rest.len() - unsigned.len() + length];
        self.advance(number.len());
        Ok(Literal::Number(number.to_owned()))
    }

    fn boolean(&mut self) -> Option<Literal> {
        [true, false].into_iter().find(|value| self.take_keyword(&value.to_string())).map(Literal::Boolean)
    }

    /// Reads the text between two quotes, in which a doubled quote stands for one.
    fn quoted(&mut self, quote: char) -> Result<String, String> {
        let mut text = String::new();
        let mut rest = &self.rest[1..];
        loop {
            let Some((part, after)) = rest.split_once(quote) else {
                return Err(format!("has a quote at character {} that is never closed", self.place()));
            };
            text.push_str(part);
            let Some(more) = after.strip_prefix(quote) else {
                self.rest = after.trim_ascii_start();
                return Ok(text);
            };
            text.push(quote);
            rest = more;
        }
    }

    /// Returns the next word, without reading it. It is empty if something else comes next.
    fn word(&self) -> &'a str {
        &self.rest[..self.rest.find(|c| !is_word_character(c)).unwrap_or(self.rest.len())]
    }

    fn take_keyword(&mut self, keyword: &str) -> bool {
        let is_next = self.word().eq_ignore_ascii_case(keyword);
        self.advance(if is_next { keyword.len() } else { 0 });
        is_next
    }

    fn take_symbol(&mut self, symbol: &str) -> bool {
        let is_next = self.rest.starts_with(symbol);
        self.advance(if is_next { symbol.len() } else { 0 });
        is_next
    }

    fn require_symbol(&mut self, symbol: &str) -> Result<(), String> {
        if self.take_symbol(symbol) { Ok(()) } else { Err(self.expected(&format!("\"{symbol}\""))) }
    }

    fn advance(&mut self, bytes: usize) {
        self.rest = self.rest[bytes..].trim_ascii_start();
    }

    /// The number of the next character, counted from 1.
    fn place(&self) -> usize {
        self.text[..self.text.len() - self.rest.len()].chars().count() + 1
    }

    fn expected(&self, what: &str) -> String {
        format!("must have {what} at character {}", self.place())
    }
}

fn is_word_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '$' || !c.is_ascii()
}
