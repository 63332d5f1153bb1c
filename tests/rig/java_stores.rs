//! Makes key stores and trust stores with Java's `keytool`.

use super::machine::{command, new_folder, run, write_private};
use super::{Certificate, SECRET_MARKER};

#[derive(Clone, Copy, Debug)]
pub enum StoreType {
    Jks,
    Pkcs12,
    /// PKCS#12 as older releases of Java write it, with RC2 and Triple DES.
    LegacyPkcs12,
}

impl StoreType {
    /// Runs `keytool` to write a store whose password is [`SECRET_MARKER`].
    fn keytool(self, store: &str, arguments: &[&str]) {
        let type_flags: &[&str] = match self {
            StoreType::Jks => &["-storetype", "JKS"],
            StoreType::Pkcs12 => &["-storetype", "PKCS12"],
            StoreType::LegacyPkcs12 => &["-storetype", "PKCS12", "-J-Dkeystore.pkcs12.legacy"],
        };
        run(command("keytool").args(arguments).args(type_flags).args([
            "-J-XX:TieredStopAtLevel=1",
            "-noprompt",
            "-keystore",
            store,
            "-storepass",
            SECRET_MARKER,
        ]));
    }

    /// Returns the path of a new trust store with these authorities.
    pub fn trust_store(self, authorities: &[&Certificate]) -> String {
        let folder = new_folder("store");
        let store = folder.join("trust").display().to_string();
        for (index, authority) in authorities.iter().enumerate() {
            let file = write_private(&folder.join("ca.pem"), authority.pem.as_bytes());
            self.keytool(&store, &["-importcert", "-alias", &format!("ca{index}"), "-file", &file]);
        }
        store
    }

    /// Returns the path of a new key store with this certificate, its chain and its key.
    /// Only in JKS can the key's password differ from the store's.
    pub fn key_store(self, certificate: &Certificate, key_password: &str) -> String {
        let folder = new_folder("store");
        let source = write_private(&folder.join("source.p12"), &certificate.pkcs12("own", "source"));
        let store = folder.join("keys").display().to_string();
        let from = ["-srckeystore", &source, "-srcstorepass", "source", "-srcalias", "own"];
        self.keytool(&store, &[&["-importkeystore", "-destkeypass", key_password], &from[..]].concat());
        store
    }
}
