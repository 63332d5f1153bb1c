//! Judges one event id from everything that is known about it. This does no I/O.

use std::collections::HashSet;

use serde::Serialize;

/// One thing that is known about an id. `topic`, `content` and `variant` are hashes. The content is a record's
/// key, value and routing key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fact {
    /// An outbox has a row with this id. With `may_have_expired`, its partition may have lost records to
    /// retention or compaction.
    Row { outbox: u64, topic: u64, content: u64, may_have_expired: bool },
    /// A topic has a record with this id. With `is_new`, it may be younger than the snapshot of the tables, and
    /// so needs no row.
    Record { topic: u64, content: u64, is_new: bool },
    /// Under some schema, the row with this `content` becomes a record whose content is `variant`.
    Variant { content: u64, variant: u64 },
    /// A record with this id follows a later event of its key.
    OutOfOrder,
    /// An *excuse*: a reason why this outbox's row may have no equal record.
    Excuse { outbox: u64, verdict: Verdict },
}

/// What became of an event, from the worst outcome to the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The row has no record.
    Missing,
    /// The event has more than one record.
    Repeated,
    /// The record differs from the row.
    Altered,
    OutOfOrder,
    /// The event waits as a dead letter.
    Held,
    /// The event was a dead letter, and an operator discarded it.
    Discarded,
    /// The record may have expired, or the row has been deleted.
    Unverifiable,
    /// The event is still in the slot or in a backfill, or is a dead letter that is being published.
    OnItsWay,
    /// The event was published with an operator's correction.
    Corrected,
    Verified,
}

impl Verdict {
    pub const ALL: [Verdict; 10] = {
        use Verdict::*;
        [Missing, Repeated, Altered, OutOfOrder, Held, Discarded, Unverifiable, OnItsWay, Corrected, Verified]
    };

    pub fn passes(self) -> bool {
        self >= Verdict::OnItsWay
    }
}

/// What a row and its record have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Fingerprint {
    topic: u64,
    content: u64,
}

struct Row {
    outbox: u64,
    fingerprint: Fingerprint,
    may_have_expired: bool,
}

struct Record {
    fingerprint: Fingerprint,
    is_new: bool,
}

/// The records and excuses of one id that no row has claimed yet.
#[derive(Default)]
struct Unclaimed {
    records: Vec<Record>,
    /// Each pair is the index of an outbox, and an excuse for its row.
    excuses: Vec<(u64, Verdict)>,
    /// The records that have been accounted for. Another one that is equal is a repeat.
    seen: HashSet<Fingerprint>,
}

/// Returns the verdicts on one id. There can be several, such as one for each outbox that has the id.
///
/// `is_narrowed` says that `--where` has left rows out, so an id without a row is not judged. `shares_ids` says
/// that different events may have the same id, because there are several outboxes.
pub fn judge(facts: &[Fact], is_narrowed: bool, shares_ids: bool) -> Vec<Verdict> {
    let mut rows = Vec::new();
    let mut unclaimed = Unclaimed::default();
    for fact in facts {
        match *fact {
            Fact::Row { outbox, topic, content, may_have_expired } => {
                rows.push(Row { outbox, fingerprint: Fingerprint { topic, content }, may_have_expired });
            }
            Fact::Record { topic, content, is_new } => {
                let content = content_of_row(facts, content);
                unclaimed.records.push(Record { fingerprint: Fingerprint { topic, content }, is_new });
            }
            Fact::Excuse { outbox, verdict } => unclaimed.excuses.push((outbox, verdict)),
            Fact::OutOfOrder | Fact::Variant { .. } => {}
        }
    }
    if is_narrowed && rows.is_empty() {
        return Vec::new();
    }

    // Exact matches come first, so that a row without one cannot claim another row's record.
    let mut verdicts = Vec::new();
    let mut unmatched_rows = Vec::new();
    for row in &rows {
        if let Some(index) = unclaimed.records.iter().position(|record| record.fingerprint == row.fingerprint)
        {
            unclaimed.claim_record(index);
            unclaimed.excuses.retain(|(outbox, _)| *outbox != row.outbox);
            verdicts.push(Verdict::Verified);
        } else {
            unmatched_rows.push(row);
        }
    }
    verdicts.extend(unmatched_rows.into_iter().map(|row| unclaimed.judge_unmatched_row(row)));

    let mut is_repeated = false;
    for Record { fingerprint, is_new } in unclaimed.records {
        let topic_has_row = rows.iter().any(|row| row.fingerprint.topic == fingerprint.topic);
        if !unclaimed.seen.insert(fingerprint) {
            is_repeated = true;
        } else if is_new {
            continue;
        } else if topic_has_row && !shares_ids {
            is_repeated = true;
        } else if topic_has_row || !is_narrowed {
            verdicts.push(Verdict::Unverifiable);
        }
    }
    // A dead letter counts even after its row has been deleted from the table.
    if !is_narrowed {
        verdicts.extend(
            unclaimed.excuses.iter().map(|(_, verdict)| *verdict).filter(|verdict| !verdict.passes()),
        );
    }
    if is_repeated {
        replace_harmless_verdict(&mut verdicts, Verdict::Repeated);
    } else if facts.contains(&Fact::OutOfOrder) {
        replace_harmless_verdict(&mut verdicts, Verdict::OutOfOrder);
    }
    verdicts
}

/// Removes the rows of every outbox but `chosen`, each with a record that equals it. Such a record would otherwise look
/// like a second record of the chosen outbox's row.
pub fn keep_outbox(facts: &mut Vec<Fact>, chosen: u64) {
    let is_other_row = |fact: &mut Fact| matches!(*fact, Fact::Row { outbox, .. } if outbox != chosen);
    for row in Vec::from_iter(facts.extract_if(.., is_other_row)) {
        let is_its_record = |fact: &Fact| match (row, *fact) {
            (
                Fact::Row { topic, content, .. },
                Fact::Record { topic: its_topic, content: its_content, .. },
            ) => topic == its_topic && content == content_of_row(facts, its_content),
            _ => false,
        };
        if let Some(index) = facts.iter().position(is_its_record) {
            facts.remove(index);
        }
    }
}

impl Unclaimed {
    fn claim_record(&mut self, index: usize) {
        self.seen.insert(self.records.swap_remove(index).fingerprint);
    }

    /// Judges a row that has no equal record. It claims the row's excuses, and a record that differs from it.
    fn judge_unmatched_row(&mut self, row: &Row) -> Verdict {
        let own_excuses = self.excuses.extract_if(.., |(outbox, _)| *outbox == row.outbox);
        let excuses = Vec::from_iter(own_excuses.map(|(_, verdict)| verdict));
        let best_excuse = excuses.iter().copied().max();
        // A correction may have changed the topic too.
        let is_corrected = best_excuse == Some(Verdict::Corrected);
        let different_record = self.records.iter().position(|Record { fingerprint, .. }| {
            !self.seen.contains(fingerprint) && (fingerprint.topic == row.fingerprint.topic || is_corrected)
        });
        if let Some(index) = different_record {
            self.claim_record(index);
            return best_excuse.unwrap_or(Verdict::Altered);
        }
        match best_excuse {
            _ if excuses.contains(&Verdict::OnItsWay) => Verdict::OnItsWay,
            Some(Verdict::Corrected) | None if row.may_have_expired => Verdict::Unverifiable,
            Some(Verdict::Corrected) | None => Verdict::Missing,
            Some(excuse) => excuse,
        }
    }
}

/// If a record's content is a variant of some row's, returns that row's content. Otherwise returns it unchanged.
fn content_of_row(facts: &[Fact], record_content: u64) -> u64 {
    let row_content = facts.iter().find_map(|fact| match *fact {
        Fact::Variant { content, variant } if variant == record_content => Some(content),
        _ => None,
    });
    row_content.unwrap_or(record_content)
}

/// Adds `problem`. It replaces a verdict that shows no error, if there is one, so that an event is counted once.
fn replace_harmless_verdict(verdicts: &mut Vec<Verdict>, problem: Verdict) {
    if let Some(index) = verdicts.iter().position(|verdict| *verdict >= Verdict::Unverifiable) {
        verdicts.swap_remove(index);
    }
    verdicts.push(problem);
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;

    #[test]
    fn each_state_of_an_id_has_its_verdict() {
        let row = |outbox, content| Fact::Row { outbox, topic: 1, content, may_have_expired: false };
        let record = |content| Fact::Record { topic: 1, content, is_new: false };
        let excuse = |verdict| Fact::Excuse { outbox: 0, verdict };
        let cases: &[(&[Fact], &[Verdict])] = &[
            (&[row(0, 5), record(5)], &[Verified]),
            (&[row(0, 5)], &[Missing]),
            (&[row(0, 5), record(6)], &[Altered]),
            (&[row(0, 5), record(5), record(5), Fact::OutOfOrder], &[Repeated]),
            (&[row(0, 5), record(5), Fact::OutOfOrder], &[OutOfOrder]),
            (&[row(0, 5), Fact::Record { topic: 2, content: 5, is_new: false }], &[Missing, Unverifiable]),
            (&[Fact::Row { outbox: 0, topic: 1, content: 5, may_have_expired: true }], &[Unverifiable]),
            (&[record(5)], &[Unverifiable]),
            (&[record(5), record(5)], &[Repeated]),
            (&[Fact::Record { topic: 1, content: 5, is_new: true }], &[]),
            (&[row(0, 5), excuse(OnItsWay)], &[OnItsWay]),
            (&[row(0, 5), excuse(Held), record(5)], &[Verified]),
            (&[row(0, 5), excuse(Held)], &[Held]),
            (&[excuse(Held)], &[Held]),
            (&[excuse(OnItsWay)], &[]),
            (&[row(0, 5), excuse(Corrected), record(6)], &[Corrected]),
            (&[row(0, 5), excuse(Corrected)], &[Missing]),
            (&[row(0, 5), excuse(Corrected), excuse(OnItsWay)], &[OnItsWay]),
            (&[row(1, 5), excuse(OnItsWay)], &[Missing]),
            (&[row(0, 5), row(1, 6), record(6), record(5)], &[Verified, Verified]),
            (&[row(0, 5), row(1, 6), record(5), record(5)], &[Missing, Repeated]),
        ];
        for (facts, expected) in cases {
            assert_eq!(judge(facts, false, true), *expected, "{facts:?}");
        }
        assert_eq!(judge(&[record(5), record(5)], true, false), []);
        assert_eq!(judge(&[row(0, 6), record(5), record(6)], true, false), [Repeated]);
        assert_eq!(judge(&[row(0, 6), record(5), record(6)], true, true), [Verified, Unverifiable]);
    }
}
