//! Reads typed values out of one TOML table, and notes each problem with its line.
//!
//! serde would stop at the first problem, and its messages quote values.

use std::cell::RefCell;

use outfall_core::capture::Pattern;
use outfall_core::event::Identifier;
use outfall_core::fault::{Code, Fault};
use outfall_core::secret::Secret;
use outfall_core::text::{nearest, printable, quoted};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::substitute::{Environment, Escape};
use crate::support::credentials::ReloadingSecret;

pub struct Document<'a> {
    pub file: &'a str,
    pub text: &'a str,
    /// For a text that its user has not seen: from each offset on, the option that it came from.
    pub origins: &'a [(usize, String)],
    pub environment: &'a Environment<'a>,
    /// Each with its offset in `text`.
    pub problems: RefCell<Vec<(usize, Fault)>>,
}

impl Document<'_> {
    pub fn report(&self, at: usize, cause: &str, fix: impl Into<String>) {
        let place = match self.origin(at) {
            None => {
                format!(", line {}", self.text.bytes().take(at).filter(|byte| *byte == b'\n').count() + 1)
            }
            Some("") => String::new(),
            Some(option) => format!(", from {}", quoted(option)),
        };
        self.problems
            .borrow_mut()
            .push((at, Fault::new(Code::File, format!("{}{place}: {cause}", self.file), fix)));
    }

    pub fn origin(&self, at: usize) -> Option<&str> {
        self.origins.iter().rfind(|(start, _)| *start <= at).map(|(_, option)| &**option)
    }
}

/// A key and its value.
#[derive(Clone)]
pub struct Field<'a> {
    document: &'a Document<'a>,
    pub key: &'a str,
    path: String,
    at: usize,
    value: &'a DeValue<'a>,
}

pub struct Section<'a> {
    document: &'a Document<'a>,
    /// Empty, or ending in a dot.
    prefix: String,
    at: usize,
    /// The fields that nobody has asked for yet.
    pub fields: Vec<Field<'a>>,
    known: Vec<&'static str>,
    missing: Vec<(&'static str, &'static str)>,
}

impl<'a> Section<'a> {
    pub fn new(document: &'a Document<'a>, prefix: String, at: usize, table: &'a DeTable<'a>) -> Section<'a> {
        let field = |(key, value): (&'a Spanned<_>, &'a Spanned<DeValue<'a>>)| {
            let name: &'a std::borrow::Cow<'a, str> = key.get_ref();
            Field {
                document,
                key: name,
                path: format!("{prefix}{}", name.trim()),
                at: key.span().start,
                value: value.get_ref(),
            }
        };
        let mut fields: Vec<_> = table.iter().map(field).collect();
        fields.sort_by_key(|field| field.at);
        Section { document, prefix, at, fields, known: Vec::new(), missing: Vec::new() }
    }

    /// Letter case does not matter, and `-` is as good as `_`.
    pub fn get(&mut self, key: &'static str) -> Option<Field<'a>> {
        self.known.push(key);
        let mut found =
            self.fields.extract_if(.., |field| field.key.trim().replace('-', "_").eq_ignore_ascii_case(key));
        let first = found.next();
        found.for_each(|again| again.report("is set twice", "Remove one."));
        first
    }

    pub fn require(&mut self, key: &'static str, example: &'static str) -> Option<Field<'a>> {
        let field = self.get(key);
        self.missing.extend(field.is_none().then_some((key, example)));
        field
    }

    /// The first choice is the default.
    pub fn choose<T: Copy>(&mut self, key: &'static str, choices: &[(&str, T)]) -> T {
        self.get(key).and_then(|field| field.choice(choices)).unwrap_or(choices[0].1)
    }

    pub fn flag(&mut self, key: &'static str) -> Option<bool> {
        self.get(key)?.boolean()
    }

    pub fn column(&mut self, key: &'static str) -> Option<Identifier> {
        Some(Identifier::new(&self.get(key)?.text()?))
    }

    /// Reports the keys that were not asked for, and the required ones that none of them is a slip for.
    pub fn finish(mut self) {
        for field in &self.fields {
            let near = nearest(field.key, self.known.iter().copied());
            self.missing.retain(|(key, _)| Some(*key) != near);
            let fix = near.map_or_else(
                || format!("The keys here are {}.", self.known.join(", ")),
                |near| format!("Did you mean `{near}`?"),
            );
            self.document.report(field.at, &format!("the key {} is unknown", quoted(&field.path)), fix);
        }
        for (key, example) in self.missing {
            self.document.report(
                self.at,
                &format!("`{}{key}` is missing", self.prefix),
                format!("Add it, as in: {example}"),
            );
        }
    }
}

impl<'a> Field<'a> {
    /// `cause` completes the key's name.
    pub fn report(&self, cause: &str, fix: impl Into<String>) {
        self.report_plainly(&format!("`{}` {cause}", printable(self.path.as_bytes())), fix);
    }

    pub fn report_plainly(&self, cause: &str, fix: impl Into<String>) {
        self.document.report(self.at, cause, fix);
    }

    /// Reports, and stands for the value that there is not.
    pub fn refuse<T>(&self, cause: &str, fix: &str) -> Option<T> {
        self.report(cause, fix);
        None
    }

    fn wrong<T>(&self, wanted: &str) -> Option<T> {
        self.refuse(&format!("must be {wanted}"), "Correct its value.")
    }

    /// The text as it is written, with `escape` applied to whatever is substituted. It follows its files.
    pub fn live_text(&self, escape: Escape) -> Option<ReloadingSecret> {
        let DeValue::String(text) = self.value else { return self.wrong("text in quotes") };
        let recipe =
            self.document.environment.recipe(text).map_err(|(cause, fix)| self.report(&cause, fix)).ok()?;
        let fix = "A relative path starts at the connector file's folder.";
        let text = recipe.render(escape, false).map_err(|cause| self.report(&cause, fix)).ok()?;
        if text.contains('\0') {
            return self.wrong("text without a NUL character");
        } else if !recipe.can_change() {
            return Some(ReloadingSecret::fixed(text));
        }
        let key = printable(self.path.as_bytes());
        let read =
            move || recipe.render(escape, true).map(Secret::new).map_err(|why| format!("`{key}` {why}"));
        Some(ReloadingSecret::new(Secret::new(text), read))
    }

    /// As [`Field::scalar`], but it follows its files.
    pub fn live_scalar(&self) -> Option<ReloadingSecret> {
        match self.value {
            DeValue::String(_) => self.live_text(|_, value| value.to_owned()),
            _ => self.scalar().map(ReloadingSecret::fixed),
        }
    }

    fn exact_text(&self) -> Option<String> {
        Some(self.live_text(|_, value| value.to_owned())?.first().to_owned())
    }

    /// Text that is not empty, without the spaces around it.
    pub fn text(&self) -> Option<String> {
        let text = self.exact_text()?.trim().to_owned();
        if text.is_empty() { self.wrong("text that is not empty") } else { Some(text) }
    }

    /// Text, a number or a boolean, as text.
    pub fn scalar(&self) -> Option<String> {
        match self.value {
            DeValue::String(_) => self.exact_text(),
            DeValue::Boolean(flag) => Some(flag.to_string()),
            DeValue::Float(number) => Some(number.as_str().to_owned()),
            DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())
                .ok()
                .map(|number| number.to_string())
                .or_else(|| self.wrong("a smaller number")),
            _ => self.wrong("a single value"),
        }
    }

    pub fn boolean(&self) -> Option<bool> {
        self.scalar()?.trim().to_ascii_lowercase().parse().ok().or_else(|| self.wrong("true or false"))
    }

    pub fn count(&self, most: i32) -> Option<i32> {
        self.scalar()?
            .trim()
            .parse()
            .ok()
            .filter(|count| (1..=most).contains(count))
            .or_else(|| self.wrong(&format!("a whole number from 1 to {most}")))
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Option<T> {
        let text = self.scalar()?.trim().replace('_', "-");
        let found =
            choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&text)).map(|(_, choice)| *choice);
        found.or_else(|| {
            self.wrong(
                &choices.iter().map(|(name, _)| format!("\"{name}\"")).collect::<Vec<_>>().join(" or "),
            )
        })
    }

    /// An array, or one text with commas.
    pub fn list(&self) -> Option<Vec<String>> {
        let texts: Vec<_> = self.items().map(|item| item.text()).collect::<Option<_>>()?;
        Some(
            texts
                .iter()
                .flat_map(|text| text.split(','))
                .map(str::trim)
                .filter(|item| !item.is_empty())
                .map(str::to_owned)
                .collect(),
        )
    }

    /// One regular expression, or an array of them.
    pub fn patterns(&self, in_any_case: bool) -> Option<Vec<Pattern>> {
        let compile = |item: Field<'_>| {
            let pattern =
                if in_any_case { Pattern::in_any_case(&item.text()?) } else { Pattern::new(&item.text()?) };
            pattern
                .map_err(|why| item.report(&format!("is not a regular expression: {why}"), "Correct it."))
                .ok()
        };
        self.items().map(compile).collect()
    }

    /// Whether it is `false`, where a name could stand.
    pub fn is_off(&self) -> bool {
        matches!(self.value, DeValue::Boolean(false))
    }

    /// An array's items, or else the value itself.
    pub fn items(&self) -> impl Iterator<Item = Field<'a>> + use<'a> {
        let items = match self.value {
            DeValue::Array(items) => items
                .iter()
                .map(|item| Field { at: item.span().start, value: item.get_ref(), ..self.clone() })
                .collect(),
            _ => vec![self.clone()],
        };
        items.into_iter()
    }

    pub fn is_section(&self) -> bool {
        self.value.is_table()
    }

    pub fn section(&self) -> Option<Section<'a>> {
        let DeValue::Table(table) = self.value else { return self.wrong("a table of keys") };
        Some(Section::new(self.document, format!("{}.", self.path), self.at, table))
    }

    /// The values below this one, each with its dotted name. The parser limits the depth.
    pub fn leaves(&self) -> Vec<(String, Field<'a>)> {
        let below = |field: Field<'a>| match field.is_section() {
            true => field
                .leaves()
                .into_iter()
                .map(|(name, leaf)| (format!("{}.{name}", field.key), leaf))
                .collect(),
            false => vec![(field.key.to_owned(), field)],
        };
        self.section().into_iter().flat_map(|section| section.fields).flat_map(below).collect()
    }
}
