//! An OAuth issuer on loopback, whose tokens are JWTs that the secured broker validates.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use openssl::hash::MessageDigest;
use openssl::pkey::{PKey, Private};
use openssl::rsa::Rsa;
use openssl::sign::Signer;
use serde_json::json;

use super::aws::{answer_http, serve};
use super::{Certificate, password_of};

/// The `iss` and `aud` claims that the broker expects.
pub const ISSUER_NAME: &str = "https://issuer.test";
pub const AUDIENCE: &str = "kafka";

/// All issuers sign with this key, so that one broker accepts the tokens of them all.
static SIGNING_KEY: LazyLock<PKey<Private>> = LazyLock::new(new_signing_key);

pub fn new_signing_key() -> PKey<Private> {
    PKey::from_rsa(Rsa::generate(2048).unwrap()).unwrap()
}

/// The JSON Web Key Set with which the broker checks signatures.
pub fn key_set() -> String {
    let rsa = SIGNING_KEY.rsa().unwrap();
    let [n, e] = [rsa.n(), rsa.e()].map(|number| BASE64_URL_SAFE_NO_PAD.encode(number.to_vec()));
    json!({ "keys": [{ "kty": "RSA", "use": "sig", "alg": "RS256", "kid": "only", "n": n, "e": e }] })
        .to_string()
}

/// A token endpoint for one client. It runs until the test process ends.
pub struct Issuer {
    pub token_url: String,
    state: Arc<Mutex<IssuerState>>,
}

/// What a test can change in an issuer, and what the issuer has seen.
pub struct IssuerState {
    /// The client's id, which is also the subject of its tokens.
    client: String,
    /// The secret as the `Authorization` header must have it. At first it is [`password_of`] the client.
    pub secret: String,
    pub lifetime_seconds: i64,
    pub signing_key: PKey<Private>,
    /// While this is set, the issuer closes each connection without an answer.
    pub is_down: bool,
    /// The form of each request that got a token.
    pub granted: Vec<BTreeMap<String, String>>,
}

impl Issuer {
    /// Starts an issuer that speaks HTTPS with the `certificate`, or HTTP without one.
    pub fn start(client: &str, certificate: Option<&Certificate>) -> Issuer {
        let state = Arc::new(Mutex::new(IssuerState {
            client: client.to_owned(),
            secret: password_of(client),
            lifetime_seconds: 600,
            signing_key: SIGNING_KEY.clone(),
            is_down: false,
            granted: Vec::new(),
        }));
        let acceptor = certificate.map(Certificate::acceptor);
        let shared = state.clone();
        let port = serve(move |socket| {
            if shared.lock().unwrap().is_down {
                return None;
            }
            let answer = |request: &str| shared.lock().unwrap().answer(request);
            match &acceptor {
                Some(acceptor) => answer_http(acceptor.accept(socket).ok()?, answer),
                None => answer_http(socket, answer),
            }
        });
        let scheme = if certificate.is_some() { "https" } else { "http" };
        Issuer { token_url: format!("{scheme}://127.0.0.1:{port}/token"), state }
    }

    pub fn state(&self) -> MutexGuard<'_, IssuerState> {
        self.state.lock().unwrap()
    }
}

impl IssuerState {
    fn answer(&mut self, request: &str) -> (u16, String) {
        let (head, body) = request.split_once("\r\n\r\n").unwrap_or_default();
        let header = |wanted: &str| {
            let mut headers = head.lines().filter_map(|line| line.split_once(": "));
            headers.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map_or("", |(_, value)| value)
        };
        if !head.starts_with("POST /token ") {
            return (404, String::new());
        }
        let login = BASE64_STANDARD.encode(format!("{}:{}", self.client, self.secret));
        if header("authorization") != format!("Basic {login}") {
            // The description has a secret in it, to show that Outfall does not repeat it.
            return (401, json!({ "error": "invalid_client", "error_description": self.secret }).to_string());
        }
        let form: BTreeMap<_, _> = form_urlencoded::parse(body.as_bytes()).into_owned().collect();
        let is_form = header("content-type") == "application/x-www-form-urlencoded";
        if !is_form || form.get("grant_type").is_none_or(|grant| grant != "client_credentials") {
            return (400, json!({ "error": "unsupported_grant_type" }).to_string());
        }
        let token = self.sign(form.get("audience").map_or(AUDIENCE, String::as_str));
        self.granted.push(form);
        (
            200,
            json!({ "access_token": token, "token_type": "Bearer", "expires_in": self.lifetime_seconds })
                .to_string(),
        )
    }

    fn sign(&self, audience: &str) -> String {
        let now = jiff::Timestamp::now().as_second();
        let expiry = now + self.lifetime_seconds;
        let header = json!({ "alg": "RS256", "kid": "only" });
        let claims =
            json!({ "iss": ISSUER_NAME, "aud": audience, "sub": self.client, "iat": now, "exp": expiry });
        let content = [header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let mut signer = Signer::new(MessageDigest::sha256(), &self.signing_key).unwrap();
        let signature = signer.sign_oneshot_to_vec(content.as_bytes()).unwrap();
        format!("{content}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
    }
}
