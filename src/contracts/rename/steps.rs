//! Decides which step of a rename is next, and what blocks it.
//!
//! No reader gets a wrong value, because of the order of the steps. A reader falls back from the new name to the old
//! one before any event lacks the old name, and goes on doing so until no record has only the old name.

use std::path::Path;

use outfall_contract::Contract;
use outfall_contract::edit::Edit;
use outfall_contract::rename::{ReaderStage, Rename};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, quoted, with_commas};
use serde::Serialize;

use super::evidence::{self, RecordCounts};
use super::field::RenamedField;
use crate::cli::files::{read_and_resolve, read_one};
use crate::cli::output::CommandError;
use crate::config::{Connector, WorkerSettings};
use crate::registry::{self, Registry, Review};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Step {
    AddNew = 1,
    MoveReaders,
    RelaxOld,
    MoveProducer,
    DropFallback,
    RemoveOld,
}

impl Step {
    /// Says what the step is, as a command to the user.
    pub fn title(self, rename: &Rename) -> String {
        let old = quoted(&rename.old);
        let new = quoted(&rename.new);
        let title = match self {
            Step::AddNew => format!("add {new} to the schema"),
            Step::MoveReaders => format!("have each reader read {new}, and fall back to {old}"),
            Step::RelaxOld => format!("make {old} optional"),
            Step::MoveProducer => format!("have the producer write {new} in place of {old}"),
            Step::DropFallback => format!("once the old records have expired, have each reader drop {old}"),
            Step::RemoveOld => format!("remove {old} from the schema"),
        };
        format!("step {} of {}: {title}", self as u8, Step::RemoveOld as u8)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum BlockerKind {
    Schema,
    Registration,
    Compatibility,
    Reader,
    Rows,
    Records,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Blocker {
    pub kind: BlockerKind,
    pub cause: String,
    pub fix: String,
}

impl Blocker {
    fn of(kind: BlockerKind, fault: Fault) -> Blocker {
        Blocker { kind, cause: fault.cause, fix: fault.fix }
    }
}

/// The step that is next. It has blockers, or else it is a change of the schema that can be written now.
pub struct NextStep {
    pub step: Step,
    pub blockers: Vec<Blocker>,
    /// The new text of the field's file.
    pub text: Option<String>,
}

pub struct Planner<'a> {
    /// The connector, which may have been loaded without the secrets of Postgres and Kafka.
    pub connector: &'a Connector,
    pub path: &'a Path,
    pub settings: &'a WorkerSettings,
    pub field: &'a RenamedField<'a>,
    /// How many of each outbox's newest rows are looked at.
    pub rows: u64,
}

impl Planner<'_> {
    pub async fn next_step(&self) -> Result<NextStep, CommandError> {
        let registry = self.connector.registry.as_ref().map(Registry::new).transpose()?;
        let registry = registry.as_ref();
        registry.map(Registry::check).transpose()?;
        let blocked = |step, blockers| Ok(NextStep { step, blockers, text: None });
        let (schema, place) = self.field.first_place();
        let new_name = &place.new;

        if !place.has_new(schema) {
            return Ok(self.change_schema(registry, Step::AddNew, Edit::AddCopy(new_name))?);
        }
        if let Some(flaw) = place.flaw_of_new(schema) {
            let cause = format!("the schema already has {}, and that field {flaw}", quoted(new_name));
            let fix = "Choose another name. Or give the field the old one's type, make it optional, and let it default to null. \
                       In Protobuf, give it the old one's `default` option, if there is one.";
            return blocked(
                Step::AddNew,
                vec![Blocker { kind: BlockerKind::Schema, cause, fix: fix.into() }],
            );
        }

        // From here on, every step needs a schema that is registered, and readers that can read every record.
        let mut unregistered = self.registration_blockers(registry)?;
        let mut needing_old = self.undeclared_reader_blockers();
        needing_old.extend(self.reader_blockers(ReaderStage::NeedsOld));
        let mut needing_new = self.reader_blockers(ReaderStage::NeedsNew);
        let is_always_filled = place.is_old_always_filled(schema);
        if !needing_old.is_empty() || (is_always_filled && !needing_new.is_empty()) {
            unregistered.append(&mut needing_old);
            unregistered.append(&mut needing_new);
            return blocked(Step::MoveReaders, unregistered);
        }
        if !unregistered.is_empty() {
            return blocked(if is_always_filled { Step::RelaxOld } else { Step::MoveProducer }, unregistered);
        }
        if is_always_filled {
            return Ok(self.change_schema(registry, Step::RelaxOld, Edit::MakeOptionalFor(new_name))?);
        }

        let mut blockers = self.row_blockers().await?;
        if !blockers.is_empty() {
            blockers.append(&mut needing_new);
            return blocked(Step::MoveProducer, blockers);
        }
        let topics = evidence::count_records(&read_one(self.path, self.settings)?, self.field).await?;
        let mut blockers =
            Vec::from_iter(topics.iter().filter_map(|topic| self.newest_record_blocker(topic)));
        let step = if blockers.is_empty() { Step::DropFallback } else { Step::MoveProducer };
        blockers.extend(topics.iter().flat_map(|topic| self.old_record_blockers(topic)));
        if !blockers.is_empty() {
            blockers.append(&mut needing_new);
            return blocked(step, blockers);
        }
        let falling_back = self.reader_blockers(ReaderStage::FallsBack);
        if !falling_back.is_empty() {
            return blocked(Step::DropFallback, falling_back);
        }
        Ok(self.change_schema(registry, Step::RemoveOld, Edit::RemoveFor(new_name))?)
    }

    /// Prepares a step that edits the schema. Whatever would make the connector refuse the result blocks the step.
    fn change_schema(
        &self,
        registry: Option<&Registry>,
        step: Step,
        edit: Edit<'_>,
    ) -> Result<NextStep, Fault> {
        let edited = self.field.edited(edit)?;
        let mut blockers = Vec::new();
        for contract in &edited.contracts {
            blockers.extend(refusals(review(registry, contract)?));
        }
        let (_, place) = self.field.first_place();
        if let Some(flaw) = edited.contracts.first().and_then(|contract| place.flaw_of_new(&contract.schema))
        {
            let cause = format!("a copy of {} {flaw}", quoted(&place.old));
            let fix = "If the default is in a schema that the field refers to, write it in the field itself."
                .into();
            blockers.push(Blocker { kind: BlockerKind::Schema, cause, fix });
        }
        let text = blockers.is_empty().then_some(edited.text);
        Ok(NextStep { step, blockers, text })
    }

    fn registration_blockers(&self, registry: Option<&Registry>) -> Result<Vec<Blocker>, Fault> {
        let mut blockers = Vec::new();
        for contract in self.field.uses.iter().map(|field_use| field_use.contract) {
            let review = review(registry, contract)?;
            let Some(subject) = contract.subject.as_ref().filter(|_| review.id.is_none()) else { continue };
            if !review.problems.is_empty() {
                blockers.extend(refusals(review));
            } else if self.connector.registry.as_ref().is_some_and(|settings| settings.may_register) {
                let cause = format!("the present schema of {contract} is not registered yet");
                let fix = "Deploy it. A running connector registers it within a few seconds, or `outfall status` says why not.";
                blockers.push(Blocker { kind: BlockerKind::Registration, cause, fix: fix.into() });
            } else {
                blockers.push(Blocker::of(
                    BlockerKind::Registration,
                    registry::unregistered_fault(contract, subject),
                ));
            }
        }
        Ok(blockers)
    }

    /// Without any declaration, nothing shows that the consumers have moved.
    fn undeclared_reader_blockers(&self) -> Vec<Blocker> {
        let undeclared = self.field.uses.iter().filter(|field_use| field_use.contract.readers.is_empty());
        Vec::from_iter(undeclared.map(|field_use| {
            Blocker {
                kind: BlockerKind::Reader,
                cause: format!(
                    "no reader is declared for {}, so Outfall cannot tell who reads the field",
                    field_use.contract
                ),
                fix: "Set `readers` in the [[contract]], and declare each consumer in that folder. \
                  If there are no consumers, declare one with `reads = []`."
                    .into(),
            }
        }))
    }

    /// Names the readers that are at this stage, and says what each must do next.
    fn reader_blockers(&self, stage: ReaderStage) -> Vec<Blocker> {
        let mut blockers = Vec::new();
        for field_use in &self.field.uses {
            for reader in &field_use.contract.readers {
                for place in field_use.places.iter().filter(|place| place.stage_of(reader) == stage) {
                    let old = quoted(place.old_path());
                    let new = quoted(place.new_path());
                    let file = &reader.file;
                    let fall_back = format!(
                        "Deploy a version that reads {new}, and {old} from an event that lacks it. \
                         If it has a schema of its own, both must be optional there. \
                         Then declare both in {file}: optional = [{new}, {old}]"
                    );
                    let (cause, fix) = match stage {
                        ReaderStage::NeedsNew => (
                            format!("{reader} reads only {new}, and so misses the value of earlier events"),
                            fall_back,
                        ),
                        ReaderStage::FallsBack => (
                            format!("{reader} still reads {old}, which no record needs any more"),
                            format!(
                                "Remove the fallback. Then change {file} so that it has {new}, and no path that covers {old}."
                            ),
                        ),
                        _ => (format!("{reader} depends on {old}"), fall_back),
                    };
                    let blocker = Blocker { kind: BlockerKind::Reader, cause, fix };
                    if !blockers.contains(&blocker) {
                        blockers.push(blocker);
                    }
                }
            }
        }
        blockers
    }

    async fn row_blockers(&self) -> Result<Vec<Blocker>, CommandError> {
        if self.rows == 0 {
            return Ok(Vec::new());
        }
        let connector = read_and_resolve(self.path, self.settings).await?;
        let counts = evidence::count_rows(&connector, self.field, self.rows).await?;
        let old = quoted(&self.field.rename.old);
        let new = quoted(&self.field.rename.new);
        let rows = counted(counts.all, "recent row");
        let mut blockers = Vec::new();
        if counts.with_old > 0 {
            let cause = format!("{old} is in {} of {rows}", with_commas(counts.with_old));
            let fix = format!(
                "Deploy a producer that writes {new} and not {old}. If every producer does that already, \
                 wait for newer rows or for the clean-up, or look at fewer rows with --rows."
            );
            blockers.push(Blocker { kind: BlockerKind::Rows, cause, fix });
        }
        if counts.disagreeing > 0 {
            let cause = format!("{old} and {new} differ in {} of {rows}", with_commas(counts.disagreeing));
            let fix = format!(
                "Readers take the value of {new}. Check that the producer writes the right one there."
            );
            blockers.push(Blocker { kind: BlockerKind::Rows, cause, fix });
        }
        Ok(blockers)
    }

    /// An outbox whose rows are deleted at once shows nothing about its producer, but the topic does.
    fn newest_record_blocker(&self, counts: &RecordCounts) -> Option<Blocker> {
        let old = quoted(&self.field.rename.old);
        counts.newest_has_old.then(|| Blocker {
            kind: BlockerKind::Records,
            cause: format!("the newest record of {} with this field still has {old}", quoted(&counts.topic)),
            fix: format!("Deploy a producer that writes {} and not {old}.", quoted(&self.field.rename.new)),
        })
    }

    fn old_record_blockers(&self, counts: &RecordCounts) -> Vec<Blocker> {
        let topic = quoted(&counts.topic);
        let old = quoted(&self.field.rename.old);
        let mut blockers = Vec::new();
        if counts.with_only_old > 0 {
            let cause =
                format!("{topic} still holds {} with only {old}", counted(counts.with_only_old, "record"));
            let expiry =
                counts.newest_only_old_ms.zip(counts.retention_ms).and_then(|(newest, retention)| {
                    jiff::Timestamp::from_second(newest.checked_add(retention)? / 1000).ok()
                });
            let fix = match expiry {
                Some(expiry) => format!(
                    "Keep the readers' fallback until Kafka has deleted them, which is after {expiry}."
                ),
                None => "Keep the readers' fallback for as long as the topic keeps them. \
                         If it keeps them for ever, the rename can safely stay at this step."
                    .into(),
            };
            blockers.push(Blocker { kind: BlockerKind::Records, cause, fix });
        }
        if counts.unreadable > 0 {
            let records = counted(counts.unreadable, "record");
            let cause =
                format!("{topic} holds {records} that Outfall cannot decode, and that may have {old}");
            let fix = "Look at them with `outfall tail`. Keep the readers' fallback until they have expired."
                .into();
            blockers.push(Blocker { kind: BlockerKind::Records, cause, fix });
        }
        blockers
    }
}

fn review(registry: Option<&Registry>, contract: &Contract) -> Result<Review, Fault> {
    let outcome = match (registry, &contract.subject) {
        (Some(registry), Some(subject)) => registry.review(contract, subject),
        _ => Ok(Review::without_registry(contract, None)),
    };
    match outcome {
        Err(fault) if fault.code == Code::Contract => {
            Ok(Review { problems: vec![fault], ..Review::default() })
        }
        outcome => outcome,
    }
}

/// A review has a problem for each version that it fails against. One blocker for each fix is enough.
fn refusals(mut review: Review) -> impl Iterator<Item = Blocker> {
    review.problems.dedup_by(|later, earlier| later.fix == earlier.fix);
    review.problems.into_iter().map(|fault| Blocker::of(BlockerKind::Compatibility, fault))
}
