//! libpq's password file, `.pgpass`. It is read for each connection.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use outfall_core::secret::Secret;

use crate::support::files::read_text;

/// `wanted` is the host, port, database and user. The error completes "the file ...".
pub fn find(path: &Path, wanted: [&str; 4]) -> Result<Secret, String> {
    match path.metadata() {
        Ok(file) if !file.is_file() => Err("is not a plain file".into()),
        Ok(file) if file.permissions().mode() & 0o077 != 0 => {
            Err("is ignored, since others have access to it (run chmod 600 on it)".into())
        }
        _ => look_up(&read_text(path)?, wanted).ok_or_else(|| "has no line for this login".into()),
    }
}

fn look_up(text: &str, wanted: [&str; 4]) -> Option<Secret> {
    let password = |line: &str| {
        let mut rest = line.trim_start();
        for wanted in wanted {
            let (field, after) = take_field(rest);
            let is_match = rest.starts_with("*:") || field == wanted;
            rest = after.filter(|_| is_match)?;
        }
        Some(take_field(rest).0)
    };
    let found = text.lines().filter(|line| !line.starts_with('#')).find_map(password);
    found.filter(|password| !password.is_empty()).map(Secret::new)
}

/// The text up to the first colon that no backslash escapes, and what follows that colon.
fn take_field(text: &str) -> (String, Option<&str>) {
    let (mut field, mut chars) = (String::new(), text.chars());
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
