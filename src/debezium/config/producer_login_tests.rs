//! Tests that a Debezium config's login to Kafka becomes the right properties, or is refused with the right option.

use super::tests::with;
use super::{load, translate};
use crate::config::{Environment, Loaded, WorkerDefaults, WorkerFlags, WorkerSettings};
use crate::kafka::TokenSource;

/// In a config, `%` stands for `producer.override.`.
const OAUTH: &str = "%security.protocol=SASL_SSL\n%sasl.mechanism=OAUTHBEARER\n";
const URL: &str = "%sasl.oauthbearer.token.endpoint.url=https://issuer/token\n";
const JAAS: &str =
    "%sasl.jaas.config=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required";
const HANDLER: &str = "%sasl.login.callback.handler.class";

const WORKERS_LOGINS: &str = "[kafka]\nbrokers = 'kafka:9092'\n[kafka.properties]
    security.protocol = 'sasl_ssl'
    ssl.ca.location = '/workers/ca.pem'
    https.ca.location = '/workers/issuer.pem'
    sasl.mechanism = 'OAUTHBEARER'
    sasl.oauthbearer.token.endpoint.url = 'https://workers/token'
    sasl.oauthbearer.client.id = 'worker'
    sasl.oauthbearer.client.secret = 'workers-secret'
    sasl.oauthbearer.scope = 'workers-scope'";

fn expand(lines: &str) -> String {
    lines.replace('%', "producer.override.")
}

fn from_file(lines: &str) -> Loaded {
    super::tests::loaded(&expand(lines))
}

/// Loads a config that came through the API of a worker with [`WORKERS_LOGINS`], which opens the folder `/open`.
fn from_api(lines: &str) -> Loaded {
    let logins = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&logins, WORKERS_LOGINS).unwrap();
    let values = vec![("logins", Some(logins.path().to_str().unwrap().to_owned()))];
    let settings = WorkerSettings::load(&WorkerFlags { values, ..WorkerFlags::default() }, |_| None).unwrap();
    let defaults = WorkerDefaults { allowed_folders: vec!["/open".into()], ..settings.defaults().unwrap() };
    with(&expand(lines), |config, _| load(config, "shop", &Environment::for_api(&defaults)))
}

/// The settings for TLS and for the login, as lines of `name=value`, without the prefix `sasl.oauthbearer.`.
fn security_settings(loaded: Loaded) -> String {
    assert_eq!(loaded.problems, []);
    let mut lines = String::new();
    for (name, value) in loaded.connector.unwrap().kafka.properties {
        if ["sasl.", "ssl.", "https."].iter().any(|start| name.starts_with(start)) {
            lines += &format!("{}={}\n", name.trim_start_matches("sasl.oauthbearer."), value.initial());
        }
    }
    lines
}

#[track_caller]
fn assert_blames(loaded: Loaded, option: &str, words: &str) {
    assert_eq!(loaded.problem_options, [expand(option)], "{:?}", loaded.problems);
    let message = loaded.problems[0].to_string();
    assert!(message.contains(&expand(option)) && message.contains(&expand(words)), "{message}");
    assert!(!message.contains("[kafka") && !message.contains("hunter2"), "{message}");
}

#[test]
fn each_form_of_an_oauth_login_gives_the_same_properties_and_hides_its_secrets_in_a_plan() {
    let trust = "ssl.truststore.location='/a.jks' oauth.ssl.truststore.password=hunter2";
    let kafkas_options = format!(
        "extension_logicalCluster='lkc-1' extension_identityPoolId=\"pool-1,pool-2\" {}",
        trust.replace("oauth.", "")
    );
    for lines in [
        format!("{URL}{JAAS} clientId='me' clientSecret = \"hunter2\" scope='a b' {kafkas_options};"),
        format!(
            "{URL}{HANDLER}=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginCallbackHandler
             %sasl.oauthbearer.client.credentials.client.id=me
             %sasl.oauthbearer.client.credentials.client.secret=hunter2
             %sasl.oauthbearer.scope=a b
             %sasl.login.refresh.window.factor=0.5
             {JAAS} clientId=outdated {kafkas_options};"
        ),
        format!(
            "{HANDLER}=io.strimzi.kafka.oauth.client.JaasClientOauthLoginCallbackHandler
             %sasl.oauthbearer.token.endpoint.url=https://ignored/
             {JAAS} oauth.token.endpoint.uri='https://issuer/token' oauth.client.id=me oauth.client.secret=hunter2 \
             oauth.scope='a b' oauth.{trust} oauth.ssl.truststore.type=JKS oauth.username.claim=sub \
             oauth.sasl.extension.logicalCluster=lkc-1 oauth.sasl.extension.identityPoolId='pool-1,pool-2';"
        ),
    ] {
        let lines = format!("{OAUTH}{lines}");
        assert_eq!(
            security_settings(from_file(&lines)),
            "https.ca.location=/a.jks\nhttps.ca.password=hunter2\nsasl.mechanism=OAUTHBEARER\nclient.id=me\n\
             client.secret=hunter2\nextensions=identityPoolId=pool-1\\,pool-2,logicalCluster=lkc-1\nscope=a b\n\
             token.endpoint.url=https://issuer/token\n"
        );
        let connector = from_file(&lines).connector.unwrap();
        assert_eq!(connector.translation_warnings, [""; 0]);
        assert_eq!(connector.kafka.tokens.unwrap().extensions()[0].1, "pool-1,pool-2");
        let plan = with(&expand(&lines), |config, environment| translate(config, "", environment, true).text);
        assert!(!format!("{plan} {:?}", connector.masked_options).contains("hunter2"), "{plan}");
    }
}

#[test]
fn a_client_secret_that_is_one_reference_stays_a_reference() {
    let lines = expand(&format!("{OAUTH}{URL}{JAAS} clientId=me clientSecret=\"${{env:LOGIN}}\";"));
    let plan = with(&lines, |config, environment| translate(config, "", environment, true).text);
    assert!(plan.contains("\"sasl.oauthbearer.client.secret\" = \"${env:LOGIN}\""), "{plan}");
}

#[test]
fn a_login_whose_variables_are_unset_loads_where_missing_secrets_are_allowed() {
    let unset_url = "%sasl.oauthbearer.token.endpoint.url=${env:UNSET}\n";
    for lines in [OAUTH.to_owned() + unset_url, OAUTH.replace("OAUTHBEARER", "PLAIN")] {
        let lines = expand(&format!("{lines}%sasl.jaas.config=${{env:UNSET}}"));
        let loaded = with(&lines, |config, environment| {
            let environment = Environment::for_file("shop.json".as_ref(), environment.defaults);
            load(config, "shop", &Environment { allows_missing_secrets: true, ..environment })
        });
        assert_eq!(loaded.problems, []);
    }
}

#[test]
fn amazons_oauth_handler_is_the_iam_login() {
    let lines =
        format!("{OAUTH}{HANDLER}=software.amazon.msk.auth.iam.IAMOAuthBearerLoginCallbackHandler\n{JAAS};");
    let loaded = from_file(&lines);
    assert_eq!(loaded.problems, []);
    assert!(matches!(loaded.connector.unwrap().kafka.tokens, Some(TokenSource::MskIam(_))));
}

#[test]
fn java_stores_keep_their_names_and_their_passwords_stay_out_of_a_plan() {
    let lines = "%security.protocol=SSL\n%ssl.truststore.location=/t.jks\n%ssl.truststore.password=hunter2 \n\
        %ssl.keystore.location=/k.p12\n%ssl.keystore.type=PKCS12\n%ssl.keystore.password=hunter2";
    assert_eq!(
        security_settings(from_file(lines)),
        "ssl.keystore.location=/k.p12\nssl.keystore.password=hunter2\nssl.keystore.type=PKCS12\n\
         ssl.truststore.location=/t.jks\nssl.truststore.password=hunter2\n"
    );
    let plan = with(&expand(lines), |config, environment| translate(config, "", environment, true).text);
    assert!(!plan.contains("hunter2"), "{plan}");
}

#[test]
fn each_problem_with_a_producer_setting_names_the_option_that_caused_it() {
    let password = "%sasl.jaas.config=a.B required username=u password=hunter2;";
    let client = format!("{JAAS} clientId=me clientSecret=hunter2");
    for (lines, option, words) in [
        ("%sasl.mechanism=OAUTHBEARER".to_owned(), "%sasl.mechanism", "%security.protocol is plaintext"),
        (OAUTH.to_owned(), "%sasl.mechanism", "%sasl.oauthbearer.token.endpoint.url is missing"),
        (format!("{OAUTH}{URL}{JAAS} clientId=me;"), "%sasl.jaas.config", "has no clientSecret"),
        (format!("{OAUTH}%sasl.mechanism=GSSAPI"), "%sasl.mechanism", "is not one of"),
        (format!("%security.protocol=SASL_SSL\n{password}"), "%security.protocol", "%sasl.mechanism is not"),
        (password.to_owned(), "%sasl.jaas.config", "does not use it"),
        ("%ssl.truststore.location=/t".to_owned(), "%ssl.truststore.location", "does not use it"),
        ("%sasl.mechanism=AWS_MSK_IAM\n%security.protocol=SSL".to_owned(), "%security.protocol", "IAM token"),
        ("%max.request.size=1".to_owned(), "%max.request.size", "value of \"%max.request.size\""),
        ("%ssl.keystore.location=/k\n%ssl.keystore.type=BCFKS".to_owned(), "%ssl.keystore.type", "keytool"),
        (format!("{OAUTH}{URL}{client};\n{HANDLER}=a.B"), HANDLER, "cannot replace"),
        (format!("{OAUTH}{URL}{client} extension_a1=b;"), "%sasl.jaas.config", "only ASCII letters"),
        (
            format!("{OAUTH}{URL}{client} ssl.keystore.location=k;"),
            "%sasl.jaas.config",
            "ssl.keystore.location",
        ),
        (format!("{OAUTH}{JAAS} oauth.refresh.token=hunter2;"), "%sasl.jaas.config", "oauth.refresh.token"),
        (format!("{OAUTH}{JAAS} username=u password=hunter2;"), "%sasl.jaas.config", "has no clientId"),
        (
            format!("{OAUTH}{client};\n%sasl.oauthbearer.token.endpoint.url=file:///hunter2"),
            "%sasl.oauthbearer.token.endpoint.url",
            "HTTPS URL",
        ),
        (
            "%sasl.oauthbearer.assertion.file=a".to_owned(),
            "%sasl.oauthbearer.assertion.file",
            "does not support",
        ),
    ] {
        assert_blames(from_file(&lines), option, words);
    }
}

#[test]
fn a_config_has_the_workers_whole_login_or_only_its_mechanism_and_issuer() {
    let workers = security_settings(from_api(""));
    assert!(workers.contains("client.secret=workers-secret\nscope=workers-scope\n"), "{workers}");
    assert_eq!(security_settings(from_api(&format!("{OAUTH}{JAAS};"))), workers);

    let client = format!("{JAAS} clientId=me clientSecret=mine;\n");
    assert_eq!(
        security_settings(from_api(&client)),
        "https.ca.location=/workers/issuer.pem\nsasl.mechanism=OAUTHBEARER\nclient.id=me\nclient.secret=mine\n\
         token.endpoint.url=https://workers/token\nssl.ca.location=/workers/ca.pem\n"
    );
    assert_eq!(
        security_settings(from_api(&format!("{client}{URL}%ssl.truststore.location=/open/t.jks"))),
        "sasl.mechanism=OAUTHBEARER\nclient.id=me\nclient.secret=mine\ntoken.endpoint.url=https://issuer/token\n\
         ssl.truststore.location=/open/t.jks\n"
    );
}

#[test]
fn a_config_from_the_api_cannot_use_the_workers_secret_or_files_for_its_own_ends() {
    let client = format!("{JAAS} clientId=me clientSecret=mine");
    let strimzis = format!("{JAAS} oauth.client.id=worker oauth.token.endpoint.uri='https://issuer/'");
    for (lines, option, words) in [
        (URL.to_owned(), "%sasl.oauthbearer.token.endpoint.url", "clientId in %sasl.jaas.config is missing"),
        (format!("{strimzis};"), "%sasl.jaas.config", "has no oauth.client.secret"),
        ("%sasl.oauthbearer.scope=admin".to_owned(), "%sasl.oauthbearer.scope", "is missing"),
        (
            format!("{strimzis} oauth.client.secret='${{env:HOME}}';"),
            "%sasl.jaas.config",
            "not open to the API",
        ),
        (
            format!("{strimzis} oauth.client.secret='${{file:/workers/a}}';"),
            "%sasl.jaas.config",
            "not open to",
        ),
        (
            format!("{client} ssl.truststore.location='/workers/t';"),
            "%sasl.jaas.config",
            "not open to the API",
        ),
        ("%ssl.truststore.location=/workers/t".to_owned(), "%ssl.truststore.location", "not open to the API"),
        ("%ssl.keystore.location=/open/../k".to_owned(), "%ssl.keystore.location", "not open to the API"),
        (
            "%security.protocol=SASL_PLAINTEXT".to_owned(),
            "%security.protocol",
            "the worker's ssl.ca.location",
        ),
    ] {
        assert_blames(from_api(&lines), option, words);
    }
}
