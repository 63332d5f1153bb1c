//! `${env:NAME}` and `${file:PATH}` in strings. What they bring in is not looked at again.

use std::path::{Path, PathBuf};

use crate::credentials::read_text;
use crate::event::text::quoted;

/// Legal as any name, host or password.
pub const STAND_IN: &str = "unsetvalue7c1e";

/// Is given the text so far and a value, and returns what to append.
pub(super) type Escape = fn(&str, &str) -> String;

/// A string whose files have yet to be read.
pub(super) struct Recipe(Vec<Piece>);

enum Piece {
    Written(String),
    Variable(String),
    File(PathBuf),
}

/// The world outside a connector file.
pub struct Environment<'a> {
    pub variable: &'a dyn Fn(&str) -> Option<String>,
    /// A relative `${file:PATH}` starts here.
    pub folder: PathBuf,
    /// [`STAND_IN`] takes the place of a variable or a file that is not there.
    pub stands_in: bool,
}

impl Environment<'_> {
    /// The process's variables, for the file at `path`.
    pub fn of_file(path: &Path) -> Environment<'static> {
        Environment {
            variable: &|name| std::env::var(name).ok(),
            folder: path.parent().unwrap_or(path).to_owned(),
            stands_in: false,
        }
    }

    /// `$${` stands for `${`.
    pub(super) fn recipe(&self, text: &str) -> Result<Recipe, (String, &'static str)> {
        const FORMS: &str = "Write ${env:NAME} or ${file:PATH}, or $${ for a plain ${.";
        let (mut pieces, mut rest) = (Vec::new(), text);
        let stand_in = || self.stands_in.then(|| STAND_IN.to_owned());
        while let Some((before, after)) = rest.split_once("${") {
            pieces.push(Piece::Written(before.to_owned()));
            if before.ends_with('$') {
                pieces.push(Piece::Written("{".into()));
                rest = after;
                continue;
            }
            let (inside, after) = after.split_once('}').ok_or(("has a ${ without a }".to_owned(), FORMS))?;
            pieces.push(
                match inside
                    .split_once(':')
                    .map(|(kind, name)| (kind.trim().to_ascii_lowercase(), name.trim()))
                {
                    Some((kind, name)) if kind == "env" => {
                        Piece::Variable((self.variable)(name).or_else(stand_in).ok_or_else(|| {
                            (
                                format!("needs the environment variable {}, which is not set", quoted(name)),
                                "Set it for Outfall's process.",
                            )
                        })?)
                    }
                    Some((kind, path)) if kind == "file" => match (self.folder.join(path), stand_in()) {
                        (path, Some(value)) if read_text(&path).is_err() => Piece::Variable(value),
                        (path, _) => Piece::File(path),
                    },
                    _ => return Err(("has a ${...} of an unknown kind".to_owned(), FORMS)),
                },
            );
            rest = after;
        }
        pieces.push(Piece::Written(rest.to_owned()));
        Ok(Recipe(pieces))
    }
}

impl Recipe {
    /// Whether it has files, and all can be read twice. A pipe cannot.
    pub fn can_change(&self) -> bool {
        let mut files = self
            .0
            .iter()
            .filter_map(|piece| if let Piece::File(path) = piece { Some(path) } else { None })
            .peekable();
        files.peek().is_some() && files.all(|path| path.is_file())
    }

    /// The error completes the key's name. When reading `again`, an empty file is one that is being replaced.
    pub fn render(&self, escape: Escape, again: bool) -> Result<String, String> {
        let mut out = String::new();
        for piece in &self.0 {
            match piece {
                Piece::Written(text) => out += text,
                Piece::Variable(value) => out += &escape(&out, value),
                Piece::File(path) => {
                    let needs = |why: &str| {
                        format!("needs the file {}, which {why}", quoted(path.as_os_str().as_encoded_bytes()))
                    };
                    let text = read_text(path).map_err(|why| needs(&why))?;
                    match text.trim_end_matches('\n') {
                        "" if again => return Err(needs("is empty")),
                        text if text.contains('\0') => return Err(needs("holds a NUL character")),
                        text => out += &escape(&out, text),
                    }
                }
            }
        }
        Ok(out)
    }
}
