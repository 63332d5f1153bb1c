//! `dead-letters retry --set` accepts only values that the outbox table and `outfall.emit` would accept.

use super::*;

#[test]
fn a_correction_that_the_table_or_a_consumer_would_misread_is_refused() {
    let rig = rig_with_dead_letters();
    rig.pg.execute(
        "CREATE DOMAIN positive AS int CHECK (VALUE > 0);
         ALTER TABLE outbox ADD sequence bigint DEFAULT 1, ADD amount positive, ALTER type TYPE varchar(5)",
    );
    rig.insert_each(&[("a", BAD_METADATA)]);
    rig.catch_up();
    for (assignment, reason) in [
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
        rig.dead_letters("retry", &flags).exits(2).says(&[reason]);
    }
    // The error must not quote the value. The rig fails the test if any output contains the marker.
    let secret = format!("amount={SECRET_MARKER}");
    rig.dead_letters("retry", &["--id", "1", "--set", &secret]).exits(2).says(&["is not a valid"]);
    assert_eq!(
        rig.pg.number("SELECT count(*) FROM outfall.dead_letters WHERE requested OR original IS NOT NULL"),
        0
    );
}

#[test]
fn a_corrected_key_is_normalised_to_the_text_that_postgres_prints() {
    let rig = rig_with_dead_letters();
    rig.pg
        .execute("ALTER TABLE outbox ALTER aggregateid DROP DEFAULT, ALTER aggregateid TYPE uuid USING NULL");
    let key = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
    rig.insert_each(&[(key, "NULL"), ("00000000-0000-0000-0000-000000000000", BAD_METADATA)]);
    rig.catch_up();
    let new_key = format!("aggregateid={}", key.to_uppercase());
    rig.dead_letters("retry", &["--id", "2", "--set", "metadata={}", "--set", &new_key]).succeeds();
    rig.catch_up();
    let keys = Vec::from_iter(rig.records().into_iter().map(|record| record.key.unwrap()));
    assert_eq!(keys, [key.as_bytes(); 2]);
}

#[test]
fn an_event_that_moves_to_another_entity_must_give_up_its_sequence_number() {
    let mut rig = Rig::new();
    rig.install_sql();
    rig.file.table = "outfall.outbox".into();
    rig.file.outbox = ON_ERROR_DEAD_LETTER.into();
    rig.catch_up();
    let emit =
        |kind: &str| rig.pg.text(&format!("SELECT outfall.emit('{kind}', 'a', 'Moved', '{{}}')::text"));
    emit("account");
    let id = emit("acc ount");
    emit("account");
    rig.catch_up();
    // The first retry leaves out the last two arguments, which clear the sequence number.
    let flags = ["--id", &id, "--set", "aggregatetype=account", "--set", "sequence="];
    rig.dead_letters("retry", &flags[..4]).exits(2).says(&["belongs to the old one", "--set sequence="]);
    rig.dead_letters("retry", &flags).succeeds();
    rig.catch_up();
    let numbers = Vec::from_iter(rig.records().iter().map(|record| record.header("sequence")));
    assert_eq!(numbers, [Some("1".into()), None, Some("2".into())]);
}

#[test]
fn a_dead_letter_can_be_corrected_after_its_columns_were_renamed() {
    let mut rig = rig_with_dead_letters();
    rig.insert_each(&[("a", BAD_METADATA)]);
    rig.catch_up();
    rig.pg.execute(
        "ALTER TABLE outbox RENAME aggregateid TO entity; ALTER TABLE outbox RENAME payload TO body",
    );
    rig.file.outbox += "\nkey = 'entity'\npayload = 'body'";
    rig.dead_letters("retry", &["--id", "1", "--set", "entity=a "]).exits(2).says(&["ends with a space"]);
    rig.dead_letters("retry", &["--id", "1", "--set", "metadata={}", "--set", "body=[1]"]).succeeds();
    rig.catch_up();
    assert_eq!(Vec::from_iter(rig.records().iter().map(Record::text)), ["[1]"]);
}
