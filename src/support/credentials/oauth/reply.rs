//! Reads the reply of a token endpoint. No fault quotes the reply, which could repeat the client's secret.

use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use outfall_core::fault::{Code, Fault};
use outfall_core::secret::Secret;
use serde_json::Value;

/// The lifetime of a token for which the issuer gives none.
const DEFAULT_LIFETIME: Duration = Duration::from_secs(5 * 60);
/// A token with a longer lifetime is treated as if it had this one.
const MAX_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);

pub const UNAVAILABLE_FIX: &str =
    "If this continues, check that the issuer is up, and that the URL of its token endpoint can be reached.";
const URL_FIX: &str = "Check that the URL is the issuer's token endpoint. Outfall follows no redirect.";
const CREDENTIALS_FIX: &str = "Check the client's id and secret. If either has a character such as + or %, the issuer may \
    need sasl.oauthbearer.header.urlencode=true.";
const GRANT_FIX: &str = "At the issuer, allow this client the grant \"client_credentials\".";
const SCOPE_FIX: &str = "Check the scope and the audience, and that the issuer allows them for this client.";

/// The error codes of RFC 6749 and RFC 8707, each with its fix.
const KNOWN_ERRORS: [(&str, &str); 8] = [
    ("invalid_client", CREDENTIALS_FIX),
    ("invalid_grant", CREDENTIALS_FIX),
    (
        "unauthorized_client",
        "Check the client's id and secret, and that it may use the grant \"client_credentials\".",
    ),
    ("unsupported_grant_type", GRANT_FIX),
    ("access_denied", "Check the client's id and secret, the scope and the audience."),
    ("invalid_request", SCOPE_FIX),
    ("invalid_scope", SCOPE_FIX),
    ("invalid_target", SCOPE_FIX),
];

pub struct IssuedToken {
    pub text: Secret,
    pub expires_at: SystemTime,
}

/// `sent_at` is the time of the request, from which the token's lifetime is counted.
pub fn read(status: u16, body: &[u8], sent_at: SystemTime) -> Result<IssuedToken, Fault> {
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    if !(200..300).contains(&status) {
        return Err(refusal(status, &body));
    }
    let text = body["access_token"].as_str().unwrap_or_default().trim();
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Fault::new(Code::OauthDenied, "its reply has no access token", URL_FIX));
    }
    let stated = seconds(&body["expires_in"]).filter(|lifetime| !lifetime.is_zero());
    let claimed = claimed_lifetime(text, sent_at);
    let lifetime = match (stated, claimed) {
        // A gateway that caches replies repeats `expires_in`, so the token's own claim can be the shorter one.
        (Some(stated), Some(claimed)) if !claimed.is_zero() => stated.min(claimed),
        // If the claim is in the past, this machine's clock is ahead, and the broker may still accept the token.
        (Some(stated), _) => stated,
        (None, Some(claimed)) if claimed.is_zero() => {
            let fix = "Check the clocks of this machine and of the issuer.";
            return Err(Fault::new(Code::OauthDenied, "its token has already expired", fix));
        }
        (None, claimed) => claimed.unwrap_or(DEFAULT_LIFETIME),
    };
    Ok(IssuedToken { text: Secret::new(text), expires_at: sent_at + lifetime.min(MAX_LIFETIME) })
}

fn refusal(status: u16, body: &Value) -> Fault {
    let cause = format!("it answered with HTTP status {status}");
    let known_error = KNOWN_ERRORS.iter().find(|(name, _)| body["error"] == *name);
    match (status, known_error) {
        (408 | 429 | 500.., _) => Fault::new(Code::OauthUnavailable, cause, UNAVAILABLE_FIX),
        (_, Some((name, fix))) => {
            Fault::new(Code::OauthDenied, format!("{cause} and the error {name}"), *fix)
        }
        (400 | 401 | 403, None) => Fault::new(Code::OauthDenied, cause, CREDENTIALS_FIX),
        (_, None) => Fault::new(Code::OauthDenied, cause, URL_FIX),
    }
}

/// If the token is a JWT, the time from `now` until its `exp` claim. That is zero if the claim is in the past.
fn claimed_lifetime(token: &str, now: SystemTime) -> Option<Duration> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let claims: Value = serde_json::from_slice(&claims).ok()?;
    let now = now.duration_since(SystemTime::UNIX_EPOCH).ok()?;
    Some(seconds(&claims["exp"])?.saturating_sub(now))
}

/// Reads a number of seconds, which some issuers send as a string.
fn seconds(value: &Value) -> Option<Duration> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())?;
    Duration::try_from_secs_f64(number).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const NOW_SECONDS: u64 = 1_000_000;

    fn now() -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(NOW_SECONDS)
    }

    fn jwt(expiry: u64) -> String {
        format!("e30.{}.c2ln", BASE64_URL_SAFE_NO_PAD.encode(json!({ "exp": expiry }).to_string()))
    }

    #[test]
    fn a_token_lasts_as_long_as_both_the_reply_and_the_token_say() {
        for (token, expires_in, expected_seconds) in [
            ("opaque".to_owned(), json!(60), 60),
            ("opaque".to_owned(), json!("60"), 60),
            ("opaque".to_owned(), json!(null), 300),
            ("opaque".to_owned(), json!(-1), 300),
            ("opaque".to_owned(), json!(1e18), 86_400),
            (jwt(NOW_SECONDS + 40), json!(null), 40),
            (jwt(NOW_SECONDS + 40), json!(60), 40),
            (jwt(NOW_SECONDS + 90), json!(60), 60),
            (jwt(NOW_SECONDS - 5), json!(60), 60),
        ] {
            let body = json!({ "access_token": token, "expires_in": expires_in }).to_string();
            let issued = read(200, body.as_bytes(), now()).unwrap();
            assert_eq!(issued.text.expose(), token);
            assert_eq!(issued.expires_at, now() + Duration::from_secs(expected_seconds), "{body}");
        }
    }

    #[test]
    fn a_reply_without_a_usable_token_is_classified_and_never_quoted() {
        let expired = json!({ "access_token": jwt(NOW_SECONDS) }).to_string();
        for (status, body, code, words) in [
            (503, "hunter2", Code::OauthUnavailable, "503"),
            (429, r#"{"error":"access_denied"}"#, Code::OauthUnavailable, "429"),
            (
                401,
                r#"{"error":"invalid_client","error_description":"hunter2"}"#,
                Code::OauthDenied,
                "id and secret",
            ),
            (400, r#"{"error":"invalid_scope"}"#, Code::OauthDenied, "invalid_scope"),
            (400, r#"{"error":"hunter2"}"#, Code::OauthDenied, "400"),
            (302, "", Code::OauthDenied, "no redirect"),
            (200, "<html>hunter2", Code::OauthDenied, "no access token"),
            (200, "[]", Code::OauthDenied, "no access token"),
            (200, r#"{"access_token":"hunter2\u0001a=b"}"#, Code::OauthDenied, "no access token"),
            (200, &expired, Code::OauthDenied, "expired"),
        ] {
            let fault = read(status, body.as_bytes(), now()).err().unwrap();
            assert_eq!(fault.code, code, "{body}");
            assert!(fault.to_string().contains(words) && !fault.to_string().contains("hunter2"), "{fault}");
        }
    }
}
