//! TLS, mutual TLS and SASL, on a real broker. librdkafka logs all that it can in each.

use crate::rig::*;

const VERBOSE: &str = "debug = 'all'\n";

/// Between them, these use every kind of client that Outfall has.
#[track_caller]
pub fn every_client_works(rig: &Rig) {
    rig.command("check", &[]).succeeds();
    rig.catch_up();
    rig.insert(5);
    rig.catch_up();
    rig.assert_exactly_once();
    rig.command("verify", &[]).succeeds();
    rig.command("status", &["--effective-config"]).succeeds().says(&["3 of 3 partitions"]);
    rig.kafka.grow_topic(&rig.topic("account"), 4);
    rig.command("repartition", &["--topic", &rig.topic("account")]).says(&["Plan for"]);
}

/// Both `check` and a run name the cause, and do not wait for a time-out.
#[track_caller]
pub fn is_refused(rig: &Rig, code: &str, words: &[&str]) {
    rig.command("check", &[])
        .exits(1)
        .says(&[&format!("[{code}]")])
        .says(words)
        .never_says("kafka-unavailable");
    rig.stops_with(code, words).never_says("kafka-unavailable");
}

fn mutual(rig: &mut Rig, certificate: &Certificate, password: &str) {
    let (own, key) =
        (rig.write("own.pem", &certificate.pem), rig.write("own.key", certificate.key_pem(Some(MARKER))));
    let secure = Secure::shared();
    rig.file.brokers = secure.mutual.clone();
    rig.file.kafka = format!(
        "[kafka.properties]\n{VERBOSE}security.protocol = 'SSL'\nssl.ca.location = '{}'\nssl.certificate.location = '{own}'\nssl.key.location = '{key}'\nssl.key.password = '{password}'",
        secure.authority_file
    );
}

#[test]
fn plain_and_scram_log_in_and_a_wrong_password_is_named() {
    let secure = Secure::shared();
    for mechanism in ["PLAIN", "SCRAM-SHA-256", "scram-sha-512"] {
        let mut rig = secure.rig();
        if mechanism != "PLAIN" {
            secure.set_scram_password(&mechanism.to_uppercase(), &rig.name, &password_of(&rig.name));
            rig.file.brokers = secure.scram.clone();
            rig.file.kafka = format!(
                "{}ssl.ca.location = '{}'\n",
                Secure::login("SASL_SSL", mechanism, &rig.name),
                secure.authority_file
            );
        }
        rig.file.kafka += VERBOSE;
        secure.apply_policy(&rig, &["--operator"]);
        every_client_works(&rig);
        rig.write("password", format!("{MARKER}-wrong"));
        is_refused(&rig, "kafka-denied", &["Authentication failed", "sasl.password"]);
    }
}

#[test]
fn a_client_certificate_logs_in_and_a_bad_one_is_named() {
    let (secure, mut rig) = (Secure::shared(), Secure::shared().rig());
    let certificate = secure.authority.issue(&rig.name, &[]);
    mutual(&mut rig, &certificate, MARKER);
    secure.apply_policy(&rig, &["--operator", "--principal", &format!("CN={}", rig.name)]);
    every_client_works(&rig);
    let name = rig.name.clone();
    for bad in [Certificate::authority("Other").issue(&name, &[]), secure.authority.issue_expired(&name, &[])]
    {
        mutual(&mut rig, &bad, MARKER);
        is_refused(&rig, "tls", &["ssl.certificate.location"]);
    }
    mutual(&mut rig, &certificate, &format!("{MARKER}-wrong"));
    is_refused(&rig, "tls", &["ssl.key.location"]);
    rig.write("own.key", certificate.key_pem(None));
    rig.file.kafka = rig.file.kafka.split("ssl.key.location").next().unwrap().to_owned()
        + "ssl.key.pem = '${file:own.key}'";
    rig.catch_up();
    rig.command("status", &["--effective-config"]).succeeds().says(&["ssl.key.pem = ********"]);
}

#[test]
fn a_broker_that_is_not_trusted_or_not_of_that_name_is_refused() {
    let (secure, mut rig) = (Secure::shared(), Secure::shared().rig());
    let other = rig.write("other.pem", Certificate::authority("Other").pem);
    for (brokers, authority) in [
        (secure.scram.clone(), &other),
        (secure.scram.replace("127.0.0.1", "localhost"), &secure.authority_file),
    ] {
        rig.file.brokers = brokers;
        rig.file.kafka = format!(
            "{}{VERBOSE}ssl.ca.location = '{authority}'",
            Secure::login("sasl_ssl", "SCRAM-SHA-512", &rig.name)
        );
        is_refused(&rig, "tls", &["certificate verify failed", "ssl.ca.location"]);
    }
}

#[test]
fn a_new_password_needs_no_restart() {
    let (secure, rig) = (Secure::shared(), Secure::shared().rig());
    secure.apply_policy(&rig, &[]);
    let bridge = rig.start();
    for round in 1..=2 {
        let password = format!("{MARKER}-{round}");
        rig.write("password", &password);
        secure.set_secret(&rig.name, &password);
        // The broker asks for the password again every few seconds.
        wait_for("a new run", || {
            rig.insert(1);
            bridge.log().matches("with the secrets as they are now").count() >= round
        });
        rig.wait_for_exactly_once();
    }
    bridge.terminate().succeeds().never_says("kafka-denied");
}

#[test]
fn a_connector_that_is_refused_goes_on_once_its_secret_is_mended() {
    let (secure, rig) = (Secure::shared(), Secure::shared().rig());
    secure.apply_policy(&rig, &[]);
    rig.write("password", format!("{MARKER}-wrong"));
    let bridge = rig.spawn();
    bridge.wait_for_state("failed");
    for path in ["/status", "/settings", "/metrics", "/health/ready"] {
        assert!(bridge.get(path).is_some(), "{path}");
    }
    rig.write("password", password_of(&rig.name));
    bridge.wait_for_state("streaming");
}

#[test]
fn the_effective_config_is_the_running_clients_with_secrets_masked() {
    let (secure, mut rig) = (Secure::shared(), Secure::shared().rig());
    secure.apply_policy(&rig, &[]);
    let login = rig.file.kafka.clone();
    rig.file.kafka = format!("{login}linger.ms = 7");
    let bridge = rig.start();
    rig.file.kafka = format!("{login}linger.ms = 9");
    for (listen, source, linger) in
        [(&*bridge.listen, "the worker's producer", "7"), ("off", "a new producer", "9")]
    {
        let report =
            rig.command("status", &["--effective-config", "--json", "--listen", listen]).succeeds().json();
        let config = &report[0]["effective_config"];
        assert_eq!(config["source"], source);
        let shown = ["enable.idempotence", "acks", "max.in.flight", "linger.ms", "sasl.password", "retries"]
            .map(|name| config["settings"][name].as_str());
        assert_eq!(shown, ["true", "all", "5", linger, "********", "2147483647"].map(Some), "{config}");
    }
}

#[test]
fn a_secret_in_a_file_that_is_wrong_is_not_repeated() {
    let mut rig = Secure::shared().rig();
    let good = rig.file.clone();
    for (url, kafka) in [
        (format!("postgres://u:{MARKER}@x@[/db"), String::new()),
        (format!("postgres://u:{MARKER}/x@127.0.0.1:1/db"), String::new()),
        (format!("host=127.0.0.1 user=u password=a {MARKER}=b"), String::new()),
        (format!("host=127.0.0.1 user=u password='{MARKER}"), String::new()),
        (good.url.clone(), format!("[kafka.properties]\nsasl.password = \"{MARKER}")),
        (good.url.clone(), format!("[kafka.properties]\nsasl.pasword = '{MARKER}'")),
        (good.url.clone(), format!("[kafka.properties]\nsasl.password = '{MARKER}'")),
        (good.url.clone(), format!("[kafka.properties]\nsasl.password = '${{{MARKER}}}'")),
        (
            good.url.clone(),
            format!("[kafka.properties]\nsasl.jaas.config = 'x required password=\"{MARKER}\";'"),
        ),
        (
            good.url.clone(),
            format!("[kafka.properties]\nsecurity.protocol = 'ssl'\nssl.key.pem = '{MARKER}'"),
        ),
    ] {
        (rig.file.url, rig.file.kafka) = (url, kafka);
        rig.command("check", &["--json"]).says(&["\"cause\""]).never_says(MARKER);
        rig.command("status", &["--effective-config"]).says(&["fix: "]).never_says(MARKER);
        let mut bridge = rig.spawn();
        wait_for("the run to fail", || bridge.has_exited() || bridge.log().contains("code="));
        bridge.get("/status");
    }
}

#[test]
fn a_port_that_wants_a_login_or_a_file_that_is_not_there_is_named() {
    let mut rig = Secure::shared().rig();
    rig.file.kafka.clear();
    rig.command("check", &[]).exits(1).says(&["SASL"]).never_says("TimedOut");
    rig.file.kafka = "[kafka.properties]\nsecurity.protocol = 'ssl'\nssl.ca.location = 'absent.pem'".into();
    rig.command("check", &[]).exits(1).says(&["[tls]", "the file of ssl.ca.location does not exist"]);
}
