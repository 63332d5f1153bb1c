//! The `[registry]` section of a connector file.

use std::path::PathBuf;

use outfall_core::capture::derived::IdForm;

use crate::support::credentials::ReloadingSecret;
use crate::support::urls::crosses_network_unencrypted;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The URLs of the registry's nodes, in the order in which they are tried.
    pub urls: Vec<String>,
    /// Whether a run may register new schemas. If not, it only looks up existing ones.
    pub may_register: bool,
    /// How records name their derived schemas.
    pub id_form: IdForm,
    /// The user and password for HTTP basic authentication. They take precedence over `token`.
    pub basic_auth: Option<(String, ReloadingSecret)>,
    /// The same as `user:password`, for a secret store that keeps the two together.
    pub login: Option<ReloadingSecret>,
    pub token: Option<ReloadingSecret>,
    /// Extra headers for every request.
    pub headers: Vec<(String, String)>,
    /// A file of CAs to trust instead of the system's.
    pub ca: Option<PathBuf>,
    /// The certificate file and the key file for mutual TLS.
    pub client_certificate: Option<(PathBuf, PathBuf)>,
    pub key_password: Option<ReloadingSecret>,
}

impl Settings {
    /// Warns if a password or token would be sent to another machine without TLS.
    pub fn warning(&self) -> Option<String> {
        let has_credentials = self.basic_auth.is_some() || self.login.is_some() || self.token.is_some();
        if has_credentials && self.urls.iter().any(|url| crosses_network_unencrypted(url)) {
            Some("the registry's login crosses the network in the clear. Use https in `registry.url`.".into())
        } else {
            None
        }
    }

    /// Whether any of the settings contains `text`.
    pub fn mentions(&self, text: &str) -> bool {
        // The debug form shows every setting except the secrets.
        let password = self.basic_auth.as_ref().map(|(_user, password)| password);
        let mut secrets =
            password.into_iter().chain(&self.login).chain(&self.token).chain(&self.key_password);
        secrets.any(|secret| secret.initial().contains(text)) || format!("{self:?}").contains(text)
    }
}
