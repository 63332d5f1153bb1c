//! Detects that Postgres would treat Outfall as a synchronous standby. `wire/reporter.rs` explains the danger.

use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use crate::postgres::session::Session;

/// Reads the current `synchronous_standby_names`, and fails if it matches Outfall.
pub async fn check(session: &Session) -> Result<(), Fault> {
    let sql = "SELECT current_setting('synchronous_standby_names'), current_setting('application_name')";
    let row = session.query_one("read synchronous_standby_names", sql).await?;
    let setting: String = row.get(0)?;
    let application_name: String = row.get(1)?;
    match problem(&setting, &application_name) {
        Some(fault) => Err(fault),
        None => Ok(()),
    }
}

/// Returns a fault if `setting`, a value of `synchronous_standby_names`, matches `application_name`.
pub fn problem(setting: &str, application_name: &str) -> Option<Fault> {
    matches_name(setting, application_name).then(|| {
        Fault::new(
            Code::SynchronousStandby,
            format!(
                "synchronous_standby_names is {}, so Postgres would take Outfall for a synchronous standby: \
                 commits would wait for Kafka, and would count as safe without being on a replica",
                quoted(setting)
            ),
            "List the real standbys by name in synchronous_standby_names, and reload Postgres.",
        )
    })
}

/// The setting is a list such as `a, b`, `2 (a, b)` or `ANY 1 (a, b)`. A `*` matches every name.
fn matches_name(setting: &str, application_name: &str) -> bool {
    let list = setting.split_once('(').map_or(setting, |(_, list)| list.trim_end().trim_end_matches(')'));
    list.split(',')
        .map(|name| name.trim().trim_matches('"'))
        .any(|name| name == "*" || name.eq_ignore_ascii_case(application_name))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_wildcard_or_our_name_makes_us_a_synchronous_standby() {
        let cases = [
            ("", false),
            ("*", true),
            ("a, b", false),
            ("ANY 1 (a, \"Outfall\")", true),
            ("2(a,*) ", true),
            ("outfall2", false),
        ];
        for (setting, expected) in cases {
            assert_eq!(super::matches_name(setting, "outfall"), expected, "{setting}");
        }
    }
}
