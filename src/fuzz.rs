//! The fuzz targets that `scripts/fuzz` runs. Each gives any bytes to a hand-written parser, and asserts what
//! must hold for every input.
//!
//! `tests/fuzz/seeds/` has a folder for each target. When an input makes a target fail, add it there.

use std::path::Path;
use std::sync::LazyLock;

use outfall_core::capture::metadata::{self, Rules};
use outfall_core::capture::{self, MetadataFormat as Format, Routing, header};

use crate::config::{Environment, WorkerDefaults, WorkerFlags, WorkerSettings};
use crate::debezium;
use crate::debezium::config::Form;
use crate::postgres::wire;

pub type FuzzTarget = fn(&[u8]);

pub const TARGETS: [(&str, FuzzTarget); 8] = [
    ("pgoutput", wire::fuzz::pgoutput),
    ("frames", wire::fuzz::frames),
    ("metadata", any_metadata),
    ("baggage", baggage),
    ("properties", properties),
    ("debezium", debezium_json_or_properties),
    ("debezium-server", |bytes| debezium_config(bytes, Form::Properties)),
    ("debezium-yaml", |bytes| debezium_config(bytes, Form::Yaml)),
];

type Headers = Vec<(String, Vec<u8>)>;

/// Returns the headers that a metadata value gives, or `None` if the value is rejected.
fn headers(text: &[u8], format: Format, is_json_column: bool) -> Option<Headers> {
    static RULES: LazyLock<Rules> =
        LazyLock::new(|| Rules::new(&Routing::default(), None, [header::ID].into_iter()));
    let mut headers = Headers::new();
    let metadata = metadata::read(text, format, is_json_column, &RULES).ok()?;
    metadata.write_headers(&RULES, |name, value| headers.push((name.into(), value.into())));
    Some(headers)
}

/// Asserts that metadata has forged none of Outfall's headers, and that its routing key is also in the
/// baggage, which carries it to the next service.
fn check_headers(found: &Headers) {
    let single_value = |wanted: &str| {
        let mut values =
            found.iter().filter(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value);
        let first = values.next();
        assert_eq!(values.next(), None, "{wanted} comes twice");
        first
    };
    assert_eq!([header::ID, header::POSITION, header::REPLAY_ID].map(single_value), [None; 3]);
    let routing_header = Routing::default().header;
    if let Some(key) = single_value(&routing_header) {
        let baggage = single_value(header::BAGGAGE).expect("baggage");
        let next_hop = headers(baggage, Format::Baggage, false).expect("baggage to read");
        assert_eq!(next_hop[0], (routing_header, key.clone()));
    }
}

fn any_metadata(text: &[u8]) {
    for (format, is_json_column) in
        [(Format::Auto, false), (Format::Auto, true), (Format::Json, false), (Format::Key, false)]
    {
        if let Some(found) = headers(text, format, is_json_column) {
            check_headers(&found);
        }
    }
}

/// Asserts that no baggage is rejected, and that passing it through Outfall a second time changes nothing.
fn baggage(text: &[u8]) {
    let found = headers(text, Format::Baggage, false).expect("baggage to read");
    check_headers(&found);
    if let Some((_, passed_on)) = found.last() {
        assert_eq!(headers(passed_on, Format::Baggage, false).as_ref(), Some(&found));
    }
}

/// Asserts that properties read the same after they are written out with every character escaped.
fn properties(text: &[u8]) {
    if let Some(found) = headers(text, Format::Properties, false) {
        check_headers(&found);
    }
    let written = rewrite_with_escapes(text);
    assert_eq!(rewrite_with_escapes(written.as_bytes()), written);
}

fn rewrite_with_escapes(properties: &[u8]) -> String {
    let escape = |bytes: &[u8]| -> String {
        String::from_utf8_lossy(bytes).encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect()
    };
    let mut written = String::new();
    for (name, value) in capture::read_properties(properties) {
        written += &format!("{}={}\n", escape(&name), escape(value.as_deref().unwrap_or_default()));
    }
    written
}

fn debezium_json_or_properties(bytes: &[u8]) {
    debezium_config(bytes, if bytes.starts_with(b"{") { Form::Json } else { Form::Properties });
}

/// Asserts that each Debezium config in a file translates into valid TOML, and gives either a connector or a problem.
///
/// The config is treated as one from the API, so that no input can read a file or a variable.
fn debezium_config(bytes: &[u8], form: Form) {
    static DEFAULTS: LazyLock<WorkerDefaults> = LazyLock::new(|| {
        let flags =
            WorkerFlags { values: vec![("brokers", Some("127.0.0.1:9".into()))], ..WorkerFlags::default() };
        WorkerSettings::load(&flags, |_| None).expect("settings").defaults().expect("defaults")
    });
    let Ok(text) = str::from_utf8(bytes) else { return };
    let environment = Environment::for_api(&DEFAULTS);
    for config in form.parse(text, Path::new("fuzz"), &Default::default()).unwrap_or_default() {
        let translation = debezium::config::translate(&config, "fuzz", &environment, true);
        // A plan shows the text even if options are refused.
        assert_eq!(toml::de::DeTable::parse(&translation.text).err(), None, "{}", translation.text);
        let examination = debezium::config::waivers::examine(&config, "fuzz", &environment);
        assert!(examination.connector.is_some() || !examination.refusals.is_empty());
    }
}

#[test]
fn every_target_holds_for_its_seeds_and_their_prefixes() {
    for (name, target) in TARGETS {
        let folder = format!("{}/tests/fuzz/seeds/{name}", env!("CARGO_MANIFEST_DIR"));
        for seed in std::fs::read_dir(folder).unwrap() {
            let bytes = std::fs::read(seed.unwrap().path()).unwrap();
            let step = 1 + bytes.len() / 40;
            for end in (0..=bytes.len()).rev().step_by(step) {
                target(&bytes[..end]);
            }
        }
    }
}
