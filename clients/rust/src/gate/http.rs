//! Helpers for the gate's HTTP requests.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::config::ConfigBuilder;
use ureq::http::request::Builder;
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};
use ureq::typestate::AgentScope;

/// Configures an agent that trusts the system's root certificates, uses no proxy and follows no redirects.
/// The agent returns an error status as a normal reply.
pub fn agent_config() -> ConfigBuilder<AgentScope> {
    let tls = TlsConfig::builder().provider(TlsProvider::NativeTls).root_certs(RootCerts::PlatformVerifier);
    ureq::Agent::config_builder()
        .tls_config(tls.build())
        .proxy(None)
        .http_status_as_error(false)
        .max_redirects(0)
}

/// Sends the request, and returns the reply's status and body. A reply of more than `limit` bytes is an
/// error. A GET is sent without `body`.
pub fn exchange(
    agent: &ureq::Agent,
    request: Builder,
    body: String,
    limit: u64,
) -> Result<(u16, Vec<u8>), ureq::Error> {
    let request = request.body(body)?;
    let mut reply =
        if request.method() == "GET" { agent.run(request.map(drop))? } else { agent.run(request)? };
    Ok((reply.status().as_u16(), reply.body_mut().with_config().limit(limit).read_to_vec()?))
}

/// Splits a comma-separated list of URLs, and removes their trailing slashes.
pub fn split_urls(list: &str) -> Vec<String> {
    list.split(',').map(|url| url.trim().trim_end_matches('/').to_owned()).collect()
}

/// Percent-encodes one path segment or one query value.
pub fn escape(text: &str) -> impl std::fmt::Display {
    utf8_percent_encode(text, NON_ALPHANUMERIC)
}
