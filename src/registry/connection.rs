//! Sends requests to the nodes of a registry, retries them, and turns failures into faults.
//!
//! Registries differ in their error codes and messages, so the HTTP status decides what a failure means. The one
//! exception is the code with which Karapace refuses references.
//!
//! A parameter named `action` says what a request is for, and completes the sentence "could not ...".

use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::printable;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::settings::Settings;
use crate::support::credentials::ReloadingSecret;
use crate::support::credentials::tls::{self, CertifiedKey};
use crate::support::http_client::{
    self, Authorization, Client, ClientCertificate, ErrorKind, Options, Reply, Request, Trust,
};

const TIMEOUT: Duration = Duration::from_secs(20);
/// A request is tried at least this often, and at least once on each node. Every request is safe to repeat.
const MIN_ATTEMPTS: usize = 3;
/// The pause before a node is tried again.
const RETRY_PAUSE: Duration = Duration::from_millis(300);
const MAX_REPLY_BYTES: u64 = 8 << 20;
const MAX_MESSAGE_CHARS: usize = 500;
/// Karapace's error code for a format in which it does not support references.
const REFERENCES_NOT_SUPPORTED: u64 = 44302;
const MEDIA_TYPE: &str = "application/vnd.schemaregistry.v1+json";

/// A URL that ends in this leaves it to Outfall to find the version of the API.
pub const APICURIO_PATH: &str = "/apis/ccompat";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Confluent,
    /// Version 2 of Apicurio's own API, which Apicurio 3 has too.
    Apicurio,
}

pub struct Connection {
    client: Client,
    urls: Vec<String>,
    headers: Vec<(String, String)>,
    /// The version that follows [`APICURIO_PATH`], once it is known.
    found_version: OnceLock<&'static str>,
}

impl Connection {
    pub fn new(settings: &Settings) -> Result<Connection, Fault> {
        let options = client_options(settings)
            .map_err(|cause| Fault::new(Code::Tls, cause, "Correct the files that [registry] names."))?;
        Ok(Connection {
            client: Client::new(options),
            urls: settings.urls.clone(),
            headers: settings.headers.clone(),
            found_version: OnceLock::new(),
        })
    }

    pub fn first_url(&self) -> &str {
        self.urls.first().map_or("", String::as_str)
    }

    /// Returns a fault if the registry is unavailable or denies access. Any other status is left to the caller.
    pub fn call(&self, action: &str, method: &str, path: &str, body: Option<&Value>) -> Result<Reply, Fault> {
        self.call_api(Api::Confluent, action, method, path, body)
    }

    pub fn call_api(
        &self,
        api: Api,
        action: &str,
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Reply, Fault> {
        let node_count = self.urls.len();
        let mut last_fault = Fault::internal("a call without a URL");
        for (attempt, url) in self.urls.iter().cycle().take(node_count.max(MIN_ATTEMPTS)).enumerate() {
            if attempt >= node_count {
                tokio::task::block_in_place(|| std::thread::sleep(RETRY_PAUSE));
            }
            last_fault = match self.send(api, url, method, path, body) {
                Ok(reply) => match reply.status {
                    401 | 403 => return Err(access_denied(action, reply.status)),
                    408 | 429 | 500.. => unavailable(action, &describe_failure(&reply)),
                    // Apicurio answers this when two registrations collide. Any other 409 is about compatibility.
                    409 if reply.message().is_some_and(|text| {
                        text.starts_with("An artifact with ID") && text.contains("already exists")
                    }) =>
                    {
                        unavailable(action, &describe_failure(&reply))
                    }
                    _ => return Ok(reply),
                },
                Err(error) => no_reply(action, &error),
            };
        }
        Err(last_fault)
    }

    fn send(
        &self,
        api: Api,
        url: &str,
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Reply, http_client::Error> {
        let root = match (api, url.rsplit_once(APICURIO_PATH)) {
            (Api::Apicurio, Some((server, _))) => format!("{server}/apis/registry/v2"),
            (Api::Confluent, Some((_, ""))) => {
                if self.found_version.get().is_none() {
                    // Apicurio has v7 since its release 2.4, and has had no v6 since 3.0.
                    let reply =
                        self.client.send_blocking(self.request("GET", &format!("{url}/v7/config"), None))?;
                    if matches!(reply.status, 408 | 429 | 500..) {
                        return Ok(reply);
                    }
                    self.found_version.get_or_init(|| if reply.status == 404 { "v6" } else { "v7" });
                }
                format!("{url}/{}", self.found_version.wait())
            }
            _ => url.to_owned(),
        };
        self.client.send_blocking(self.request(method, &format!("{root}{path}"), body))
    }

    fn request(&self, method: &str, url: &str, body: Option<&Value>) -> Request {
        let mut request =
            Request::new(method, url).header("accept", &format!("{MEDIA_TYPE}, application/json"));
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        match body {
            Some(body) => request.header("content-type", MEDIA_TYPE).body(body.to_string()),
            None => request,
        }
    }
}

/// An error says which certificate file or key file cannot be used.
fn client_options(settings: &Settings) -> Result<Options, String> {
    let mut options = Options::new(TIMEOUT, MAX_REPLY_BYTES);
    if let Some(path) = &settings.ca {
        options.trust = Trust::Cas(tls::read_certificates("CA", path)?);
    }
    if let Some((certificate_file, key_file)) = &settings.client_certificate {
        let password = settings.key_password.as_ref();
        options.client_certificate = Some(read_client_certificate(certificate_file, key_file, password)?);
    }
    options.authorization = match settings.basic_auth.clone() {
        Some((user, password)) => Some(Authorization::Basic { user, password }),
        None if settings.login.is_some() => settings.login.clone().map(Authorization::Login),
        None => settings.token.clone().map(Authorization::Bearer),
    };
    Ok(options)
}

fn read_client_certificate(
    certificate_file: &Path,
    key_file: &Path,
    password: Option<&ReloadingSecret>,
) -> Result<ClientCertificate, String> {
    let password = password.map(ReloadingSecret::get);
    let certified_key = CertifiedKey::read(certificate_file, key_file, password.as_ref())?;
    if let Err(stack) = certified_key.check_usable() {
        return Err(tls::file_problem(
            "certificate",
            certificate_file,
            &format!("cannot be used: {}", tls::first_reason(&stack)),
        ));
    }
    ClientCertificate::new(certified_key)
        .ok_or_else(|| tls::file_problem("key", key_file, "holds a key of an unknown kind"))
}

/// Parses the body of a reply with status 200, and returns a fault for any other status.
pub fn parse_reply<T: DeserializeOwned>(action: &str, reply: &Reply) -> Result<T, Fault> {
    let refused =
        |code, fix: &str| Fault::new(code, format!("could not {action}: {}", describe_failure(reply)), fix);
    match reply.status {
        200 => serde_json::from_slice(&reply.body)
            .map_err(|_| unavailable(action, "the reply is not in a schema registry's format")),
        409 => {
            let fix = format!(
                "The change breaks the subject's compatibility level. `outfall contracts check {}` says how.",
                Fault::FILE
            );
            Err(refused(Code::Contract, &fix))
        }
        422 if refuses_references(reply) => Err(refused(
            Code::Contract,
            "This registry cannot store a schema of this format that refers to other files. Put it all in one file: \
             in JSON Schema under `definitions`, and in Avro where each type is first used.",
        )),
        422 => {
            Err(refused(Code::Contract, "Correct the schema, or check that the registry is not read-only."))
        }
        _ => Err(refused(Code::Registry, "Check that `registry.url` leads straight to the registry's API.")),
    }
}

/// Whether the registry says that it supports no references in the schema's format.
pub fn refuses_references(reply: &Reply) -> bool {
    serde_json::from_slice::<Value>(&reply.body)
        .is_ok_and(|body| body["error_code"] == REFERENCES_NOT_SUPPORTED)
}

fn describe_failure(reply: &Reply) -> String {
    let summary = format!("the registry answers with status {}", reply.status);
    match reply.message() {
        Some(message) => format!("{summary} ({})", excerpt(&message)),
        None => summary,
    }
}

/// Shortens and escapes a message from the registry, so that it can be part of a fault.
pub fn excerpt(message: &str) -> String {
    let start: String = message.trim_end_matches('.').chars().take(MAX_MESSAGE_CHARS).collect();
    printable(start.as_bytes())
}

pub fn unavailable(action: &str, reason: &str) -> Fault {
    Fault::new(
        Code::RegistryUnavailable,
        format!("could not {action}: {reason}"),
        "Check `registry.url`, and that the registry is running.",
    )
}

fn access_denied(action: &str, status: u16) -> Fault {
    Fault::new(
        Code::Registry,
        format!("could not {action}: the registry denies it with status {status}"),
        "Check the credentials under [registry], and their permissions on this subject. \
         With `register = false`, read permission is enough.",
    )
}

fn no_reply(action: &str, error: &http_client::Error) -> Fault {
    let reason = excerpt(&error.to_string());
    match error.kind {
        ErrorKind::IllegalRequest => Fault::new(
            Code::Registry,
            "a header for the registry is not legal in HTTP",
            "Correct `token` or `headers` under [registry].",
        ),
        ErrorKind::Certificate => Fault::new(
            Code::Tls,
            format!("could not {action}: {reason}"),
            "Under [registry], set `ca` to the registry's CA. \
             If the registry requires a client certificate, also set `certificate` and `key`.",
        ),
        _ => unavailable(action, &reason),
    }
}
