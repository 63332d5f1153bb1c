//! The registry's routes, with one method for each.

use outfall_contract::{Format, Level};
use outfall_core::capture::derived::IdKind;
use outfall_core::fault::{Class, Code, Fault};
use outfall_core::text::quoted;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::connection::{Connection, excerpt, parse_reply, refuses_references, unavailable};
use super::settings::Settings;
use super::subjects::{escape_subject, in_context_of, split_context};

/// Only this many of a subject's newest versions are looked at.
const MAX_VERSIONS: usize = 1000;
/// The highest version number that a registry accepts, which no subject has.
const UNUSED_VERSION: u32 = i32::MAX as u32;
/// If the URL names a context that has no settings of its own, `/config` alone answers 404.
const GLOBAL_CONFIG: &str = "/config?defaultToGlobal=true";

pub struct Registry {
    pub(super) connection: Connection,
    pub(super) id_kind: IdKind,
}

/// One version of a subject. When a schema is fetched by its id, the registry may omit `id` and `version`.
#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SubjectVersion {
    /// The subject as the registry names it, which may be with a context that the request did not have.
    #[serde(default)]
    pub subject: String,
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

/// The body of a request to look up, test or register one file.
pub(super) fn body_of(format: Format, text: &str, references: &[Reference]) -> Value {
    json!({ "schema": text, "schemaType": format.name(), "references": references })
}

impl Registry {
    /// Reads the certificate files, but does not connect until the first request.
    pub fn new(settings: &Settings) -> Result<Registry, Fault> {
        Ok(Registry { connection: Connection::new(settings)?, id_kind: settings.id_form.kind })
    }

    /// Checks that the server is a schema registry. Any other web server answers 404 for every subject, and
    /// so would look like an empty registry.
    pub fn check(&self) -> Result<(), Fault> {
        match self.connection.call("read the registry's settings", "GET", GLOBAL_CONFIG, None) {
            Ok(reply) if reply.status == 404 => Err(Fault::new(
                Code::Registry,
                "`registry.url` leads to a server that has no /config, so it is no schema registry",
                url_fix(self.connection.first_url()),
            )),
            Err(fault) if fault.class == Class::Retry => Err(fault),
            // Denied access is fine here, because the credentials may be valid only for their own subjects.
            _ => Ok(()),
        }
    }

    /// The subject's compatibility level, or the registry's global level if the subject has none.
    pub fn level(&self, subject: &str) -> Result<Level, Fault> {
        let action = format!("read the level of the subject {}", quoted(subject));
        let path = format!("/config/{}?defaultToGlobal=true", escape_subject(subject));
        match self.find(&action, "GET", &path, None)? {
            Some(config) => Ok(level_in(&config)),
            None => self.global_level(),
        }
    }

    pub(super) fn global_level(&self) -> Result<Level, Fault> {
        let config = self.find("read the registry's level", "GET", GLOBAL_CONFIG, None)?;
        Ok(config.as_ref().map_or(Level::NONE, level_in))
    }

    pub(super) fn set_level(&self, subject: &str, level: Level) -> Result<(), Fault> {
        let action = format!("set the subject {} to {}", quoted(subject), level.name());
        let body = json!({ "compatibility": level.name() });
        self.call::<Value>(&action, "PUT", &format!("/config/{}", escape_subject(subject)), Some(&body))?;
        Ok(())
    }

    /// The subject's version numbers, oldest first.
    pub(super) fn versions(&self, subject: &str) -> Result<Vec<u32>, Fault> {
        let mut versions = self.all_versions(subject)?;
        versions.sort();
        Ok(versions.split_off(versions.len().saturating_sub(MAX_VERSIONS)))
    }

    fn all_versions(&self, subject: &str) -> Result<Vec<u32>, Fault> {
        let action = format!("list the versions of the subject {}", quoted(subject));
        let path = format!("/subjects/{}/versions", escape_subject(subject));
        Ok(self.find(&action, "GET", &path, None)?.unwrap_or_default())
    }

    pub(super) fn version(&self, subject: &str, version: u32) -> Result<SubjectVersion, Fault> {
        if self.id_kind != IdKind::Confluent {
            return self.apicurio_version(subject, version);
        }
        let action = format!("read version {version} of the subject {}", quoted(subject));
        self.call(&action, "GET", &format!("/subjects/{}/versions/{version}", escape_subject(subject)), None)
    }

    /// Reads the version that a schema of the subject `parent` refers to. It may have been soft-deleted since,
    /// while records still need it.
    pub(super) fn imported_version(
        &self,
        parent: &str,
        reference: &Reference,
    ) -> Result<SubjectVersion, Fault> {
        let Reference { name, subject, version } = reference;
        if self.id_kind != IdKind::Confluent {
            return self.apicurio_version(subject, *version);
        }
        let action = format!("read version {version} of the subject {}", quoted(subject));
        let find_in = |subject: &str| {
            let path = format!("/subjects/{}/versions/{version}?deleted=true", escape_subject(subject));
            self.find(&action, "GET", &path, None)
        };
        // Confluent puts a reference into its parent's context, but other registries take it as it is written.
        let qualified = in_context_of(parent, subject);
        let found = match find_in(&qualified)? {
            None if qualified != *subject => find_in(subject)?,
            found => found,
        };
        found.ok_or_else(|| {
            Fault::new(
                Code::Registry,
                format!("could not {action}: it is gone, but a schema still imports it as {}", quoted(name)),
                "Restore that version in the registry. Without it, no consumer can read that schema's records.",
            )
        })
    }

    /// Finds a schema by its id. Each context has its own ids, so this needs the subject of the record.
    pub(super) fn find_by_id(&self, subject: &str, id: u32) -> Result<Option<SubjectVersion>, Fault> {
        if self.id_kind != IdKind::Confluent {
            return self.find_by_apicurio_id(id);
        }
        let action = format!("read the schema with the id {id}");
        let find_in = |scope: &str| {
            let path = format!("/schemas/ids/{id}?subject={}", escape_subject(scope));
            self.find::<SubjectVersion>(&action, "GET", &path, None)
        };
        // The record may have been written under another subject of the same context.
        let found = match find_in(subject)? {
            Some(found) => Some(found),
            None => find_in(split_context(subject).0)?,
        };
        // Not every registry replies with the subject, whose context is needed to find the schema's imports.
        Ok(found.map(|found| SubjectVersion { subject: in_context_of(subject, &found.subject), ..found }))
    }

    /// Finds the version of the subject that has the schema in `body`.
    pub(super) fn look_up(&self, subject: &str, body: &Value) -> Result<Option<SubjectVersion>, Fault> {
        let action = format!("look a schema up in the subject {}", quoted(subject));
        let path = format!("/subjects/{}", escape_subject(subject));
        let reply = self.connection.call(&action, "POST", &path, Some(body))?;
        // Confluent answers 422 if it cannot resolve the references. Some versions do so even if they fail only in
        // another context, to which the search went on. Either way, the subject does not have the schema.
        let has_references = body["references"].get(0).is_some();
        if reply.status == 404 || (reply.status == 422 && has_references) {
            return Ok(None);
        }
        let found = parse_reply(&action, &reply)?;
        Ok(self.is_version_of(subject, &found)?.then_some(found))
    }

    /// If a subject lacks a schema, Confluent's lookup answers with a subject of the same name in another context,
    /// whose ids mean other schemas here. But the reply also names another subject if ours is an alias, or if the
    /// URL has a context. The list of versions tells these cases apart, because it never comes from elsewhere.
    fn is_version_of(&self, subject: &str, found: &SubjectVersion) -> Result<bool, Fault> {
        if found.subject == subject || found.subject.is_empty() {
            return Ok(true);
        }
        Ok(self.all_versions(subject)?.contains(&found.version)
            && self.version(subject, found.version)?.subject == found.subject)
    }

    /// Registers the schema in `body` as a version of the subject.
    pub(super) fn add_version(&self, subject: &str, body: &Value) -> Result<SubjectVersion, Fault> {
        let action = format!("register a schema in the subject {}", quoted(subject));
        self.call::<Value>(
            &action,
            "POST",
            &format!("/subjects/{}/versions", escape_subject(subject)),
            Some(body),
        )?;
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
        let path =
            format!("/compatibility/subjects/{}/versions/{version}?verbose=true", escape_subject(subject));
        let reply: Value = self.call(&action, "POST", &path, Some(body))?;
        if reply["is_compatible"] == true {
            return Ok(Compatibility::Compatible);
        }
        let messages: Vec<_> =
            reply["messages"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        Ok(Compatibility::Incompatible { reasons: excerpt(&messages.join(" ")) })
    }

    /// Fails if the registry says that it supports no references in this format. This registers nothing.
    ///
    /// It asks for a comparison with a version that does not exist. Karapace refuses references before it looks
    /// for the version. Any other answer says nothing about references, so it is ignored, even if it is an error.
    pub(super) fn check_references_are_supported(
        &self,
        subject: &str,
        format: Format,
        import: &str,
    ) -> Result<(), Fault> {
        let action =
            format!("use a schema that refers to {} in the subject {}", quoted(import), quoted(subject));
        let path = format!("/compatibility/subjects/{}/versions/{UNUSED_VERSION}", escape_subject(subject));
        let reference =
            Reference { name: import.into(), subject: in_context_of(subject, import), version: 1 };
        match self.connection.call(&action, "POST", &path, Some(&body_of(format, "{}", &[reference]))) {
            Ok(reply) if refuses_references(&reply) => parse_reply(&action, &reply),
            _ => Ok(()),
        }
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

/// Says what else to try, if `url` does not lead to a registry's API.
fn url_fix(url: &str) -> &'static str {
    match url.trim_end_matches('/').rsplit_once("/apis/ccompat/") {
        Some((_, "v6")) => {
            "Change v6 to v7 at the end of the URL, because Apicurio 3 has no v6. Also check the host and the port."
        }
        Some((_, "v7")) => {
            "Change v7 to v6 at the end of the URL, because Apicurio 2.3 has no v7. Also check the host and the port."
        }
        _ => {
            "Correct the URL. For Apicurio, it ends in /apis/ccompat/v7, or in /apis/ccompat/v6 for version 2.3."
        }
    }
}

fn level_in(config: &Value) -> Level {
    config["compatibilityLevel"].as_str().and_then(Level::parse).unwrap_or(Level::NONE)
}
