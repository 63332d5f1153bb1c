//! `[postgres]`: the connection, the slot and the publication.

use super::draft::{self, Draft};
use super::keys::Keys;

pub fn write(keys: &mut Keys<'_>, draft: &mut Draft) {
    draft.section("[postgres]");
    let url = url(keys);
    draft.set("url", draft::string(&url), "database.hostname");
    for (own, key, default) in
        [("slot", "slot.name", "debezium"), ("publication", "publication.name", "dbz_publication")]
    {
        draft.text(own, &keys.get(key).unwrap_or(default.into()), key);
    }
    if !keys.environment.defaults.is_cut_over {
        draft.set("adopt_slot", true, "slot.name");
    }
    let key = "publication.autocreate.mode";
    match keys.choice(key, &["all_tables", "disabled", "filtered", "no_tables"]) {
        "disabled" | "no_tables" => draft.set("manage_publication", false, key),
        "filtered" => draft.set("manage_publication", true, key),
        _ => keys.differ("A publication that Outfall makes holds only the captured tables, and not all."),
    }
    if keys.has("slot.failover") {
        draft.set("failover_slot", keys.flag("slot.failover", false), "slot.failover");
    }
    if keys.choice("plugin.name", &["decoderbufs", "pgoutput", "wal2json"]) != "pgoutput" {
        keys.warn("\"plugin.name\" is not pgoutput, which is all that Outfall reads. It cannot take over a slot of another plugin.".into());
    }
}

fn url(keys: &mut Keys<'_>) -> String {
    let escape: fn(&str) -> String = |text| text.replace('\\', r"\\").replace('\'', r"\'");
    let mut pairs = Vec::new();
    for (own, name, is_required, secret) in [
        ("host", "hostname", true, None),
        ("port", "port", false, None),
        ("dbname", "dbname", true, None),
        ("user", "user", true, None),
        ("password", "password", false, Some("DB_PASSWORD")),
        ("sslrootcert", "sslrootcert", false, None),
        ("sslcert", "sslcert", false, None),
        ("sslkey", "sslkey", false, None),
        ("sslpassword", "sslpassword", false, Some("DB_KEY_PASSWORD")),
        ("options", "options", false, None),
    ] {
        let key = keys.spelling(&[format!("database.{name}"), format!("driver.{name}")]);
        let Some(value) = (if is_required { keys.require(&key) } else { keys.get(&key) }) else { continue };
        if own == "host" && value.contains(['/', '@']) {
            keys.refuse(&key, "is not a host's name", "Give a name or an IP address.");
        } else if let ("sslrootcert" | "sslcert" | "sslkey", Err((cause, fix))) =
            (own, keys.environment.permit_file(value.as_ref()))
        {
            keys.refuse(&key, &cause, fix);
        }
        pairs.extend(keys.carry(&key, secret, escape).map(|text| format!("{own}='{text}'")));
    }
    let [mode, ssl, factory] = ["sslmode", "ssl", "sslfactory"]
        .map(|name| keys.spelling(&[format!("database.{name}"), format!("driver.{name}")]));
    keys.choice(&factory, &["org.postgresql.ssl.LibPQFactory", "org.postgresql.ssl.NonValidatingFactory"]);
    if keys.has(&mode) {
        pairs.push(format!(
            "sslmode={}",
            keys.choice(&mode, &["prefer", "disable", "allow", "require", "verify-ca", "verify-full"])
        ));
    } else if keys.flag(&ssl, false) {
        pairs.push("sslmode=verify-full".into());
    }
    pairs.join(" ")
}
