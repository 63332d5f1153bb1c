//! Finds a derived schema among the versions of its subject, registers it, and explains why it is refused.

use outfall_contract::compare::{self, Finding, Verdict};
use outfall_contract::{Format, Level, Schema};
use outfall_core::capture::derived::{DerivedSchema, Language};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use serde_json::{Value, json};

use super::super::client::{Compatibility, Registry, SubjectVersion};
use super::equivalence::Canonical;
use super::units;

/// How many of a subject's newest versions a schema is compared with.
const MAX_COMPARED_VERSIONS: usize = 20;
const MAX_SHOWN_FINDINGS: usize = 5;

/// How a derived schema relates to the versions of its subject.
#[derive(Debug)]
pub enum Standing {
    /// The subject has the schema, so the records get the id that they have had.
    Registered {
        version: u32,
        latest_version: u32,
    },
    /// The schema would become a new version. `latest_version` is `None` if the subject is new too.
    New {
        latest_version: Option<u32>,
    },
    Refused(Fault),
}

/// The result of looking for a schema in its subject.
enum Search {
    Found(SubjectVersion),
    /// The subject's newest versions, newest first.
    Missing(Vec<SubjectVersion>),
}

impl Registry {
    /// Says what publishing a record with this schema would do. This changes nothing.
    pub fn derived_standing(&self, schema: &DerivedSchema, may_register: bool) -> Result<Standing, Fault> {
        let versions = match self.search(schema)? {
            Search::Found(SubjectVersion { version, .. }) => {
                let latest_version = self.versions(&schema.subject)?.pop().unwrap_or(version);
                return Ok(Standing::Registered { version, latest_version });
            }
            Search::Missing(_) if !may_register => return Ok(Standing::Refused(unregistered(schema))),
            Search::Missing(versions) => versions,
        };
        let level = self.enforced_level(schema, &versions)?;
        if let Some(fault) = changed_unit(schema, level, &versions) {
            return Ok(Standing::Refused(fault));
        }
        for tested in versions_at(level, &versions) {
            let opinion =
                self.test_compatibility(&schema.subject, tested.version, &new_version_body(schema))?;
            if let Compatibility::Incompatible { reasons } = opinion {
                return Ok(Standing::Refused(self.refusal(schema, level, &versions, &reasons)?));
            }
        }
        Ok(Standing::New { latest_version: versions.first().map(|latest| latest.version) })
    }

    /// Returns the schema's id, if its subject has it.
    pub fn find_derived(&self, schema: &DerivedSchema) -> Result<Option<u32>, Fault> {
        Ok(match self.search(schema)? {
            Search::Found(registered) => Some(self.record_id(&schema.subject, &registered)?),
            Search::Missing(_) => None,
        })
    }

    /// Returns the schema's id, and first registers the schema if that is needed and allowed.
    pub fn derived_id(&self, schema: &DerivedSchema, may_register: bool) -> Result<u32, Fault> {
        let versions = match self.search(schema)? {
            Search::Found(registered) => return self.record_id(&schema.subject, &registered),
            Search::Missing(_) if !may_register => return Err(unregistered(schema)),
            Search::Missing(versions) => versions,
        };
        // A role may be allowed to register without being allowed to read the level. The default is then assumed.
        let level = match self.enforced_level(schema, &versions) {
            Err(fault) if fault.code == Code::Registry => Level { backward: true, ..Level::NONE },
            level => level?,
        };
        if let Some(fault) = changed_unit(schema, level, &versions) {
            return Err(fault);
        }
        match self.add_version(&schema.subject, &new_version_body(schema)) {
            Ok(added) => {
                let id = self.record_id(&schema.subject, &added)?;
                let version = added.version;
                let subject = quoted(&schema.subject);
                tracing::info!("registered version {version} of the subject {subject}, with the id {id}");
                Ok(id)
            }
            Err(fault) if fault.code == Code::Contract => {
                Err(self.refusal(schema, level, &versions, &fault.cause)?)
            }
            Err(fault) => Err(fault),
        }
    }

    /// Apicurio reports `NONE` for a subject without a rule of its own, and still enforces the global rule there. Only a
    /// test with a schema that fits no level tells that apart from a real `NONE`.
    fn enforced_level(&self, schema: &DerivedSchema, versions: &[SubjectVersion]) -> Result<Level, Fault> {
        let level = self.level(&schema.subject)?;
        let Some(latest) = versions.first().filter(|_| level == Level::NONE) else { return Ok(level) };
        let global = self.global_level()?;
        let text = match schema.language {
            Language::Avro => r#"{"type":"enum","name":"Unrelated","symbols":["none"]}"#,
            Language::JsonSchema => {
                r#"{"$schema":"http://json-schema.org/draft-07/schema#","type":"boolean"}"#
            }
        };
        let unrelated = request_body(&DerivedSchema { text: text.into(), ..schema.clone() });
        let is_enforced = global != Level::NONE
            && matches!(
                self.test_compatibility(&schema.subject, latest.version, &unrelated)?,
                Compatibility::Incompatible { .. }
            );
        Ok(if is_enforced { global } else { level })
    }

    /// A registry may recognise a schema only by its exact text. Another program can have registered the same schema in
    /// another spelling, and a key must keep that id to stay on its partition. So the newest versions are compared too.
    fn search(&self, schema: &DerivedSchema) -> Result<Search, Fault> {
        if let Some(registered) = self.look_up(&schema.subject, &request_body(schema))? {
            return Ok(Search::Found(registered));
        }
        let wanted = Canonical::parse(&schema.text);
        let mut versions = Vec::new();
        for number in self.versions(&schema.subject)?.into_iter().rev().take(MAX_COMPARED_VERSIONS) {
            let version = self.version(&schema.subject, number)?;
            if let Some(wanted) = &wanted
                && self.is_same_schema(&version, wanted)?
            {
                return Ok(Search::Found(version));
            }
            versions.push(version);
        }
        Ok(Search::Missing(versions))
    }

    /// The fault for a schema that the registry has refused. It names the fields at fault if Outfall's own comparison
    /// finds them, and otherwise repeats `registry_reason`.
    fn refusal(
        &self,
        schema: &DerivedSchema,
        level: Level,
        versions: &[SubjectVersion],
        registry_reason: &str,
    ) -> Result<Fault, Fault> {
        let Ok(new) = parse_derived(schema) else {
            return Ok(refused(schema, registry_reason));
        };
        for version in versions_at(level, versions) {
            let Ok(old) = self.load_schema(version)? else { continue };
            let difference = compare::compare(&old, &new, false);
            let findings = difference.findings_at(level).filter(|it| it.verdict == Verdict::Incompatible);
            let findings = Vec::from_iter(findings.filter_map(describe).take(MAX_SHOWN_FINDINGS));
            if !findings.is_empty() {
                let reason = format!(
                    "it is not {} with version {}: {}",
                    level.name(),
                    version.version,
                    findings.join("; ")
                );
                return Ok(refused(schema, &reason));
            }
        }
        let fault = refused(schema, registry_reason);
        if versions_at(level, versions).next().is_some() {
            return Ok(fault);
        }
        Ok(Fault {
            fix: "No compatibility level applies, so check that the registry is not read-only.".into(),
            ..fault
        })
    }
}

/// The versions that `level` compares a new schema with.
fn versions_at(level: Level, newest_first: &[SubjectVersion]) -> impl Iterator<Item = &SubjectVersion> {
    newest_first.iter().take(match level {
        Level::NONE => 0,
        Level { transitive: true, .. } => usize::MAX,
        _ => 1,
    })
}

/// An envelope has each column twice, so the findings in `before` are left out.
fn describe(finding: &Finding) -> Option<String> {
    if finding.path.starts_with("/before/") {
        return None;
    }
    Some(match finding.path.strip_prefix("/after/").or(finding.path.strip_prefix('/')) {
        Some(field) => format!("the field {} {}", quoted(field), finding.why),
        None => finding.to_string(),
    })
}

fn changed_unit(schema: &DerivedSchema, level: Level, versions: &[SubjectVersion]) -> Option<Fault> {
    let latest = versions_at(level, versions).next()?;
    let change = units::find_change(&latest.schema, &schema.text)?;
    Some(refused(
        schema,
        &format!("against version {}, {change}, which its readers would not notice", latest.version),
    ))
}

fn refused(schema: &DerivedSchema, reason: &str) -> Fault {
    Fault::new(
        Code::SchemaRefused,
        format!("the subject {} does not accept the new schema, because {reason}", quoted(&schema.subject)),
        "If the consumers can read the new schema, set the subject's compatibility level to NONE until it is registered.",
    )
}

fn unregistered(schema: &DerivedSchema) -> Fault {
    Fault::new(
        Code::SchemaRefused,
        format!("the subject {} lacks the schema, and `registry.register` is false", quoted(&schema.subject)),
        format!("Run `outfall contracts register {}`.", Fault::FILE),
    )
}

pub fn parse_derived(schema: &DerivedSchema) -> Result<Schema, Fault> {
    Schema::parse(format_of(schema), "derived", &schema.text, &|_| Err("is not defined".into())).map_err(
        |why| {
            let cause =
                format!("the schema for the subject {} cannot be read back: {why}", quoted(&schema.subject));
            Fault::new(Code::Table, cause, "Leave the column that causes this out with `except_columns`.")
        },
    )
}

fn format_of(schema: &DerivedSchema) -> Format {
    match schema.language {
        Language::Avro => Format::Avro,
        Language::JsonSchema => Format::Json,
    }
}

/// Apicurio 2.3 cannot parse an Avro schema that has `{}` anywhere, and a `jsonb` column often has that default. With an
/// escape in it, the string is the same to every parser.
fn new_version_body(schema: &DerivedSchema) -> Value {
    match schema.language {
        Language::Avro => {
            request_body(&DerivedSchema { text: schema.text.replace("{}", "\\u007b}"), ..schema.clone() })
        }
        Language::JsonSchema => request_body(schema),
    }
}

fn request_body(schema: &DerivedSchema) -> Value {
    json!({ "schema": schema.text, "schemaType": format_of(schema).name() })
}
