//! The options of Apicurio's `AvroConverter`, in its releases 2 and 3.
//!
//! The two releases have the same class name, but write other bytes by default. Release 2 puts a global id in a header,
//! and release 3 puts four bytes of a content id before the data. Only the URL tells which one a config is for.

use outfall_core::text::quoted;

use super::super::toml_builder::literal;
use super::converter::RegistryConverter;
use super::options::{ConverterOptions, class_name};
use super::section::RegistryKeys;
use crate::config::MISSING_SECRET;
use crate::registry::APICURIO_PATH;

const URL: &str = "apicurio.registry.url";
const USE_ID: &str = "apicurio.registry.use-id";
const HEADERS: &str = "apicurio.registry.headers.enabled";
const ID_HANDLER: &str = "apicurio.registry.id-handler";
const AUTO_REGISTER: &str = "apicurio.registry.auto-register";

/// The options that change nothing in Debezium's records. Outfall finds a schema whether or not its nested records
/// were registered apart, so that includes `dereference-schema`.
const WITHOUT_EFFECT: &str = "schemas.enable schemas.cache. enhanced.avro.schema.support \
    apicurio.registry.check-period-ms apicurio.registry.retry- apicurio.registry.cache-latest \
    apicurio.registry.fault-tolerant-refresh apicurio.registry.find-latest apicurio.registry.canonicalize \
    apicurio.registry.dereference-schema apicurio.registry.serializer.dereference-schema apicurio.registry.deserializer. \
    apicurio.registry.converter.deserializer apicurio.registry.fallback. apicurio.registry.serde.validation-enabled \
    apicurio.registry.use-specific-avro-reader apicurio.registry.url.version apicurio.registry.request.ssl. \
    apicurio.registry.tls. apicurio.auth. apicurio.registry.auth.";

/// The options that would change the schemas or the bytes, with the values at which they do not.
const CHANGING: [(&str, &[&str]); 7] = [
    ("apicurio.registry.avro.encoding", &["BINARY"]),
    ("apicurio.registry.avro-datum-provider", &["DefaultAvroDatumProvider"]),
    ("apicurio.registry.converter.serializer", &["AvroKafkaSerializer"]),
    ("apicurio.registry.schema-resolver", &["DefaultSchemaResolver"]),
    ("apicurio.registry.headers.handler", &["DefaultHeadersHandler"]),
    ("apicurio.registry.auto-register.if-exists", &["RETURN_OR_UPDATE", "FIND_OR_CREATE_VERSION"]),
    ("apicurio.registry.use-schema-from-headers", &["false"]),
];

const ARTIFACT_FIX: &str = "Remove it, or choose TopicIdStrategy or QualifiedRecordIdStrategy. Consumers find a schema \
    by its id, so they need no change. But a new artifact has new global ids, which moves keys that start with one.";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Release {
    Two,
    Three,
}

/// Debezium gives a delegate no headers to write to.
pub fn read(options: &mut ConverterOptions<'_, '_>, is_delegate: bool) -> RegistryConverter {
    let mut registry = RegistryKeys::default();
    let release = write_url(options, &mut registry);
    write_id_form(options, &mut registry, release, is_delegate);
    write_login(options, &mut registry);
    registry.copy_headers(options, "apicurio.registry.request.headers.", Vec::new());
    if options.flag(AUTO_REGISTER) != Some(true) {
        registry.set("register", false, &options.key(AUTO_REGISTER));
        // A converter that registers its schemas ignores this.
        options.allow_only(
            "apicurio.registry.find-latest",
            &["false"],
            "writes the records with the artifact's latest schema, but Outfall derives each from its table",
            "Remove it, and register the derived schemas with `outfall contracts register`.",
        );
    }
    let cause = "would change the schemas or the records, and is not supported";
    let fix = "Remove it, if your consumers do not depend on it.";
    for (name, harmless) in CHANGING {
        options.allow_only(name, harmless, cause, fix);
    }
    for start in ["apicurio.registry.headers.key.", "apicurio.registry.headers.value."] {
        options.refuse_all(start, cause, fix);
    }
    let converter = RegistryConverter {
        registry,
        subject: read_artifact_strategy(options),
        plain_option: options.key_if("connect.meta.data", false),
        scrubbing_option: options.key_if("scrub.invalid.names", true),
    };
    options.ignore_all(WITHOUT_EFFECT);
    converter
}

/// Writes the URL of the same server's API for Confluent's clients.
fn write_url(options: &mut ConverterOptions<'_, '_>, registry: &mut RegistryKeys) -> Release {
    let key = options.key(URL);
    let Some(url) = options.reader.require(&key) else { return Release::Two };
    let (server, release) = match url.trim_end_matches('/').rsplit_once("/apis/registry/") {
        Some((server, "v2")) => (server, Release::Two),
        Some((server, "v3")) => (server, Release::Three),
        _ if url.contains(MISSING_SECRET) => (MISSING_SECRET, Release::Two),
        _ => {
            let fix = "End it in /apis/registry/v2 for the converter of Apicurio 2, or in /apis/registry/v3 for that of \
                       Apicurio 3. Outfall cannot replace that of Apicurio 1.";
            options.refuse(URL, "does not show the converter's release, which decides the bytes", fix);
            return Release::Two;
        }
    };
    if url.contains(',') {
        options.refuse(URL, "is a list", "Give one URL.");
    } else if server.contains('@') {
        let fix = "Put it in \"apicurio.auth.username\" and \"apicurio.auth.password\".";
        options.refuse(URL, "has a login in it", fix);
    } else {
        registry.set("url", literal(&format!("{server}{APICURIO_PATH}")), &key);
    }
    release
}

fn write_id_form(
    options: &mut ConverterOptions<'_, '_>,
    registry: &mut RegistryKeys,
    release: Release,
    is_delegate: bool,
) {
    let key = options.key(USE_ID);
    let choices = if release == Release::Two { ["globalId", "contentId"] } else { ["contentId", "globalId"] };
    let is_global = options.reader.choice(&key, &choices) == "globalId";
    registry.set("ids", if is_global { "apicurio-global" } else { "apicurio-content" }, &key);

    let has_headers = options.flag(HEADERS).unwrap_or(release == Release::Two) && !is_delegate;
    let is_as_confluent =
        options.flag("apicurio.registry.as-confluent") == Some(true) && release == Release::Two;
    let prefix = match options.get(ID_HANDLER).as_deref().map(class_name) {
        _ if is_as_confluent => "prefix",
        None if release == Release::Two => "long-prefix",
        Some("DefaultIdHandler" | "Legacy8ByteIdHandler") => "long-prefix",
        None | Some("Legacy4ByteIdHandler" | "Default4ByteIdHandler") => "prefix",
        Some(_) => {
            let fix = "Use one of Apicurio's own handlers, for four bytes or for eight.";
            options.refuse(ID_HANDLER, "names a class that Outfall does not have", fix);
            "prefix"
        }
    };
    registry.set("id_place", if has_headers { "header" } else { prefix }, &options.key(HEADERS));

    let unset =
        [USE_ID, HEADERS].map(|name| options.key(name)).into_iter().find(|key| !options.reader.is_set(key));
    if let Some(key) = unset.filter(|_| release == Release::Two) {
        options.reader.warn(&format!(
            "{} is not set, so Outfall uses the default of Apicurio 2, as the URL suggests. \
             If the converter is that of Apicurio 3, end the URL in /apis/registry/v3.",
            quoted(&key)
        ));
    }
}

/// Confluent's API reaches only the artifacts of the default group, so no strategy may choose another.
fn read_artifact_strategy(options: &mut ConverterOptions<'_, '_>) -> (&'static str, String) {
    let name = "apicurio.registry.artifact-resolver-strategy";
    let strategy = match options.get(name).as_deref().map(class_name) {
        None | Some("TopicIdStrategy") => "topic",
        Some("QualifiedRecordIdStrategy") => "record",
        Some(_) => {
            options.refuse(
                name,
                "names the artifacts or their groups in a way that Outfall does not have",
                ARTIFACT_FIX,
            );
            "topic"
        }
    };
    let cause = "puts the schemas outside the default group, where Outfall cannot register them";
    options.allow_only("apicurio.registry.artifact.group-id", &["default"], cause, ARTIFACT_FIX);
    for fixed in ["artifact-id", "version", "schema.location"] {
        let cause =
            "gives all topics one artifact or one schema, but Outfall derives each schema from its table";
        options.allow_only(&format!("apicurio.registry.artifact.{fixed}"), &[], cause, ARTIFACT_FIX);
    }
    (strategy, options.key(name))
}

/// Release 3 has renamed `apicurio.auth.*` to `apicurio.registry.auth.*`.
fn write_login(options: &mut ConverterOptions<'_, '_>, registry: &mut RegistryKeys) {
    let mut auth_key = |name: &str| {
        let keys =
            ["apicurio.auth.", "apicurio.registry.auth."].map(|start| options.key(&format!("{start}{name}")));
        options.reader.first_set(&keys)
    };
    let user_key = auth_key("username");
    let password_key = auth_key("password");
    let client_key = auth_key("client.id");
    if options.reader.is_set(&user_key) || options.reader.is_set(&password_key) {
        options.reader.require(&user_key);
        options.reader.require(&password_key);
    }
    registry.copy(options.reader, "user", &user_key, None);
    registry.copy(options.reader, "password", &password_key, Some("REGISTRY_PASSWORD"));
    if options.reader.is_set(&client_key) {
        let fix = "Let the registry accept client credentials as a basic login. Then give the client's id and secret \
                   as the `username` and the `password`.";
        options.reader.refuse(
            &client_key,
            "needs a token from an OAuth server, which Outfall does not fetch",
            fix,
        );
    }
    for start in ["apicurio.registry.request.ssl.", "apicurio.registry.tls."] {
        for name in ["truststore.location", "keystore.location", "certificates", "client-certificate"] {
            let fix = "Remove it, and trust the registry's CA with the variable SSL_CERT_FILE. For a client certificate, \
                       set `certificate` and `key` under [registry] in a connector file.";
            options.allow_only(
                &format!("{start}{name}"),
                &[],
                "is a TLS setting that Outfall cannot read",
                fix,
            );
        }
    }
}
