//! Reads stores that Java's `keytool` has made.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::*;

const PASSWORD: &str = "store-hunter2";

struct Store {
    _folder: TempDir,
    path: PathBuf,
    kind: &'static str,
}

impl Store {
    fn new(kind: &'static str) -> Store {
        let folder = tempfile::tempdir().unwrap();
        Store { path: folder.path().join("store"), _folder: folder, kind }
    }

    /// Runs `keytool` on the store. `arguments` are separated by spaces.
    fn keytool(&self, arguments: &str) {
        let output = Command::new("keytool")
            .args(arguments.split(' '))
            .args(["-J-XX:TieredStopAtLevel=1", "-storetype", self.kind, "-storepass", PASSWORD, "-keystore"])
            .arg(&self.path)
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
    }

    fn add_key(&self, name: &str, algorithm: &str, key_password: &str) {
        self.keytool(&format!(
            "-genkeypair -alias {name} -dname CN={name} -keyalg {algorithm} -keypass {key_password}"
        ));
    }

    fn identity_problem(&self, password: &str, key_password: &str) -> String {
        let problem = read_identity(&self.path, password, key_password).err().unwrap();
        assert!(!problem.contains("hunter2"), "{problem}");
        problem
    }
}

#[test]
fn a_store_with_one_key_gives_it_and_a_store_with_two_is_only_a_trust_store() {
    for (kind, algorithm) in [("JKS", "RSA"), ("PKCS12", "EC")] {
        let store = Store::new(kind);
        store.add_key("first", algorithm, PASSWORD);
        read_identity(&store.path, PASSWORD, "").unwrap().unwrap().check_usable().unwrap();
        assert!(store.identity_problem("wrong-hunter2", "").contains("needs a password"));

        store.add_key("second", "EC", PASSWORD);
        assert!(store.identity_problem(PASSWORD, "").contains("several keys"), "{kind}");
        assert_eq!(read_trusted(&store.path, PASSWORD).unwrap().len(), 2);
    }
}

#[test]
fn a_jks_key_may_have_a_password_of_its_own_and_its_certificates_need_none() {
    let store = Store::new("JKS");
    store.add_key("own", "EC", "key-hunter2");
    assert!(read_identity(&store.path, PASSWORD, "key-hunter2").unwrap().is_some());
    assert!(store.identity_problem(PASSWORD, "").contains("a key whose password"));
    assert_eq!(read_trusted(&store.path, "").unwrap().len(), 1);
}

#[test]
fn another_type_of_store_is_refused_with_the_command_that_converts_it() {
    let store = Store::new("JCEKS");
    store.add_key("own", "EC", PASSWORD);
    assert!(store.identity_problem(PASSWORD, "").contains("keytool -importkeystore"));
}

#[test]
fn a_damaged_jks_file_is_refused_with_its_password_and_never_panics_without() {
    let store = Store::new("JKS");
    store.add_key("own", "EC", PASSWORD);
    let bytes = std::fs::read(&store.path).unwrap();
    let checked = Passwords { store: PASSWORD, key: "" };
    let unchecked = Passwords { store: "", key: PASSWORD };
    for index in 0..bytes.len() {
        assert!(parse(&bytes[..index], unchecked).is_err(), "{index}");
        for mask in [0x01, 0x80, 0xff] {
            let mut damaged = bytes.clone();
            damaged[index] ^= mask;
            assert!(parse(&damaged, checked).is_err(), "{index}");
            let _ = parse(&damaged, unchecked).and_then(Contents::into_identity);
        }
    }
}
