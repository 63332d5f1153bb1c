//! Refuses the options whose meaning depends on Debezium's release in a way that Outfall must not guess.

use outfall_core::text::quoted;

use super::older_spellings;
use super::option_reader::OptionReader;
use super::release::{PLUGIN_VERSION, V2_0};

/// Refuses a list under its old name, if the release ignores that name and so publishes more than the list allows.
pub fn check_list_names(reader: &mut OptionReader<'_>) {
    let Some(release) = reader.release.filter(|release| *release >= V2_0) else { return };
    for (current, older) in older_spellings::renamed_lists() {
        if reader.is_set(older) && !reader.is_set(current) {
            let fix =
                format!("To publish what Debezium does, remove it. To apply it, rename it to \"{current}\".");
            reader.refuse(older, &format!("is ignored by Debezium {release}"), &fix);
        }
    }
}

/// Call this if the records depend on the release, and that is not known. `difference` follows the name of `key`.
///
/// A config from the API gets only a warning, because it is for the release that the API reports.
pub fn require(reader: &mut OptionReader<'_>, key: &str, difference: &str) {
    let fix = format!(
        "State the release that runs this config, with --debezium-version, or with {} in the config.",
        quoted(reader.name_in_file(PLUGIN_VERSION))
    );
    if reader.environment.is_from_api {
        reader.warn(&format!("{} {difference}. {fix}", quoted(key)));
    } else {
        reader.refuse(key, difference, &fix);
    }
}
