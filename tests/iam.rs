//! MSK and RDS tokens, checked by a real broker and a real Postgres that recompute their signatures.
//! AWS itself is never asked.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::kafka_logins::{every_client_works, is_refused};
use crate::rig::aws::{self, Session};
use crate::rig::*;

/// Its access key is its name. It has no credentials yet.
fn msk() -> Rig {
    let (secure, mut rig) = (Secure::shared(), Secure::shared().rig());
    rig.file.brokers = secure.iam.clone();
    rig.file.kafka = format!(
        "auth = 'msk-iam'\n[kafka.properties]\ndebug = 'all'\nssl.ca.location = '{}'\n[aws]\nregion = 'us-east-1'\n",
        secure.authority_file
    );
    secure.apply_policy(&rig, &["--operator", "--principal", &rig.name]);
    rig
}

fn keys(key: &str, secret: &str) -> Vec<(&'static str, String)> {
    vec![("AWS_ACCESS_KEY_ID", key.into()), ("AWS_SECRET_ACCESS_KEY", secret.into())]
}

fn with_variables(rig: &mut Rig, variables: Vec<(&'static str, String)>) {
    rig.variables.retain(|(name, _)| !name.starts_with("AWS_"));
    rig.variables.extend(variables);
}

#[test]
fn every_client_logs_in_with_a_token_and_a_wrong_one_names_the_right_to_connect() {
    let mut rig = msk();
    let name = rig.name.clone();
    with_variables(&mut rig, keys(&name, &password_of(&name)));
    every_client_works(&rig);
    with_variables(&mut rig, keys(&name, MARKER));
    is_refused(&rig, "kafka-denied", &["kafka-cluster:Connect"]);
}

#[test]
fn a_run_outlives_its_tokens_and_an_outage_of_their_source() {
    let (mut rig, is_down) = (msk(), Arc::new(AtomicBool::new(false)));
    let (key, is_broken) = (rig.name.clone(), is_down.clone());
    let source =
        aws::http(
            move |_| {
                if is_broken.load(SeqCst) { (500, MARKER.into()) } else { aws::container_answer(&key, 6) }
            },
        );
    rig.file.kafka = rig.file.kafka.replace("debug = 'all'", "debug = 'security'");
    rig.variables.push(("AWS_CONTAINER_CREDENTIALS_FULL_URI", source));
    let expired = || {
        let now = jiff::Timestamp::now().as_millisecond();
        Secure::shared().token_expiries(&rig.name).range(..now).count()
    };
    let bridge = rig.start();
    wait_for("four tokens to expire under load", || {
        rig.insert(1);
        expired() >= 4
    });
    rig.wait_for_exactly_once();
    wait_for("the last token in use to expire", || {
        expired() == Secure::shared().token_expiries(&rig.name).len() || expired() >= 8
    });
    rig.insert(1);
    rig.wait_for_exactly_once();
    assert_eq!(bridge.metric("outfall_faults_total", ""), None, "{:?}", bridge.get("/metrics"));
    is_down.store(true, SeqCst);
    wait_for("the source to be missed", || {
        rig.insert(1);
        bridge.log().contains("code=\"aws-credentials\"")
    });
    is_down.store(false, SeqCst);
    rig.wait_for_exactly_once();
}

#[test]
fn credentials_come_from_every_link_of_the_chain() {
    let mut rig = msk();
    let (key, Session { secret, token, .. }) = (rig.name.clone(), Session::new(&rig.name, 900));
    let answer = serde_json::json!({ "Version": 1, "AccessKeyId": key, "SecretAccessKey": secret, "SessionToken": token });
    let program = format!("/bin/cat {}", rig.write("answer.json", answer.to_string()));
    let profiles = format!(
        "[default]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n[profile tool]\ncredential_process = {program}\n"
    );
    let (profiles, own) = (("AWS_CONFIG_FILE", rig.write("config", profiles)), key.clone());
    let sts = aws::http(move |request| match request {
        _ if request.contains("AssumeRoleWithWebIdentity") && request.contains(MARKER) => {
            aws::sts_answer("AssumeRoleWithWebIdentity", &own)
        }
        _ if request.contains("RoleSessionName=outfall") && request.contains("Credential=first/") => {
            aws::sts_answer("AssumeRole", &own)
        }
        _ => (403, String::new()),
    });
    let (sts, role, section) =
        (("AWS_ENDPOINT_URL_STS", sts), "arn:aws:iam::123456789012:role/bridge", rig.file.kafka.clone());
    for (variables, line) in [
        ([keys(&key, &secret), vec![("AWS_SESSION_TOKEN", token)]].concat(), String::new()),
        (vec![profiles.clone()], String::new()),
        (vec![profiles, ("PATH", "/bin".into())], "profile = 'tool'".into()),
        (
            vec![
                sts.clone(),
                ("AWS_ROLE_ARN", role.into()),
                ("AWS_WEB_IDENTITY_TOKEN_FILE", rig.write("web", MARKER)),
            ],
            String::new(),
        ),
        ([keys("first", MARKER), vec![sts]].concat(), format!("role_arn = '{role}'")),
    ] {
        with_variables(&mut rig, variables);
        rig.file.kafka = format!("{section}{line}");
        rig.command("check", &[]).succeeds();
    }
}

#[test]
fn credentials_that_cannot_be_had_are_explained_without_quoting_their_source() {
    let mut rig = msk();
    let container = |status, body: String| {
        vec![("AWS_CONTAINER_CREDENTIALS_FULL_URI", aws::http(move |_| (status, body.clone())))]
    };
    let profile = |name, text: String| {
        vec![("AWS_CONFIG_FILE", rig.write(name, format!("[default]\n{text}"))), ("PATH", "/bin".into())]
    };
    let cases = [
        (Vec::new(), "have none"),
        (container(200, aws::container_answer("k", -60).1), "have expired"),
        (container(200, format!("{{\"SecretAccessKey\": {MARKER}")), ""),
        (
            container(
                200,
                format!(
                    "{{\"AccessKeyId\": \"k\", \"SecretAccessKey\": \"s\", \"Token\": \"t\", \"Expiration\": \"{MARKER}\"}}"
                ),
            ),
            "",
        ),
        (container(403, MARKER.into()), ""),
        (profile("a", format!("credential_process = echo {MARKER} >&2; exit 3")), "exited"),
        (profile("b", format!("credential_process = echo {MARKER}")), ""),
        (profile("c", format!("aws_secret_access_key {MARKER}")), ""),
    ];
    for (variables, words) in cases {
        with_variables(&mut rig, variables);
        rig.command("check", &[])
            .exits(1)
            .says(&["[aws-credentials]: could not get AWS credentials", words])
            .never_says(MARKER);
    }
    with_variables(&mut rig, keys("k", MARKER));
    rig.file.kafka = rig.file.kafka.replace("region = 'us-east-1'", "");
    rig.command("check", &[]).exits(1).says(&["the AWS region is not known"]);
}

#[test]
fn both_connections_to_postgres_log_in_with_an_rds_token() {
    let mut rig = Rig::new();
    let verifier = aws::rds_verifier(format!("127.0.0.1:{}", rig.pg.port), "bridge");
    let (certificate, rule) = (
        Certificate::self_signed("db", &[]),
        format!("hostssl ldap ldapserver=127.0.0.1 ldapport={verifier} ldapprefix=\"cn=\""),
    );
    rig.pg.execute("CREATE ROLE bridge SUPERUSER LOGIN");
    rig.pg.secure(Some(&certificate), &rule);
    (rig.file.url, rig.file.postgres) = (
        rig.file.url.replace("postgres@", "bridge@"),
        "auth = 'rds-iam'\n[aws]\nregion = 'us-east-1'".into(),
    );
    rig.variables = vec![
        ("OUTFALL_LOG_LEVEL", "trace".into()),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", aws::http(|_| aws::container_answer("key", 900))),
    ];
    let bridge = rig.start();
    rig.insert(5);
    rig.pg.secure(Some(&certificate), &rule);
    rig.insert(5);
    rig.wait_for_exactly_once();
    bridge.terminate().succeeds();
    with_variables(&mut rig, keys("key", MARKER));
    rig.stops_with("postgres-denied", &["rds-db:connect", "GRANT rds_iam TO bridge"]);
}
