//! Gives librdkafka the contents of a Java client's trust store and key store, as PEM text.
//!
//! librdkafka reads no JKS file and no trust store. Nothing is written to disk here, and the stores are read again
//! for each client, so a renewed store needs no restart.

use std::path::Path;

use openssl::error::ErrorStack;
use openssl::x509::X509;
use outfall_core::fault::{Code, Fault};
use outfall_core::secret::Secret;
use rdkafka::ClientConfig;

use super::settings::Properties;
use crate::support::credentials::key_store;
use crate::support::credentials::tls::first_reason;

pub const TRUST_STORE: &str = "ssl.truststore.location";
pub const KEY_STORE: &str = "ssl.keystore.location";
const TRUST_STORE_PASSWORD: &str = "ssl.truststore.password";
const KEY_STORE_PASSWORD: &str = "ssl.keystore.password";
const TYPE_SETTINGS: [&str; 2] = ["ssl.truststore.type", "ssl.keystore.type"];

pub const NAMES: [&str; 6] =
    [TRUST_STORE, TRUST_STORE_PASSWORD, KEY_STORE, KEY_STORE_PASSWORD, TYPE_SETTINGS[0], TYPE_SETTINGS[1]];

/// Checks the value of a setting, if it is one of [`NAMES`]. The error completes a sentence that starts with the
/// setting's name, and then gives the fix.
pub fn check_value(name: &str, value: &str) -> Result<(), (&'static str, &'static str)> {
    let is_known_type = ["JKS", "PKCS12", "PEM"].iter().any(|kind| kind.eq_ignore_ascii_case(value.trim()));
    if TYPE_SETTINGS.contains(&name) && !is_known_type {
        return Err((
            "is not JKS, PKCS12 or PEM",
            "Convert the store with `keytool -importkeystore -deststoretype PKCS12`, and set the type to PKCS12.",
        ));
    }
    Ok(())
}

/// Reads the stores that `properties` name, and adds their contents to `config`.
pub fn add_to(config: &mut ClientConfig, properties: &Properties) -> Result<(), Fault> {
    let read = |name: &str| properties.get(name).map(|value| value.get());
    let password = |name: &str| read(name).unwrap_or_default();
    if let Some(path) = read(TRUST_STORE) {
        add_trust_store(config, &path, &password(TRUST_STORE_PASSWORD)).map_err(|cause| {
            Fault::new(Code::Tls, cause, format!("Check {TRUST_STORE} and {TRUST_STORE_PASSWORD}."))
        })?;
    }
    if let Some(path) = read(KEY_STORE) {
        add_key_store(config, &path, &password(KEY_STORE_PASSWORD), &password("ssl.key.password")).map_err(
            |cause| {
                let fix = format!("Check {KEY_STORE}, {KEY_STORE_PASSWORD} and ssl.key.password.");
                Fault::new(Code::Tls, cause, fix)
            },
        )?;
    }
    Ok(())
}

fn add_trust_store(config: &mut ClientConfig, path: &Secret, password: &Secret) -> Result<(), String> {
    let certificates = key_store::read_trusted(Path::new(path.expose()), password.expose())?;
    config.set("ssl.ca.pem", certificates_as_pem(certificates.iter())?);
    Ok(())
}

fn add_key_store(
    config: &mut ClientConfig,
    path: &Secret,
    password: &Secret,
    key_password: &Secret,
) -> Result<(), String> {
    let path = Path::new(path.expose());
    if let Some(identity) = key_store::read_identity(path, password.expose(), key_password.expose())? {
        config.set("ssl.certificate.pem", certificates_as_pem(identity.full_chain())?);
        config.set("ssl.key.pem", as_text(identity.key_as_pkcs8_pem())?);
    }
    Ok(())
}

fn certificates_as_pem<'a>(certificates: impl Iterator<Item = &'a X509>) -> Result<String, String> {
    certificates.map(|certificate| as_text(certificate.to_pem())).collect()
}

fn as_text(pem: Result<Vec<u8>, ErrorStack>) -> Result<String, String> {
    match pem {
        Ok(pem) => Ok(String::from_utf8_lossy(&pem).into_owned()),
        Err(error) => Err(format!("a store's content cannot be written as PEM: {}", first_reason(&error))),
    }
}
