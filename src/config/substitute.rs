//! `${env:NAME}` and `${file:PATH}` in strings. What they bring in is not looked at again.

use std::path::{Path, PathBuf};

use super::files::read_text;
use crate::event::text::quoted;

/// The world outside a connector file.
pub struct Environment<'a> {
    pub variable: &'a dyn Fn(&str) -> Option<String>,
    /// A relative `${file:PATH}` starts here.
    pub folder: PathBuf,
}

impl Environment<'_> {
    /// The process's variables, for the file at `path`.
    pub fn of_file(path: &Path) -> Environment<'static> {
        Environment {
            variable: &|name| std::env::var(name).ok(),
            folder: path.parent().unwrap_or(path).to_owned(),
        }
    }

    /// `escape` is given the text so far and a value, and returns what to append. `$${` stands for `${`.
    pub(super) fn substitute(
        &self,
        text: &str,
        escape: impl Fn(&str, &str) -> String,
    ) -> Result<String, (String, &'static str)> {
        const FORMS: &str = "Write ${env:NAME} or ${file:PATH}, or $${ for a plain ${.";
        let (mut out, mut rest) = (String::new(), text);
        while let Some((before, after)) = rest.split_once("${") {
            out.push_str(before);
            if before.ends_with('$') {
                out.push('{');
                rest = after;
                continue;
            }
            let (inside, after) = after.split_once('}').ok_or(("has a ${ without a }".to_owned(), FORMS))?;
            let value = match inside
                .split_once(':')
                .map(|(kind, name)| (kind.trim().to_ascii_lowercase(), name.trim()))
            {
                Some((kind, name)) if kind == "env" => (self.variable)(name).ok_or_else(|| {
                    (
                        format!("needs the environment variable {}, which is not set", quoted(name)),
                        "Set it for Outfall's process.",
                    )
                })?,
                Some((kind, path)) if kind == "file" => read_text(&self.folder.join(path))
                    .map(|text| text.trim_end_matches(['\r', '\n']).to_owned())
                    .map_err(|why| {
                        (
                            format!("needs the file {}, which {why}", quoted(path)),
                            "A relative path starts at the connector file's folder.",
                        )
                    })?,
                _ => return Err(("has a ${...} of an unknown kind".to_owned(), FORMS)),
            };
            out += &escape(&out, &value);
            rest = after;
        }
        Ok(out + rest)
    }
}
