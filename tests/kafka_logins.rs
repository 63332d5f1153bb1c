//! Logging in to a real broker with TLS, mutual TLS and SASL.
//!
//! The login tests turn on all of librdkafka's debug logs, and the rig checks that no log shows a secret.

use crate::rig::*;

const VERBOSE: &str = "debug = 'all'\n";

/// Runs commands that together use every kind of Kafka client that Outfall creates.
#[track_caller]
pub fn assert_every_client_works(rig: &Rig) {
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

/// Asserts that both `check` and a run report this fault, instead of timing out as if Kafka were down.
#[track_caller]
pub fn assert_refused(rig: &Rig, code: &str, words: &[&str]) {
    rig.command("check", &[])
        .exits(1)
        .says(&[&format!("[{code}]")])
        .says(words)
        .never_says("kafka-unavailable");
    rig.stops_with(code, words).never_says("kafka-unavailable");
}

/// Makes the connector log in with this client certificate. The key is encrypted with [`MARKER`],
/// and the connector tries to decrypt it with `password`.
fn use_client_certificate(rig: &mut Rig, certificate: &Certificate, password: &str) {
    let certificate_file = rig.write_file("own.pem", &certificate.pem);
    let key_file = rig.write_file("own.key", certificate.key_pem(Some(SECRET_MARKER)));
    let secure = SecureKafka::shared();
    rig.file.brokers = secure.mutual.clone();
    rig.file.kafka = format!(
        "[kafka.properties]\n{VERBOSE}security.protocol = 'SSL'\nssl.ca.location = '{}'\nssl.certificate.location = '{certificate_file}'\nssl.key.location = '{key_file}'\nssl.key.password = '{password}'",
        secure.authority_file
    );
}

#[test]
fn plain_and_scram_log_in_and_a_wrong_password_is_named() {
    let secure = SecureKafka::shared();
    for mechanism in ["PLAIN", "SCRAM-SHA-256", "scram-sha-512"] {
        let mut rig = secure.rig();
        if mechanism != "PLAIN" {
            secure.set_scram_password(&mechanism.to_uppercase(), &rig.name, &password_of(&rig.name));
            rig.file.brokers = secure.scram.clone();
            rig.file.kafka = format!(
                "{}ssl.ca.location = '{}'\n",
                SecureKafka::login("SASL_SSL", mechanism, &rig.name),
                secure.authority_file
            );
        }
        rig.file.kafka += VERBOSE;
        secure.apply_policy(&rig, &["--operator"]);
        assert_every_client_works(&rig);
        rig.write_file("password", format!("{SECRET_MARKER}-wrong"));
        assert_refused(&rig, "kafka-denied", &["Authentication failed", "sasl.password"]);
    }
}

#[test]
fn a_client_certificate_logs_in_and_a_bad_one_is_named() {
    let secure = SecureKafka::shared();
    let mut rig = secure.rig();
    let certificate = secure.authority.issue(&rig.name, &[]);
    use_client_certificate(&mut rig, &certificate, SECRET_MARKER);
    secure.apply_policy(&rig, &["--operator", "--principal", &format!("CN={}", rig.name)]);
    assert_every_client_works(&rig);

    let untrusted = Certificate::authority("Other").issue(&rig.name, &[]);
    let expired = secure.authority.issue_expired(&rig.name, &[]);
    for bad in [untrusted, expired] {
        use_client_certificate(&mut rig, &bad, SECRET_MARKER);
        assert_refused(&rig, "tls", &["ssl.certificate.location"]);
    }
    use_client_certificate(&mut rig, &certificate, &format!("{SECRET_MARKER}-wrong"));
    assert_refused(&rig, "tls", &["ssl.key.location"]);

    // The key itself can be a setting too, and `status` then masks it.
    rig.write_file("own.key", certificate.key_pem(None));
    let (settings_before_key, _) = rig.file.kafka.split_once("ssl.key.location").unwrap();
    rig.file.kafka = settings_before_key.to_owned() + "ssl.key.pem = '${file:own.key}'";
    rig.catch_up();
    rig.command("status", &["--effective-config"]).succeeds().says(&["ssl.key.pem = ********"]);
}

#[test]
fn stores_that_keytool_made_log_in_whatever_type_the_file_names_and_a_wrong_password_is_named() {
    let secure = SecureKafka::shared();
    let mut rig = secure.rig();
    rig.file.brokers = secure.mutual.clone();
    rig.file.kafka.clear();
    secure.apply_policy(&rig, &["--operator", "--principal", &format!("CN={}", rig.name)]);
    // The broker knows only the root, so it needs the whole chain from the store.
    let certificate = secure.authority.intermediate("Team").issue(&rig.name, &[]);
    let other_authority = Certificate::authority("Other");
    let own_key_password = format!("{SECRET_MARKER}-key");
    for (kind, key_password) in [
        (StoreType::Jks, &*own_key_password),
        (StoreType::Pkcs12, SECRET_MARKER),
        (StoreType::LegacyPkcs12, SECRET_MARKER),
    ] {
        let trust_store = kind.trust_store(&[&other_authority, &secure.authority]);
        let key_store = kind.key_store(&certificate, key_password);
        let settings = format!(
            "[kafka.properties]\n{VERBOSE}security.protocol = 'SSL'\nssl.truststore.type = 'JKS'\nssl.keystore.type = 'JKS'\n\
             ssl.truststore.location = '{trust_store}'\nssl.truststore.password = '{SECRET_MARKER}'\n\
             ssl.keystore.location = '{key_store}'\nssl.keystore.password = '{SECRET_MARKER}'\nssl.key.password = '{key_password}'"
        );
        rig.file.kafka = settings.clone();
        rig.catch_up();
        rig.insert(3);
        rig.catch_up();
        rig.assert_exactly_once();
        rig.command("status", &["--effective-config"]).succeeds().says(&[&trust_store]);
        for setting in ["ssl.truststore.password", "ssl.keystore.password"] {
            rig.file.kafka = settings.replace(&format!("{setting} = '"), &format!("{setting} = 'wrong"));
            assert_refused(&rig, "tls", &["needs a password", setting]);
        }
    }

    let pem_store = rig.write_file("own.pem", certificate.key_pem(Some(SECRET_MARKER)) + &certificate.pem);
    let with_trust_store = |path: &str| {
        format!(
            "[kafka.properties]\nsecurity.protocol = 'SSL'\nssl.truststore.location = '{path}'\n\
             ssl.keystore.location = '{pem_store}'\nssl.key.password = '{SECRET_MARKER}'"
        )
    };
    rig.file.kafka = with_trust_store(&StoreType::Jks.trust_store(&[&other_authority]));
    assert_refused(&rig, "tls", &["certificate verify failed", "ssl.truststore.location"]);
    rig.file.kafka = with_trust_store(&secure.authority_file);
    assert_every_client_works(&rig);
}

#[test]
fn a_broker_whose_certificate_is_untrusted_or_has_another_host_name_is_refused() {
    let secure = SecureKafka::shared();
    let mut rig = secure.rig();
    let other_authority = rig.write_file("other.pem", Certificate::authority("Other").pem);
    for (brokers, authority) in [
        (secure.scram.clone(), &other_authority),
        (secure.scram.replace("127.0.0.1", "localhost"), &secure.authority_file),
    ] {
        rig.file.brokers = brokers;
        rig.file.kafka = format!(
            "{}{VERBOSE}ssl.ca.location = '{authority}'",
            SecureKafka::login("sasl_ssl", "SCRAM-SHA-512", &rig.name)
        );
        assert_refused(&rig, "tls", &["certificate verify failed", "ssl.ca.location"]);
    }
}

#[test]
fn a_new_password_needs_no_restart() {
    let secure = SecureKafka::shared();
    let rig = secure.rig();
    secure.apply_policy(&rig, &[]);
    let bridge = rig.start();
    for round in 1..=2 {
        let password = format!("{SECRET_MARKER}-{round}");
        rig.write_file("password", &password);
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
fn a_connector_that_is_refused_continues_once_its_password_is_fixed() {
    let secure = SecureKafka::shared();
    let rig = secure.rig();
    secure.apply_policy(&rig, &[]);
    rig.write_file("password", format!("{SECRET_MARKER}-wrong"));
    let bridge = rig.spawn();
    bridge.wait_for_state("failed");
    // `get` fails the test if a reply shows the password.
    for path in ["/status", "/settings", "/metrics", "/health/ready"] {
        assert!(bridge.get(path).is_some(), "{path}");
    }
    rig.write_file("password", password_of(&rig.name));
    bridge.wait_for_state("streaming");
}

#[test]
fn the_effective_config_shows_the_running_producers_settings_and_masks_secrets() {
    let secure = SecureKafka::shared();
    let mut rig = secure.rig();
    secure.apply_policy(&rig, &[]);
    let login = rig.file.kafka.clone();
    rig.file.kafka = format!("{login}linger.ms = 7");
    let bridge = rig.start();
    // From here on, the file differs from what the worker is running with.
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
fn a_secret_in_an_invalid_connector_file_is_never_shown() {
    let mut rig = SecureKafka::shared().rig();
    let good = rig.file.clone();
    for (url, kafka) in [
        (format!("postgres://u:{SECRET_MARKER}@x@[/db"), String::new()),
        (format!("postgres://u:{SECRET_MARKER}/x@127.0.0.1:1/db"), String::new()),
        (format!("host=127.0.0.1 user=u password=a {SECRET_MARKER}=b"), String::new()),
        (format!("host=127.0.0.1 user=u password='{SECRET_MARKER}"), String::new()),
        (good.url.clone(), format!("[kafka.properties]\nsasl.password = \"{SECRET_MARKER}")),
        (good.url.clone(), format!("[kafka.properties]\nsasl.pasword = '{SECRET_MARKER}'")),
        (good.url.clone(), format!("[kafka.properties]\nsasl.password = '{SECRET_MARKER}'")),
        (good.url.clone(), format!("[kafka.properties]\nsasl.password = '${{{SECRET_MARKER}}}'")),
        (
            good.url.clone(),
            format!("[kafka.properties]\nsasl.jaas.config = 'x required password=\"{SECRET_MARKER}\";'"),
        ),
        (
            good.url.clone(),
            format!("[kafka.properties]\nsecurity.protocol = 'ssl'\nssl.key.pem = '{SECRET_MARKER}'"),
        ),
    ] {
        rig.file.url = url;
        rig.file.kafka = kafka;
        rig.command("check", &["--json"]).says(&["\"cause\""]).never_says(SECRET_MARKER);
        rig.command("status", &["--effective-config"]).says(&["fix: "]).never_says(SECRET_MARKER);
        let mut bridge = rig.spawn();
        wait_for("the run to fail", || bridge.has_exited() || bridge.log().contains("code="));
        // `get` checks any reply for the secret, and dropping the bridge checks its log.
        bridge.get("/status");
    }
}

#[test]
fn a_missing_login_or_a_missing_ca_file_is_named() {
    let mut rig = SecureKafka::shared().rig();
    rig.file.kafka.clear();
    rig.command("check", &[]).exits(1).says(&["SASL"]).never_says("TimedOut");
    rig.file.kafka = "[kafka.properties]\nsecurity.protocol = 'ssl'\nssl.ca.location = 'absent.pem'".into();
    rig.command("check", &[]).exits(1).says(&["[tls]", "the file of ssl.ca.location does not exist"]);
}
