//! The verdict on one id, from all that is known about it. No I/O.

use serde::Serialize;

/// One thing that is known about an id. Topics and contents are hashes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fact {
    /// `may_have_expired`: its partition has lost records to retention or compaction.
    Row { outbox: u64, topic: u64, content: u64, may_have_expired: bool },
    /// `is_new`: it was written after the table was looked at.
    Record { topic: u64, content: u64, is_new: bool },
    /// Under some schema, the row with this content makes a record with that one.
    Variant { content: u64, variant: u64 },
    /// A record of it stands behind a later event of its key.
    OutOfOrder,
    /// Why a row of this outbox need not have a record.
    Excuse { outbox: u64, verdict: Verdict },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Missing,
    Repeated,
    Altered,
    OutOfOrder,
    /// It waits as a dead letter.
    Held,
    Discarded,
    /// Its record may have expired, or its row has been deleted.
    Unverifiable,
    OnItsWay,
    /// It went out with an operator's correction.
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

/// Where `shares_ids`, two outboxes may have the same id, so there can be several verdicts. With `is_narrowed`, an id that has
/// no row was not asked about.
pub fn judge(facts: &[Fact], is_narrowed: bool, shares_ids: bool) -> Vec<Verdict> {
    let (mut rows, mut records, mut excuses, mut verdicts) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let plain = |found: u64| {
        let of_row = |fact: &Fact| {
            if let Fact::Variant { content, variant } = *fact {
                (variant == found).then_some(content)
            } else {
                None
            }
        };
        facts.iter().find_map(of_row).unwrap_or(found)
    };
    for fact in facts {
        match *fact {
            Fact::Row { outbox, topic, content, may_have_expired } => {
                rows.push((outbox, (topic, content), may_have_expired))
            }
            Fact::Record { topic, content, is_new } => records.push(((topic, plain(content)), is_new)),
            Fact::Excuse { outbox, verdict } => excuses.push((outbox, verdict)),
            Fact::OutOfOrder | Fact::Variant { .. } => {}
        }
    }
    if is_narrowed && rows.is_empty() {
        return verdicts;
    }
    let topics: Vec<_> = rows.iter().map(|(_, (topic, _), _)| *topic).collect();
    let mut seen = std::collections::HashSet::new();
    let (matched, unmatched): (Vec<_>, Vec<_>) = rows.into_iter().partition(|(_, event, _)| {
        records
            .iter()
            .position(|(record, _)| record == event)
            .map(|at| seen.insert(records.swap_remove(at).0))
            .is_some()
    });
    for (outbox, ..) in matched {
        excuses.retain(|(of, _)| *of != outbox);
        verdicts.push(Verdict::Verified);
    }
    for (outbox, (topic, _), may_have_expired) in unmatched {
        let own: Vec<_> =
            excuses.extract_if(.., |(of, _)| *of == outbox).map(|(_, verdict)| verdict).collect();
        let excuse = own.iter().copied().max();
        // A correction may have changed the topic too.
        let stands_for_it = |(record, _): &((u64, u64), bool)| {
            !seen.contains(record) && (record.0 == topic || excuse == Some(Verdict::Corrected))
        };
        let other = records.iter().position(stands_for_it).map(|at| seen.insert(records.swap_remove(at).0));
        verdicts.push(match (excuse, other) {
            (_, None) if own.contains(&Verdict::OnItsWay) => Verdict::OnItsWay,
            (Some(Verdict::Corrected) | None, None) if may_have_expired => Verdict::Unverifiable,
            (Some(Verdict::Corrected) | None, None) => Verdict::Missing,
            (None, Some(_)) => Verdict::Altered,
            (Some(excuse), _) => excuse,
        });
    }
    let mut is_repeated = false;
    for (record, is_new) in records {
        match seen.insert(record) {
            false => is_repeated = true,
            true if is_new => {}
            true if topics.contains(&record.0) && !shares_ids => is_repeated = true,
            true => {
                verdicts.extend((!is_narrowed || topics.contains(&record.0)).then_some(Verdict::Unverifiable))
            }
        }
    }
    // A dead letter counts even once its row is gone from the table.
    verdicts.extend(
        excuses.into_iter().map(|(_, verdict)| verdict).filter(|verdict| !verdict.passes() && !is_narrowed),
    );
    if let Some(fault) = is_repeated
        .then_some(Verdict::Repeated)
        .or(facts.contains(&Fact::OutOfOrder).then_some(Verdict::OutOfOrder))
    {
        verdicts
            .iter()
            .position(|verdict| *verdict >= Verdict::Unverifiable)
            .map(|at| verdicts.swap_remove(at));
        verdicts.push(fault);
    }
    verdicts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::verify::tally::Verdict::*;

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
