//! What the gate's HTTP client has in common with the server's. It is no part of the kit's API.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::config::ConfigBuilder;
use ureq::http::request::Builder;
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};
use ureq::typestate::AgentScope;

/// It trusts the system's roots, takes every status for a reply, and uses no proxy and no redirect.
pub fn agent_config() -> ConfigBuilder<AgentScope> {
    let tls = TlsConfig::builder().provider(TlsProvider::NativeTls).root_certs(RootCerts::PlatformVerifier);
    ureq::Agent::config_builder()
        .tls_config(tls.build())
        .proxy(None)
        .http_status_as_error(false)
        .max_redirects(0)
}

/// Returns the status and the body of the reply, which may have `limit` bytes. A GET has no body.
pub fn exchange(
    agent: &ureq::Agent,
    request: Builder,
    body: String,
    limit: u64,
) -> Result<(u16, Vec<u8>), ureq::Error> {
    let request = request.body(body)?;
    let mut reply = match request.method() == "GET" {
        true => agent.run(request.map(drop)),
        false => agent.run(request),
    }?;
    Ok((reply.status().as_u16(), reply.body_mut().with_config().limit(limit).read_to_vec()?))
}

/// `list` is one URL, or several with commas between them.
pub fn split_urls(list: &str) -> Vec<String> {
    list.split(',').map(|url| url.trim().trim_end_matches('/').to_owned()).collect()
}

/// One part of a path, or one value of a query.
pub fn escape(text: &str) -> impl std::fmt::Display {
    utf8_percent_encode(text, NON_ALPHANUMERIC)
}
