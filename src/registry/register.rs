//! Registers the schemas of contracts, once they have passed their review.

use outfall_contract::Contract;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::client::{Registry, SubjectVersion};
use super::references::MissingImports;
use super::review::Review;
use super::settings::Settings;

impl Registry {
    /// Reviews the contract. If it passes, this sets the subject's compatibility level and registers the
    /// schema, unless the registry has them already. The review then holds the schema's id and version.
    pub fn review_and_register(&self, contract: &Contract, subject: &str) -> Result<Review, Fault> {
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
            let body = self
                .request_body(subject, &contract.schema, MissingImports::Register)?
                .ok_or_else(|| Fault::internal("the registration of a schema's imports"))?;
            let SubjectVersion { id, version, .. } = self.add_version(subject, &body)?;
            review.id = Some(id);
            review.version = Some(version);
            tracing::info!(
                "registered version {version} of the subject {}, with the id {id}",
                quoted(subject)
            );
        }
        Ok(review)
    }

    /// The id of the contract's schema, if the subject already has that schema.
    fn existing_id(&self, contract: &Contract, subject: &str) -> Result<Option<u32>, Fault> {
        let Some(body) = self.request_body(subject, &contract.schema, MissingImports::Leave)? else {
            return Ok(None);
        };
        Ok(self.look_up(subject, &body)?.map(|registered| registered.id))
    }
}

/// Stores each schema's id in its contract, and first registers the schema if that is needed and allowed. A run
/// does this at its start, so that publishing an event never depends on the registry.
pub fn assign_schema_ids(settings: &Settings, contracts: &[Contract]) -> Result<(), Fault> {
    let registry = Registry::new(settings)?;
    registry.check()?;
    for contract in contracts.iter().filter(|contract| contract.id.get().is_none()) {
        let Some(subject) = &contract.subject else { continue };
        let id = match registry.existing_id(contract, subject)? {
            Some(id) => id,
            None if settings.may_register => {
                let review = registry.review_and_register(contract, subject)?;
                for warning in &review.warnings {
                    tracing::warn!("{warning}");
                }
                if let Some(problem) = review.problems.into_iter().next() {
                    return Err(problem);
                }
                review.id.unwrap_or_default()
            }
            None => return Err(unregistered_fault(contract, subject)),
        };
        contract.id.get_or_init(|| id);
    }
    Ok(())
}

/// The fault for a schema that the registry does not have and that a run may not register.
pub fn unregistered_fault(contract: &Contract, subject: &str) -> Fault {
    let cause = format!(
        "the schema for {contract} is not in the subject {}, and `registry.register` is false",
        quoted(subject)
    );
    Fault::new(Code::Contract, cause, format!("Run `outfall contracts register {}`.", Fault::FILE))
}
