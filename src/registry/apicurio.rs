//! Apicurio's own API, for connectors whose records carry the ids that its serializers write.
//!
//! Everything else goes through Confluent's API, where a subject is an artifact of Apicurio's default group.

use outfall_core::capture::derived::IdKind;
use outfall_core::fault::Fault;
use outfall_core::text::quoted;
use serde::Deserialize;

use super::client::{Reference, Registry, SubjectVersion};
use super::connection::{Api, parse_reply, unavailable};
use crate::support::urls::escape;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct VersionIds {
    global_id: u32,
    content_id: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ArtifactReference {
    name: String,
    artifact_id: String,
    version: String,
}

impl Registry {
    /// Returns the id that records carry for this version of the subject.
    pub(super) fn record_id(&self, subject: &str, version: &SubjectVersion) -> Result<u32, Fault> {
        match self.id_kind {
            IdKind::Confluent => Ok(version.id),
            _ => self.apicurio_id(subject, version.version),
        }
    }

    /// Reads a version of a subject. Through Confluent's API, Apicurio 2 fails on a schema that has the default `"{}"`.
    pub(super) fn apicurio_version(&self, subject: &str, version: u32) -> Result<SubjectVersion, Fault> {
        let found = self.find_by_apicurio_id(self.apicurio_id(subject, version)?)?;
        let action = format!("read version {version} of the subject {}", quoted(subject));
        let found =
            found.ok_or_else(|| unavailable(&action, "the registry lists it, but lacks its schema"))?;
        Ok(SubjectVersion { subject: subject.to_owned(), version, ..found })
    }

    fn apicurio_id(&self, subject: &str, number: u32) -> Result<u32, Fault> {
        let action = format!("read Apicurio's ids for version {number} of the subject {}", quoted(subject));
        let path = format!("/groups/default/artifacts/{}/versions/{number}/meta", escape(subject));
        let reply = self.connection.call_api(Api::Apicurio, &action, "GET", &path, None)?;
        let ids: VersionIds = parse_reply(&action, &reply)?;
        Ok(if self.id_kind == IdKind::ApicurioGlobal { ids.global_id } else { ids.content_id })
    }

    /// Finds a schema by one of Apicurio's ids.
    pub(super) fn find_by_apicurio_id(&self, id: u32) -> Result<Option<SubjectVersion>, Fault> {
        let action = format!("read the schema with the id {id}");
        let ids = if self.id_kind == IdKind::ApicurioGlobal { "globalIds" } else { "contentIds" };
        let get = |path: String| self.connection.call_api(Api::Apicurio, &action, "GET", &path, None);
        let reply = get(format!("/ids/{ids}/{id}"))?;
        if reply.status == 404 {
            return Ok(None);
        }
        let schema: Box<serde_json::value::RawValue> = parse_reply(&action, &reply)?;
        let reply = get(format!("/ids/{ids}/{id}/references"))?;
        // Apicurio has had references only since its release 2.2.
        let references: Vec<ArtifactReference> =
            if reply.status == 404 { Vec::new() } else { parse_reply(&action, &reply)? };
        let references =
            references.into_iter().filter_map(|ArtifactReference { name, artifact_id, version }| {
                Some(Reference { name, subject: artifact_id, version: version.parse().ok()? })
            });
        Ok(Some(SubjectVersion {
            id,
            schema: schema.get().to_owned(),
            references: Some(references.collect()),
            ..SubjectVersion::default()
        }))
    }
}
