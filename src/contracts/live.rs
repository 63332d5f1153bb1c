//! The contracts that are in force in a running connector, and how changed ones take their place.
//!
//! Each contract changes by itself, and only after the same checks as at a start. Until then the earlier contract
//! stays in force, so a broken file or an outage of the registry never stops the events that fit it.
//!
//! A producer may use a new field as soon as the schema's file is saved, which can be before the next refresh. So an
//! event that breaks its contract is a bad event only if the files are the ones that the last refresh has judged:
//!
//! | The files | The event |
//! |---|---|
//! | Have changed since the last refresh | Ends the run. The next run starts after a refresh. |
//! | Have a schema that the event fits, and that waits for the registry | Waits, in a run that is retried. |
//! | Have nothing else, or a schema that is broken or refused | Is a bad event. |
//!
//! That look at the files is the only I/O while an event is encoded. The registry is asked only by a refresh.

use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, TryLockError};
use std::time::{Duration, Instant};

use outfall_contract::{Contract, Contracts, Format, History, Registration};
use outfall_core::capture::{BadRow, ContractEvent, ContractUse, PayloadContracts, Unwritten};
use outfall_core::fault::{Class, Code, Fault, Reason};
use outfall_core::text::quoted;

use super::reread::{ContractSource, Fingerprint};
use crate::registry::{self, Registry, Review};

/// A refused change is judged again this often, because someone may have changed the registry.
const REFUSED_RETRY_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct LiveContracts {
    source: ContractSource,
    /// The contracts that the connector was loaded with. Their topics are the ones that have contracts for as long
    /// as the process runs.
    loaded: Contracts,
    state: RwLock<State>,
    /// Is held during a refresh, so that only one runs at a time.
    refreshing: Mutex<()>,
}

#[derive(Clone, Debug, Default)]
struct State {
    in_force: Contracts,
    /// When the last refresh ended. It is `None` until the first one succeeds, and in a command that publishes nothing.
    refreshed_at: Option<Instant>,
    /// The files that the last refresh has judged.
    files: Fingerprint,
    /// The changed contracts that wait for the registry, each with the reason.
    waiting: Vec<(Contract, Fault)>,
    /// Why the other changes are not in force.
    refusals: Vec<Fault>,
}

/// Why a contract cannot be put in force.
enum Obstacle {
    /// The contract may well be valid, but the registry has not given its schema an id.
    Waiting(Fault),
    Refused(Fault),
}

impl LiveContracts {
    pub fn new(loaded: Contracts, source: ContractSource) -> LiveContracts {
        let state = State { in_force: loaded.clone(), ..State::default() };
        LiveContracts { source, loaded, state: state.into(), refreshing: Mutex::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.loaded.0.is_empty()
    }

    /// Returns `None` if there are no contracts, so that rows skip them.
    pub fn for_encoder(self: &Arc<Self>) -> Option<Arc<dyn PayloadContracts>> {
        if self.is_empty() { None } else { Some(self.clone()) }
    }

    /// Whether every contract has passed its checks, and has its schema's id.
    pub fn is_started(&self) -> bool {
        self.is_empty() || self.state().refreshed_at.is_some()
    }

    /// Whether the files differ from the ones that the last refresh has judged. This blocks.
    pub fn have_files_changed(&self) -> bool {
        self.state().have_files_changed()
    }

    pub fn in_force(&self) -> Contracts {
        self.state().in_force.clone()
    }

    /// The contracts in force, each with the readers that the files declare now. A worker that does not run the connector
    /// refreshes nothing, so this reads the files. It blocks.
    pub fn for_display(&self) -> Contracts {
        let in_files = self.source.read(&Fingerprint::default(), &self.loaded).contracts;
        let with_readers =
            |contract: &Contract| match in_files.0.iter().find(|it| it.covers_same_events(contract)) {
                Some(in_file) => Contract { readers: in_file.readers.clone(), ..contract.clone() },
                None => contract.clone(),
            };
        Contracts(self.in_force().0.iter().map(with_readers).collect())
    }

    /// Why changes to the files are not in force.
    pub fn problems(&self) -> Vec<Fault> {
        self.state().problems().cloned().collect()
    }

    fn state(&self) -> RwLockReadGuard<'_, State> {
        self.state.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Refreshes started contracts if their files have changed, or if a change is due to be tried again.
    pub fn refresh_if_due(&self) -> Result<(), Fault> {
        let refreshing = self.refreshing.try_lock();
        if matches!(refreshing, Err(TryLockError::WouldBlock)) {
            return Ok(());
        }
        let state = self.state().clone();
        let Some(refreshed_at) = state.refreshed_at else { return Ok(()) };
        let retries_refusal = !state.refusals.is_empty() && refreshed_at.elapsed() >= REFUSED_RETRY_INTERVAL;
        if retries_refusal || !state.waiting.is_empty() || state.files.has_changed() {
            self.refresh_from(state)?;
        }
        Ok(())
    }

    /// Reads the files, and puts each changed contract in force if it passes. This blocks. It fails only if the
    /// contracts are not started, because there is then no earlier contract to go on with.
    pub fn refresh(&self) -> Result<(), Fault> {
        let _refreshing = self.refreshing.lock().unwrap_or_else(PoisonError::into_inner);
        let state = self.state().clone();
        self.refresh_from(state)
    }

    fn refresh_from(&self, before: State) -> Result<(), Fault> {
        let is_started = before.refreshed_at.is_some();
        let reread = self.source.read(&before.files, &self.loaded);
        let mut refusals = reread.problems;
        let candidates = candidates(&before.in_force, &reread.contracts, &mut refusals);
        let mut in_force = Vec::new();
        let mut waiting = Vec::new();
        let mut admission = Admission { settings: self.source.registry.as_ref(), registry: None };
        for candidate in candidates {
            let earlier = before.in_force.0.iter().find(|earlier| earlier.covers_same_events(&candidate));
            let earlier = earlier.filter(|_| is_started);
            match admission.admit(&candidate, earlier) {
                Ok(contract) => {
                    if is_started && earlier.is_none_or(|earlier| has_changed(earlier, &contract)) {
                        tracing::info!("the changed contract of {contract} is in force");
                    }
                    in_force.push(contract);
                    continue;
                }
                Err(Obstacle::Waiting(fault) | Obstacle::Refused(fault)) if !is_started => return Err(fault),
                Err(Obstacle::Waiting(fault)) => waiting.push((candidate, self.source.complete_fix(fault))),
                Err(Obstacle::Refused(fault)) => refusals.push(self.source.complete_fix(fault)),
            }
            in_force.extend(earlier.cloned());
        }
        let in_force = Contracts(in_force.into());
        let after =
            State { in_force, refreshed_at: Some(Instant::now()), files: reread.files, waiting, refusals };
        for problem in after.problems().filter(|problem| !before.problems().any(|known| known == *problem)) {
            tracing::warn!(code = problem.code.name(), "a changed contract is not in force: {problem}");
        }
        *self.state.write().unwrap_or_else(PoisonError::into_inner) = after;
        Ok(())
    }
}

impl State {
    fn problems(&self) -> impl Iterator<Item = &Fault> {
        self.refusals.iter().chain(self.waiting.iter().map(|(_, fault)| fault))
    }

    fn have_files_changed(&self) -> bool {
        self.refreshed_at.is_some() && self.files.has_changed()
    }

    /// Decides what becomes of an event that the contracts in force reject.
    fn reconsider(&self, event: &ContractEvent<'_>, BadRow(cause): BadRow) -> Unwritten {
        if self.have_files_changed() {
            let fault =
                Fault::new(Code::Contract, cause, "The connector tries again with its changed contracts.");
            return Unwritten::Waiting(Fault {
                class: Class::Retry,
                ..fault.with_reason(Reason::ContractsChanged)
            });
        }
        for (contract, obstacle) in &self.waiting {
            let others = self.in_force.0.iter().filter(|other| !other.covers_same_events(contract));
            let with_change = Contracts(others.chain([contract]).cloned().collect());
            if with_change.write(event, &mut Vec::new()).is_ok() {
                let cause =
                    format!("an event needs the changed contract of {contract}, but {}", obstacle.cause);
                return Unwritten::Waiting(Fault { class: Class::Retry, cause, ..obstacle.clone() });
            }
        }
        let note = if self.refusals.is_empty() {
            ""
        } else {
            " (a change to the contracts is not in force, and `outfall status` says why)"
        };
        Unwritten::Bad(BadRow(cause + note))
    }
}

impl PayloadContracts for LiveContracts {
    fn covered_topic(&self, topic: &[u8]) -> Option<&str> {
        self.loaded.0.iter().map(|contract| contract.topic.as_str()).find(|name| name.as_bytes() == topic)
    }

    fn write(&self, event: &ContractEvent<'_>, out: &mut Vec<u8>) -> Result<ContractUse, Unwritten> {
        let state = self.state();
        state.in_force.write(event, out).map_err(|bad| state.reconsider(event, bad))
    }
}

/// Lists the contracts that should be in force: those of the file, and the earlier ones that the file lacks.
///
/// Consumers would fail if plain payloads suddenly became encoded, or encoded ones plain. So a contract that is
/// removed, or that is added for events which are published without one, needs a restart. So does a change that
/// puts events in another format, subject or message, which no earlier version is compared with.
fn candidates(in_force: &Contracts, in_file: &Contracts, refusals: &mut Vec<Fault>) -> Vec<Contract> {
    let needs_restart = |cause: String| {
        Fault::new(
            Code::Contract,
            cause,
            "Restart the worker, once the topic's consumers are ready for that.",
        )
    };
    // After a problem, a contract may be missing only because it could not be loaded.
    let is_file_complete = refusals.is_empty();
    let mut candidates = Vec::new();
    for earlier in in_force.0.iter() {
        let changed = in_file.0.iter().find(|contract| contract.covers_same_events(earlier));
        if changed.is_none() && is_file_complete {
            refusals.push(needs_restart(format!("the contract of {earlier} was removed from the file")));
        }
        match changed.and_then(|changed| uncompared_change(earlier, changed)) {
            Some(what) => {
                refusals.push(needs_restart(format!("the contract of {earlier} changes its {what}")));
                candidates.push(earlier.clone());
            }
            None => candidates.push(changed.unwrap_or(earlier).clone()),
        }
    }
    for added in in_file.0.iter().filter(|added| !in_force.0.iter().any(|it| it.covers_same_events(added))) {
        let covering = in_force.find(added.topic.as_bytes(), added.event_type.as_deref().map(str::as_bytes));
        if let Some(what) = covering.and_then(|covering| uncompared_change(covering, added)) {
            refusals.push(needs_restart(format!(
                "the contract of {added} is new, and changes its events' {what}"
            )));
        } else if has_plain_events(in_force, added) {
            refusals.push(needs_restart(format!(
                "the contract of {added} is new, and covers events that had none"
            )));
        } else {
            candidates.push(added.clone());
        }
    }
    candidates
}

/// Names the format, the subject or the Protobuf message, if `changed` has another one than `earlier`.
fn uncompared_change(earlier: &Contract, changed: &Contract) -> Option<String> {
    let parts = |contract: &Contract| {
        let format = contract.schema.format();
        let message = contract.schema.record_name().filter(|_| format == Format::Protobuf);
        [("format", Some(format.name())), ("message", message), ("subject", contract.subject.as_deref())]
            .map(|(part, name)| (part, quoted(name.unwrap_or_default())))
    };
    let mut pairs = parts(earlier).into_iter().zip(parts(changed));
    let ((part, from), (_, to)) = pairs.find(|(before, after)| before != after)?;
    Some(format!("{part} from {from} to {to}"))
}

/// Whether some of the events that `added` covers are now published without a contract.
fn has_plain_events(in_force: &Contracts, added: &Contract) -> bool {
    let topic = added.topic.as_bytes();
    let event_type = added.event_type.as_deref().map(str::as_bytes);
    let mut of_topic = in_force.0.iter().filter(|contract| contract.topic == added.topic);
    let covers_listed_types =
        event_type.is_none() && of_topic.any(|contract| !contract.unchecked_types.is_empty());
    in_force.find(topic, event_type).is_none()
        && (covers_listed_types || in_force.check_unchecked(topic, event_type).is_ok())
}

fn has_changed(earlier: &Contract, contract: &Contract) -> bool {
    !earlier.has_same_schema(contract)
        || earlier.readers != contract.readers
        || earlier.level != contract.level
        || earlier.unchecked_types != contract.unchecked_types
}

/// Checks and registers the contracts of one refresh. It contacts the registry only if a schema needs that.
struct Admission<'a> {
    settings: Option<&'a registry::Settings>,
    /// The outcome of the first contact. After a failure, the other contracts do not wait for the same timeouts.
    registry: Option<Result<Registry, Fault>>,
}

impl Admission<'_> {
    /// Returns `candidate` with its registration. `earlier` is the contract that it would replace.
    fn admit(&mut self, candidate: &Contract, earlier: Option<&Contract>) -> Result<Contract, Obstacle> {
        // The readers are checked even if the schema is already registered, as after a rollback.
        let review = Review::without_registry(candidate, earlier.map(|earlier| &*earlier.schema));
        if let Some(problem) = review.problems.into_iter().next() {
            return Err(Obstacle::Refused(problem));
        }
        let registration = match (earlier, self.settings, &candidate.subject) {
            (Some(earlier), ..) if earlier.has_same_schema(candidate) => earlier.registration.clone(),
            (_, Some(settings), Some(subject)) => Some(self.register(settings, candidate, subject)?),
            _ => None,
        };
        Ok(Contract { registration, ..candidate.clone() })
    }

    fn register(
        &mut self,
        settings: &registry::Settings,
        contract: &Contract,
        subject: &str,
    ) -> Result<Registration, Obstacle> {
        let obstacle = |fault: Fault| match fault.code {
            Code::Contract => Obstacle::Refused(fault),
            _ => Obstacle::Waiting(fault),
        };
        let connect = || Registry::new(settings).and_then(|registry| registry.check().map(|()| registry));
        let registry =
            self.registry.get_or_insert_with(connect).as_ref().map_err(|fault| obstacle(fault.clone()))?;
        let Some(id) =
            registry.find_or_register(contract, subject, settings.may_register).map_err(obstacle)?
        else {
            return Err(Obstacle::Waiting(registry::unregistered_fault(contract, subject)));
        };
        let versions = match registry.history(contract, subject, Some(id)) {
            Ok(versions) => versions,
            Err(fault) if fault.class == Class::Retry => return Err(Obstacle::Waiting(fault)),
            Err(fault) => {
                tracing::warn!(
                    "rows that were written for an earlier version may become bad events: {fault}"
                );
                Vec::new()
            }
        };
        let history = History::new(&contract.schema, versions).into();
        Ok(Registration { id, since_ms: jiff::Timestamp::now().as_millisecond(), history })
    }
}
