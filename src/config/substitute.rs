//! `${env:NAME}`, `${file:PATH}` and `${properties:PATH:KEY}` in strings. What they bring in is not looked at again.

use std::path::{Component, Path, PathBuf};

use outfall_core::capture::read_properties;
use outfall_core::text::quoted;

use super::worker::Defaults;
use crate::support::files::read_text;

/// Legal as any name, host or password.
pub const STAND_IN: &str = "unsetvalue7c1e";

/// Is given the text so far and a value, and returns what to append.
pub type Escape = fn(&str, &str) -> String;

/// A string whose files have yet to be read.
pub struct Recipe(Vec<Piece>);

enum Piece {
    Written(String),
    Variable(String),
    /// All of it, or one key of its Properties.
    File(PathBuf, Option<String>),
}

/// The world outside a connector file.
pub struct Environment<'a> {
    pub variable: &'a dyn Fn(&str) -> Option<String>,
    /// A relative `${file:PATH}` starts here.
    pub folder: PathBuf,
    /// [`STAND_IN`] takes the place of a variable or a file that is not there.
    pub stands_in: bool,
    pub defaults: &'a Defaults,
    /// The config came through the API, and may read only what `defaults` allows.
    pub is_remote: bool,
}

/// A cause, which completes the key's name, and a fix.
type SubstitutionError = (String, &'static str);

impl<'a> Environment<'a> {
    /// The process's variables, for the file at `path`.
    pub fn of_file(path: &Path, defaults: &'a Defaults) -> Environment<'a> {
        Environment {
            variable: &|name| std::env::var(name).ok(),
            folder: path.parent().unwrap_or(path).to_owned(),
            stands_in: false,
            defaults,
            is_remote: false,
        }
    }

    pub fn of_api(defaults: &'a Defaults) -> Environment<'a> {
        Environment { is_remote: true, ..Environment::of_file(Path::new(""), defaults) }
    }

    fn permit_variable(&self, name: &str) -> Result<(), SubstitutionError> {
        let allows = |allowed: &String| {
            allowed.strip_suffix('*').map_or(allowed == name, |start| name.starts_with(start))
        };
        if self.is_remote
            && (name.starts_with("OUTFALL_") || !self.defaults.allowed_variables.iter().any(allows))
        {
            return Err((
                format!("reads the variable {}, which is not open to the API", quoted(name)),
                "List it in the worker's `allow_env`.",
            ));
        }
        Ok(())
    }

    /// A refusal does not tell whether the file exists.
    pub fn permit_file(&self, path: &Path) -> Result<(), SubstitutionError> {
        let allows = |folder: &PathBuf| {
            let is_inside =
                |real: PathBuf| folder.canonicalize().is_ok_and(|folder| real.starts_with(folder));
            path.starts_with(folder)
                && !path.components().any(|part| part == Component::ParentDir)
                && path.canonicalize().ok().is_none_or(is_inside)
        };
        if self.is_remote && !self.defaults.allowed_folders.iter().any(allows) {
            let cause = format!(
                "reads the file {}, which is not open to the API",
                quoted(path.as_os_str().as_encoded_bytes())
            );
            return Err((cause, "List its folder in the worker's `allow_files`."));
        }
        Ok(())
    }

    /// `$${` stands for `${`.
    pub fn recipe(&self, text: &str) -> Result<Recipe, SubstitutionError> {
        const FORMS: &str =
            "Write ${env:NAME}, ${file:PATH} or ${properties:PATH:KEY}, or $${ for a plain ${.";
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
                        self.permit_variable(name)?;
                        Piece::Variable((self.variable)(name).or_else(stand_in).ok_or_else(|| {
                            (
                                format!("needs the environment variable {}, which is not set", quoted(name)),
                                "Set it for Outfall's process.",
                            )
                        })?)
                    }
                    Some((kind, place))
                        if kind == "file" || (kind == "properties" && place.contains(':')) =>
                    {
                        let parts = place.split_once(':').filter(|_| kind != "file");
                        let path = self.folder.join(parts.map_or(place, |(path, _)| path));
                        self.permit_file(&path)?;
                        match stand_in() {
                            Some(value) if read_text(&path).is_err() => Piece::Variable(value),
                            _ => Piece::File(path, parts.map(|(_, key)| key.to_owned())),
                        }
                    }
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
            .filter_map(|piece| if let Piece::File(path, _) = piece { Some(path) } else { None })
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
                Piece::File(path, key) => {
                    let needs = |why: &str| {
                        format!("needs the file {}, which {why}", quoted(path.as_os_str().as_encoded_bytes()))
                    };
                    let mut text = read_text(path).map_err(|why| needs(&why))?;
                    if let Some(key) = key {
                        let found = read_properties(text.as_bytes())
                            .into_iter()
                            .rfind(|(name, _)| *name == key.as_bytes());
                        let value = found
                            .and_then(|(_, value)| value)
                            .ok_or_else(|| needs(&format!("has no key {}", quoted(key))))?;
                        text = String::from_utf8_lossy(&value).into_owned();
                    }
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
