//! Gets the ids of the schemas that Outfall derives from tables' columns, and registers the new ones.
//!
//! An encoder asks for an id when it writes a schema's first record, and so holds up the stream. That wait is short: a
//! registry that does not answer in time counts as down, and is then not asked again until the next run or retry.
//!
//! - `subject` finds a schema among the versions of its subject, and explains why a new one is refused.
//! - `equivalence` recognises a schema that another program has registered in another spelling.
//! - `shadowing` waits for another producer to register a schema, for `outfall migrate shadow`.
//! - `units` finds the changes of scale or time unit that a registry does not notice.

mod equivalence;
mod shadowing;
mod subject;
mod units;

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

use outfall_core::capture::derived::{DerivedSchema, IdForm, SchemaIds};
use outfall_core::fault::{Class, Code, Fault, Reason};
use outfall_core::text::quoted;
use shadowing::Shadowing;
pub use subject::{Standing, parse_derived};

use super::client::Registry;
use super::connection::unavailable;
use super::settings::Settings;

/// How long the stream waits for the id of one schema.
const STREAM_WAIT: Duration = Duration::from_secs(5);
/// How long a refusal is repeated without asking the registry again.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(2);
/// When this many answers are remembered, they are all forgotten.
const MAX_ANSWERS: usize = 100_000;
/// No registry gives out this id, so a record that has it equals no published record.
const UNREGISTERED_ID: u32 = 0;

/// The derived schemas of one connector. Clones share what they have learned, and that outlasts a run.
#[derive(Clone)]
pub struct DerivedSchemas {
    settings: Arc<Settings>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Until this is set, the caller only compares records with the topics. It then changes nothing in the registry, and
    /// gets [`UNREGISTERED_ID`] for a new schema.
    is_publishing: bool,
    /// The id or the refusal of each schema, by a digest of its subject and its text.
    answers: HashMap<[u8; 32], Answer>,
    outage: Option<Fault>,
    /// A digest of the schema that each id stands for.
    texts: HashMap<u32, [u8; 32]>,
    /// Set for good once the registry has contradicted `texts`.
    contradiction: Option<Fault>,
    shadowing: Option<Shadowing>,
}

impl State {
    /// Fails if `id` has stood for another schema. The ids that the encoders have are then wrong too.
    fn check_id(&mut self, id: u32, schema: &DerivedSchema) -> Result<(), Fault> {
        let digest = openssl::sha::sha256(schema.text.as_bytes());
        if *self.texts.entry(id).or_insert(digest) != digest {
            let fault = Fault::new(
                Code::Registry,
                format!(
                    "the registry has given the id {id} to a second schema, so it has lost its data or is another registry"
                ),
                "Restore the registry, and restart the worker. If it cannot be restored, the topics' records are unreadable: \
                 restart the worker, and resync each table.",
            );
            self.contradiction = Some(fault.with_reason(Reason::RegistryReplaced));
        }
        self.contradiction.clone().map_or(Ok(()), Err)
    }
}

enum Answer {
    Id(u32),
    Refusal(Fault, Instant),
}

impl DerivedSchemas {
    pub fn new(settings: &Settings) -> DerivedSchemas {
        DerivedSchemas { settings: Arc::new(settings.clone()), state: Arc::default() }
    }

    /// Call this before any record is published. It also forgets that the registry was down.
    pub fn begin_publishing(&self) {
        self.with_state(|state| {
            state.is_publishing = true;
            state.outage = None;
        });
    }

    /// Asks the registry for the schema's id, whatever it has answered before. This blocks until it has answered.
    pub fn ask(&self, schema: &DerivedSchema) -> Result<u32, Fault> {
        let is_publishing = self.with_state(|state| state.is_publishing);
        let outcome = Registry::new(&self.settings).and_then(|registry| match is_publishing {
            true => registry.derived_id(schema, self.settings.may_register).map(Some),
            false => registry.find_derived(schema),
        });
        let outcome = outcome.and_then(|id| {
            id.map_or(Ok(()), |id| self.with_state(|state| state.check_id(id, schema))).map(|()| id)
        });
        self.with_state(|state| {
            state.outage = outcome.as_ref().err().filter(|fault| fault.class == Class::Retry).cloned();
            if state.answers.len() >= MAX_ANSWERS {
                state.answers.clear();
                state.texts.clear();
            }
            let answer = match &outcome {
                Ok(Some(id)) => Answer::Id(*id),
                Err(fault) if fault.code == Code::SchemaRefused => {
                    Answer::Refusal(fault.clone(), Instant::now())
                }
                _ => return,
            };
            state.answers.insert(digest(schema), answer);
        });
        outcome.map(|id| id.unwrap_or(UNREGISTERED_ID))
    }

    /// From now on, a new schema is waited for, because the other producer may not have reached its first record yet.
    pub fn begin_shadowing(&self, patience: Duration) {
        self.with_state(|state| state.shadowing = Some(Shadowing::new(patience)));
    }

    /// Returns the schema that has got this id because the registry lacks it.
    pub fn missing_schema(&self, id: u32) -> Option<DerivedSchema> {
        self.with_state(|state| state.shadowing.as_ref()?.missing_schema(id).cloned())
    }

    /// Returns the schema's id without registering it. This blocks.
    fn look_up(&self, schema: &DerivedSchema) -> Result<u32, Fault> {
        let began = Instant::now();
        let patience = self.with_state(|state| Some(state.shadowing.as_ref()?.patience)).unwrap_or_default();
        loop {
            match self.ask(schema)? {
                UNREGISTERED_ID if began.elapsed() < patience => {
                    tokio::task::block_in_place(|| std::thread::sleep(shadowing::POLL_INTERVAL));
                }
                UNREGISTERED_ID => break,
                id => return Ok(id),
            }
        }
        let id = self.with_state(|state| state.shadowing.as_mut()?.add_missing(schema));
        Ok(id.unwrap_or(UNREGISTERED_ID))
    }

    fn ask_briefly(&self, schema: &DerivedSchema) -> Result<u32, Fault> {
        let (sender, receiver) = mpsc::channel();
        let schemas = self.clone();
        let wanted = schema.clone();
        let span = tracing::Span::current();
        tokio::task::spawn_blocking(move || sender.send(span.in_scope(|| schemas.ask(&wanted))));
        tokio::task::block_in_place(|| receiver.recv_timeout(STREAM_WAIT)).unwrap_or_else(|_| {
            let action = format!("get the id of a schema in the subject {}", quoted(&schema.subject));
            let fault =
                unavailable(&action, &format!("the registry has not answered within {STREAM_WAIT:?}"));
            self.with_state(|state| state.outage = Some(fault.clone()));
            Err(fault)
        })
    }

    fn with_state<R>(&self, access: impl FnOnce(&mut State) -> R) -> R {
        access(&mut self.state.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl SchemaIds for DerivedSchemas {
    fn id(&self, schema: &DerivedSchema) -> Result<u32, Fault> {
        let known = self.with_state(|state| match state.answers.get(&digest(schema)) {
            _ if state.contradiction.is_some() => state.contradiction.clone().map(Err),
            Some(Answer::Id(id)) => Some(Ok(*id)),
            Some(Answer::Refusal(fault, at)) if at.elapsed() < REFUSAL_LIFETIME => Some(Err(fault.clone())),
            _ => state.outage.clone().map(Err),
        });
        match known {
            Some(outcome) => outcome,
            None if self.with_state(|state| state.is_publishing) => self.ask_briefly(schema),
            None => self.look_up(schema),
        }
    }

    fn form(&self) -> IdForm {
        self.settings.id_form
    }
}

impl fmt::Debug for DerivedSchemas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("DerivedSchemas")
    }
}

fn digest(schema: &DerivedSchema) -> [u8; 32] {
    openssl::sha::sha256([&schema.subject, "\0", &schema.text].concat().as_bytes())
}
