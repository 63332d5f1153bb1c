//! The registry's routes, with one method for each.

use outfall_contract::Level;
use outfall_core::fault::{Class, Code, Fault};
use outfall_core::text::quoted;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::connection::{Connection, excerpt, parse_reply, unavailable};
use super::settings::Settings;
use crate::support::urls::escape;

/// Only this many of a subject's newest versions are looked at.
const MAX_VERSIONS: usize = 1000;

pub struct Registry {
    connection: Connection,
}

/// One version of a subject. When a schema is fetched by its id, the registry may omit `id` and `version`.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SubjectVersion {
    #[serde(default)]
    pub id: u32,
    #[serde(default)]
    pub version: u32,
    pub schema: String,
    pub schema_type: Option<String>,
    pub references: Option<Vec<Reference>>,
}

/// A schema's reference to another file, which is registered under a subject of its own.
#[derive(Clone, Serialize, Deserialize)]
pub struct Reference {
    /// The name by which the referring schema imports the file.
    pub name: String,
    pub subject: String,
    pub version: u32,
}

/// The registry's opinion on whether a new schema is compatible with one existing version.
pub enum Compatibility {
    Compatible,
    Incompatible { reasons: String },
}

impl Registry {
    /// Reads the certificate files, but does not connect until the first request.
    pub fn new(settings: &Settings) -> Result<Registry, Fault> {
        Ok(Registry { connection: Connection::new(settings)? })
    }

    /// Checks that the server is a schema registry. Any other web server answers 404 for every subject, and
    /// so would look like an empty registry.
    pub fn check(&self) -> Result<(), Fault> {
        match self.connection.call("read the registry's settings", "GET", "/config", None) {
            Ok(reply) if reply.status == 404 => Err(Fault::new(
                Code::Registry,
                "`registry.url` leads to a server that has no /config, so it is no schema registry",
                "Correct the URL. For Apicurio, it ends in /apis/ccompat/v7, or v6.",
            )),
            Err(fault) if fault.class == Class::Retry => Err(fault),
            // Denied access is fine here, because the credentials may be valid only for their own subjects.
            _ => Ok(()),
        }
    }

    /// The subject's compatibility level, or the registry's global level if the subject has none.
    pub fn level(&self, subject: &str) -> Result<Level, Fault> {
        let action = format!("read the level of the subject {}", quoted(subject));
        let path = format!("/config/{}?defaultToGlobal=true", escape(subject));
        let mut config: Option<Value> = self.find(&action, "GET", &path, None)?;
        if config.is_none() {
            config = self.find(&action, "GET", "/config", None)?;
        }
        let level = config.and_then(|config| Level::parse(config["compatibilityLevel"].as_str()?));
        Ok(level.unwrap_or(Level::NONE))
    }

    pub(super) fn set_level(&self, subject: &str, level: Level) -> Result<(), Fault> {
        let action = format!("set the subject {} to {}", quoted(subject), level.name());
        let body = json!({ "compatibility": level.name() });
        self.call::<Value>(&action, "PUT", &format!("/config/{}", escape(subject)), Some(&body))?;
        Ok(())
    }

    /// The subject's version numbers, oldest first.
    pub(super) fn versions(&self, subject: &str) -> Result<Vec<u32>, Fault> {
        let action = format!("list the versions of the subject {}", quoted(subject));
        let path = format!("/subjects/{}/versions", escape(subject));
        let mut versions: Vec<u32> = self.find(&action, "GET", &path, None)?.unwrap_or_default();
        versions.sort();
        Ok(versions.split_off(versions.len().saturating_sub(MAX_VERSIONS)))
    }

    pub(super) fn version(&self, subject: &str, version: u32) -> Result<SubjectVersion, Fault> {
        let action = format!("read version {version} of the subject {}", quoted(subject));
        self.call(&action, "GET", &format!("/subjects/{}/versions/{version}", escape(subject)), None)
    }

    pub(super) fn find_by_id(&self, id: u32) -> Result<Option<SubjectVersion>, Fault> {
        self.find(&format!("read the schema with the id {id}"), "GET", &format!("/schemas/ids/{id}"), None)
    }

    /// Finds the version of the subject that has the schema in `body`.
    pub(super) fn look_up(&self, subject: &str, body: &Value) -> Result<Option<SubjectVersion>, Fault> {
        let action = format!("look a schema up in the subject {}", quoted(subject));
        self.find(&action, "POST", &format!("/subjects/{}", escape(subject)), Some(body))
    }

    /// Registers the schema in `body` as a version of the subject.
    pub(super) fn add_version(&self, subject: &str, body: &Value) -> Result<SubjectVersion, Fault> {
        let action = format!("register a schema in the subject {}", quoted(subject));
        self.call::<Value>(&action, "POST", &format!("/subjects/{}/versions", escape(subject)), Some(body))?;
        // Not every registry replies with the version number. The lookup may reach a node that lags behind.
        self.look_up(subject, body)?
            .ok_or_else(|| unavailable(&action, "the registry accepted the schema, but does not list it yet"))
    }

    /// Asks the registry whether the schema in `body` is compatible with a version. This registers nothing.
    pub(super) fn test_compatibility(
        &self,
        subject: &str,
        version: u32,
        body: &Value,
    ) -> Result<Compatibility, Fault> {
        let action = format!(
            "check a schema's compatibility with version {version} of the subject {}",
            quoted(subject)
        );
        let path = format!("/compatibility/subjects/{}/versions/{version}?verbose=true", escape(subject));
        let reply: Value = self.call(&action, "POST", &path, Some(body))?;
        if reply["is_compatible"] == true {
            return Ok(Compatibility::Compatible);
        }
        let messages: Vec<_> =
            reply["messages"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        Ok(Compatibility::Incompatible { reasons: excerpt(&messages.join(" ")) })
    }

    fn call<T: DeserializeOwned>(
        &self,
        action: &str,
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<T, Fault> {
        parse_reply(action, &self.connection.call(action, method, path, body)?)
    }

    /// Like [`Registry::call`], but returns `None` if the registry answers 404.
    fn find<T: DeserializeOwned>(
        &self,
        action: &str,
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Option<T>, Fault> {
        let reply = self.connection.call(action, method, path, body)?;
        if reply.status == 404 { Ok(None) } else { parse_reply(action, &reply).map(Some) }
    }
}
