//! `[kafka]`: delivery, new topics, and the overrides of Kafka's Java producer as librdkafka spells them.

use super::draft::{self, Draft};
use super::keys::{Keys, is_one_reference};

const OVERRIDE: &str = "producer.override.";
const SAME: &str = "acks batch.size client.id compression.type enable.idempotence linger.ms max.in.flight.requests.per.connection \
    metadata.max.age.ms reconnect.backoff.max.ms reconnect.backoff.ms request.timeout.ms retries retry.backoff.ms security.protocol \
    transaction.timeout.ms";
/// They tune what Outfall bounds by itself.
const NEEDLESS: &str = "buffer.memory connections.max.idle.ms delivery.timeout.ms max.block.ms receive.buffer.bytes send.buffer.bytes \
    sasl.client.callback.handler.class ssl.enabled.protocols ssl.protocol ssl.truststore.password ssl.truststore.type ssl.keystore.type";

pub fn write(keys: &mut Keys<'_>, draft: &mut Draft) {
    draft.section("[kafka]");
    brokers(keys, draft);
    let key = "exactly.once.support";
    let is_exact = keys.choice(key, &["requested", "required"]) == "required";
    draft.text("delivery", if is_exact { "exactly-once" } else { "at-least-once" }, key);
    if !is_exact {
        keys.differ("Delivery is at-least-once. If the Connect workers have exactly.once.source.support=enabled, set `delivery = \"exactly-once\"`.");
    }
    let creates_topics = new_topics(keys, draft);
    let uses_iam = keys
        .get("producer.override.sasl.mechanism")
        .is_some_and(|name| name.eq_ignore_ascii_case("AWS_MSK_IAM"));
    if uses_iam {
        draft.text("auth", "msk-iam", "producer.override.sasl.mechanism");
    }
    draft.section("[kafka.properties]");
    if !creates_topics {
        draft.set("allow.auto.create.topics", true, "topic.creation.default.partitions");
    }
    for name in keys.below(OVERRIDE) {
        property(keys, draft, &name, uses_iam);
    }
}

fn brokers(keys: &mut Keys<'_>, draft: &mut Draft) {
    let key = "producer.override.bootstrap.servers";
    let worker = keys.environment.defaults.cluster.as_ref().map(|cluster| cluster.brokers.clone());
    match (keys.has(key).then(|| keys.list(key).join(",")), worker) {
        (Some(own), worker) if keys.environment.is_remote && Some(&own) != worker.as_ref() => keys.refuse(
            key,
            "names another cluster than the worker's",
            "Remove it, or run the connector from a file.",
        ),
        (Some(brokers), _) | (None, Some(brokers)) => draft.text("brokers", &brokers, key),
        (None, None) if keys.environment.stands_in => draft.text("brokers", crate::config::STAND_IN, key),
        (None, None) => keys.refuse(
            key,
            "is not set, and the worker has no brokers either",
            "Give --brokers, or set OUTFALL_BROKERS.",
        ),
    }
}

fn new_topics(keys: &mut Keys<'_>, draft: &mut Draft) -> bool {
    let default = "topic.creation.default.";
    if keys.below(default).is_empty() {
        return false;
    }
    let mut shapes = Vec::new();
    for group in [vec!["default".to_owned()], keys.list("topic.creation.groups")].concat() {
        let (prefix, mut members, mut config) = (format!("topic.creation.{group}."), Vec::new(), Vec::new());
        for name in keys.below(&prefix) {
            let key = format!("{prefix}{name}");
            let (patterns, value) = (keys.list(&key), keys.get(&key).unwrap_or_default());
            match &*name {
                "include" | "exclude" if group == "default" => {}
                "include" | "exclude" => {
                    let own = if name == "include" { "topics" } else { "except" };
                    members.push((own.into(), draft::list(patterns.iter().map(|it| draft::literal(it)))))
                }
                "partitions" | "replication.factor" if value == "-1" => {}
                "partitions" | "replication.factor" => {
                    members.push((name.replace('.', "_"), draft::literal(&value)))
                }
                _ => config.push((name, draft::literal(&value))),
            }
        }
        members.extend((!config.is_empty()).then(|| ("config".into(), draft::table(config))));
        shapes.push(draft::table(members));
    }
    draft.set("create_topics", shapes.remove(0), "topic.creation.default.partitions");
    if !shapes.is_empty() {
        draft.set("topic_groups", draft::list(shapes), "topic.creation.groups");
    }
    true
}

fn property(keys: &mut Keys<'_>, draft: &mut Draft, name: &str, uses_iam: bool) {
    let key = format!("{OVERRIDE}{name}");
    let mut kind = |store: &str| {
        keys.get(&format!("{OVERRIDE}ssl.{store}.type")).unwrap_or_default().to_ascii_uppercase()
    };
    let (trusts_pem, store) = (kind("truststore") == "PEM", kind("keystore"));
    let value = keys.get(&key);
    let (own, secret): (&[&str], _) = match name {
        "bootstrap.servers" => return,
        "sasl.mechanism" if uses_iam => return,
        "sasl.jaas.config" => return jaas(keys, draft, &key, &value.unwrap_or_default(), uses_iam),
        _ if NEEDLESS.split(' ').any(|known| known == name) => return,
        _ if SAME.split(' ').any(|known| known == name) || name == "sasl.mechanism" => (&[name], None),
        "ssl.endpoint.identification.algorithm" => {
            return draft.text(name, &value.unwrap_or("none".into()), &key);
        }
        "max.request.size" => (&["message.max.bytes"], None),
        "ssl.truststore.location" if trusts_pem => (&["ssl.ca.location"], None),
        "ssl.truststore.certificates" => (&["ssl.ca.pem"], None),
        "ssl.keystore.location" if store == "PEM" => {
            (&["ssl.certificate.location", "ssl.key.location"], None)
        }
        "ssl.keystore.location" if store == "PKCS12" => (&[name], None),
        "ssl.keystore.certificate.chain" => (&["ssl.certificate.pem"], None),
        "ssl.keystore.key" => (&["ssl.key.pem"], Some("KAFKA_KEY")),
        "ssl.keystore.password" => (&[name], Some("KAFKA_KEYSTORE_PASSWORD")),
        "ssl.key.password" => (&[name], Some("KAFKA_KEY_PASSWORD")),
        "ssl.truststore.location" | "ssl.keystore.location" => {
            return keys.refuse(
                &key,
                "is a Java store, which Outfall cannot read",
                "Convert it to PEM (`keytool -list -rfc` prints certificates), and set its type to PEM.",
            );
        }
        _ => return keys.refuse(&key, "is a producer setting that Outfall does not support", "Remove it."),
    };
    if let Some(Err((cause, fix))) =
        value.filter(|_| name.ends_with(".location")).map(|path| keys.environment.permit_file(path.as_ref()))
    {
        keys.refuse(&key, &cause, fix);
    }
    if let Some(text) = keys.carry(&key, secret, str::to_owned) {
        own.iter().for_each(|own| draft.set(own, draft::string(&text), &key));
    }
}

fn jaas(keys: &mut Keys<'_>, draft: &mut Draft, key: &str, text: &str, uses_iam: bool) {
    if uses_iam && text.contains('=') {
        keys.refuse(
            key,
            "has options for the IAM login",
            "Remove them, and set the role or the profile under [aws] in the file of --logins.",
        );
    }
    let written = keys.written(key).to_owned();
    for (option, variable) in
        [("username", None), ("password", Some("KAFKA_PASSWORD"))].into_iter().filter(|_| !uses_iam)
    {
        let Some(value) = jaas_option(text, option) else {
            return keys.refuse(
                key,
                "has no username and password",
                "Outfall logs in with PLAIN, SCRAM or MSK's IAM.",
            );
        };
        let reference = jaas_option(&written, option).filter(|it| is_one_reference(it));
        let text = match (reference.and_then(|it| keys.translate(key, &it)), variable) {
            (Some(reference), _) => reference,
            (None, Some(variable)) => keys.secret(&value, variable),
            (None, None) => draft::inert(&value),
        };
        draft.set(&format!("sasl.{option}"), draft::string(&text), key);
    }
}

/// A JAAS entry is a class, a flag, and options whose values may be in quotes.
fn jaas_option(mut text: &str, wanted: &str) -> Option<String> {
    loop {
        let (before, after) = text.split_once('=')?;
        let (mut value, mut characters) = (String::new(), after.trim_start().chars().peekable());
        let quote = characters.next_if(|c| matches!(c, '"' | '\''));
        let ends = |c: char| quote.map_or(c == ';' || c.is_whitespace(), |quote| c == quote);
        while let Some(c) = characters.next().filter(|c| !ends(*c)) {
            value.push(if c == '\\' { characters.next()? } else { c });
        }
        if before.split_whitespace().next_back() == Some(wanted) {
            return Some(value);
        }
        text = &after[after.len() - characters.map(char::len_utf8).sum::<usize>()..];
    }
}
