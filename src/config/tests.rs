use std::path::Path;

use outfall_core::capture::OldRows;
use proptest::prelude::*;

use super::connector_file::parse;
use super::*;
use crate::kafka::Delivery;

const WHOLE: &str = "[postgres]\nurl = \"postgres://outfall:${env:DB_PASSWORD}@db/shop\"\n[kafka]\nbrokers = \"kafka:9092\"\n[[outbox]]\ntable = \"public.outbox\"\n";

fn read(text: &str) -> Loaded {
    let variable = |name: &str| (name == "DB_PASSWORD").then(|| "hunter2@/:%${x}".to_owned());
    parse(
        text,
        Path::new("dir/My Shop.toml"),
        &Environment {
            variable: &variable,
            folder: "dir".into(),
            stands_in: false,
            defaults: &Defaults::default(),
            is_remote: false,
        },
    )
}

fn problems(text: &str) -> Vec<String> {
    read(text).problems.iter().map(ToString::to_string).collect()
}

#[test]
fn the_shortest_file_takes_its_names_from_its_stem() {
    let loaded = read(WHOLE);
    assert_eq!(loaded.problems, []);
    let connector = loaded.connector.unwrap();
    assert_eq!(connector.name, "My Shop");
    assert_eq!(
        (&*connector.postgres.slot, &*connector.postgres.publication),
        ("outfall_my_shop", "outfall_my_shop")
    );
    assert_eq!(connector.kafka.checkpoint_topic, "outfall.checkpoints.My_Shop");
    assert_eq!(connector.kafka.transactional_id, "outfall.My Shop");
    assert_eq!(connector.postgres.conninfo.password.unwrap().expose(), "hunter2@/:%${x}");
    assert_eq!(
        (connector.kafka.delivery, connector.outboxes[0].old_rows),
        (Delivery::ExactlyOnce, OldRows::Undecided)
    );
}

#[test]
fn long_names_get_distinct_legal_slots() {
    let (a, b) = (default_slot(&("é".repeat(60) + "a")), default_slot(&("é".repeat(60) + "b")));
    assert!(a != b && a.len() == 59 && a.is_ascii(), "{a} {b}");
}

#[test]
fn letter_case_spaces_and_either_list_form_read_alike() {
    let text = "[Postgres]\nURL = ' host=db user=u '\n[KAFKA]\nBrokers = [' a:1 ', 'b:2, c:3']\ndelivery = 'At_Least_Once '\n\
                [kafka2]\n[outbox]\ntable = ' Outbox '\nbackfill = 'TRUE'\nmetadata-headers = 'a, b'\n";
    let connector = read(&text.replace("[kafka2]", "properties.Linger.ms = 5")).connector.unwrap();
    assert_eq!((&*connector.kafka.brokers, connector.kafka.delivery), ("a:1,b:2,c:3", Delivery::AtLeastOnce));
    assert_eq!(connector.kafka.properties["linger.ms"].first(), "5");
    assert_eq!(
        (connector.outboxes[0].old_rows, connector.outboxes[0].metadata_headers.clone()),
        (OldRows::Publish, Some(vec!["a".into(), "b".into()]))
    );
}

#[test]
fn each_mistake_gets_one_message_with_its_line_and_fix() {
    let kafka = |line: &str| WHOLE.replace("[[outbox]]", &format!("{line}\n[[outbox]]"));
    let cases = [
        (
            WHOLE.replace("brokers", "brokres"),
            "line 4: the key \"kafka.brokres\" is unknown. Did you mean `brokers`?",
        ),
        (WHOLE.replace("[[outbox]]", "[[outbx]]"), "Did you mean `outbox`?"),
        (WHOLE.replace("DB_", ""), "line 2: `postgres.url` needs the environment variable \"PASSWORD\""),
        (WHOLE.replace("env:DB_PASSWORD", "file:nope"), "needs the file \"dir/nope\", which does not exist"),
        (WHOLE.replace("env:", ""), "of an unknown kind"),
        (WHOLE.replace("table = \"public.outbox\"", ""), "line 5: `outbox.table` is missing"),
        (WHOLE.replace("public.", "a.b."), "is not a table's name"),
        (format!("{WHOLE}topic = 'a b'"), "line 7: `outbox.topic` cannot be used"),
        (format!("{WHOLE}backfill = 'maybe'"), "must be \"true\" or \"false\" or"),
        (format!("{WHOLE}Table = 'x'"), "line 7: `outbox.Table` is set twice"),
        (format!("{WHOLE}headers = {{ routing-key = 'x' }}"), "is not a header name that is free"),
        (format!("{WHOLE}password = \"hunter2"), "line 7: this is not TOML"),
        (format!("{WHOLE}cleanup = {{ keep = 7 }}"), "`outbox.cleanup.keep` is not a length of time"),
        (format!("{WHOLE}id\u{a0}= 'x'"), "no-break space"),
        (kafka("checkpoints = 'postgres'"), "Remove it, or set `delivery = \"at-least-once\"`"),
        (kafka("create_topics = { partitions = 0 }"), "a whole number from 1"),
        (
            kafka("properties.request.required.acks = 1"),
            "line 5: in [kafka.properties], \"request.required.acks\" is set so",
        ),
        (kafka("properties = { 'linger.ms' = 1, 'queue.buffering.max.ms' = 2 }"), "a second time"),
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
fn lengths_of_time_are_read_as_people_write_them() {
    let cases = [
        ("7d", Some(604_800)),
        (" 1H 30m", Some(5400)),
        ("2 weeks", Some(1_209_600)),
        ("0s", Some(0)),
        ("7", None),
        ("1mo", None),
        ("-1d", None),
    ];
    for (text, seconds) in cases {
        assert_eq!(duration(text).map(|time| time.as_secs()), seconds, "{text}");
    }
}

#[test]
fn deep_nesting_is_refused() {
    for value in ["[".repeat(100_000), "{a=".repeat(100_000)] {
        assert_eq!(problems(&format!("{WHOLE}headers = {value}")).len(), 1);
    }
    assert_eq!(problems(&format!("{WHOLE}headers{} = 'x'", ".a".repeat(100_000))).len(), 1);
}

#[test]
fn files_read_alike_in_every_encoding_and_two_may_not_share_a_name() {
    let (dir, text) =
        (tempfile::tempdir().unwrap(), WHOLE.replace("env:DB_PASSWORD", "file:secret").replace('\n', "\r\n"));
    let utf16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let files = [
        ("secret", b"s3cret\r\n".to_vec()),
        ("a.toml", format!("\u{feff}{text}").into()),
        ("b.TOML", utf16),
        (".c.toml", vec![0]),
    ];
    files.iter().for_each(|(name, bytes)| std::fs::write(dir.path().join(name), bytes).unwrap());
    let loaded = load(&[dir.path().into(), dir.path().join("a.toml")], &Defaults::default());
    let passwords: Vec<_> = loaded
        .iter()
        .map(|one| one.connector.as_ref().unwrap().postgres.conninfo.password.as_ref().unwrap().expose())
        .collect();
    assert_eq!(passwords, ["s3cret", "s3cret"]);
    std::fs::write(dir.path().join("d.toml"), format!("name = 'a'\n{text}")).unwrap();
    assert!(
        load(&[dir.path().into()], &Defaults::default())[2].problems[0]
            .cause
            .contains("both have the `name` \"a\"")
    );
}

#[test]
fn flags_win_over_variables_and_variables_over_the_settings_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "Listen = 'off'\nlog_format = 'json'\nlog-level = 'debug'").unwrap();
    let flags = WorkerFlags {
        settings: Some(file.path().into()),
        values: vec![("log_level", Some("warn".into()))],
        ..WorkerFlags::default()
    };
    let variable = |name: &str| {
        [("OUTFALL_LOG_FORMAT", "text"), ("OUTFALL_LOG_LEVEL", "error")]
            .iter()
            .find(|(key, _)| *key == name)
            .map(|(_, value)| value.to_string())
    };
    let settings = WorkerSettings::load(&flags, variable).unwrap();
    assert_eq!(
        (settings.listen, settings.log_format, &*settings.log_level.to_string()),
        (None, LogFormat::Text, "warn")
    );
    std::fs::write(&file, "lisen = 'off'").unwrap();
    assert_eq!(WorkerSettings::load(&flags, variable).unwrap_err().fix, "Did you mean `listen`?");
}

proptest! {
    #![proptest_config(outfall_core::testing::seeded())]

    #[test]
    fn a_damaged_file_gives_a_connector_or_a_problem_and_no_password(at in 0..WHOLE.len(), cut in 0..9usize, junk in "[\\[\\]\"'=.,${}\na-zé ]{0,4}") {
        let loaded = read(&format!("{}{junk}{}", &WHOLE[..at], &WHOLE[(at + cut).min(WHOLE.len())..]));
        prop_assert!(loaded.connector.is_some() || !loaded.problems.is_empty());
        prop_assert!(loaded.problems.iter().all(|problem| !problem.to_string().contains("hunter2")));
    }
}
