//! Decides which of the worker's Kafka settings a connector inherits.
//!
//! A connector has either the worker's whole login or its own credentials, and never a mixture. So a config from
//! the API cannot send the worker's client secret to another token endpoint, or get the worker's tokens for another
//! scope. A connector with its own credentials inherits only where they go: the mechanism and the issuer.

use crate::kafka::oauth_settings::{ISSUER_SETTINGS, TOKEN_URL};
use crate::kafka::properties::Properties;
use crate::kafka::security::{MECHANISM, TLS_ALTERNATIVES, is_login_setting, lowercase_value};

/// Adds the settings that `own` inherits from `worker`, and returns whether the connector uses the worker's login.
///
/// `sets_auth` says whether the file has the key `auth`, with which it inherits nothing of that login.
pub fn inherit(own: &mut Properties, worker: &Properties, sets_auth: bool) -> bool {
    let has_other_mechanism =
        own.contains_key(MECHANISM) && lowercase_value(own, MECHANISM) != lowercase_value(worker, MECHANISM);
    let has_own_credentials = own.keys().any(|name| is_login_setting(name) && name != MECHANISM);
    let uses_workers_mechanism = !sets_auth && !has_other_mechanism;
    let uses_workers_issuer = uses_workers_mechanism && !own.contains_key(TOKEN_URL);
    let uses_workers_login = uses_workers_mechanism && !has_own_credentials;

    let may_inherit = |name: &str| match name {
        MECHANISM => uses_workers_mechanism,
        _ if ISSUER_SETTINGS.contains(&name) => uses_workers_issuer,
        _ if is_login_setting(name) => uses_workers_login,
        _ => true,
    };
    let mut inherited = worker.clone();
    inherited.retain(|name, _| may_inherit(name) && !is_overridden(name, own));
    own.append(&mut inherited);
    uses_workers_login
}

/// Whether `own` has this setting, or another one for the same thing.
fn is_overridden(name: &str, own: &Properties) -> bool {
    let groups = TLS_ALTERNATIVES.iter().filter(|group| group.contains(&name));
    own.contains_key(name) || groups.copied().flatten().any(|other| own.contains_key(*other))
}
