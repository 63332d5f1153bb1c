//! A Strimzi resource with Avro, a mask, transforms and an OAuth login goes through a whole migration, under writes.

use serde_json::{Value, json};

use super::apicurio::{AS_CONFLUENT, avro};
use super::forms::strimzi_resource;
use crate::rig::*;

/// Publishes the outbox as an ordinary table.
fn config(rig: &Rig, issuer: &Issuer) -> Value {
    let secure = SecureKafka::shared();
    let secrets = rig.write_file("login.properties", format!("secret={}", password_of(&rig.name)));
    let security = "org.apache.kafka.common.security.oauthbearer";
    let mut options = json!({
        "column.mask.hash.SHA-256.with.salt.pepper": "public.outbox.aggregateid",
        "transforms": "outbox,cast,origin", "~route.topic.replacement": null,
        "~type": "io.debezium.transforms.ExtractNewRecordState", "~delete.tombstone.handling.mode": "drop",
        "transforms.cast.type": "org.apache.kafka.connect.transforms.Cast$Value", "transforms.cast.spec": "id:string",
        "transforms.origin.type": "org.apache.kafka.connect.transforms.InsertField$Value", "transforms.origin.topic.field": "origin",
    });
    let login = [
        ("bootstrap.servers", secure.oauth.clone()),
        ("security.protocol", "SASL_SSL".into()),
        ("ssl.truststore.location", StoreType::Jks.trust_store(&[&secure.authority])),
        ("sasl.mechanism", "OAUTHBEARER".into()),
        ("sasl.login.callback.handler.class", format!("{security}.OAuthBearerLoginCallbackHandler")),
        ("sasl.oauthbearer.token.endpoint.url", issuer.token_url.clone()),
        (
            "sasl.jaas.config",
            format!(
                "{security}.OAuthBearerLoginModule required clientId='{}' clientSecret='${{file:{secrets}:secret}}';",
                rig.name
            ),
        ),
    ];
    for (name, value) in login {
        options[format!("producer.override.{name}")] = json!(value);
    }
    rig.debezium_config(avro(&AS_CONFLUENT, options))
}

#[test]
fn a_strimzi_resource_with_avro_a_mask_transforms_and_oauth_migrates_and_rolls_back_under_writes() {
    let secure = SecureKafka::shared();
    let mut rig = Rig::on(Postgres::new(&[]), secure.kafka);
    rig.file.brokers = secure.oauth.clone();
    let Rig { name, .. } = &rig;
    let topic = rig.topic("public.outbox");
    // Debezium would put the default of a masked column into its schema, and Outfall does not.
    rig.pg.execute("ALTER TABLE outbox ALTER aggregateid DROP DEFAULT");
    rig.kafka.create_topic(&topic, 3, &[]);
    for resource in ["--topic", "--transactional-id"] {
        let words = ["--allow-principal", &format!("User:{name}"), "--operation", "All", resource, "*"];
        secure.grant(&Acl { words: words.map(String::from).into(), is_precaution: false });
    }
    let issuer = Issuer::start(name, None);
    let flags = format!(
        "-Xmx768m -XX:TieredStopAtLevel=1 -Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={}",
        issuer.token_url
    );
    let worker = Connect::start_with_flags(secure.kafka, JSON_CONVERTER, "", &flags);
    let connect = &worker.api;

    // Strimzi's operator sends the resource's config to Kafka Connect, as this does.
    let config = config(&rig, &issuer);
    let resource = rig.write_file("connector.yaml", strimzi_resource(name, &config));
    connect.add(name, &config, &rig.pg, &rig.slot());
    let writers = Writers::racing(&rig);
    let migrate = |words: &[&str]| {
        rig.run_with_brokers(&[&["migrate"], words, &["--connect", &connect.0, "--connector", name]].concat())
            .succeeds()
    };
    let plan = rig.run_with_brokers(&["migrate", "plan", &resource, "--debezium-version", "3.7"]);
    plan.succeeds().says(&["Cast$Value", "OAUTHBEARER"]);
    wait_for("Debezium to publish", || rig.kafka.visible_records(&topic).len() > 200);
    migrate(&["plan"]).says(&["which is its latest"]);
    let report = migrate(&["shadow", "--json", "--events", "300"]).json();
    assert!(report["compared"].as_u64().unwrap() >= 300 && report["compared"] == report["equal"], "{report}");

    migrate(&["cutover", "--yes"]);
    let listen = format!("127.0.0.1:{}", free_port());
    let mut bridge = Bridge::spawn(rig.outfall().args([
        "run",
        &resource,
        "--listen",
        &listen,
        "--debezium-version",
        "3.7",
    ]));
    bridge.listen = listen;
    wait_for("Outfall to publish", || bridge.published() > 500);
    migrate(&["rollback", "--yes"]);
    connect.wait_for_stream(name, &rig.pg, &rig.slot());
    writers.wait_for_more(200);
    drop(writers);
    rig.insert(1);

    let expected = rig.pg.column("SELECT id::text FROM ledger ORDER BY ledger.id");
    let mut rows = Vec::new();
    wait_for("the last insert", || {
        let records = rig.kafka.visible_records(&topic);
        rows = Vec::from_iter(
            records.iter().map(|record| Registry::shared().decode(record.value.as_ref().unwrap())),
        );
        rows.iter().any(|row| row["id"] == **expected.last().unwrap()) && rows.len() >= expected.len()
    });
    let mut ids = Vec::from_iter(rows.iter().map(|row| row["id"].as_str().unwrap()));
    ids.sort_by_key(|id| id.parse::<i64>().unwrap());
    assert_eq!(ids, expected);
    assert!(
        rows.iter().all(|row| row["origin"] == *topic && row["aggregateid"].as_str().unwrap().len() == 64)
    );
    assert_eq!(Registry::shared().version_count(&format!("{topic}-value")), 1);
}
