//! Registers the schemas of contracts, once they have passed their review.

use outfall_contract::Contract;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::client::{Registry, SubjectVersion};
use super::references::MissingImports;
use super::review::Review;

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

    /// Finds the id of the contract's schema. If the subject lacks the schema, this reviews it, and then registers it
    /// if `may_register` is true. A schema that does not pass is a fault.
    ///
    /// Returns `None` for a schema that passes but is not registered.
    pub fn find_or_register(
        &self,
        contract: &Contract,
        subject: &str,
        may_register: bool,
    ) -> Result<Option<u32>, Fault> {
        if let Some(id) = self.existing_id(contract, subject)? {
            return Ok(Some(id));
        }
        let review = if may_register {
            self.review_and_register(contract, subject)?
        } else {
            match self.review(contract, subject) {
                // Credentials that are meant only for lookups may not be allowed to test a schema.
                Err(fault) if fault.code == Code::Registry => return Ok(None),
                outcome => outcome?,
            }
        };
        if let Some(problem) = review.problems.into_iter().next() {
            return Err(problem);
        }
        if review.id.is_some() {
            for warning in &review.warnings {
                tracing::warn!("{warning}");
            }
        }
        Ok(review.id)
    }

    /// The id of the contract's schema, if the subject already has that schema.
    fn existing_id(&self, contract: &Contract, subject: &str) -> Result<Option<u32>, Fault> {
        let Some(body) = self.request_body(subject, &contract.schema, MissingImports::Leave)? else {
            return Ok(None);
        };
        Ok(self.look_up(subject, &body)?.map(|registered| registered.id))
    }
}

/// The fault for a schema that the registry does not have and that a run may not register.
pub fn unregistered_fault(contract: &Contract, subject: &str) -> Fault {
    let cause = format!(
        "the schema for {contract} is not in the subject {}, and `registry.register` is false",
        quoted(subject)
    );
    Fault::new(Code::Contract, cause, format!("Run `outfall contracts register {}`.", Fault::FILE))
}
