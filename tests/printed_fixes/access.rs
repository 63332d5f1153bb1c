//! Faults of logins, certificates and permissions.

use super::*;
use crate::iam::{access_key_variables, msk_connector};
use crate::oauth::oauth_connector;

#[test]
fn kafka_denied() {
    let secure = SecureKafka::shared();
    let rig = secure.rig();
    let policy = quoted_in(&message(&rig, "kafka-denied"), "outfall policy").to_owned();
    assert_eq!(policy, format!("outfall policy {} --format acl", rig.connector_path()));
    secure.apply_policy(&rig, &[]);
    rig.catch_up();
    assert_recovered(&rig);
}

#[test]
fn tls() {
    let secure = SecureKafka::shared();
    let mut rig = secure.rig();
    secure.set_scram_password("SCRAM-SHA-256", &rig.name, &password_of(&rig.name));
    secure.apply_policy(&rig, &[]);
    rig.file.brokers = secure.scram.clone();
    rig.file.kafka = SecureKafka::login("SASL_SSL", "SCRAM-SHA-256", &rig.name);
    assert!(
        message(&rig, "tls").contains("ssl.ca.location or ssl.truststore.location must hold the root CA")
    );
    rig.file.kafka += &format!("ssl.ca.location = '{}'", secure.authority_file);
    rig.catch_up();
    assert_recovered(&rig);
}

#[test]
fn oauth_denied() {
    let (rig, issuer) = oauth_connector(None);
    let rig = rig.with_backlog();
    let secret = format!("{SECRET_MARKER}-new");
    issuer.state().secret = secret.clone();
    assert!(message(&rig, "oauth-denied").contains("secret"));
    rig.write_file("password", secret);
    assert_recovered(&rig);
}

#[test]
fn aws_credentials() {
    let mut rig = msk_connector();
    assert!(message(&rig, "aws-credentials").contains("AWS_ACCESS_KEY_ID"));
    rig.variables.extend(access_key_variables(&rig.name, &password_of(&rig.name)));
    rig.catch_up();
    assert_recovered(&rig);
}
