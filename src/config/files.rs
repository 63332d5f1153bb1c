//! Lists the config files in a folder.

use std::path::{Path, PathBuf};

const MAX_FILES: usize = 1000;

/// Returns the `.toml` files in a folder, as [`list`] does.
pub fn toml_files(path: &Path) -> Result<Vec<PathBuf>, String> {
    list(path, |file| has_extension(file, "toml"))
}

/// Returns the wanted files in a folder, sorted by name. A path that is not a folder is returned as it is.
///
/// The error completes a sentence that starts with the path.
pub(super) fn list(path: &Path, is_wanted: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>, String> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let cannot_list = |error: std::io::Error| format!("cannot be listed ({})", error.kind());
    let mut files = Vec::new();
    for entry in path.read_dir().map_err(cannot_list)? {
        let file = entry.map_err(cannot_list)?.path();
        if !is_hidden(&file) && is_wanted(&file) {
            files.push(file);
        }
    }
    if files.len() > MAX_FILES {
        return Err(format!("contains more than {MAX_FILES} config files"));
    }
    files.sort();
    Ok(files)
}

/// Compares a file's extension, ignoring letter case.
pub fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// Editors and Kubernetes keep hidden files of their own beside the real ones.
fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}
