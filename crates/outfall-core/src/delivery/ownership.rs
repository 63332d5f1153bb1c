//! Checks that a checkpoint and a slot belong to this connector. A connector must never fence another
//! connector, or change or erase its checkpoint or slot.

pub use super::start_facts::Claimant;
use super::start_facts::StartFacts;
use crate::checkpoint::{Checkpoint, SlotIdentity};
use crate::fault::{Code, Fault};
use crate::text::quoted;

/// Fails if the checkpoint or the slot belongs to another connector, or if the checkpoint belongs to another
/// database.
pub fn check_owner(facts: &StartFacts) -> Result<(), Fault> {
    let Claimant { name, may_be_renamed, last_slot_user } = &facts.claimant;
    let owner = match &facts.checkpoint {
        Some(checkpoint) => checkpoint.connector.as_deref(),
        None => last_slot_user.as_deref().filter(|_| !facts.adopts_slot),
    };
    check_name(owner, name, *may_be_renamed)?;
    match &facts.checkpoint {
        Some(Checkpoint { source, .. }) if !source.is_same_database(&facts.source) => {
            Err(other_database(source, &facts.source))
        }
        _ => Ok(()),
    }
}

/// Fails if `owner`, the connector that uses a checkpoint or a slot, is not the connector called `name`.
/// An unknown owner passes. So does any owner if [`Claimant::may_be_renamed`] holds.
pub fn check_name(owner: Option<&str>, name: &str, may_be_renamed: bool) -> Result<(), Fault> {
    let Some(owner) = owner.filter(|owner| *owner != name && !may_be_renamed) else { return Ok(()) };
    let cause = format!(
        "the connectors {} and {} have the same slot or checkpoint topic, and the first one uses it",
        quoted(owner),
        quoted(name)
    );
    let fix = format!(
        "Give this connector a `name` that differs in its ASCII letters or digits. If its file sets `postgres.slot`, change that too. If both are the same connector, set `name = {}`.",
        quoted(owner)
    );
    Err(Fault::new(Code::NameClash, cause, fix))
}

/// Checks a slot that another process holds. If that process were a worker of this connector, it would have
/// saved a checkpoint. So this fails if there is none.
pub fn check_slot_holder(facts: &StartFacts) -> Result<(), Fault> {
    if facts.checkpoint.is_some() || facts.slot.is_none() || facts.adopts_slot {
        return Ok(());
    }
    let cause = format!(
        "the replication slot {} is in use, and this connector has no checkpoint for it, so it is another program's \
         or another connector's (names such as x-a and x_a give the same slot)",
        quoted(&facts.source.slot)
    );
    Err(Fault::new(
        Code::NameClash,
        cause,
        "Give this connector another `name`, or its own `postgres.slot` and `postgres.publication`.",
    ))
}

fn other_database(theirs: &SlotIdentity, ours: &SlotIdentity) -> Fault {
    let describe = |source: &SlotIdentity| {
        let SlotIdentity { database, database_oid, system_id, slot, .. } = source;
        format!(
            "database {} (OID {database_oid}) of cluster {system_id}, slot {}",
            quoted(database),
            quoted(slot)
        )
    };
    let cause = format!("the checkpoint belongs to {}, but this is {}", describe(theirs), describe(ours));
    let mut fault = Fault::gap(Code::OtherDatabase, cause);
    let differs_only_in_slot =
        theirs.is_same_database(&SlotIdentity { slot: theirs.slot.clone(), ..ours.clone() });
    if differs_only_in_slot {
        let slot = quoted(&theirs.slot);
        fault.fix = format!("Set `postgres.slot` back to {slot}. If that slot is gone: {}", fault.fix);
        return fault;
    }
    fault.fix = format!(
        "If two environments share one Kafka, give this connector another `name`. \
         If the database was upgraded or replaced: {}",
        fault.fix
    );
    fault
}
