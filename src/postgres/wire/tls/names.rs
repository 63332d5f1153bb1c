//! Whether a certificate is for a host, by libpq's rules. OpenSSL's own differ: they take no address
//! from a common name or a DNS entry, and allow wildcards that libpq does not.

use std::net::IpAddr;

use openssl::nid::Nid;
use openssl::x509::X509Ref;
use outfall_core::text::quoted;

const MAX_NAMES_SHOWN: usize = 3;

/// The error lists what the certificate is for.
pub fn check(certificate: &X509Ref, host: &str) -> Result<(), String> {
    let (mut names, mut addresses) = (Vec::new(), Vec::new());
    for entry in certificate.subject_alt_names().iter().flatten() {
        names.extend(entry.dnsname().map(str::to_owned));
        addresses.extend(entry.ipaddress().and_then(|bytes| {
            let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
        }));
    }
    let address = host.parse::<IpAddr>().ok();
    // The common name counts only where there is no alternative name of the host's own kind.
    if if address.is_some() { addresses.is_empty() } else { names.is_empty() } {
        let common = certificate.subject_name().entries_by_nid(Nid::COMMONNAME).next();
        names.extend(common.map(|name| String::from_utf8_lossy(name.data().as_slice()).into_owned()));
    }
    if names.iter().any(|name| matches(name, host)) || address.is_some_and(|it| addresses.contains(&it)) {
        return Ok(());
    }
    names.extend(addresses.iter().map(IpAddr::to_string));
    let shown: Vec<_> = names.iter().take(MAX_NAMES_SHOWN).map(quoted).collect();
    Err(if shown.is_empty() { "no name".into() } else { shown.join(", ") })
}

/// A leading `*.` stands for one whole label.
fn matches(pattern: &str, host: &str) -> bool {
    let by_wildcard =
        pattern.strip_prefix("*.").zip(host.split_once('.')).is_some_and(|(domain, (label, rest))| {
            !label.is_empty() && !domain.is_empty() && rest.eq_ignore_ascii_case(domain)
        });
    by_wildcard || pattern.eq_ignore_ascii_case(host)
}
