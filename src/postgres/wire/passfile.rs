//! Reads libpq's password file, `.pgpass`. The file is read for each connection, so a change needs no restart.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use outfall_core::secret::Secret;

use crate::support::files::read_text;

/// Finds the password for `wanted`, which is the host, port, database and user. The error completes "the file ...".
pub fn find(path: &Path, wanted: [&str; 4]) -> Result<Secret, String> {
    match path.metadata() {
        Ok(file) if !file.is_file() => Err("is not a plain file".into()),
        Ok(file) if file.permissions().mode() & 0o077 != 0 => {
            Err("is ignored, since others have access to it (run chmod 600 on it)".into())
        }
        _ => look_up(&read_text(path)?, wanted).ok_or_else(|| "has no line for this login".into()),
    }
}

/// Returns the password of the first line that matches. An empty password counts as none.
fn look_up(text: &str, wanted: [&str; 4]) -> Option<Secret> {
    let mut lines = text.lines().filter(|line| !line.starts_with('#'));
    let password = lines.find_map(|line| password_if_matching(line, wanted))?;
    if password.is_empty() { None } else { Some(Secret::new(password)) }
}

fn password_if_matching(line: &str, wanted: [&str; 4]) -> Option<String> {
    let mut rest = line.trim_start();
    for wanted_field in wanted {
        // An escaped `\*` is not a wildcard, so this looks at the raw text.
        let is_wildcard = rest.starts_with("*:");
        let (field, after) = take_field(rest);
        if !is_wildcard && field != wanted_field {
            return None;
        }
        rest = after?;
    }
    let (password, _) = take_field(rest);
    Some(password)
}

/// Returns the unescaped text before the first unescaped colon, and the text after that colon if there is one.
fn take_field(text: &str) -> (String, Option<&str>) {
    let mut field = String::new();
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        match c {
            ':' => return (field, Some(chars.as_str())),
            '\\' => field.push(chars.next().unwrap_or(c)),
            _ => field.push(c),
        }
    }
    (field, None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_line_that_matches_gives_the_password() {
        for (text, expected) in [
            ("db:5432:shop:u:p", Some("p")),
            ("#db:5432:shop:u:no\nother:*:*:*:no\n\n*:*:*:u:first\n*:*:*:*:second", Some("first")),
            (r"db:*:shop:u:a\:b\\ :ignored", Some(r"a:b\ ")),
            (r"\*:*:*:*:p", None),
            ("db:5433:shop:u:p\ndb:5432:shop:u", None),
            ("*:*:*:*:\n*:*:*:*:later", None),
        ] {
            assert_eq!(look_up(text, ["db", "5432", "shop", "u"]), expected.map(Secret::new), "{text}");
        }
    }
}
