//! Tests that a connector file gives the right settings, and that each mistake in it gets one clear message.

use std::path::Path;

use outfall_core::capture::OldRows;
use proptest::prelude::*;

use super::{Loaded, parse};
use crate::config::{Environment, WorkerDefaults};
use crate::kafka::Delivery;

const MINIMAL_FILE: &str = r#"[postgres]
url = "postgres://outfall:${env:DB_PASSWORD}@db/shop"
[kafka]
brokers = "kafka:9092"
[[outbox]]
table = "public.outbox"
"#;

fn read(text: &str) -> Loaded {
    let path = Path::new("dir/My Shop.toml");
    let defaults = WorkerDefaults::default();
    let variable = |name: &str| (name == "DB_PASSWORD").then(|| "hunter2@/:%${x}".to_owned());
    parse(text, path, &Environment { variable: &variable, ..Environment::for_file(path, &defaults) })
}

fn problems(text: &str) -> Vec<String> {
    read(text).problems.iter().map(ToString::to_string).collect()
}

#[test]
fn the_shortest_file_takes_its_names_from_its_stem() {
    let loaded = read(MINIMAL_FILE);
    assert_eq!(loaded.problems, []);
    let connector = loaded.connector.unwrap();
    assert_eq!(connector.name, "My Shop");
    assert_eq!(connector.postgres.slot, "outfall_my_shop");
    assert_eq!(connector.postgres.publication, "outfall_my_shop");
    assert_eq!(connector.kafka.checkpoint_topic, "outfall.checkpoints.My_Shop");
    assert_eq!(connector.kafka.transactional_id, "outfall.My Shop");
    assert_eq!(connector.postgres.conninfo.password.unwrap().expose(), "hunter2@/:%${x}");
    assert_eq!(connector.kafka.delivery, Delivery::ExactlyOnce);
    assert_eq!(connector.outboxes[0].old_rows, OldRows::Undecided);
}

#[test]
fn letter_case_spaces_and_either_list_form_read_alike() {
    let text = "
        [Postgres]
        URL = ' host=db user=u '
        [KAFKA]
        Brokers = [' a:1 ', 'b:2, c:3']
        delivery = 'At_Least_Once '
        properties.Linger.ms = 5
        [outbox]
        table = ' Outbox '
        backfill = 'TRUE'
        metadata-headers = 'a, b'
    ";
    let connector = read(text).connector.unwrap();
    assert_eq!(connector.kafka.brokers, "a:1,b:2,c:3");
    assert_eq!(connector.kafka.delivery, Delivery::AtLeastOnce);
    assert_eq!(connector.kafka.properties["linger.ms"].initial(), "5");
    assert_eq!(connector.outboxes[0].old_rows, OldRows::Publish);
    assert_eq!(connector.outboxes[0].metadata_headers, Some(vec!["a".into(), "b".into()]));
}

#[test]
fn each_mistake_gets_one_message_with_its_line_and_fix() {
    let kafka = |line: &str| MINIMAL_FILE.replace("[[outbox]]", &format!("{line}\n[[outbox]]"));
    let cases = [
        (
            MINIMAL_FILE.replace("brokers", "brokres"),
            "line 4: the key \"kafka.brokres\" is unknown. Did you mean `brokers`?",
        ),
        (MINIMAL_FILE.replace("[[outbox]]", "[[outbx]]"), "Did you mean `outbox`?"),
        (
            MINIMAL_FILE.replace("DB_", ""),
            "line 2: `postgres.url` needs the environment variable \"PASSWORD\"",
        ),
        (
            MINIMAL_FILE.replace("env:DB_PASSWORD", "file:nope"),
            "needs the file \"dir/nope\", which does not exist",
        ),
        (MINIMAL_FILE.replace("env:", ""), "of an unknown kind"),
        (MINIMAL_FILE.replace("table = \"public.outbox\"", ""), "line 5: `outbox.table` is missing"),
        (MINIMAL_FILE.replace("public.", "a.b."), "is not a table's name"),
        (format!("{MINIMAL_FILE}topic = 'a b'"), "line 7: `outbox.topic` cannot be used"),
        (format!("{MINIMAL_FILE}backfill = 'maybe'"), "must be \"true\" or \"false\" or"),
        (format!("{MINIMAL_FILE}Table = 'x'"), "line 7: `outbox.Table` is set twice"),
        (format!("{MINIMAL_FILE}headers = {{ routing-key = 'x' }}"), "is not an available header name"),
        (format!("{MINIMAL_FILE}password = \"hunter2"), "line 7: this is not TOML"),
        (format!("{MINIMAL_FILE}cleanup = {{ keep = 7 }}"), "`outbox.cleanup.keep` is not a length of time"),
        (format!("{MINIMAL_FILE}id\u{a0}= 'x'"), "no-break space"),
        (
            format!("{MINIMAL_FILE}[[table]]\ntable = 't'\nprefix = 'a b'"),
            "line 9: `table.prefix` cannot start a topic's name",
        ),
        (kafka("checkpoints = 'postgres'"), "Remove it, or set `delivery = \"at-least-once\"`"),
        (kafka("create_topics = { partitions = 0 }"), "a whole number from 1"),
        (
            kafka("properties.request.required.acks = 1"),
            "line 5: in [kafka.properties], \"request.required.acks\" is set so",
        ),
        (kafka("properties = { 'linger.ms' = 1, 'queue.buffering.max.ms' = 2 }"), "a second time"),
        (
            kafka("[kafka.properties]\nlinger.ms = 1\nssl.truststore.location = 'a'"),
            "line 7: in [kafka.properties], ssl.truststore.location is set, but",
        ),
        (kafka("properties.'compression.type' = 'hunter2'"), "does not accept the value"),
    ];
    for (text, expected) in cases {
        let found = problems(&text);
        assert!(
            found.len() == 1 && found[0].contains(expected) && !found[0].contains("hunter2"),
            "{expected}: {found:?}"
        );
    }
}

#[test]
fn deep_nesting_is_refused() {
    for value in ["[".repeat(100_000), "{a=".repeat(100_000)] {
        assert_eq!(problems(&format!("{MINIMAL_FILE}headers = {value}")).len(), 1);
    }
    assert_eq!(problems(&format!("{MINIMAL_FILE}headers{} = 'x'", ".a".repeat(100_000))).len(), 1);
}

proptest! {
    #![proptest_config(outfall_core::testing::seeded())]

    #[test]
    fn a_damaged_file_gives_a_connector_or_a_problem_and_no_password(
        start in 0..MINIMAL_FILE.len(),
        removed in 0..9usize,
        junk in "[\\[\\]\"'=.,${}\na-zé ]{0,4}",
    ) {
        let end = (start + removed).min(MINIMAL_FILE.len());
        let loaded = read(&format!("{}{junk}{}", &MINIMAL_FILE[..start], &MINIMAL_FILE[end..]));
        prop_assert!(loaded.connector.is_some() || !loaded.problems.is_empty());
        prop_assert!(loaded.problems.iter().all(|problem| !problem.to_string().contains("hunter2")));
    }
}
