//! Translates the connection, the slot and the publication into the `[postgres]` section.

use super::option_reader::OptionReader;
use super::toml_builder::SectionBuilder;

/// Each libpq keyword, and the name of its option after `database.`.
const CONNECTION_OPTIONS: [(&str, &str); 10] = [
    ("host", "hostname"),
    ("port", "port"),
    ("dbname", "dbname"),
    ("user", "user"),
    ("password", "password"),
    ("sslrootcert", "sslrootcert"),
    ("sslcert", "sslcert"),
    ("sslkey", "sslkey"),
    ("sslpassword", "sslpassword"),
    ("options", "options"),
];

pub fn section(reader: &mut OptionReader<'_>) -> SectionBuilder {
    let mut section = SectionBuilder::default();
    section.set("url", connection_string(reader), "database.hostname");
    section.set_literal("slot", &reader.get_or_default("slot.name"), "slot.name");
    section.set_literal("publication", &reader.get_or_default("publication.name"), "publication.name");
    if !reader.environment.defaults.slot_is_handed_over {
        section.set("adopt_slot", true, "slot.name");
    }
    let key = "publication.autocreate.mode";
    match reader.choice(key, &["all_tables", "disabled", "filtered", "no_tables"]) {
        "disabled" | "no_tables" => section.set("manage_publication", false, key),
        "filtered" => section.set("manage_publication", true, key),
        _ => reader.note_difference(
            "If Outfall creates the publication, it contains only the captured tables, and not all tables.",
        ),
    }
    if reader.is_set("slot.failover") {
        section.set("failover_slot", reader.flag_or_default("slot.failover"), "slot.failover");
    }
    if reader.choice("plugin.name", &["decoderbufs", "pgoutput", "wal2json"]) != "pgoutput" {
        reader.warn(
            "\"plugin.name\" is not pgoutput, which is the only plugin that Outfall reads. \
             Outfall cannot take over a slot that uses another plugin.",
        );
    }
    section
}

/// Returns a libpq string such as `host='db' user='outfall'`, in the syntax of a connector file.
fn connection_string(reader: &mut OptionReader<'_>) -> String {
    let mut pairs = Vec::new();
    for (keyword, name) in CONNECTION_OPTIONS {
        let key = driver_key(reader, name);
        let is_required = matches!(keyword, "host" | "dbname" | "user");
        let value = if is_required { reader.require(&key) } else { reader.get(&key) };
        let Some(value) = value else { continue };
        match keyword {
            "host" if value.contains(['/', '@']) => {
                reader.refuse(&key, "is not a host's name", "Give a name or an IP address.");
            }
            "sslrootcert" | "sslcert" | "sslkey" => reader.check_file_access(&key, &value),
            _ => {}
        }
        let secret_variable = match keyword {
            "password" => Some("DB_PASSWORD"),
            "sslpassword" => Some("DB_KEY_PASSWORD"),
            _ => None,
        };
        if let Some(text) = reader.get_for_file(&key, secret_variable, escape_for_quotes) {
            pairs.push(format!("{keyword}='{text}'"));
        }
    }
    if let Some(mode) = ssl_mode(reader) {
        pairs.push(format!("sslmode={mode}"));
    }
    pairs.join(" ")
}

fn ssl_mode(reader: &mut OptionReader<'_>) -> Option<&'static str> {
    let mode_key = driver_key(reader, "sslmode");
    let ssl_key = driver_key(reader, "ssl");
    let factory_key = driver_key(reader, "sslfactory");
    reader.allow_only(
        &factory_key,
        &["org.postgresql.ssl.LibPQFactory", "org.postgresql.ssl.NonValidatingFactory"],
    );
    if reader.is_set(&mode_key) {
        Some(reader.choice(&mode_key, &["prefer", "disable", "allow", "require", "verify-ca", "verify-full"]))
    } else if reader.flag(&ssl_key) == Some(true) {
        // This is what `ssl=true` means to the JDBC driver.
        Some("verify-full")
    } else {
        None
    }
}

/// Returns the key of a JDBC setting, which Debezium accepts after `database.` or after `driver.`.
fn driver_key(reader: &mut OptionReader<'_>, name: &str) -> String {
    reader.first_set(&[format!("database.{name}"), format!("driver.{name}")])
}

/// Escapes a value that goes between single quotes in a libpq string.
fn escape_for_quotes(text: &str) -> String {
    text.replace('\\', r"\\").replace('\'', r"\'")
}
