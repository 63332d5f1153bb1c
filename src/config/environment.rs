//! What a config can reach outside itself: environment variables, files and the worker's settings.
//!
//! A file on disk may read whatever the process can. A config that came through the API may read only what
//! the worker allows, because its author could otherwise send the worker's secrets to a server of their own.

use std::path::{Component, Path, PathBuf};

use outfall_core::text::quoted;

use super::worker_defaults::WorkerDefaults;

/// The text that replaces a missing secret when a file is loaded without its secrets.
/// It is legal as a name, a host and a password.
pub const MISSING_SECRET: &str = "unsetvalue7c1e";

/// The variables, files and worker settings that are available to a config.
pub struct Environment<'a> {
    /// Looks up an environment variable.
    pub variable: &'a dyn Fn(&str) -> Option<String>,
    /// The folder at which a relative `${file:PATH}` starts.
    pub folder: PathBuf,
    /// Whether a missing variable or file is replaced with [`MISSING_SECRET`] instead of being a problem.
    pub allows_missing_secrets: bool,
    pub defaults: &'a WorkerDefaults,
    /// Whether the config came through the API. It may then read only what `defaults` allows.
    pub is_from_api: bool,
}

/// Why a variable or a file that a config refers to cannot be used.
pub struct ReferenceError {
    /// Completes a sentence that starts with the name of the key that has the reference.
    pub cause: String,
    pub fix: &'static str,
}

impl<'a> Environment<'a> {
    /// Returns the environment of the file at `path`, with the variables of this process.
    pub fn for_file(path: &Path, defaults: &'a WorkerDefaults) -> Environment<'a> {
        Environment {
            variable: &|name| std::env::var(name).ok(),
            folder: path.parent().unwrap_or(path).to_owned(),
            allows_missing_secrets: false,
            defaults,
            is_from_api: false,
        }
    }

    /// Returns the restricted environment of a config that came through the API.
    pub fn for_api(defaults: &'a WorkerDefaults) -> Environment<'a> {
        Environment { is_from_api: true, ..Environment::for_file(Path::new(""), defaults) }
    }

    /// Checks that the config may read a variable. A config from the API may never read `OUTFALL_*`.
    pub(super) fn check_variable_access(&self, name: &str) -> Result<(), ReferenceError> {
        if !self.is_from_api {
            return Ok(());
        }
        let matches = |allowed: &String| match allowed.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix),
            None => allowed == name,
        };
        if !name.starts_with("OUTFALL_") && self.defaults.allowed_variables.iter().any(matches) {
            return Ok(());
        }
        Err(ReferenceError {
            cause: format!("reads the variable {}, which is not open to the API", quoted(name)),
            fix: "List it in the worker's `allow_env`.",
        })
    }

    /// Checks that the config may read a file. The error does not reveal whether the file exists.
    pub fn check_file_access(&self, path: &Path) -> Result<(), ReferenceError> {
        if !self.is_from_api || self.defaults.allowed_folders.iter().any(|folder| is_inside(path, folder)) {
            return Ok(());
        }
        let shown_path = quoted(path.as_os_str().as_encoded_bytes());
        Err(ReferenceError {
            cause: format!("reads the file {shown_path}, which is not open to the API"),
            fix: "List its folder in the worker's `allow_files`.",
        })
    }
}

/// Returns whether `path` is in `folder`, both as it is written and after symbolic links are followed.
fn is_inside(path: &Path, folder: &Path) -> bool {
    if !path.starts_with(folder) || path.components().any(|part| part == Component::ParentDir) {
        return false;
    }
    match path.canonicalize() {
        Ok(real_path) => folder.canonicalize().is_ok_and(|real_folder| real_path.starts_with(real_folder)),
        // The file cannot be opened either, and the attempt to read it will report that.
        Err(_) => true,
    }
}
