//! The options of Confluent's `AvroConverter` and `JsonSchemaConverter`.

use outfall_core::capture::derived::Language;
use outfall_core::text::quoted;
use percent_encoding::percent_decode_str;

use super::super::providers::is_single_reference;
use super::super::toml_builder::literals;
use super::converter::RegistryConverter;
use super::options::{ConverterOptions, class_name};
use super::section::RegistryKeys;
use crate::config::MISSING_SECRET;
use crate::support::urls::split_urls;

/// The options that change nothing in Debezium's records. They tune the client, concern only reading, or concern
/// enums, unions and maps, which Debezium does not give the converter. A NULL stays null whatever they say.
const WITHOUT_EFFECT: &str = "schemas.enable schemas.cache. max.schemas.per.subject latest. id.compatibility.strict \
    http. max.retries retries. schema.registry.http. schema.registry.max.retries schema.registry.retries. \
    schema.registry.url.randomize key.subject.name.strategy value.subject.name.strategy key.schema.id. value.schema.id. \
    enhanced.avro.schema.support generalized.sum.type.support allow.optional.map.keys flatten.singleton.unions \
    ignore.default.for.nullables specific.avro. use.optional.for.nonrequired json.fail. rule.service.loader.enable \
    use.latest. use.schema.id";

/// The same, for the options of the registry's client. Their names may also start with `schema.registry.`.
const CLIENT_WITHOUT_EFFECT: &str = "proxy.port bearer.auth.cache. ssl.truststore. ssl.keystore. ssl.key.password \
    ssl.protocol ssl.enabled.protocols ssl.cipher.suites ssl.provider ssl.keymanager. ssl.trustmanager. \
    ssl.secure.random. ssl.endpoint.identification.algorithm";

/// The options that would change the schemas or the bytes, with the values at which they do not.
const CHANGING: [(&str, &[&str]); 11] = [
    ("decimal.format", &["BASE64"]),
    ("object.additional.properties", &["true"]),
    ("oneof.for.nullables", &["true"]),
    ("json.oneof.for.nullables", &["true"]),
    ("json.indent.output", &["false"]),
    ("discard.type.doc.default", &["false"]),
    ("avro.use.logical.type.converters", &["false"]),
    ("schema.reflection", &["false"]),
    ("schema.format", &[]),
    ("propagate.schema.tags", &["false"]),
    ("schema.backup.enabled", &["false"]),
];

/// `part` is `key` or `value`.
pub fn read(options: &mut ConverterOptions<'_, '_>, part: &str, language: Language) -> RegistryConverter {
    let mut registry = RegistryKeys::default();
    write_connection(options, &mut registry);
    if let Some(key) = options.key_if("auto.register.schemas", false) {
        registry.set("register", false, &key);
        // A converter that registers its schemas ignores these three.
        for (name, off) in
            [("use.latest.version", "false"), ("use.schema.id", "-1"), ("use.latest.with.metadata", "")]
        {
            options.allow_only(
                name,
                &[off],
                "writes the records with a schema that somebody else has chosen, but Outfall derives each from its table",
                "Remove it, and register the derived schemas with `outfall contracts register`. \
                 To keep your own schema for an outbox, use a [[contract]] in a connector file.",
            );
        }
    }
    if options.flag("normalize.schemas") == Some(true) {
        options.reader.note_difference(
            "Outfall finds the schemas that the converter has normalized, but registers new ones as they are. \
             Set `normalize` on the subjects in the registry, so that a rollback finds those too.",
        );
    }
    for (name, harmless) in CHANGING {
        let fix = "Remove it, if your consumers do not depend on it.";
        options.allow_only(
            name,
            harmless,
            "would change the schemas or the records, and is not supported",
            fix,
        );
    }
    for start in ["rule.executors", "rule.actions"] {
        let cause = "runs rules on the records, such as encryption, which Outfall cannot do";
        options.refuse_all(start, cause, "Remove it, if the subjects have no rules.");
    }
    options.allow_only(
        &format!("{part}.schema.id.serializer"),
        &["PrefixSchemaIdSerializer"],
        "puts the schema's id elsewhere than before the data",
        "Remove it. Confluent's deserializers read both forms, but keys then move to other partitions.",
    );
    options.allow_only(
        "context.name.strategy",
        &["NullContextNameStrategy"],
        "chooses a context with Java code",
        "Remove it, and add the context to the URL, as in http://registry:8081/contexts/.staging.",
    );
    let is_avro = language == Language::Avro;
    let converter = RegistryConverter {
        registry,
        subject: read_subject_strategy(options, part),
        plain_option: options.key_if("connect.meta.data", false).filter(|_| is_avro),
        scrubbing_option: options.key_if("scrub.invalid.names", true).filter(|_| is_avro),
    };
    options.ignore_all(WITHOUT_EFFECT);
    for start in CLIENT_WITHOUT_EFFECT.split(' ') {
        options.ignore_all(&format!("{start} schema.registry.{start}"));
    }
    converter
}

/// A converter has an option for each part, and reads only the one for the part that it converts.
fn read_subject_strategy(options: &mut ConverterOptions<'_, '_>, part: &str) -> (&'static str, String) {
    let name = format!("{part}.subject.name.strategy");
    let strategy = match options.get(&name).as_deref().map(class_name) {
        None | Some("TopicNameStrategy") => "topic",
        Some("RecordNameStrategy") => "record",
        Some("TopicRecordNameStrategy") => "topic-record",
        Some(_) => {
            let fix = "Use TopicNameStrategy, RecordNameStrategy or TopicRecordNameStrategy. A schema has the same id \
                       under every subject, so the records do not change.";
            options.refuse(&name, "names a strategy that Outfall does not have", fix);
            "topic"
        }
    };
    (strategy, options.key(&name))
}

/// Returns the key of an option of the registry's client, whose name may also start with `schema.registry.`.
fn client_key(options: &mut ConverterOptions<'_, '_>, name: &str) -> String {
    let keys = [options.key(name), options.key(&format!("schema.registry.{name}"))];
    options.reader.first_set(&keys)
}

fn write_connection(options: &mut ConverterOptions<'_, '_>, registry: &mut RegistryKeys) {
    let url_key = options.key("schema.registry.url");
    let mut urls = split_urls(&options.reader.require(&url_key).unwrap_or_default());
    urls.retain(|url| !url.is_empty());
    if urls.iter().any(|url| !url.contains("://") && !url.contains(MISSING_SECRET)) {
        options.reader.refuse(
            &url_key,
            "has a URL without a scheme",
            "Start each URL with http:// or https://.",
        );
    }
    let logins = Vec::from_iter(urls.iter_mut().filter_map(take_login));
    if !logins.is_empty() && options.reader.raw(&url_key).contains("${") {
        options.reader.note_difference(
            "The registry's login is in its URL, so a saved file has the password's present value. To follow a rotation, \
             put a reference in `registry.password`.",
        );
    }
    registry.set("url", literals(&urls), &url_key);
    write_login(options, registry, logins.into_iter().next());

    let cloud_headers = [
        ("target-sr-cluster", "bearer.auth.logical.cluster"),
        ("Confluent-Identity-Pool-Id", "bearer.auth.identity.pool.id"),
    ];
    let cloud_headers = cloud_headers.map(|(header, name)| (header.to_owned(), client_key(options, name)));
    registry.copy_headers(options, "request.header.", cloud_headers.into());
    if urls.iter().all(|url| !url.to_ascii_lowercase().starts_with("http:")) {
        write_tls(options, registry);
    }
    let key = client_key(options, "proxy.host");
    if options.reader.is_set(&key) {
        options.reader.refuse(
            &key,
            "is not supported",
            "Remove it, and run Outfall where it can reach the registry.",
        );
    }
}

/// Removes `user:password@` from a URL, and returns it decoded.
fn take_login(url: &mut String) -> Option<String> {
    let (scheme, rest) = url.split_once("://")?;
    let (login, address) = rest.rsplit_once('@')?;
    let login = percent_decode_str(login).decode_utf8_lossy().into_owned();
    *url = format!("{scheme}://{address}");
    Some(login)
}

fn write_login(
    options: &mut ConverterOptions<'_, '_>,
    registry: &mut RegistryKeys,
    url_login: Option<String>,
) {
    let basic_source_key = client_key(options, "basic.auth.credentials.source");
    let bearer_source_key = client_key(options, "bearer.auth.credentials.source");
    let user_info_key = client_key(options, "basic.auth.user.info");
    let token_key = client_key(options, "bearer.auth.token");
    let url_key = options.key("schema.registry.url");
    let reader = &mut *options.reader;

    if reader.get(&bearer_source_key).is_some_and(|source| !source.eq_ignore_ascii_case("STATIC_TOKEN")) {
        let fix = "Use an API key in \"basic.auth.user.info\". Or use STATIC_TOKEN, with a \"bearer.auth.token\" that \
                   refers to a file which another program keeps fresh.";
        reader.refuse(
            &bearer_source_key,
            "needs a token from an OAuth server, which Outfall does not fetch",
            fix,
        );
    }
    let source = reader.get(&basic_source_key).unwrap_or_default().to_ascii_uppercase();
    if source != "USER_INFO" && reader.is_set(&user_info_key) {
        let (unused, needed) = (quoted(&user_info_key), quoted(&basic_source_key));
        reader.warn(&format!("{unused} has no effect, because {needed} is not USER_INFO."));
    }
    let (login, origin) = match source.as_str() {
        "USER_INFO" if has_password_by_reference(reader.raw(&user_info_key)) => {
            let login = reader.get(&user_info_key).and_then(|_| reader.get_unresolved(&user_info_key));
            return registry.set("login", login.unwrap_or_default().trim(), &user_info_key);
        }
        "" | "URL" => (url_login, url_key),
        "USER_INFO" => (reader.require(&user_info_key), user_info_key),
        _ => {
            let fix = "Set it to USER_INFO, and put user:password in \"basic.auth.user.info\".";
            return reader.refuse(
                &basic_source_key,
                "takes the login from a place that Outfall does not read",
                fix,
            );
        }
    };
    let Some(login) = login else {
        return registry.copy(reader, "token", &token_key, Some("REGISTRY_TOKEN"));
    };
    match login.split_once(':') {
        Some((user, password)) => registry.set_login(reader, user, password, &origin),
        None if login.contains(MISSING_SECRET) => registry.set_login(reader, &login, &login, &origin),
        None => reader.refuse(&origin, "has a login without a password", "Write the login as user:password."),
    }
}

/// Such a login goes into the file as it is, so that the file neither shows the password nor misses its rotation.
fn has_password_by_reference(login: &str) -> bool {
    is_single_reference(login.rfind(":${").map_or(login, |colon| &login[colon + 1..]))
}

fn write_tls(options: &mut ConverterOptions<'_, '_>, registry: &mut RegistryKeys) {
    for (store, file_keys) in [("truststore", &["ca"][..]), ("keystore", &["certificate", "key"])] {
        let location_key = client_key(options, &format!("ssl.{store}.location"));
        let type_key = client_key(options, &format!("ssl.{store}.type"));
        let Some(path) = options.reader.get(&location_key) else { continue };
        if !options.reader.get(&type_key).is_some_and(|kind| kind.eq_ignore_ascii_case("PEM")) {
            let fix = format!(
                "Set {} to PEM. If the file is a Java store, convert it first: `keytool -list -rfc` prints its certificates.",
                quoted(&type_key)
            );
            options.reader.refuse(
                &location_key,
                "does not have the type PEM, and Outfall reads no other",
                &fix,
            );
        }
        options.reader.check_file_access(&location_key, &path);
        for file_key in file_keys {
            registry.copy(options.reader, file_key, &location_key, None);
        }
    }
    let key = client_key(options, "ssl.key.password");
    registry.copy(options.reader, "key_password", &key, Some("REGISTRY_KEY_PASSWORD"));
    for name in ["ssl.truststore.certificates", "ssl.keystore.certificate.chain", "ssl.keystore.key"] {
        let key = client_key(options, name);
        if options.reader.is_set(&key) {
            let fix = "Put the PEM text in a file, and name that file in the store's `location`.";
            options.reader.refuse(&key, "is not supported for a registry", fix);
        }
    }
}
