//! Tests which headers each form of metadata produces.

use proptest::prelude::*;

use super::contents::{MAX_KEY_BYTES, MAX_MEMBERS};
use super::{MetadataFormat, Rules, baggage, read};
use crate::capture::Routing;
use crate::text::printable;

const FORMATS: [MetadataFormat; 5] = [
    MetadataFormat::Auto,
    MetadataFormat::Json,
    MetadataFormat::Baggage,
    MetadataFormat::Key,
    MetadataFormat::Properties,
];

fn rules() -> Rules {
    Rules::new(&Routing::default(), None, ["id"].into_iter())
}

fn raw_headers(
    text: &[u8],
    format: MetadataFormat,
    json_column: bool,
    rules: &Rules,
) -> Result<Vec<(String, Vec<u8>)>, String> {
    let mut headers = Vec::new();
    read(text, format, json_column, rules)?
        .write_headers(rules, |name, value| headers.push((name.to_owned(), value.to_vec())));
    Ok(headers)
}

/// The headers as `name: value | name: value`, or the error.
fn headers_as_text(text: &str, format: MetadataFormat, json_column: bool, rules: &Rules) -> String {
    match raw_headers(text.as_bytes(), format, json_column, rules) {
        Ok(headers) => headers
            .iter()
            .map(|(name, value)| format!("{name}: {}", printable(value)))
            .collect::<Vec<_>>()
            .join(" | "),
        Err(why) => format!("error: {why}"),
    }
}

fn check(format: MetadataFormat, json_column: bool, cases: &[(&str, &str)]) {
    for (text, expected) in cases {
        assert_eq!(headers_as_text(text, format, json_column, &rules()), *expected, "for {text:?}");
    }
}

/// The headers of a row whose only metadata is the routing key `k7`.
const K7: &str = "routing-key: k7 | baggage: routing-key=k7";

#[test]
fn every_json_form_provides_the_key() {
    let cases = [
        (r#"{"routing-key": "k7"}"#, K7),
        (r#"{"ROUTING_KEY": "k7"}"#, K7),
        (r#"{"routingKey": "k7"}"#, K7),
        (r#"{"sd-routing-key": "k7"}"#, K7),
        (r#"{"sd-routing-key": "other", "routing-key": "k7"}"#, K7),
        (r#"{"routing-key": "k7", "baggage": "routing-key=other"}"#, K7),
        (r#"{"routing-key": "", "routing_key": null, "Baggage": "routing-key=k7"}"#, K7),
        (r#"{"baggage": {"routing-key": "k7"}}"#, K7),
        (r#"{"baggage": ["routing-key=k7", null]}"#, K7),
        (r#""k7""#, K7),
        (r#""{\"routing-key\": \"k7\"}""#, K7),
        (r#"{"routing-key": 7}"#, "routing-key: 7 | baggage: routing-key=7"),
        (
            r#"{"baggage": "tenant=acme,routing-key=k7", "traceparent": "00-ab"}"#,
            "routing-key: k7 | baggage: routing-key=k7,tenant=acme | traceparent: 00-ab",
        ),
    ];
    check(MetadataFormat::Auto, true, &cases);
    check(MetadataFormat::Auto, false, &cases);
    check(MetadataFormat::Json, false, &cases);
}

#[test]
fn every_text_form_provides_the_key() {
    check(
        MetadataFormat::Auto,
        false,
        &[
            ("k7", K7),
            ("\u{feff} k7\r\n", K7),
            ("RoutingKey=k%37", K7),
            ("routing-key=old,routing-key=k7;ttl=5", K7),
            ("routing-key=k%2537", "routing-key: k%37 | baggage: routing-key=k%2537"),
            ("tenant=acme, routing-key = k7", "routing-key: k7 | baggage: routing-key=k7,tenant=acme"),
            ("a=1\n,routing-key=k7", "routing-key: k7 | baggage: routing-key=k7,a=1"),
            ("sd-routing-key=k7", "routing-key: k7 | baggage: routing-key=k7,sd-routing-key=k7"),
            ("c29tZSBvcGFxdWU=", "routing-key: c29tZSBvcGFxdWU= | baggage: routing-key=c29tZSBvcGFxdWU="),
            (r"baggage=routing-key\=k7", K7),
            ("traceparent=00-ab", "traceparent: 00-ab"),
            ("#Fri Dec 25 06:00:00 UTC 2026\n", ""),
            (
                "#Fri Dec 25\r\nbaggage=a\\=1,\\\r\n  routing-key\\=k\\u0037\r\ntraceparent : 00-ab\r\n",
                "routing-key: k7 | baggage: routing-key=k7,a=1 | traceparent: 00-ab",
            ),
        ],
    );
}

#[test]
fn a_stated_format_is_never_second_guessed() {
    check(MetadataFormat::Key, false, &[("{a=b", "routing-key: {a=b | baggage: routing-key={a=b")]);
    check(MetadataFormat::Key, true, &[(r#""a=b""#, "routing-key: a=b | baggage: routing-key=a=b")]);
    check(MetadataFormat::Baggage, false, &[("k7", ""), ("{,routing-key=k7", K7)]);
    check(MetadataFormat::Properties, false, &[("tenant=a\\uD83D\\uDE00\\u12", "tenant: a😀u12")]);
    check(MetadataFormat::Json, false, &[("k7", "error: is not valid JSON (line 1, column 1)")]);
}

#[test]
fn empty_values_produce_no_headers() {
    let cases = ["", " ", "{}", "null", "\"\"", r#"{"routing-key": ""}"#, r#"{"baggage": "routing-key="}"#]
        .map(|text| (text, ""));
    check(MetadataFormat::Auto, true, &cases);
    check(MetadataFormat::Auto, false, &cases);
}

#[test]
fn other_members_become_headers_once() {
    check(
        MetadataFormat::Auto,
        true,
        &[
            (
                r#"{"s": "a\"b", "n": 106.000000000000000001, "o": {"a": [1, null]}, "z": null, "t": true}"#,
                r#"s: a"b | n: 106.000000000000000001 | o: {"a": [1, null]} | t: true"#,
            ),
            (r#"{"a": 1, "b": 2, "a": 3}"#, "a: 3 | b: 2"),
            (r#"{"id\u0000": "x", "": "x", "Id": "x"}"#, ""),
        ],
    );
}

#[test]
fn what_an_end_user_sends_never_fails() {
    check(
        MetadataFormat::Auto,
        false,
        &[
            ("=,;,a b=1,ok=1;p;q=2,bad=\"x\",é=1,v=é,novalue", "baggage: ok=1;p;q=2"),
            ("my-routing-key=x,a=1;routing-key=y", "baggage: my-routing-key=x,a=1;routing-key=y"),
            (
                "routing-key=a b\"%zz%FF",
                r#"routing-key: a b"%zz\xff | baggage: routing-key=a%20b%22%25zz%FF"#,
            ),
            (
                r#"{"routing-key": "a,b=c;+\r\n"}"#,
                r"routing-key: a,b=c;+\r\n | baggage: routing-key=a%2Cb=c%3B%2B%0D%0A",
            ),
            (r#"{"routing-key": "\ud800"}"#, r"routing-key: \xed\xa0\x80 | baggage: routing-key=%ED%A0%80"),
        ],
    );
    let huge = raw_headers(&vec![b'k'; 2 << 20], MetadataFormat::Auto, false, &rules()).unwrap();
    assert_eq!(huge[0].1.len(), MAX_KEY_BYTES);
}

#[test]
fn baggage_is_trimmed_to_the_w3c_limits_but_keeps_its_key() {
    let many: String = (0..100).map(|n| format!("m{n}=1,")).collect();
    let text = format!("big={},{many}routing-key=k7", "x".repeat(9000));
    let baggage = raw_headers(text.as_bytes(), MetadataFormat::Auto, false, &rules()).unwrap().remove(1).1;
    assert!(baggage.starts_with(b"routing-key=k7,m0=1,") && baggage.ends_with(b",m62=1"));
}

#[test]
fn metadata_that_cannot_be_read_is_an_error() {
    let wide = format!("{{{}\"a\":1}}", "\"a\":1,".repeat(MAX_MEMBERS));
    let deep = format!("{{\"a\":{}", "[".repeat(1_000_000));
    check(
        MetadataFormat::Auto,
        true,
        &[
            ("[1]", "error: holds a JSON array, where an object is needed"),
            ("7", "error: holds JSON that is not an object"),
            ("{\"a\": }", "error: is not valid JSON (line 1, column 7)"),
            (&wide, "error: has more than 1024 members"),
            (&deep, "error: is not valid JSON (line 1, column 1000005)"),
        ],
    );
}

#[test]
fn allow_lists_and_names_come_from_the_settings() {
    let routing = Routing {
        header: "x-env".into(),
        baggage_member: "sd-routing-key".into(),
        baggage_allow: Some(vec!["tenant".into()]),
    };
    let rules = Rules::new(&routing, Some(vec!["region".into()]), std::iter::empty());
    let text = r#"{"baggage": "user=u,tenant=t,sd-routing-key=k7", "region": "eu", "email": "e", "tracestate": "a=b"}"#;
    assert_eq!(
        headers_as_text(text, MetadataFormat::Auto, true, &rules),
        "x-env: k7 | baggage: sd-routing-key=k7,tenant=t | region: eu | tracestate: a=b"
    );
    assert_eq!(
        headers_as_text(r#"{"X-Env": "k7"}"#, MetadataFormat::Auto, true, &rules),
        "x-env: k7 | baggage: sd-routing-key=k7"
    );
}

/// Random text that consists mostly of characters that are special to one of the parsers.
fn awkward_bytes() -> impl Strategy<Value = Vec<u8>> {
    let words = prop::sample::select(vec![
        "routing-key",
        "baggage",
        "=",
        ",",
        ";",
        "%",
        "\\",
        "\\u",
        "\"",
        "{",
        "}",
        ":",
        "\n",
        " ",
        "a",
        "7",
    ]);
    let piece = prop_oneof![9 => words.prop_map(|word| word.as_bytes().to_vec()), 1 => any::<u8>().prop_map(|byte| vec![byte])];
    prop::collection::vec(piece, 0..24).prop_map(|pieces| pieces.concat())
}

fn java_escaped(text: &str) -> String {
    text.encode_utf16().map(|unit| format!("\\u{unit:04X}")).collect()
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn any_bytes_give_unique_headers_and_baggage_that_reads_back(text in awkward_bytes(), format in 0..5usize, json_column: bool) {
        let Ok(headers) = raw_headers(&text, FORMATS[format], json_column, &rules()) else { return Ok(()) };
        let names: std::collections::BTreeSet<_> = headers.iter().map(|(name, _)| name).collect();
        prop_assert_eq!(names.len(), headers.len());
        let routing: Vec<_> = headers.iter().filter(|(name, _)| name == "routing-key" || name == "baggage").cloned().collect();
        if let Some((_, baggage)) = routing.last() {
            prop_assert_eq!(&raw_headers(baggage, MetadataFormat::Baggage, false, &rules()).unwrap(), &routing);
        }
    }

    #[test]
    fn any_key_survives_every_form(key in "(?s).{1,20}") {
        let mut baggage = Vec::new();
        baggage::write_member(&mut baggage, b"routing-key", key.as_bytes());
        let baggage = String::from_utf8(baggage).unwrap();
        for text in [
            serde_json::json!({ "routingKey": key }).to_string(),
            serde_json::json!({ "baggage": baggage }).to_string(),
            format!("#comment\nrouting-key={}\n", java_escaped(&key)),
            format!("#comment\nbaggage={}\n", java_escaped(&baggage)),
            baggage,
        ] {
            let headers = raw_headers(text.as_bytes(), MetadataFormat::Auto, false, &rules()).unwrap();
            prop_assert_eq!(&headers[0], &("routing-key".to_owned(), key.clone().into_bytes()), "for {}", text);
        }
    }

    #[test]
    fn no_other_member_can_hide_the_key(before in awkward_bytes()) {
        let text = [&b"a=1,"[..], &before, b",routing-key=k7"].concat();
        for format in [MetadataFormat::Auto, MetadataFormat::Baggage] {
            let headers = raw_headers(&text, format, false, &rules()).unwrap();
            prop_assert_eq!(&headers[0].0, "routing-key");
        }
    }
}
