//! One broker with the authorizer on, and a listener for each way of logging in. The rig's own
//! clients use a plain listener, on which they may do anything.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::{LazyLock, Mutex};

use super::machine::{command, free_port, new_folder, run, servers, write_private};
use super::{Certificate, Kafka, MARKER, Postgres, Rig};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/rig");

pub struct Secure {
    pub kafka: &'static Kafka,
    pub authority: Certificate,
    pub authority_file: String,
    /// The listeners' addresses. All but the first have TLS.
    pub plain: String,
    pub scram: String,
    pub mutual: String,
    pub iam: String,
    folder: PathBuf,
    administrator: Mutex<Child>,
}

/// One command of a printed policy.
#[derive(Clone, Debug)]
pub struct Acl {
    /// From `--allow-principal` on.
    pub words: Vec<String>,
    pub is_precaution: bool,
}

pub fn password_of(user: &str) -> String {
    format!("{MARKER}-of-{user}")
}

impl Secure {
    pub fn shared() -> &'static Secure {
        static SHARED: LazyLock<Secure> = LazyLock::new(Secure::start);
        &SHARED
    }

    fn start() -> Secure {
        let (folder, authority) = (new_folder("secure"), Certificate::authority("Kafka CA"));
        let [plain, scram, mutual, iam] = [(); 4].map(|()| format!("127.0.0.1:{}", free_port()));
        let (own, authority_file) = (
            authority.issue("broker", &["127.0.0.1"]),
            write_private(&folder.join("ca.pem"), authority.pem.as_bytes()),
        );
        let keystore = write_private(&folder.join("broker.pem"), (own.key_pem(None) + &own.pem).as_bytes());
        let settings = |node: &Path, port, controller| {
            run(servers()
                .args(["javac", "-proc:none", "-d"])
                .arg(node.join("classes"))
                .args(["Logins", "HostedPolicy"].map(|class| format!("{SOURCES}/{class}.java"))));
            let (modules, folder) = ("org.apache.kafka.common.security", folder.display());
            let text = format!(
                "listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller},PW://{plain},SCRAM://{scram},MUTUAL://{mutual},IAM://{iam}
                 listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,PW:SASL_PLAINTEXT,SCRAM:SASL_SSL,MUTUAL:SSL,IAM:SASL_SSL
                 authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
                 create.topic.policy.class.name=HostedPolicy
                 super.users=User:ANONYMOUS
                 ssl.keystore.type=PEM
                 ssl.keystore.location={keystore}
                 ssl.truststore.type=PEM
                 ssl.truststore.location={authority_file}
                 listener.name.mutual.ssl.client.auth=required
                 connections.max.reauth.ms=3000
                 listener.name.pw.sasl.enabled.mechanisms=PLAIN
                 listener.name.pw.plain.sasl.jaas.config={modules}.plain.PlainLoginModule required folder=\"{folder}\";
                 listener.name.pw.plain.sasl.server.callback.handler.class=Logins
                 listener.name.scram.sasl.enabled.mechanisms=SCRAM-SHA-256,SCRAM-SHA-512
                 listener.name.scram.scram-sha-256.sasl.jaas.config={modules}.scram.ScramLoginModule required;
                 listener.name.scram.scram-sha-512.sasl.jaas.config={modules}.scram.ScramLoginModule required;
                 listener.name.iam.sasl.enabled.mechanisms=OAUTHBEARER
                 listener.name.iam.oauthbearer.sasl.jaas.config={modules}.oauthbearer.OAuthBearerLoginModule required folder=\"{folder}\" unsecuredLoginStringClaim_sub=\"broker\";
                 listener.name.iam.oauthbearer.sasl.server.callback.handler.class=Logins"
            );
            text.lines().map(|line| line.trim().to_owned()).collect()
        };
        let kafka = Kafka::custom(1, settings);
        let mut java = servers();
        java.args(["java", &format!("{SOURCES}/Administrator.java"), &kafka.brokers()]);
        java.stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(std::fs::File::create(folder.join("administrator.log")).unwrap());
        let recorder =
            write_private(&folder.join("kafka-acls.sh"), b"#!/bin/sh\nprintf '%s\\t' \"$@\"\necho\n");
        std::fs::set_permissions(recorder, PermissionsExt::from_mode(0o755)).unwrap();
        Secure {
            kafka,
            authority,
            authority_file,
            plain,
            scram,
            mutual,
            iam,
            folder,
            administrator: Mutex::new(java.spawn().unwrap()),
        }
    }

    /// A connector that logs in by PLAIN as a user of its own name, has no rights yet, and logs all that it can.
    pub fn rig(&self) -> Rig {
        let mut rig = Rig::on(Postgres::new(&[]), self.kafka);
        self.set_secret(&rig.name, &password_of(&rig.name));
        rig.write("password", password_of(&rig.name) + "\n");
        (rig.file.brokers, rig.file.kafka) =
            (self.plain.clone(), Secure::login("sasl_plaintext", "PLAIN", &rig.name));
        rig.variables.push(("OUTFALL_LOG_LEVEL", "trace".into()));
        rig
    }

    /// The password is in the file `password`.
    pub fn login(protocol: &str, mechanism: &str, user: &str) -> String {
        format!(
            "[kafka.properties]\nsecurity.protocol = '{protocol}'\nsasl.mechanism = '{mechanism}'\nsasl.username = '{user}'\nsasl.password = '${{file:password}}'\n"
        )
    }

    /// A user's PLAIN password, or an access key's secret.
    pub fn set_secret(&self, user: &str, secret: &str) {
        write_private(&self.folder.join(user), secret.as_bytes());
    }

    pub fn set_scram_password(&self, mechanism: &str, user: &str, password: &str) {
        self.administer(&format!("scram\t{mechanism}\t{user}\t{password}"));
    }

    /// When the tokens of this access key that the broker has accepted expire, each time once.
    pub fn token_expiries(&self, key: &str) -> std::collections::BTreeSet<i64> {
        let text = std::fs::read_to_string(self.folder.join(format!("{key}.expiries"))).unwrap_or_default();
        text.lines().map(|line| line.parse().unwrap()).collect()
    }

    /// What a shell makes of `outfall policy --format acl`.
    pub fn policy(&self, rig: &Rig, flags: &[&str]) -> Vec<Acl> {
        let script = rig.command("policy", &[&["--format", "acl"], flags].concat()).succeeds().stdout;
        let acls = |part: &str| {
            let printed = run(command("/bin/sh").args(["-e", "-c", part]).env("PATH", &self.folder));
            let acl = |line: &str| {
                let words: Vec<_> = line.trim().split('\t').map(str::to_owned).collect();
                assert_eq!(words[..3], ["--bootstrap-server", &rig.file.brokers, "--add"]);
                Acl { words: words[3..].to_vec(), is_precaution: part.starts_with("# Precaution") }
            };
            printed.lines().map(acl).collect::<Vec<_>>()
        };
        script.split("\n\n").flat_map(acls).collect()
    }

    pub fn apply_policy(&self, rig: &Rig, flags: &[&str]) -> Vec<Acl> {
        self.policy(rig, flags).into_iter().inspect(|acl| self.grant(acl)).collect()
    }

    pub fn grant(&self, acl: &Acl) {
        self.administer(&format!(
            "--bootstrap-server\t{}\t--add\t{}",
            self.kafka.brokers(),
            acl.words.join("\t")
        ));
    }

    pub fn revoke(&self, acl: &Acl) {
        self.administer(&format!(
            "--bootstrap-server\t{}\t--remove\t--force\t{}",
            self.kafka.brokers(),
            acl.words.join("\t")
        ));
    }

    fn administer(&self, line: &str) {
        let java = &mut *self.administrator.lock().unwrap();
        writeln!(java.stdin.as_mut().unwrap(), "{line}").unwrap();
        let answer = BufReader::new(java.stdout.as_mut().unwrap()).lines().next();
        assert!(
            answer.is_some(),
            "{}",
            std::fs::read_to_string(self.folder.join("administrator.log")).unwrap()
        );
    }
}

impl Acl {
    pub fn operation(&self) -> &str {
        &self.words[3]
    }

    /// Its kind, as an ARN spells it, and its name or prefix.
    pub fn resource(&self) -> (&str, &str) {
        (&self.words[4][2..], &self.words[5])
    }
}
