//! Parses and escapes URLs.

use std::net::IpAddr;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::Uri;

/// Splits a comma-separated list of URLs, and removes the spaces and trailing slashes of each.
pub fn split_urls(list: &str) -> Vec<String> {
    list.split(',').map(|url| url.trim().trim_end_matches('/').to_owned()).collect()
}

/// Percent-encodes one path segment or one query value.
pub fn escape(text: &str) -> impl std::fmt::Display {
    utf8_percent_encode(text, NON_ALPHANUMERIC)
}

/// Whether `url` is a valid `http` or `https` URL.
pub fn is_http_url(url: &str) -> bool {
    url.parse::<Uri>().is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")))
}

pub fn is_https(url: &str) -> bool {
    url.parse::<Uri>().is_ok_and(|uri| uri.scheme_str() == Some("https"))
}

/// The host that `url` names, if it is a valid URL.
pub fn host(url: &str) -> Option<String> {
    url.parse::<Uri>().ok()?.host().filter(|host| !host.is_empty()).map(str::to_owned)
}

/// Whether `url` is a valid URL that names a host.
pub fn has_host(url: &str) -> bool {
    host(url).is_some()
}

/// Whether a request to `url` would leave this machine without TLS.
pub fn crosses_network_unencrypted(url: &str) -> bool {
    url.parse::<Uri>()
        .is_ok_and(|uri| uri.scheme_str() == Some("http") && !uri.host().is_some_and(is_loopback))
}

/// Whether traffic to this host name or IP address stays on the machine.
pub fn is_loopback(host: &str) -> bool {
    let address = host.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost")
        || address.is_ok_and(|address| address.to_canonical().is_loopback())
}
