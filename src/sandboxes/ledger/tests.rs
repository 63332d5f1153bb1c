//! Tests of the ledger's rules. Every sandbox here reads the one topic `t`.

use std::collections::HashMap;

use outfall_kit::snapshot::{Offset, Owner, Routes};

use super::*;

/// A sandbox whose name is the part of `id` before the dash.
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
        findings: Findings::default(),
    }
}

/// The given offsets for partitions 0, 1 and so on.
fn offsets(by_partition: &[i64]) -> Offsets {
    [("t".into(), (0..).zip(by_partition.iter().copied().map(Offset)).collect())].into()
}

/// Takes both steps of a creation, and returns the sandbox's id.
fn create(ledger: &mut Ledger, wanted: &Sandbox) -> Result<String, Fault> {
    let id = ledger.begin_creation(wanted, 0)?.id;
    ledger.open(&id, wanted)?;
    Ok(id)
}

#[test]
fn no_change_alters_the_owner_of_a_sealed_offset() {
    const KEYS: [&str; 3] = ["a", "b", "c"];
    let mut owned_by_a_sandbox = 0;
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut ledger = Ledger::new("s".into());
        let mut ends = vec![0];
        let mut first_owners = HashMap::new();
        for step in 0..40 {
            // Records arrive, and sometimes a partition is added.
            for end in &mut ends {
                *end += random.i64(0..3);
            }
            if random.u8(..20) == 0 {
                ends.push(0);
            }
            // The route map sees stale end offsets, and only for some of the partitions.
            let seen_partitions = random.usize(..=ends.len());
            let seen: Vec<_> =
                ends[..seen_partitions].iter().map(|end| (end - random.i64(0..4)).max(0)).collect();
            ledger.seal(&offsets(&seen)).unwrap();

            // A sandbox is released, changed or created. The ledger may refuse the change.
            let wanted = sandbox(&format!("s{step}"), &KEYS[random.usize(..2)..random.usize(2..=3)]);
            let existing_id = random.choice(&ledger.book.sandboxes).map(|existing| existing.id.clone());
            match (random.u8(..3), existing_id) {
                (0, Some(id)) => ledger.release(&id, 0),
                (1, Some(id)) => drop(ledger.open(&id, &wanted)),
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
                    owned_by_a_sandbox += usize::from(owner.is_some());
                    let covers_record =
                        |claim: &&Claim| claim.key == key && claim.covers("t", partition, offset);
                    assert!(snapshot.claims.iter().filter(covers_record).count() <= 1);
                    let first_owner = first_owners.entry((partition, offset, key)).or_insert(owner.clone());
                    assert_eq!(*first_owner, owner, "seed {seed}");
                }
            }
        }
    }
    assert!(owned_by_a_sandbox > 10_000);
}

#[test]
fn a_name_and_a_key_have_one_holder_and_a_creation_can_be_repeated() {
    let mut ledger = Ledger::new("s".into());
    assert_eq!(create(&mut ledger, &sandbox("pr-1", &["k"])).unwrap(), "pr-1");
    assert_eq!(create(&mut ledger, &sandbox("pr-2", &["k"])).unwrap(), "pr-1");
    assert!(create(&mut ledger, &sandbox("pr-3", &["j"])).unwrap_err().cause.contains("other keys"));
    assert!(create(&mut ledger, &sandbox("qa-1", &["j", "k"])).unwrap_err().cause.contains("claimed by"));

    // A release frees the name and the key for a new sandbox.
    ledger.release("pr-1", 30);
    assert!(ledger.open("pr-1", &sandbox("pr-1", &["k"])).is_err());
    assert_eq!(create(&mut ledger, &sandbox("pr-4", &["k"])).unwrap(), "pr-4");
    assert_eq!(ledger.find("pr").unwrap().state, State::Open);
    assert_eq!(ledger.find("pr-1").unwrap().state, State::Draining);
}

#[test]
fn an_ended_claim_stays_until_kafka_has_deleted_its_records() {
    let mut ledger = Ledger::new("s".into());
    create(&mut ledger, &sandbox("pr", &["k"])).unwrap();
    ledger.seal(&offsets(&[5, 7])).unwrap();
    ledger.release("pr", 0);
    // The claim of a sandbox that is still draining stays in any case.
    ledger.prune(&offsets(&[5, 7]), 0);
    ledger.advance("pr", State::Released, 0);

    // Partition 1 still holds offset 6, so the claim outlives its sandbox.
    assert_eq!(ledger.prune(&offsets(&[9, 6]), KEEP_RELEASED_SECONDS + 1), ["pr"]);
    assert_eq!(ledger.book.claims.len(), 1);

    ledger.prune(&offsets(&[5, 7]), 0);
    assert_eq!(ledger.book.claims.len(), 0);
    assert_eq!(ledger.seals, offsets(&[5, 7]));
}

#[test]
fn a_topic_that_ends_below_its_seal_is_refused() {
    let mut ledger = Ledger::new("s".into());
    ledger.seal(&offsets(&[5, 7])).unwrap();
    assert!(ledger.require_same_history(&offsets(&[5, 7, 0])).is_ok());
    assert!(ledger.require_same_history(&offsets(&[5, 6])).is_err());
    assert!(ledger.require_same_history(&offsets(&[9])).is_err());
}

#[test]
fn the_first_stored_format_is_read_without_loss() {
    let text = include_str!("../../../tests/formats/route-book-v1.json");
    let book: Book = serde_json::from_str(text).unwrap();
    assert_eq!(
        serde_json::to_value(&book).unwrap(),
        serde_json::from_str::<serde_json::Value>(text).unwrap()
    );
    assert!(book.claims[0].covers("orders", 0, 100));
    assert_eq!(book.sandboxes[0].state, State::Draining);
}

#[test]
fn an_unfinished_creation_is_replaced_by_the_next_one() {
    let mut ledger = Ledger::new("s".into());
    ledger.begin_creation(&sandbox("pr-1", &["k"]), 0).unwrap();
    assert_eq!(create(&mut ledger, &sandbox("pr-2", &["k"])).unwrap(), "pr-2");
    assert_eq!(ledger.find("pr-1").unwrap().state, State::Draining);
}
