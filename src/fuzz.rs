//! What `scripts/fuzz` runs: each parser that is written by hand, with what must hold for any input.
//! `tests/fuzz/seeds/` has a folder for each, to which an input that once failed belongs.

use std::path::Path;
use std::sync::LazyLock;

use outfall_core::capture::metadata::{self, Rules};
use outfall_core::capture::{self, MetadataFormat as Format, Routing, header};

use crate::config::{Defaults, Environment, WorkerFlags, WorkerSettings};
use crate::debezium;
use crate::postgres::wire;

pub type FuzzTarget = fn(&[u8]);

pub const TARGETS: [(&str, FuzzTarget); 6] = [
    ("pgoutput", wire::fuzz::pgoutput),
    ("frames", wire::fuzz::frames),
    ("metadata", any_metadata),
    ("baggage", baggage),
    ("properties", properties),
    ("debezium", import),
];

type Headers = Vec<(String, Vec<u8>)>;

fn headers(text: &[u8], format: Format, is_json_column: bool) -> Option<Headers> {
    static RULES: LazyLock<Rules> =
        LazyLock::new(|| Rules::new(&Routing::default(), None, [header::ID].into_iter()));
    let mut headers = Headers::new();
    let metadata = metadata::read(text, format, is_json_column, &RULES).ok()?;
    metadata.write_headers(&RULES, |name, value| headers.push((name.into(), value.into())));
    Some(headers)
}

/// It forges none of Outfall's headers, and its routing key outlives the next hop.
fn check(found: &Headers) {
    let only = |wanted: &str| {
        let mut values =
            found.iter().filter(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value);
        let first = values.next();
        assert_eq!(values.next(), None, "{wanted} comes twice");
        first
    };
    assert_eq!([header::ID, header::POSITION, header::REPLAY_ID].map(only), [None; 3]);
    if let Some(key) = only("routing-key") {
        let next = headers(only(header::BAGGAGE).expect("baggage"), Format::Baggage, false)
            .expect("baggage to read");
        assert_eq!(next[0], ("routing-key".into(), key.clone()));
    }
}

fn any_metadata(text: &[u8]) {
    for (format, is_json_column) in
        [(Format::Auto, false), (Format::Auto, true), (Format::Json, false), (Format::Key, false)]
    {
        headers(text, format, is_json_column).inspect(check);
    }
}

/// No baggage is refused, and a second hop changes nothing.
fn baggage(text: &[u8]) {
    let found = headers(text, Format::Baggage, false).expect("baggage to read");
    check(&found);
    if let Some((_, passed_on)) = found.last() {
        assert_eq!(headers(passed_on, Format::Baggage, false).as_ref(), Some(&found));
    }
}

/// What was read comes back the same, once it is written out with every character escaped.
fn properties(text: &[u8]) {
    headers(text, Format::Properties, false).inspect(check);
    let escape = |bytes: &[u8]| {
        String::from_iter(String::from_utf8_lossy(bytes).encode_utf16().map(|unit| format!("\\u{unit:04x}")))
    };
    let write = |text: &[u8]| {
        let line = |(name, value): &metadata::Member<'_>| {
            format!("{}={}\n", escape(name), escape(value.as_deref().unwrap_or_default()))
        };
        String::from_iter(capture::read_properties(text).iter().map(line))
    };
    let written = write(text);
    assert_eq!(write(written.as_bytes()), written);
}

/// A config gives a connector or a problem, and what is made of it is TOML. It may read no file or variable.
fn import(bytes: &[u8]) {
    static DEFAULTS: LazyLock<Defaults> = LazyLock::new(|| {
        let flags =
            WorkerFlags { values: vec![("brokers", Some("127.0.0.1:9".into()))], ..WorkerFlags::default() };
        WorkerSettings::load(&flags, |_| None).expect("settings").defaults().expect("defaults")
    });
    let Ok(text) = str::from_utf8(bytes) else { return };
    let path = Path::new(if text.starts_with('{') { "it.json" } else { "it.properties" });
    let (Ok(config), environment) = (debezium::config::read(text, path), Environment::of_api(&DEFAULTS))
    else {
        return;
    };
    let translation = debezium::config::translate(&config, "it", &environment, true);
    if translation.problems.is_empty() {
        assert_eq!(translation.text.parse::<toml::Table>().err(), None, "{}", translation.text);
        let loaded = debezium::config::load(&config, "it", &environment);
        assert!(loaded.connector.is_some() || !loaded.problems.is_empty());
    }
}

#[test]
fn every_target_holds_for_its_seeds_and_their_beginnings() {
    for (name, target) in TARGETS {
        let folder = format!("{}/tests/fuzz/seeds/{name}", env!("CARGO_MANIFEST_DIR"));
        for seed in std::fs::read_dir(folder).unwrap() {
            let bytes = std::fs::read(seed.unwrap().path()).unwrap();
            (0..=bytes.len()).rev().step_by(1 + bytes.len() / 40).for_each(|end| target(&bytes[..end]));
        }
    }
}
