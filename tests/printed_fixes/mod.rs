//! Each test provokes a fault, does what its message says, and sees the connector publish every event once.
//!
//! A command or a statement is taken from the message itself, so a test fails if the message suggests one that does not work.

mod access;
mod bad_events;
mod commands;
mod gaps;
mod outages;
mod setup;

use crate::rig::*;

/// Runs the connector until it stops with `code`, and returns the fault's line in the log.
#[track_caller]
fn message(rig: &Rig, code: &str) -> String {
    let log = rig.stops_with(code, &[]).stderr;
    rig.wait_for_free_slot();
    log.lines().rfind(|line| line.contains(&format!("code=\"{code}\""))).unwrap().to_owned()
}

/// Returns the first text between backticks that begins with `start`.
#[track_caller]
fn quoted_in<'a>(message: &'a str, start: &str) -> &'a str {
    let found = message.split('`').skip(1).step_by(2).find(|text| text.starts_with(start));
    found.unwrap_or_else(|| panic!("no `{start}` in: {message}"))
}

/// Runs the message's first command that begins with `start` in a shell, with `extra` appended.
#[track_caller]
fn run_command(message: &str, start: &str, extra: &str) -> Finished {
    let line = format!("outfall() {{ \"$0\" \"$@\"; }}; {} {extra}", quoted_in(message, start));
    Bridge::spawn(outfall_at("/bin/sh").args(["-c", &line]).arg(outfall().get_program())).finish().succeeds()
}

/// Runs the statement in the message that begins with `start`.
#[track_caller]
fn run_statement(rig: &Rig, message: &str, start: &str) {
    let from = message.find(start).unwrap_or_else(|| panic!("no {start} in: {message}"));
    rig.pg.execute(message[from..].split(';').next().unwrap());
}

#[track_caller]
fn assert_recovered(rig: &Rig) {
    rig.insert(3);
    rig.catch_up();
    rig.assert_exactly_once();
}

/// Writes an Avro schema without fields. Returns the sections that make it a contract, with the registry at `url`.
fn contract_at(rig: &Rig, url: &str) -> String {
    rig.write_file("event.avsc", r#"{"type": "record", "name": "Event", "fields": []}"#);
    format!(
        "[[contract]]\ntopic = '{}'\nschema = 'event.avsc'\n[registry]\nurl = '{url}'\n",
        rig.topic("account")
    )
}
