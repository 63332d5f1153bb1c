//! A Kafka broker that enforces ACLs, and has one listener for each way of logging in.
//!
//! The rig's own clients use another listener, without a login, on which they are superusers.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::{LazyLock, Mutex};

use super::issuer::{self, AUDIENCE, ISSUER_NAME, Issuer};
use super::machine::{command, free_port, new_folder, run, servers, write_private};
use super::{Certificate, Kafka, Postgres, Rig, SECRET_MARKER, aws};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/rig");

/// The secured broker, and the addresses of its listeners.
pub struct SecureKafka {
    pub kafka: &'static Kafka,
    /// The authority that signed the broker's certificate. The broker also trusts the client certificates that it
    /// signs.
    pub authority: Certificate,
    /// The path of the authority's certificate.
    pub authority_file: String,
    /// SASL PLAIN, without TLS.
    pub plain: String,
    /// SCRAM-SHA-256 and SCRAM-SHA-512, over TLS.
    pub scram: String,
    /// TLS with a client certificate.
    pub mutual: String,
    /// MSK IAM tokens, over TLS.
    pub iam: String,
    /// The tokens of an [`Issuer`], over TLS.
    pub oauth: String,
    /// Holds the secrets that `Logins.java` checks, one file for each user.
    folder: PathBuf,
    /// The running `Administrator.java`.
    administrator: Mutex<Child>,
}

/// One `kafka-acls.sh` command that `outfall policy` has printed.
#[derive(Clone, Debug)]
pub struct Acl {
    /// The command's arguments, starting at `--allow-principal`.
    pub words: Vec<String>,
    /// Whether the policy marks the ACL as a precaution, which the connector can run without.
    pub is_precaution: bool,
}

/// The password or secret key that tests use for this user. It contains the secret marker, so a leak fails the
/// test.
pub fn password_of(user: &str) -> String {
    format!("{SECRET_MARKER}-of-{user}")
}

impl SecureKafka {
    pub fn shared() -> &'static SecureKafka {
        static SHARED: LazyLock<SecureKafka> = LazyLock::new(SecureKafka::start);
        &SHARED
    }

    fn start() -> SecureKafka {
        let folder = new_folder("secure");
        let authority = Certificate::authority("Kafka CA");
        let [plain, scram, mutual, iam, oauth] = [(); 5].map(|()| format!("127.0.0.1:{}", free_port()));
        let certificate = authority.issue("broker", &["127.0.0.1"]);
        let authority_file = write_private(&folder.join("ca.pem"), authority.pem.as_bytes());
        let key_and_certificate = certificate.key_pem(None) + &certificate.pem;
        let keystore = write_private(&folder.join("broker.pem"), key_and_certificate.as_bytes());
        let key_set_url = aws::serve_http(|_| (200, issuer::key_set()));
        let settings = |node: &Path, port, controller| {
            // Kafka fetches a key set only from a URL that this system property lists.
            let option = format!("-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={key_set_url}");
            std::fs::write(node.join("java-options"), option).unwrap();
            run(servers()
                .args(["javac", "-proc:none", "-d"])
                .arg(node.join("classes"))
                .args(["Logins", "Tokens", "HostedPolicy"].map(|class| format!("{SOURCES}/{class}.java"))));
            let modules = "org.apache.kafka.common.security";
            let folder = folder.display();
            let text = format!(
                "listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller},PW://{plain},SCRAM://{scram},MUTUAL://{mutual},IAM://{iam},OAUTH://{oauth}
                 listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,PW:SASL_PLAINTEXT,SCRAM:SASL_SSL,MUTUAL:SSL,IAM:SASL_SSL,OAUTH:SASL_SSL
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
                 listener.name.iam.oauthbearer.sasl.server.callback.handler.class=Logins
                 listener.name.oauth.sasl.enabled.mechanisms=OAUTHBEARER
                 listener.name.oauth.oauthbearer.sasl.jaas.config={modules}.oauthbearer.OAuthBearerLoginModule required folder=\"{folder}\" unsecuredLoginStringClaim_sub=\"broker\";
                 listener.name.oauth.oauthbearer.sasl.server.callback.handler.class=Tokens
                 sasl.oauthbearer.jwks.endpoint.url={key_set_url}
                 sasl.oauthbearer.expected.issuer={ISSUER_NAME}
                 sasl.oauthbearer.expected.audience={AUDIENCE}
                 sasl.oauthbearer.clock.skew.seconds=0"
            );
            text.lines().map(|line| line.trim().to_owned()).collect()
        };
        let kafka = Kafka::custom(1, settings);
        let mut java = servers();
        java.args(["java", &format!("{SOURCES}/Administrator.java"), &kafka.brokers()]);
        java.stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(std::fs::File::create(folder.join("administrator.log")).unwrap());
        // This stand-in for Kafka's tool only prints its arguments, separated by tabs. `policy` reads them.
        let fake_tool =
            write_private(&folder.join("kafka-acls.sh"), b"#!/bin/sh\nprintf '%s\\t' \"$@\"\necho\n");
        std::fs::set_permissions(fake_tool, PermissionsExt::from_mode(0o755)).unwrap();
        SecureKafka {
            kafka,
            authority,
            authority_file,
            plain,
            scram,
            mutual,
            iam,
            oauth,
            folder,
            administrator: Mutex::new(java.spawn().unwrap()),
        }
    }

    /// A rig whose connector logs in with SASL PLAIN, as a user with the rig's name. The user has no ACLs yet. The
    /// log level is `trace`, so that a leaked secret is as likely as possible to show.
    pub fn rig(&self) -> Rig {
        let mut rig = Rig::on(Postgres::new(&[]), self.kafka);
        self.set_secret(&rig.name, &password_of(&rig.name));
        rig.write_file("password", password_of(&rig.name) + "\n");
        rig.file.brokers = self.plain.clone();
        rig.file.kafka = SecureKafka::login("sasl_plaintext", "PLAIN", &rig.name);
        rig.variables.push(("OUTFALL_LOG_LEVEL", "trace".into()));
        rig
    }

    /// The `[kafka.properties]` section for a SASL login. It reads the password from the file `password`.
    pub fn login(protocol: &str, mechanism: &str, user: &str) -> String {
        format!(
            "[kafka.properties]\nsecurity.protocol = '{protocol}'\nsasl.mechanism = '{mechanism}'\nsasl.username = '{user}'\nsasl.password = '${{file:password}}'\n"
        )
    }

    /// The `[kafka.properties]` section for the listener `oauth`. It reads the client's secret from the file
    /// `password`.
    pub fn oauth_login(&self, client: &str, issuer: &Issuer) -> String {
        format!(
            "[kafka.properties]\nsecurity.protocol = 'sasl_ssl'\nssl.ca.location = '{}'\nsasl.mechanism = 'OAUTHBEARER'\n\
             sasl.oauthbearer.token.endpoint.url = '{}'\nsasl.oauthbearer.client.id = '{client}'\n\
             sasl.oauthbearer.client.secret = '${{file:password}}'\n",
            self.authority_file, issuer.token_url
        )
    }

    /// Sets a user's PLAIN password, or the secret key of an AWS access key id.
    pub fn set_secret(&self, user: &str, secret: &str) {
        write_private(&self.folder.join(user), secret.as_bytes());
    }

    pub fn set_scram_password(&self, mechanism: &str, user: &str, password: &str) {
        self.administer(&format!("scram\t{mechanism}\t{user}\t{password}"));
    }

    /// The distinct expiry times, in Unix milliseconds, of the tokens that the broker has accepted for this access
    /// key or OAuth client.
    pub fn token_expiries(&self, key: &str) -> std::collections::BTreeSet<i64> {
        let text = std::fs::read_to_string(self.folder.join(format!("{key}.expiries"))).unwrap_or_default();
        text.lines().map(|line| line.parse().unwrap()).collect()
    }

    /// The distinct sets of extensions that came with this OAuth client's tokens, each as Java prints a sorted map.
    pub fn token_extensions(&self, client: &str) -> Vec<String> {
        let text = std::fs::read_to_string(self.folder.join(format!("{client}.extensions"))).unwrap();
        let distinct: std::collections::BTreeSet<_> = text.lines().map(str::to_owned).collect();
        distinct.into_iter().collect()
    }

    /// Returns the ACLs that `outfall policy --format acl` prints, without granting them.
    ///
    /// A real shell runs the printed script against a fake `kafka-acls.sh`, which also tests the script's quoting.
    pub fn policy(&self, rig: &Rig, flags: &[&str]) -> Vec<Acl> {
        let script = rig.command("policy", &[&["--format", "acl"], flags].concat()).succeeds().stdout;
        let parse_section = |section: &str| {
            let printed = run(command("/bin/sh").args(["-e", "-c", section]).env("PATH", &self.folder));
            let parse_line = |line: &str| {
                let words: Vec<_> = line.trim().split('\t').map(str::to_owned).collect();
                assert_eq!(words[..3], ["--bootstrap-server", &rig.file.brokers, "--add"]);
                Acl { words: words[3..].to_vec(), is_precaution: section.starts_with("# Precaution") }
            };
            printed.lines().map(parse_line).collect::<Vec<_>>()
        };
        script.split("\n\n").flat_map(parse_section).collect()
    }

    /// Grants and returns every ACL that the policy prints.
    pub fn apply_policy(&self, rig: &Rig, flags: &[&str]) -> Vec<Acl> {
        let acls = self.policy(rig, flags);
        for acl in &acls {
            self.grant(acl);
        }
        acls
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

    /// Sends one command to `Administrator.java`, and waits until the broker has applied it.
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

    /// The resource's type, as an ARN spells it (such as `topic`), and its name or prefix.
    pub fn resource(&self) -> (&str, &str) {
        (&self.words[4][2..], &self.words[5])
    }
}
