//! The settings that a gate accepts. A baseline's gate opens without a request, so nothing here connects.
#![cfg(feature = "gate")]

use outfall_kit::gate::{Gate, Settings};

fn with_url(url: &str) -> Settings {
    Settings { routes_url: Some(url.into()), ..Settings::default() }
}

#[test]
fn a_url_needs_a_scheme_and_a_host_and_is_never_quoted_in_the_error() {
    for url in ["http://127.0.0.1:8084/", "HTTPS://localhost/prefix", "http://[::1]:1, http://[::1]"] {
        assert!(Gate::open(&with_url(url), "billing").is_ok(), "{url}");
    }
    for url in [
        "",
        "localhost:8084",
        "ftp://localhost",
        "http://",
        "http:///path",
        "http://:8084",
        "http://localhost:port",
        "http://localhost:65536",
        "http://localhost,",
        "http://local\thost",
        "http://user:secret@localhost",
        "http://localhost/?secret",
        "http://localhost/#secret",
    ] {
        let error = Gate::open(&with_url(url), "billing").err().expect(url).to_string();
        assert_eq!(error, "OUTFALL_ROUTES_URL is not a URL. Write it like http://routes:8084.");
    }
}

#[test]
fn a_token_must_be_printable_ascii() {
    for token in ["", "two words", "line\nbreak", "é"] {
        let settings = Settings { token: Some(token.into()), ..with_url("http://localhost") };
        let error = Gate::open(&settings, "billing").err().expect(token).to_string();
        assert_eq!(error, "OUTFALL_API_TOKEN must be printable ASCII without spaces.");
    }
}

#[test]
fn a_gate_announces_its_service_once_and_only_with_a_route_map() {
    let client_id = |settings: &Settings, own: &str| Gate::open(settings, "group").unwrap().client_id(own);
    assert_eq!(client_id(&Settings::default(), "app"), "app");
    assert_eq!(client_id(&with_url("http://localhost"), "app"), "app-outfall-gate[group]");
    let named = Settings { service: Some("billing".into()), ..with_url("http://localhost") };
    assert_eq!(client_id(&named, "app-outfall-gate[billing]"), "app-outfall-gate[billing]");
}
