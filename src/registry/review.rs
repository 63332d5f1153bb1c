//! Checks a contract's schema against the earlier versions of its subject, without changing the registry.
//!
//! The registry decides whether a schema meets the subject's compatibility level. But it cannot see that a
//! field has changed its meaning, or that a consumer still reads a field that was removed. Outfall checks those
//! before anything is registered, whether a run or a command does the registering.

use std::collections::HashSet;

use outfall_contract::compare::{self, Difference, Verdict};
use outfall_contract::{Contract, Format, Level, Schema, Version};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use serde::Serialize;

use super::client::{Compatibility, Registry};
use super::references::MissingImports;

const MAX_SHOWN_FINDINGS: usize = 5;
const ADD_A_NEW_FIELD: &str = "Add a new field beside the old one, or publish a new version of the event under a `type` of its own. \
     To rename a field, use `outfall contracts rename`.";

#[derive(Debug, Default, Serialize)]
pub struct Review {
    /// The compatibility level that the schema was checked against.
    pub level: Option<&'static str>,
    /// The schema's id, if it is registered.
    pub id: Option<u32>,
    /// The schema's version in its subject, if it is registered.
    pub version: Option<u32>,
    /// Advice on the order in which to deploy producers and consumers.
    pub deployment: Option<&'static str>,
    /// Why the schema must not be registered. This is empty if the schema passes.
    pub problems: Vec<Fault>,
    pub warnings: Vec<String>,
}

/// A registered version of the subject, and how the contract's schema differs from it.
struct Comparison {
    version: u32,
    schema: Schema,
    difference: Difference,
}

impl Registry {
    pub fn review(&self, contract: &Contract, subject: &str) -> Result<Review, Fault> {
        let current_level = self.level(subject)?;
        let body = self.request_body(subject, &contract.schema, MissingImports::Leave)?;
        let registered = match &body {
            Some(body) => self.look_up(subject, body)?,
            None => None,
        };
        let mut versions = self.versions(subject)?;
        let level = contract.level.unwrap_or(current_level);
        let mut review = Review {
            level: Some(level.name()),
            id: registered.as_ref().map(|registered| registered.id),
            version: registered.as_ref().map(|registered| registered.version),
            warnings: setup_warnings(contract, subject, current_level, &versions),
            ..Review::default()
        };

        // If the schema is the subject's latest version, nothing changes. If it is an older version, this is a
        // rollback, which can change a field's meaning like any other change.
        if versions.last() == review.version.as_ref() {
            versions.clear();
        }
        let comparisons = self.compare_with_versions(contract, subject, &versions, &mut review)?;
        let newest = comparisons.first();
        review.check_readers(contract, newest.map(|comparison| &comparison.schema));
        review.check_meanings(contract, &comparisons);

        if registered.is_none() && level != Level::NONE {
            // The registry tests a schema only against the level that the subject has now.
            let testable_body = body.filter(|_| current_level == level);
            let fix = level_fix(contract, level, &comparisons);
            let version_count = if level.transitive { versions.len() } else { 1 };
            for &version in versions.iter().rev().take(version_count) {
                let registry_opinion = match &testable_body {
                    Some(body) => Some(self.test_compatibility(subject, version, body)?),
                    None => None,
                };
                let comparison = comparisons.iter().find(|comparison| comparison.version == version);
                let difference = comparison.map(|comparison| &comparison.difference);
                review.check_level(contract, level, version, difference, registry_opinion, &fix);
            }
        }
        if let Some(newest) = newest {
            if registered.is_some() {
                review.warn_of_rollback(level, newest);
            }
            let advice = compare::DeploymentOrder::of(std::slice::from_ref(&newest.difference)).advice();
            review.deployment = Some(advice);
        }
        Ok(review)
    }

    /// The subject's versions that Outfall can parse, with the newest first. It leaves out the version `except_id`.
    pub fn history(
        &self,
        contract: &Contract,
        subject: &str,
        except_id: Option<u32>,
    ) -> Result<Vec<Version>, Fault> {
        let mut history = Vec::new();
        for number in self.versions(subject)?.into_iter().rev() {
            let registered = self.version(subject, number)?;
            if Some(registered.id) != except_id
                && let Ok(file) = self.load_schema(&registered)?
            {
                history.push(Version {
                    number,
                    id: registered.id,
                    schema: file.with_message_of(&contract.schema),
                });
            }
        }
        Ok(history)
    }

    /// Compares the contract's schema with each of `versions`, and returns the newest first. Every version
    /// counts whatever the level is, because old events stay in the topic. A version that Outfall cannot parse
    /// adds a warning instead.
    fn compare_with_versions(
        &self,
        contract: &Contract,
        subject: &str,
        versions: &[u32],
        review: &mut Review,
    ) -> Result<Vec<Comparison>, Fault> {
        let mut comparisons = Vec::new();
        for &version in versions.iter().rev() {
            match self.load_schema(&self.version(subject, version)?)? {
                Ok(file) => {
                    let schema = file.with_message_of(&contract.schema);
                    let is_latest = versions.last() == Some(&version);
                    let difference = compare::compare(&schema, &contract.schema, is_latest);
                    comparisons.push(Comparison { version, schema, difference });
                }
                Err(reason) => review
                    .warnings
                    .push(format!("cannot tell what has changed since version {version}, since {reason}.")),
            }
        }
        compare::report_changed_defaults(comparisons.iter_mut().map(|comparison| &mut comparison.difference));
        Ok(comparisons)
    }
}

/// The fix for a schema that does not pass `level`. It names the strictest level that the schema would pass.
fn level_fix(contract: &Contract, level: Level, comparisons: &[Comparison]) -> String {
    let differences = comparisons.iter().map(|comparison| &comparison.difference);
    let mut compared = differences.clone().take(if level.transitive { usize::MAX } else { 1 });
    if !comparisons.is_empty() && compared.all(|difference| difference.verdict(level) == Verdict::Compatible)
    {
        return format!(
            "Outfall's own comparison finds the change {}, so this registry has further rules. To make the change \
             anyway, set `compatibility = \"NONE\"` for this one version. Outfall still checks it for silent changes.",
            level.name()
        );
    }
    let passing = compare::strictest_level(differences).filter(|_| !comparisons.is_empty());
    let Some(passing) = passing else { return ADD_A_NEW_FIELD.into() };
    let risk = passing.risk().unwrap_or_default();
    let has_new_avro_field = contract.schema.format() == Format::Avro && !passing.backward;
    let alternative = if has_new_avro_field {
        " If a new field is the cause, a default for it is the safer fix."
    } else {
        ""
    };
    format!(
        "The change passes with `compatibility = \"{}\"` in the [[contract]]. {risk}{alternative}",
        passing.name()
    )
}

/// Warns of settings under which a harmful change could go unnoticed.
fn setup_warnings(contract: &Contract, subject: &str, current_level: Level, versions: &[u32]) -> Vec<String> {
    let subject = quoted(subject);
    let mut warnings = Vec::new();
    if contract.level.is_none() && current_level == Level::NONE {
        warnings.push(format!(
            "the registry enforces no compatibility level for the subject {subject}. Set `compatibility`."
        ));
    }
    if versions.is_empty() && !contract.readers.is_empty() {
        warnings.push(format!(
            "the subject {subject} is new, so there is no earlier version to compare with. \
             If the record was renamed, set `subject_name` to the old subject."
        ));
    }
    let has_unit_comment = contract.schema.documents.iter().any(|document| document.text.contains("x-unit:"));
    if contract.schema.format() == Format::Protobuf && has_unit_comment {
        warnings.push(
            "some registries drop comments, and so lose an x-unit that is in one. Use a field option called `unit`."
                .into(),
        );
    }
    warnings
}

impl Review {
    /// Does the one check that needs no registry: that the schema has the fields which its readers read, and that
    /// it keeps their types from the `previous` schema.
    pub fn without_registry(contract: &Contract, previous: Option<&Schema>) -> Review {
        let mut review = Review::default();
        review.check_readers(contract, previous);
        review
    }

    fn refuse(&mut self, contract: &Contract, reason: String, fix: impl Into<String>) {
        let cause = format!("the contract of {contract} is refused: {reason}");
        self.problems.push(Fault::new(Code::Contract, cause, fix));
    }

    /// Refuses a schema that removes or changes a field which a declared reader reads.
    fn check_readers(&mut self, contract: &Contract, previous: Option<&Schema>) {
        for reader in &contract.readers {
            for loss in reader.broken_fields(previous, &contract.schema) {
                let fix = format!(
                    "Change the reader first, and then its declaration in {}. \
                     To rename a field, use `outfall contracts rename`.",
                    reader.file
                );
                self.refuse(contract, format!("{reader} reads {loss}"), fix);
            }
        }
    }

    /// Refuses changes that consumers would read without an error but misinterpret, such as a new unit. Each
    /// field is reported once, against the newest version from which it differs.
    fn check_meanings(&mut self, contract: &Contract, comparisons: &[Comparison]) {
        let mut reported_paths = HashSet::new();
        for Comparison { version, difference, .. } in comparisons {
            for finding in &difference.silent {
                if reported_paths.insert(&finding.path) {
                    self.refuse(contract, format!("against version {version}, {finding}"), ADD_A_NEW_FIELD);
                }
            }
        }
    }

    /// Checks the compatibility level against one version. The registry's opinion decides if there is one, and
    /// Outfall's own comparison otherwise. `difference` is `None` if Outfall could not parse that version.
    fn check_level(
        &mut self,
        contract: &Contract,
        level: Level,
        version: u32,
        difference: Option<&Difference>,
        registry_opinion: Option<Compatibility>,
        fix: &str,
    ) {
        let seems_incompatible =
            difference.is_some_and(|difference| difference.verdict(level) == Verdict::Incompatible);
        let findings = difference.into_iter().flat_map(|difference| difference.findings_at(level));
        let findings = Vec::from_iter(findings.take(MAX_SHOWN_FINDINGS).map(ToString::to_string)).join("; ");
        let level = level.name();
        match registry_opinion {
            Some(Compatibility::Incompatible { reasons }) => {
                let details = after_colon(if seems_incompatible { &findings } else { &reasons });
                let reason = format!("the registry finds it not {level} with version {version}{details}");
                self.refuse(contract, reason, fix);
            }
            Some(Compatibility::Compatible) if findings.is_empty() => {}
            Some(Compatibility::Compatible) => {
                self.warnings
                    .push(format!("the registry accepts it beside version {version}, though {findings}."));
            }
            None if seems_incompatible => {
                let reason = format!("it is not {level} with version {version}{}", after_colon(&findings));
                self.refuse(contract, reason, fix);
            }
            None => self.warnings.push(format!(
                "the registry can judge it against version {version} only when it is registered{}.",
                after_colon(&findings)
            )),
        }
    }

    /// A registry does not check a schema that it already has, so a rollback's incompatibilities are warnings.
    fn warn_of_rollback(&mut self, level: Level, newest: &Comparison) {
        for finding in newest.difference.findings_at(level).take(MAX_SHOWN_FINDINGS) {
            self.warnings.push(format!(
                "it is an earlier version, which the registry does not check again. Against version {}, {finding}.",
                newest.version
            ));
        }
    }
}

fn after_colon(details: &str) -> String {
    if details.is_empty() { String::new() } else { format!(": {details}") }
}
