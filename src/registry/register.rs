//! Holding a contract's schema against its subject's history, and registering it.
//!
//! The registry has the last word on the level. What it cannot see, a changed meaning or a field that somebody
//! reads, is looked at here before anything is written, whoever registers.

use outfall_contract::compare::{self, Difference, Verdict};
use outfall_contract::{Contract, Format, Level, Schema};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use serde::Serialize;

use super::connection::Settings;
use super::{Registry, SubjectVersion};

const NEW_FIELD: &str =
    "Add a new field beside the old one, or publish a new version of the event under a `type` of its own.";

#[derive(Debug, Default, Serialize)]
pub struct Review {
    pub level: Option<&'static str>,
    /// Where the schema is registered.
    pub id: Option<u32>,
    pub version: Option<u32>,
    pub deployment: Option<&'static str>,
    pub problems: Vec<Fault>,
    pub warnings: Vec<String>,
}

/// An earlier version, and how the contract's schema differs from it.
type EarlierVersion = (u32, Schema, Difference);

impl Review {
    /// As far as it goes without a registry.
    pub fn alone(contract: &Contract) -> Review {
        let mut review = Review::default();
        review.hear_readers(contract, None);
        review
    }

    fn refuse(&mut self, contract: &Contract, cause: String, fix: impl Into<String>) {
        let cause = format!("the contract of {contract} is refused: {cause}");
        self.problems.push(Fault::new(Code::Contract, cause, fix));
    }

    fn hear_readers(&mut self, contract: &Contract, old: Option<&Schema>) {
        for reader in &contract.readers {
            for loss in reader.losses(old, &contract.schema) {
                let fix = format!(
                    "First add the new field, then have the reader move to it and say so in {}, and only then remove the old one.",
                    reader.file
                );
                self.refuse(contract, format!("{reader} reads {loss}"), fix);
            }
        }
    }
}

impl Registry {
    /// Changes nothing.
    pub fn review(&self, contract: &Contract, subject: &str) -> Result<Review, Fault> {
        let (present, request) = (self.level(subject)?, self.request(&contract.schema, false)?);
        let entry = request.as_ref().map(|request| self.look_up(subject, request)).transpose()?.flatten();
        let (level, mut versions) = (contract.level.unwrap_or(present), self.versions(subject)?);
        let (id, version) = entry.map(|entry| (entry.id, entry.version)).unzip();
        let mut review = Review { level: Some(level.name()), id, version, ..Review::default() };
        if contract.level.is_none() && present == Level::NONE {
            review.warnings.push(format!(
                "the registry holds the subject {} to no level. Set `compatibility`.",
                quoted(subject)
            ));
        }
        if versions.is_empty() && !contract.readers.is_empty() {
            review.warnings.push(format!("the subject {} is new, so no change is looked for. If the record was renamed, set `subject_name` to the old subject.", quoted(subject)));
        }
        if contract.schema.format() == Format::Protobuf
            && contract.schema.documents.iter().any(|file| file.text.contains("x-unit:"))
        {
            review.warnings.push(
                "a registry that drops comments forgets an x-unit in one. Use a field option called `unit`."
                    .into(),
            );
        }
        // The latest has no change to look at. An older one is a way back, which can change a meaning like any other.
        if versions.last() == version.as_ref() {
            versions.clear();
        }
        let pasts = self.history(contract, subject, &versions, &mut review)?;
        review.hear_readers(contract, pasts.first().map(|(_, schema, _)| schema));
        let mut seen = std::collections::HashSet::new();
        for (number, finding) in pasts.iter().flat_map(|(number, _, difference)| {
            difference.silent.iter().map(move |finding| (number, finding))
        }) {
            if seen.insert(&finding.path) {
                review.refuse(contract, format!("against version {number}, {finding}"), NEW_FIELD);
            }
        }
        // A dry run goes by the subject's present level, and needs every reference to be registered.
        let request = request.filter(|_| present == level);
        let is_judged = version.is_none() && level != Level::NONE;
        for number in versions.iter().rev().take(if !is_judged {
            0
        } else if level.transitive {
            usize::MAX
        } else {
            1
        }) {
            let difference =
                pasts.iter().find(|(known, ..)| known == number).map(|(.., difference)| difference);
            let objection =
                request.as_ref().map(|request| self.objection(subject, *number, request)).transpose()?;
            judge(&mut review, contract, (level, *number), difference, objection);
        }
        if let Some((number, _, difference)) = pasts.first().filter(|_| version.is_some()) {
            let warn = |finding| {
                format!(
                    "it is an earlier version, which no registry judges. Against version {number}, {finding}."
                )
            };
            review.warnings.extend(difference.against(level).take(5).map(warn));
        }
        let differences = Vec::from_iter(pasts.into_iter().take(1).map(|(.., difference)| difference));
        review.deployment = (!differences.is_empty()).then(|| compare::deployment(&differences).1);
        Ok(review)
    }

    /// The newest first. Old events stay in the topic whatever the level, so every version counts.
    fn history(
        &self,
        contract: &Contract,
        subject: &str,
        versions: &[u32],
        review: &mut Review,
    ) -> Result<Vec<EarlierVersion>, Fault> {
        let (mut pasts, new) = (Vec::new(), &contract.schema);
        for number in versions.iter().rev() {
            match self.schema(&self.version(subject, *number)?)? {
                Ok(old) => {
                    let old =
                        new.record_name().and_then(|name| old.with_message(Ok(name)).ok()).unwrap_or(old);
                    let difference = compare::compare(&old, new, Some(number) == versions.last());
                    pasts.push((*number, old, difference));
                }
                Err(why) => review
                    .warnings
                    .push(format!("cannot tell what has changed since version {number}, since {why}.")),
            }
        }
        Ok(pasts)
    }

    /// Registers the schema if it is new and passes its review. Returns that, with the id if there is one.
    pub fn admit(&self, contract: &Contract, subject: &str) -> Result<Review, Fault> {
        let mut review = self.review(contract, subject)?;
        if !review.problems.is_empty() {
            return Ok(review);
        }
        if let Some(level) = contract.level
            && self.level(subject)? != level
        {
            self.set_level(subject, level)?;
        }
        if review.id.is_none() {
            let request = self
                .request(&contract.schema, true)?
                .ok_or_else(|| Fault::internal("the making of a request"))?;
            let SubjectVersion { id, version, .. } = self.register(subject, &request)?;
            (review.id, review.version) = (Some(id), Some(version));
            tracing::info!(
                "registered version {version} of the subject {}, with the id {id}",
                quoted(subject)
            );
        }
        Ok(review)
    }
}

/// `objection` is the registry's answer, where it could be asked.
fn judge(
    review: &mut Review,
    contract: &Contract,
    (level, number): (Level, u32),
    difference: Option<&Difference>,
    objection: Option<Option<String>>,
) {
    let own = difference.map_or(Verdict::CannotTell, |difference| difference.verdict(level));
    let findings = Vec::from_iter(
        difference
            .into_iter()
            .flat_map(|difference| difference.against(level))
            .take(5)
            .map(ToString::to_string),
    )
    .join("; ");
    let (name, with) =
        (
            level.name(),
            |reasons: &str| if reasons.is_empty() { String::new() } else { format!(": {reasons}") },
        );
    match (objection, own) {
        (Some(Some(reasons)), _) => {
            let reasons = with(if own == Verdict::Incompatible { &findings } else { &reasons });
            review.refuse(
                contract,
                format!("the registry finds it not {name} with version {number}{reasons}"),
                NEW_FIELD,
            )
        }
        (None, Verdict::Incompatible) => review.refuse(
            contract,
            format!("it is not {name} with version {number}{}", with(&findings)),
            NEW_FIELD,
        ),
        (Some(None), _) if !findings.is_empty() => review
            .warnings
            .push(format!("the registry accepts it beside version {number}, though {findings}.")),
        (None, _) => review.warnings.push(format!(
            "the registry can judge it against version {number} only when it is registered{}.",
            with(&findings)
        )),
        (Some(None), _) => {}
    }
}

/// Gives each contract its id, so that no event needs the registry.
pub fn register(settings: &Settings, contracts: &[Contract]) -> Result<(), Fault> {
    let registry = Registry::new(settings)?;
    registry.check()?;
    for (contract, subject) in
        contracts.iter().filter(|it| it.id.get().is_none()).filter_map(|it| Some((it, it.subject.as_ref()?)))
    {
        let known = registry
            .request(&contract.schema, false)?
            .map(|request| registry.look_up(subject, &request))
            .transpose()?
            .flatten();
        let id = match known {
            Some(entry) => entry.id,
            None if settings.registers => {
                let review = registry.admit(contract, subject)?;
                review.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
                review.problems.into_iter().next().map_or(Ok(review.id.unwrap_or_default()), Err)?
            }
            None => return Err(unregistered(contract, subject)),
        };
        contract.id.get_or_init(|| id);
    }
    Ok(())
}

pub fn unregistered(contract: &Contract, subject: &str) -> Fault {
    let cause = format!(
        "the schema for {contract} is not in the subject {}, and `registry.register` is false",
        quoted(subject)
    );
    Fault::new(Code::Contract, cause, format!("Run `outfall contracts register {}`.", Fault::FILE))
}
