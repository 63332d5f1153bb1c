//! A schema registry, through the routes of Confluent's API that the others have too. Every call blocks.
//!
//! Registries differ in their error codes and texts, so only the HTTP status is relied on.

mod connection;
mod register;
mod schema_cache;

use std::cell::RefCell;
use std::collections::HashMap;

pub use connection::Settings;
use connection::{Connection, Reply};
use outfall_contract::{Document, Format, Level, Schema};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use outfall_kit::http::escape;
pub use register::{Review, register, unregistered};
pub use schema_cache::{Decoded, SchemaCache};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const MAX_VERSIONS: usize = 1000;

pub struct Registry {
    link: Connection,
}

/// One version of a subject. Asked for by id, it has only its text.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SubjectVersion {
    #[serde(default)]
    pub id: u32,
    #[serde(default)]
    pub version: u32,
    schema: String,
    schema_type: Option<String>,
    references: Option<Vec<Reference>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Reference {
    name: String,
    subject: String,
    version: u32,
}

impl Registry {
    /// It reads its certificates now, and connects at the first call.
    pub fn new(settings: &Settings) -> Result<Registry, Fault> {
        Ok(Registry { link: Connection::new(settings)? })
    }

    /// `None`: the registry does not have it.
    fn find<T: serde::de::DeserializeOwned>(
        &self,
        doing: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Option<T>, Fault> {
        match self.link.call(doing, if body.is_some() { "POST" } else { "GET" }, path, body)? {
            Reply { status: 404, .. } => Ok(None),
            reply => reply.value(doing).map(Some),
        }
    }

    /// Whether this is a registry at all. Any other server would seem to be an empty one.
    pub fn check(&self) -> Result<(), Fault> {
        let doing = "read the registry's settings";
        match self.link.call(doing, "GET", "/config", None) {
            Ok(Reply { status: 404, .. }) => Err(Fault::new(
                Code::Registry,
                "`registry.url` leads to a server that has no /config, so it is no schema registry",
                "Correct it. Apicurio's ends in /apis/ccompat/v7, or v6.",
            )),
            // A login may be good for its own subjects alone.
            Err(fault) if fault.class == outfall_core::fault::Class::Retry => Err(fault),
            _ => Ok(()),
        }
    }

    pub fn level(&self, subject: &str) -> Result<Level, Fault> {
        let doing = format!("read the level of the subject {}", quoted(subject));
        let config: Option<Value> =
            match self.find(&doing, &format!("/config/{}?defaultToGlobal=true", escape(subject)), None)? {
                None => self.find(&doing, "/config", None)?,
                own => own,
            };
        Ok(config
            .and_then(|config| Level::parse(config["compatibilityLevel"].as_str()?))
            .unwrap_or(Level::NONE))
    }

    fn set_level(&self, subject: &str, level: Level) -> Result<(), Fault> {
        let doing = format!("set the subject {} to {}", quoted(subject), level.name());
        let body = json!({ "compatibility": level.name() });
        self.link
            .call(&doing, "PUT", &format!("/config/{}", escape(subject)), Some(&body))?
            .value::<Value>(&doing)
            .map(drop)
    }

    /// The oldest first.
    fn versions(&self, subject: &str) -> Result<Vec<u32>, Fault> {
        let doing = format!("list the versions of the subject {}", quoted(subject));
        let mut versions: Vec<u32> =
            self.find(&doing, &format!("/subjects/{}/versions", escape(subject)), None)?.unwrap_or_default();
        versions.sort();
        Ok(versions.split_off(versions.len().saturating_sub(MAX_VERSIONS)))
    }

    fn version(&self, subject: &str, version: u32) -> Result<SubjectVersion, Fault> {
        let doing = format!("read version {version} of the subject {}", quoted(subject));
        self.link
            .call(&doing, "GET", &format!("/subjects/{}/versions/{version}", escape(subject)), None)?
            .value(&doing)
    }

    fn by_id(&self, id: u32) -> Result<Option<SubjectVersion>, Fault> {
        self.find(&format!("read the schema with the id {id}"), &format!("/schemas/ids/{id}"), None)
    }

    fn look_up(&self, subject: &str, body: &Value) -> Result<Option<SubjectVersion>, Fault> {
        self.find(
            &format!("look a schema up in the subject {}", quoted(subject)),
            &format!("/subjects/{}", escape(subject)),
            Some(body),
        )
    }

    fn register(&self, subject: &str, body: &Value) -> Result<SubjectVersion, Fault> {
        let doing = format!("register a schema in the subject {}", quoted(subject));
        self.link
            .call(&doing, "POST", &format!("/subjects/{}/versions", escape(subject)), Some(body))?
            .value::<Value>(&doing)?;
        // Not every registry answers with the version, and one of several nodes may lag.
        self.look_up(subject, body)?
            .ok_or_else(|| connection::unavailable(&doing, "it does not show what it has just taken"))
    }

    /// The registry's reasons, if it would refuse the schema beside this version.
    fn objection(&self, subject: &str, version: u32, body: &Value) -> Result<Option<String>, Fault> {
        let doing = format!("try a schema against version {version} of the subject {}", quoted(subject));
        let path = format!("/compatibility/subjects/{}/versions/{version}?verbose=true", escape(subject));
        let verdict: Value = self.link.call(&doing, "POST", &path, Some(body))?.value(&doing)?;
        let reasons = verdict["messages"].as_array().into_iter().flatten().filter_map(Value::as_str);
        Ok((verdict["is_compatible"] != true)
            .then(|| connection::shorten(&Vec::from_iter(reasons).join(" "))))
    }

    /// The request for the schema itself. Each file that it refers to is a subject of its own name, which with
    /// `registers` is made where it is absent. `None`: one of those is.
    fn request(&self, schema: &Schema, registers: bool) -> Result<Option<Value>, Fault> {
        let mut versions = Vec::new();
        for Document { name, text, references } in &schema.documents {
            let reference = |(name, at): &(String, usize)| Reference {
                name: name.clone(),
                subject: schema.documents[*at].name.clone(),
                version: versions[*at],
            };
            let body = json!({ "schema": text, "schemaType": schema.format().name(), "references": Vec::from_iter(references.iter().map(reference)) });
            if versions.len() + 1 == schema.documents.len() {
                return Ok(Some(body));
            }
            versions.push(match self.look_up(name, &body)? {
                Some(entry) => entry.version,
                None if registers => self.register(name, &body)?.version,
                None => break,
            });
        }
        Ok(None)
    }

    /// With all that it refers to. The inner error is why it cannot be read here.
    fn schema(&self, entry: &SubjectVersion) -> Result<Result<Schema, String>, Fault> {
        let (known, failure) = (RefCell::new(HashMap::new()), RefCell::new(None));
        let learn = |entry: &SubjectVersion| {
            known
                .borrow_mut()
                .extend(entry.references.iter().flatten().map(|it| (it.name.clone(), it.clone())))
        };
        let source = |name: &str| {
            // A file is asked for by its place from the first one, and registered by its place from whichever names it.
            let is_it = |it: &&Reference| {
                it.name == name || it.subject == name || it.name.rsplit('/').next() == name.rsplit('/').next()
            };
            let reference = known
                .borrow()
                .values()
                .filter(is_it)
                .min_by_key(|it| (it.name != name, it.subject != name))
                .cloned();
            let reference = reference.ok_or("the registry does not list among its references")?;
            let entry = self
                .version(&reference.subject, reference.version)
                .map_err(|fault| failure.borrow_mut().insert(fault).cause.clone())?;
            learn(&entry);
            Ok(entry.schema)
        };
        learn(entry);
        // Some leave the format out, which stands for Avro, whatever it is.
        let named = Format::ALL
            .into_iter()
            .filter(|(_, name, _)| entry.schema_type.as_deref().is_none_or(|wanted| wanted == *name));
        let mut outcome = Err("its format is unknown".to_owned());
        for (format, _, extension) in named {
            outcome = outcome.or_else(|_| {
                Schema::parse(format, &format!("registered.{extension}"), &entry.schema, &source)
            });
        }
        failure.take().map_or(Ok(outcome), Err)
    }
}
