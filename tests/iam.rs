//! Logging in with IAM tokens for Amazon MSK and RDS.
//!
//! A real broker and a real Postgres check each token by recomputing its signature. No test contacts AWS.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::kafka_logins::{assert_every_client_works, assert_refused};
use crate::rig::aws::{self, Session};
use crate::rig::*;

/// Returns a connector that logs in to Kafka with IAM, but has no AWS credentials yet.
/// The broker expects the rig's name as the access key.
pub fn msk_connector() -> Rig {
    let secure = SecureKafka::shared();
    let mut rig = secure.rig();
    rig.file.brokers = secure.iam.clone();
    rig.file.kafka = format!(
        "auth = 'msk-iam'\n[kafka.properties]\ndebug = 'all'\nssl.ca.location = '{}'\n[aws]\nregion = 'us-east-1'\n",
        secure.authority_file
    );
    secure.apply_policy(&rig, &["--operator", "--principal", &rig.name]);
    rig
}

pub fn access_key_variables(key: &str, secret: &str) -> Vec<(&'static str, String)> {
    vec![("AWS_ACCESS_KEY_ID", key.into()), ("AWS_SECRET_ACCESS_KEY", secret.into())]
}

/// Replaces the rig's `AWS_*` environment variables.
fn set_aws_variables(rig: &mut Rig, variables: Vec<(&'static str, String)>) {
    rig.variables.retain(|(name, _)| !name.starts_with("AWS_"));
    rig.variables.extend(variables);
}

#[test]
fn every_client_logs_in_with_a_token_and_a_refusal_names_the_permission_to_connect() {
    let mut rig = msk_connector();
    let name = rig.name.clone();
    set_aws_variables(&mut rig, access_key_variables(&name, &password_of(&name)));
    assert_every_client_works(&rig);
    set_aws_variables(&mut rig, access_key_variables(&name, SECRET_MARKER));
    assert_refused(&rig, "kafka-denied", &["kafka-cluster:Connect"]);
}

#[test]
fn a_run_outlives_its_tokens_and_an_outage_of_their_source() {
    let mut rig = msk_connector();
    let is_source_down = Arc::new(AtomicBool::new(false));
    // This stands in for the container credentials endpoint. Its credentials expire after six seconds.
    let source = aws::serve_http({
        let key = rig.name.clone();
        let is_source_down = is_source_down.clone();
        move |_| {
            if is_source_down.load(SeqCst) {
                (500, SECRET_MARKER.into())
            } else {
                aws::container_answer(&key, 6)
            }
        }
    });
    rig.file.kafka = rig.file.kafka.replace("debug = 'all'", "debug = 'security'");
    rig.variables.push(("AWS_CONTAINER_CREDENTIALS_FULL_URI", source));
    let expired_tokens = || {
        let now = jiff::Timestamp::now().as_millisecond();
        SecureKafka::shared().token_expiries(&rig.name).range(..now).count()
    };
    let bridge = rig.start();
    wait_for("four tokens to expire under load", || {
        rig.insert(1);
        expired_tokens() >= 4
    });
    rig.wait_for_exactly_once();
    // Tokens also expire while the connector is idle, and that must cause no fault either.
    wait_for("the last token in use to expire", || {
        expired_tokens() == SecureKafka::shared().token_expiries(&rig.name).len() || expired_tokens() >= 8
    });
    rig.insert(1);
    rig.wait_for_exactly_once();
    assert_eq!(bridge.metric("outfall_faults_total", ""), None, "{:?}", bridge.get("/metrics"));

    is_source_down.store(true, SeqCst);
    wait_for("the source to be missed", || {
        rig.insert(1);
        bridge.log().contains("code=\"aws-credentials\"")
    });
    is_source_down.store(false, SeqCst);
    rig.wait_for_exactly_once();
}

#[test]
fn credentials_come_from_every_provider_of_the_aws_chain() {
    let mut rig = msk_connector();
    let key = rig.name.clone();
    let Session { secret, token, .. } = Session::new(&rig.name, 900);
    let answer = serde_json::json!({ "Version": 1, "AccessKeyId": key, "SecretAccessKey": secret, "SessionToken": token });
    let program = format!("/bin/cat {}", rig.write_file("answer.json", answer.to_string()));
    let profiles = format!(
        "[default]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n[profile tool]\ncredential_process = {program}\n"
    );
    let config_file = ("AWS_CONFIG_FILE", rig.write_file("config", profiles));
    let issued_key = key.clone();
    let sts_url = aws::serve_http(move |request| {
        if request.contains("AssumeRoleWithWebIdentity") && request.contains(SECRET_MARKER) {
            aws::sts_answer("AssumeRoleWithWebIdentity", &issued_key)
        } else if request.contains("RoleSessionName=outfall") && request.contains("Credential=first/") {
            aws::sts_answer("AssumeRole", &issued_key)
        } else {
            (403, String::new())
        }
    });
    let sts = ("AWS_ENDPOINT_URL_STS", sts_url);
    let role = "arn:aws:iam::123456789012:role/bridge";
    let settings = rig.file.kafka.clone();
    // Each case is the environment variables, and a further line for the `[aws]` section.
    for (variables, aws_setting) in [
        // Temporary credentials in the environment.
        ([access_key_variables(&key, &secret), vec![("AWS_SESSION_TOKEN", token)]].concat(), String::new()),
        // The default profile.
        (vec![config_file.clone()], String::new()),
        // A profile with a credential process.
        (vec![config_file, ("PATH", "/bin".into())], "profile = 'tool'".into()),
        // A web identity token.
        (
            vec![
                sts.clone(),
                ("AWS_ROLE_ARN", role.into()),
                ("AWS_WEB_IDENTITY_TOKEN_FILE", rig.write_file("web", SECRET_MARKER)),
            ],
            String::new(),
        ),
        // A role that is assumed with other credentials.
        ([access_key_variables("first", SECRET_MARKER), vec![sts]].concat(), format!("role_arn = '{role}'")),
    ] {
        set_aws_variables(&mut rig, variables);
        rig.file.kafka = format!("{settings}{aws_setting}");
        rig.command("check", &[]).succeeds();
    }
}

#[test]
fn a_failure_to_get_credentials_is_explained_without_quoting_their_source() {
    let mut rig = msk_connector();
    let container = |status, body: String| {
        vec![("AWS_CONTAINER_CREDENTIALS_FULL_URI", aws::serve_http(move |_| (status, body.clone())))]
    };
    let profile = |name, text: String| {
        vec![("AWS_CONFIG_FILE", rig.write_file(name, format!("[default]\n{text}"))), ("PATH", "/bin".into())]
    };
    // Each case is a broken source of credentials, and any words that the fault must have
    // beyond the usual ones.
    let cases = [
        (Vec::new(), "have none"),
        (container(200, aws::container_answer("k", -60).1), "have expired"),
        (container(200, format!("{{\"SecretAccessKey\": {SECRET_MARKER}")), ""),
        (
            container(
                200,
                format!(
                    "{{\"AccessKeyId\": \"k\", \"SecretAccessKey\": \"s\", \"Token\": \"t\", \"Expiration\": \"{SECRET_MARKER}\"}}"
                ),
            ),
            "",
        ),
        (container(403, SECRET_MARKER.into()), ""),
        (profile("a", format!("credential_process = echo {SECRET_MARKER} >&2; exit 3")), "exited"),
        (profile("b", format!("credential_process = echo {SECRET_MARKER}")), ""),
        (profile("c", format!("aws_secret_access_key {SECRET_MARKER}")), ""),
    ];
    for (variables, words) in cases {
        set_aws_variables(&mut rig, variables);
        rig.command("check", &[])
            .exits(1)
            .says(&["[aws-credentials]: could not get AWS credentials", words])
            .never_says(SECRET_MARKER);
    }
    set_aws_variables(&mut rig, access_key_variables("k", SECRET_MARKER));
    rig.file.kafka = rig.file.kafka.replace("region = 'us-east-1'", "");
    rig.command("check", &[]).exits(1).says(&["the AWS region is not known"]);
}

#[test]
fn sql_and_replication_connections_log_in_with_an_rds_token() {
    // conda-forge builds Postgres 14 without LDAP.
    let mut rig = Rig::on(Postgres::of_version(NEWEST_POSTGRES), Kafka::shared());
    let verifier_port = aws::rds_verifier(format!("127.0.0.1:{}", rig.pg.port), "bridge");
    let certificate = Certificate::self_signed("db", &[]);
    // Postgres hands each password to this LDAP server, which accepts only a valid RDS token.
    let rule = format!("hostssl ldap ldapserver=127.0.0.1 ldapport={verifier_port} ldapprefix=\"cn=\"");
    rig.pg.execute("CREATE ROLE bridge SUPERUSER LOGIN");
    rig.pg.restart_with_authentication(Some(&certificate), &rule);
    rig.file.url = rig.file.url.replace("postgres@", "bridge@");
    rig.file.postgres = "auth = 'rds-iam'\n[aws]\nregion = 'us-east-1'".into();
    rig.variables = vec![
        ("OUTFALL_LOG_LEVEL", "trace".into()),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", aws::serve_http(|_| aws::container_answer("key", 900))),
    ];
    let bridge = rig.start();
    rig.insert(5);
    // This restarts Postgres, so the connector has to log in again.
    rig.pg.restart_with_authentication(Some(&certificate), &rule);
    rig.insert(5);
    rig.wait_for_exactly_once();
    bridge.terminate().succeeds();
    set_aws_variables(&mut rig, access_key_variables("key", SECRET_MARKER));
    rig.stops_with("postgres-denied", &["rds-db:connect", "GRANT rds_iam TO bridge"]);
}
