use std::collections::HashMap;

use outfall_kit::snapshot::{Offset, Owner, Routes};

use super::*;

fn sandbox(id: &str, keys: &[&str]) -> Sandbox {
    Sandbox {
        id: id.into(),
        name: id.split('-').next().unwrap().into(),
        service: "billing".into(),
        group: format!("billing.{id}"),
        state: State::Open,
        topics: ["t".into()].into(),
        keys: keys.iter().map(|key| key.to_string()).collect(),
        until: Some(100),
        is_mirrored: false,
    }
}

fn at(ends: &[i64]) -> Offsets {
    [("t".into(), (0..).zip(ends.iter().copied().map(Offset)).collect())].into()
}

fn create(ledger: &mut Ledger, wanted: &Sandbox) -> Result<String, Fault> {
    let id = ledger.begin(wanted, 0)?.id;
    ledger.open(&id, wanted).map(|()| id)
}

#[test]
fn no_change_alters_the_owner_of_a_sealed_offset() {
    const KEYS: [&str; 3] = ["a", "b", "c"];
    let mut sandboxed = 0;
    for seed in 0..200 {
        let (mut random, mut ledger) = (fastrand::Rng::with_seed(seed), Ledger::new("s".into()));
        let (mut ends, mut known) = (vec![0], HashMap::new());
        for step in 0..40 {
            ends.iter_mut().for_each(|end| *end += random.i64(0..3));
            ends.extend((random.u8(..20) == 0).then_some(0));
            let seen: Vec<_> = ends[..random.usize(..=ends.len())]
                .iter()
                .map(|end| (end - random.i64(0..4)).max(0))
                .collect();
            ledger.seal(&at(&seen)).unwrap();
            let wanted = sandbox(&format!("s{step}"), &KEYS[random.usize(..2)..random.usize(2..=3)]);
            let old = random.choice(&ledger.book.sandboxes).map(|old| old.id.clone());
            match (random.u8(..3), old) {
                (0, Some(old)) => ledger.release(&old, 0),
                (1, Some(old)) => drop(ledger.open(&old, &wanted)),
                _ => drop(create(&mut ledger, &wanted)),
            }
            let snapshot = ledger.snapshot("billing", &wanted.topics);
            let routes = Routes::from(snapshot.clone());
            for (partition, end) in (0..).zip(&ends) {
                for (offset, key) in (0..*end).flat_map(|offset| KEYS.map(|key| (offset, key))) {
                    let owner = match routes.owner("t", partition, offset, Some(key)) {
                        Owner::NotYetKnown => continue,
                        Owner::Baseline => None,
                        Owner::Sandbox(claim) => Some(claim.sandbox.clone()),
                    };
                    sandboxed += usize::from(owner.is_some());
                    assert!(
                        snapshot
                            .claims
                            .iter()
                            .filter(|claim| claim.key == key && claim.covers("t", partition, offset))
                            .count()
                            <= 1
                    );
                    assert_eq!(
                        known.entry((partition, offset, key)).or_insert(owner.clone()),
                        &owner,
                        "seed {seed}"
                    );
                }
            }
        }
    }
    assert!(sandboxed > 10_000);
}

#[test]
fn a_name_and_a_key_have_one_holder_and_a_repeat_is_harmless() {
    let mut ledger = Ledger::new("s".into());
    assert_eq!(create(&mut ledger, &sandbox("pr-1", &["k"])).unwrap(), "pr-1");
    assert_eq!(create(&mut ledger, &sandbox("pr-2", &["k"])).unwrap(), "pr-1");
    assert!(create(&mut ledger, &sandbox("pr-3", &["j"])).unwrap_err().cause.contains("other keys"));
    assert!(create(&mut ledger, &sandbox("qa-1", &["j", "k"])).unwrap_err().cause.contains("claimed by"));
    ledger.release("pr-1", 30);
    assert!(ledger.open("pr-1", &sandbox("pr-1", &["k"])).is_err());
    assert_eq!(create(&mut ledger, &sandbox("pr-4", &["k"])).unwrap(), "pr-4");
    assert_eq!(
        [ledger.find("pr").unwrap().state, ledger.find("pr-1").unwrap().state],
        [State::Open, State::Draining]
    );
}

#[test]
fn an_ended_claim_stays_until_kafka_has_dropped_its_records() {
    let mut ledger = Ledger::new("s".into());
    create(&mut ledger, &sandbox("pr", &["k"])).unwrap();
    ledger.seal(&at(&[5, 7])).unwrap();
    ledger.release("pr", 0);
    ledger.prune(&at(&[5, 7]), 0);
    ledger.advance("pr", State::Released, 0);
    assert_eq!(
        (ledger.prune(&at(&[9, 6]), MEMORY_SECONDS + 1), ledger.book.claims.len()),
        (vec!["pr".into()], 1)
    );
    ledger.prune(&at(&[5, 7]), 0);
    assert_eq!((ledger.book.claims.len(), &ledger.seals), (0, &at(&[5, 7])));
}

#[test]
fn a_topic_that_ends_below_its_seal_is_refused() {
    let mut ledger = Ledger::new("s".into());
    ledger.seal(&at(&[5, 7])).unwrap();
    assert_eq!(
        [&[5, 7, 0][..], &[5, 6], &[9]].map(|ends| ledger.require_same_history(&at(ends)).is_ok()),
        [true, false, false]
    );
}

#[test]
fn the_first_stored_format_opens_whole() {
    let text = include_str!("../../../tests/formats/route-book-v1.json");
    let book: Book = serde_json::from_str(text).unwrap();
    assert_eq!(
        serde_json::to_value(&book).unwrap(),
        serde_json::from_str::<serde_json::Value>(text).unwrap()
    );
    assert!(book.claims[0].covers("orders", 0, 100) && book.sandboxes[0].state == State::Draining);
}

#[test]
fn a_creation_that_was_cut_short_gives_way_to_the_next() {
    let mut ledger = Ledger::new("s".into());
    ledger.begin(&sandbox("pr-1", &["k"]), 0).unwrap();
    assert_eq!(create(&mut ledger, &sandbox("pr-2", &["k"])).unwrap(), "pr-2");
    assert_eq!(ledger.find("pr-1").unwrap().state, State::Draining);
}
