//! What Outfall proves itself with: secrets that may change on disk, certificates, and AWS tokens.

pub mod aws;
mod live;
pub mod tls;

pub use live::ReloadingSecret;

/// Whether traffic to this name or address stays on the machine.
pub fn is_loopback(host: &str) -> bool {
    let address = host.trim_start_matches('[').trim_end_matches(']').parse::<std::net::IpAddr>();
    host.eq_ignore_ascii_case("localhost")
        || address.is_ok_and(|address| address.to_canonical().is_loopback())
}
