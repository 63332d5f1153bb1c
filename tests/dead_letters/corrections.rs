//! A correction is held to what the outbox table and `outfall.emit` would have allowed.

use super::*;

#[test]
fn a_correction_that_the_table_or_a_consumer_would_misread_is_refused() {
    let rig = keeping();
    rig.pg.execute(
        "CREATE DOMAIN positive AS int CHECK (VALUE > 0);
         ALTER TABLE outbox ADD sequence bigint DEFAULT 1, ADD amount positive, ALTER type TYPE varchar(5)",
    );
    rig.emit(&[("a", BAD_METADATA)]);
    rig.catch_up();
    for (assignment, why) in [
        ("sequence=abc", "is not a sequence number"),
        ("sequence=-1", "is not a sequence number"),
        ("sequence=2", "cannot give an event a new sequence number"),
        ("id=", "is empty"),
        ("id=9", "cannot change an event's id"),
        ("aggregateid=a\n", "has a line break"),
        ("aggregateid=a ", "ends with a space"),
        ("aggregateid=", "is empty"),
        ("type=Renamed", "is not a valid character varying(5)"),
        ("amount=0", "is not a valid public.positive"),
        ("metadata=null", "two new values"),
    ] {
        let flags = ["--id", "1", "--set", "metadata={}", "--set", assignment];
        rig.letters("retry", &flags).exits(2).says(&[why]);
    }
    let secret = format!("amount={MARKER}");
    rig.letters("retry", &["--id", "1", "--set", &secret]).exits(2).says(&["is not a valid"]);
    assert_eq!(
        rig.pg.number("SELECT count(*) FROM outfall.dead_letters WHERE requested OR original IS NOT NULL"),
        0
    );
}

#[test]
fn a_corrected_key_is_spelled_as_postgres_spells_it() {
    let rig = keeping();
    rig.pg
        .execute("ALTER TABLE outbox ALTER aggregateid DROP DEFAULT, ALTER aggregateid TYPE uuid USING NULL");
    let key = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
    rig.emit(&[(key, "NULL"), ("00000000-0000-0000-0000-000000000000", BAD_METADATA)]);
    rig.catch_up();
    let new_key = format!("aggregateid={}", key.to_uppercase());
    rig.letters("retry", &["--id", "2", "--set", "metadata={}", "--set", &new_key]).succeeds();
    rig.catch_up();
    let keys = Vec::from_iter(rig.records().into_iter().map(|record| record.key.unwrap()));
    assert_eq!(keys, [key.as_bytes(); 2]);
}

#[test]
fn an_event_that_moves_to_another_entity_cannot_take_its_sequence_number_along() {
    let mut rig = Rig::new();
    rig.install_sql();
    rig.file.table = "outfall.outbox".into();
    rig.file.outbox = KEEP.into();
    rig.catch_up();
    let emit =
        |kind: &str| rig.pg.text(&format!("SELECT outfall.emit('{kind}', 'a', 'Moved', '{{}}')::text"));
    emit("account");
    let id = emit("acc ount");
    emit("account");
    rig.catch_up();
    let flags = ["--id", &id, "--set", "aggregatetype=account", "--set", "sequence="];
    rig.letters("retry", &flags[..4]).exits(2).says(&["belongs to the old one", "--set sequence="]);
    rig.letters("retry", &flags).succeeds();
    rig.catch_up();
    let numbers = Vec::from_iter(rig.records().iter().map(|record| record.header("sequence")));
    assert_eq!(numbers, [Some("1".into()), None, Some("2".into())]);
}

#[test]
fn a_dead_letter_can_be_corrected_after_its_columns_were_renamed() {
    let mut rig = keeping();
    rig.emit(&[("a", BAD_METADATA)]);
    rig.catch_up();
    rig.pg.execute(
        "ALTER TABLE outbox RENAME aggregateid TO entity; ALTER TABLE outbox RENAME payload TO body",
    );
    rig.file.outbox += "\nkey = 'entity'\npayload = 'body'";
    rig.letters("retry", &["--id", "1", "--set", "entity=a "]).exits(2).says(&["ends with a space"]);
    rig.letters("retry", &["--id", "1", "--set", "metadata={}", "--set", "body=[1]"]).succeeds();
    rig.catch_up();
    assert_eq!(Vec::from_iter(rig.records().iter().map(Record::text)), ["[1]"]);
}
