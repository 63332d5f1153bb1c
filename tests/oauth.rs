//! Logging in to Kafka with OAuth. A real broker validates each token against the key set of an issuer on loopback.

use serde_json::{Value, json};

use crate::kafka_logins::{assert_every_client_works, assert_refused};
use crate::rig::*;

const MODULE: &str = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required";
/// How the broker prints the extensions that the tests send.
const EXTENSIONS: &str = "{identityPoolId=pool-1, logicalCluster=lkc-1}";

/// Returns a connector that logs in with OAuth and has its permissions, and its issuer.
pub fn oauth_connector(issuers_certificate: Option<&Certificate>) -> (Rig, Issuer) {
    let secure = SecureKafka::shared();
    let mut rig = secure.rig();
    let issuer = Issuer::start(&rig.name, issuers_certificate);
    rig.file.brokers = secure.oauth.clone();
    rig.file.kafka = secure.oauth_login(&rig.name, &issuer);
    secure.apply_policy(&rig, &["--operator", "--principal", &rig.name]);
    (rig, issuer)
}

/// Writes rows until `count` more of the tokens that the broker has accepted have expired.
fn outlive_tokens(rig: &Rig, count: usize) {
    let expired_tokens = || {
        let now = jiff::Timestamp::now().as_millisecond();
        SecureKafka::shared().token_expiries(&rig.name).range(..now).count()
    };
    let goal = expired_tokens() + count;
    wait_for("tokens to expire under load", || {
        rig.insert(1);
        expired_tokens() >= goal
    });
    rig.wait_for_exactly_once();
}

fn write_until_logged(rig: &Rig, bridge: &Bridge, text: &str) {
    wait_for(&format!("the log to say {text:?}"), || {
        rig.insert(1);
        bridge.log().contains(text)
    });
}

/// A Debezium config whose `overrides` are named without `producer.override.`.
fn debezium_config(rig: &Rig, overrides: Value) -> Value {
    let mut config = rig.debezium_config(json!({ "exactly.once.support": "required" }));
    for (name, value) in overrides.as_object().unwrap() {
        config[format!("producer.override.{name}")] = value.clone();
    }
    config
}

/// Lists the topics with Kafka's own client, to show that `settings` are a login that Debezium could have.
fn log_in_with_java(rig: &Rig, issuer: &Issuer, settings: &Value) {
    let mut properties = String::new();
    for (name, value) in settings.as_object().unwrap() {
        properties += &format!("{name}={}\n", value.as_str().unwrap());
    }
    let file = rig.write_file("client.properties", properties);
    let allowed_url = format!("-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={}", issuer.token_url);
    let mut java = servers();
    java.args(["java", &allowed_url, "org.apache.kafka.tools.TopicCommand", "--list"]);
    run(java.args(["--bootstrap-server", &rig.file.brokers, "--command-config", &file]));
}

#[test]
fn every_client_logs_in_with_a_token_and_sends_its_extensions() {
    let (mut rig, issuer) = oauth_connector(None);
    rig.file.kafka += "debug = 'all'\nsasl.oauthbearer.method = 'oidc'\nsasl.oauthbearer.scope = 'a b&c'\n\
        sasl.oauthbearer.extensions = 'logicalCluster=lkc-1, identityPoolId=pool-1'";
    rig.command("check", &[]).succeeds();
    assert_eq!(issuer.state().granted.len(), 1, "the clients of one command share a token");
    assert_eq!(issuer.state().granted[0]["scope"], "a b&c");
    assert_every_client_works(&rig);
    assert_eq!(SecureKafka::shared().token_extensions(&rig.name), [EXTENSIONS]);
}

#[test]
fn a_refusal_by_the_issuer_or_by_the_broker_says_what_to_check() {
    let (mut rig, issuer) = oauth_connector(None);
    let login = rig.file.kafka.clone();

    rig.write_file("password", format!("{SECRET_MARKER}+/"));
    issuer.state().secret = format!("{SECRET_MARKER}%2B%2F");
    assert_refused(&rig, "oauth-denied", &["\"127.0.0.1\"", "invalid_client", "header.urlencode"]);
    let login = login + "sasl.oauthbearer.header.urlencode = true\n";
    rig.file.kafka = login.clone();
    rig.catch_up();

    rig.file.kafka = login.replace("/token", "/other");
    assert_refused(&rig, "oauth-denied", &["404", "token endpoint"]);
    rig.file.kafka = format!("{login}sasl.oauthbearer.audience = 'other'");
    assert_refused(&rig, "kafka-denied", &["invalid_token", "audience"]);
    rig.file.kafka = login;
    issuer.state().signing_key = new_signing_key();
    assert_refused(&rig, "kafka-denied", &["invalid_token"]);
}

#[test]
fn an_issuer_with_https_is_trusted_only_through_the_cas_that_are_named_for_it() {
    // The brokers' CA signs the issuer's certificate too, but `ssl.ca.location` is only for the brokers.
    let authority = &SecureKafka::shared().authority;
    let (mut rig, issuer) = oauth_connector(Some(&authority.issue("issuer", &["127.0.0.1"])));
    assert_refused(&rig, "tls", &["OAuth token", "https.ca.location"]);
    assert!(issuer.state().granted.is_empty());

    let login = rig.file.kafka.clone();
    let file = rig.write_file("issuer.pem", format!("\u{feff}{}", authority.pem.replace('\n', "\r\n")));
    for line in [format!("https.ca.location = '{file}'"), "https.ca.pem = '${file:issuer.pem}'".into()] {
        rig.file.kafka = format!("{login}{line}");
        rig.command("check", &[]).succeeds();
    }
}

#[test]
fn a_run_outlives_its_tokens_a_new_secret_and_a_short_outage_of_the_issuer_without_a_fault() {
    let (rig, issuer) = oauth_connector(None);
    issuer.state().lifetime_seconds = 10;
    let bridge = rig.start();
    outlive_tokens(&rig, 2);

    // The issuer drops the old secret before the file has the new one.
    let secret = format!("{SECRET_MARKER}-new");
    issuer.state().secret = secret.clone();
    bridge.wait_for_log("invalid_client. Outfall continues to use the token");
    rig.write_file("password", secret);
    outlive_tokens(&rig, 3);

    let warnings = || bridge.log().matches("continues to use the token").count();
    let earlier_warnings = warnings();
    issuer.state().is_down = true;
    wait_for("a renewal to fail", || warnings() > earlier_warnings);
    issuer.state().is_down = false;
    outlive_tokens(&rig, 2);
    assert_eq!(bridge.metric("outfall_faults_total", ""), None, "{:?}", bridge.get("/metrics"));
}

#[test]
fn a_connector_waits_out_an_issuer_that_is_down_for_longer_than_a_token_lasts() {
    let (rig, issuer) = oauth_connector(None);
    issuer.state().lifetime_seconds = 5;
    issuer.state().is_down = true;
    rig.command("check", &[]).says(&["[oauth-unavailable]"]);
    issuer.state().is_down = false;

    let bridge = rig.start();
    issuer.state().is_down = true;
    write_until_logged(&rig, &bridge, "code=\"oauth-unavailable\"");
    issuer.state().is_down = false;
    rig.wait_for_exactly_once();
    bridge.terminate().succeeds().never_says("-denied");
}

#[test]
fn a_debezium_config_logs_in_as_kafkas_handler_and_strimzis_would() {
    let secure = SecureKafka::shared();
    let (rig, issuer) = oauth_connector(Some(&secure.authority.issue("issuer", &["127.0.0.1"])));
    let store = StoreType::Jks.trust_store(&[&secure.authority]);
    let secret = password_of(&rig.name);
    let Rig { name, .. } = &rig;
    let url = &issuer.token_url;
    let kafkas_handler = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginCallbackHandler";
    let kafkas_options = format!(
        "extension_logicalCluster='lkc-1' extension_identityPoolId='pool-1' ssl.truststore.location='{store}'"
    );
    let logins = [
        json!({
            "sasl.login.callback.handler.class": kafkas_handler,
            "sasl.oauthbearer.token.endpoint.url": url,
            "sasl.jaas.config": format!("{MODULE} clientId='{name}' clientSecret='{secret}' scope='0' {kafkas_options};"),
        }),
        json!({
            "sasl.login.callback.handler.class": kafkas_handler,
            "sasl.oauthbearer.token.endpoint.url": url,
            "sasl.oauthbearer.client.credentials.client.id": name,
            "sasl.oauthbearer.client.credentials.client.secret": secret,
            "sasl.oauthbearer.scope": "1",
            "sasl.jaas.config": format!("{MODULE} {kafkas_options};"),
        }),
        json!({
            "sasl.login.callback.handler.class": "io.strimzi.kafka.oauth.client.JaasClientOauthLoginCallbackHandler",
            "sasl.jaas.config": format!(
                "{MODULE} oauth.token.endpoint.uri=\"{url}\" oauth.client.id=\"{name}\" oauth.scope=\"2\" \
                 oauth.client.secret=\"${{directory:{}:password}}\" oauth.audience=\"kafka\" \
                 oauth.ssl.truststore.location=\"{store}\" oauth.ssl.truststore.password=\"{SECRET_MARKER}\" \
                 oauth.sasl.extension.logicalCluster=\"lkc-1\" oauth.sasl.extension.identityPoolId=\"pool-1\";",
                rig.folder.display()
            ),
        }),
    ];
    for (index, mut login) in logins.into_iter().enumerate() {
        login["security.protocol"] = json!("SASL_SSL");
        login["sasl.mechanism"] = json!("OAUTHBEARER");
        login["ssl.truststore.location"] = json!(store);
        if login["sasl.login.callback.handler.class"] == kafkas_handler {
            log_in_with_java(&rig, &issuer, &login);
            issuer.state().granted.clear();
        }
        let path = rig.write_file(&format!("{name}.json"), debezium_config(&rig, login).to_string());
        rig.insert(3);
        rig.run_with_brokers(&["run", "--until-caught-up", &path]).succeeds();
        assert_eq!(issuer.state().granted.pop().unwrap()["scope"], index.to_string());
    }
    rig.assert_exactly_once();
    assert_eq!(secure.token_extensions(name), [EXTENSIONS]);
}

#[test]
fn a_worker_lends_its_login_to_a_connector_from_the_api_but_sends_its_secret_to_no_other_issuer() {
    let (rig, issuer) = oauth_connector(None);
    issuer.state().lifetime_seconds = 6;
    let topic = format!("shared.{}", rig.name);
    for operation in ["Create", "Read", "Write"] {
        let words =
            ["--allow-principal", &format!("User:{}", rig.name), "--operation", operation, "--topic", &topic];
        SecureKafka::shared().grant(&Acl { words: words.map(String::from).into(), is_precaution: false });
    }
    let logins = rig.write_file("logins.toml", &rig.file.kafka);
    let (bridge, api) = rig.start_worker(&["--logins", &logins]);
    let path = format!("/connectors/{}/config", rig.name);

    // This issuer would grant a token for the worker's id and secret.
    let other_issuer = Issuer::start(&rig.name, None);
    let redirected =
        debezium_config(&rig, json!({ "sasl.oauthbearer.token.endpoint.url": other_issuer.token_url }));
    let (status, reply) = api.call("PUT", &path, &redirected);
    assert!(status == 400 && reply.to_string().contains("clientId"), "{status} {reply}");

    api.call_ok("PUT", &path, &debezium_config(&rig, json!({})));
    bridge.wait_for_state("streaming");
    outlive_tokens(&rig, 2);
    // The worker's own clients have outlived their first token too.
    api.apply_action(&rig.name, "pause");
    api.wait_for_state(&rig.name, "PAUSED");
    assert!(other_issuer.state().granted.is_empty());
}
