//! Checks that a certificate is valid for a host, by libpq's rules.
//!
//! OpenSSL's own rules differ. They do not match an IP address against a common name or a DNS entry, and they allow
//! wildcards that libpq does not.

use std::net::IpAddr;

use openssl::nid::Nid;
use openssl::x509::X509Ref;
use outfall_core::text::quoted;

const MAX_NAMES_SHOWN: usize = 3;

/// The error lists the names that the certificate is valid for.
pub fn check(certificate: &X509Ref, host: &str) -> Result<(), String> {
    let mut names = Vec::new();
    let mut addresses = Vec::new();
    for entry in certificate.subject_alt_names().iter().flatten() {
        names.extend(entry.dnsname().map(str::to_owned));
        addresses.extend(entry.ipaddress().and_then(ip_address));
    }
    let host_address = host.parse::<IpAddr>().ok();
    // The common name counts only if there is no alternative name of the host's kind, address or DNS name.
    let uses_common_name = if host_address.is_some() { addresses.is_empty() } else { names.is_empty() };
    if uses_common_name && let Some(name) = certificate.subject_name().entries_by_nid(Nid::COMMONNAME).next()
    {
        names.push(String::from_utf8_lossy(name.data().as_slice()).into_owned());
    }
    let has_name = names.iter().any(|name| matches(name, host));
    let has_address = host_address.is_some_and(|address| addresses.contains(&address));
    if has_name || has_address {
        return Ok(());
    }
    names.extend(addresses.iter().map(IpAddr::to_string));
    let shown: Vec<_> = names.iter().take(MAX_NAMES_SHOWN).map(quoted).collect();
    Err(if shown.is_empty() { "no name".into() } else { shown.join(", ") })
}

fn ip_address(bytes: &[u8]) -> Option<IpAddr> {
    if let Ok(v4) = <[u8; 4]>::try_from(bytes) {
        return Some(v4.into());
    }
    <[u8; 16]>::try_from(bytes).ok().map(IpAddr::from)
}

/// A leading `*.` matches exactly one label: `*.shop.test` matches `db.shop.test`, but not `a.db.shop.test`.
fn matches(pattern: &str, host: &str) -> bool {
    if pattern.eq_ignore_ascii_case(host) {
        return true;
    }
    let Some(domain) = pattern.strip_prefix("*.") else { return false };
    let Some((label, host_domain)) = host.split_once('.') else { return false };
    !label.is_empty() && !domain.is_empty() && host_domain.eq_ignore_ascii_case(domain)
}
