//! The servers that a connection string names in `host`, `hostaddr` and `port`.

use std::fmt;

use outfall_core::text::printable;

use super::parameters::Parameters;
use super::tls_options::SslMode;

/// The folders in which to look for a Unix socket if no host is given.
pub const SOCKET_FOLDERS: [&str; 2] = ["/var/run/postgresql", "/tmp"];
const DEFAULT_PORT: u16 = 5432;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    /// A host name, an IP address, or the folder of a Unix socket.
    pub name: String,
    /// The address to connect to instead (`hostaddr`). Certificates and passwords are still matched against `name`.
    pub address: Option<String>,
    pub port: u16,
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = printable(self.address.as_ref().unwrap_or(&self.name).as_bytes());
        if name.contains(':') {
            write!(f, "[{name}]:{}", self.port)
        } else {
            write!(f, "{name}:{}", self.port)
        }
    }
}

/// Combines the three lists by position. A single port applies to every host.
pub fn parse(parameters: &Parameters, ssl_mode: SslMode) -> Result<Vec<Host>, String> {
    let list = |key| match parameters.get(key) {
        Some(list) => list.split(',').map(str::trim).collect(),
        None => Vec::new(),
    };
    let names = list("host");
    let addresses = list("hostaddr");
    let ports = list("port");
    let count = names.len().max(addresses.len()).max(1);
    if ports.len() > 1 && ports.len() != count {
        return Err(format!("it has {} ports for {count} hosts", ports.len()));
    }
    let mut hosts = Vec::new();
    for index in 0..count {
        let port = match ports.get(index).or(ports.first()) {
            None | Some(&"") => DEFAULT_PORT,
            Some(text) => match text.parse() {
                Ok(port @ 1..) => port,
                _ => return Err("its port is not a number from 1 to 65535".into()),
            },
        };
        let entry =
            |list: &[&str]| list.get(index).filter(|text| !text.is_empty()).map(|text| text.to_string());
        match (entry(&names), entry(&addresses)) {
            (Some(name), address) => hosts.push(Host { name, address, port }),
            (None, Some(_)) if ssl_mode == SslMode::VerifyFull => {
                return Err("it has sslmode=verify-full and a hostaddr, but no host to verify".into());
            }
            (None, Some(address)) => hosts.push(Host { name: address, address: None, port }),
            (None, None) => {
                hosts.extend(SOCKET_FOLDERS.map(|folder| Host { name: folder.into(), address: None, port }))
            }
        }
    }
    Ok(hosts)
}
