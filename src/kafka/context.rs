//! What a client has complained of. A refused login or certificate shows only here, while the call
//! that needed it times out.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use outfall_core::fault::{Code, Fault};
use outfall_core::text::printable;
use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Kafka};

use super::error::{code_of, fault};
use super::security;
use super::settings::Settings;

/// librdkafka repeats a complaint that still holds every 30 s.
const REFUSAL_LIFE: Duration = Duration::from_secs(35);
/// A login or a handshake that failed with one of these was cut short or put off, and not refused.
const PASSING: [&str; 5] =
    ["Local: ", "unexpected eof", "Disconnected", "Cannot change principals", "Too many connects"];

pub struct Context {
    settings: Settings,
    /// Of the secrets that the client was made with.
    fingerprint: [u8; 32],
    has_logged_in: AtomicBool,
    heard: Mutex<Heard>,
}

#[derive(Default)]
struct Heard {
    last: Option<String>,
    refusal: Option<LoginError>,
    denied_topic: Option<String>,
    is_group_denied: bool,
}

#[derive(Clone)]
struct LoginError {
    /// Of a certificate, or else of a login.
    is_tls: bool,
    reason: String,
    at: Instant,
}

impl Context {
    /// To be made before the client's configuration, so that a secret that changes meanwhile counts as changed.
    pub fn new(settings: &Settings) -> Context {
        Context {
            settings: settings.clone(),
            fingerprint: security::fingerprint(&settings.properties),
            has_logged_in: AtomicBool::new(false),
            heard: Mutex::default(),
        }
    }

    fn heard(&self) -> MutexGuard<'_, Heard> {
        self.heard.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn note(&self, code: Kafka, reason: &str) {
        let (reason, mut heard) = (printable(reason.as_bytes()), self.heard());
        tracing::debug!("librdkafka: {reason}");
        // TLS 1.3 refuses a client's certificate only after the handshake has seemed to pass.
        let is_tls = code == Kafka::SSL || (reason.contains("SSL routines") && reason.contains(" alert "));
        let is_refusal = is_tls || matches!(code, Kafka::Authentication | Kafka::SaslAuthenticationFailed);
        match code {
            Kafka::AllBrokersDown => {}
            Kafka::GroupAuthorizationFailed => heard.is_group_denied = true,
            _ if is_refusal && !PASSING.iter().any(|words| reason.contains(words)) => {
                heard.refusal = Some(LoginError { is_tls, reason, at: Instant::now() })
            }
            _ => heard.last = Some(reason),
        }
    }

    /// Only a log line tells which topic a transaction was denied, and why a broker may have hung up.
    pub fn note_log(&self, facility: &str, line: &str) {
        let line = printable(line.as_bytes());
        tracing::debug!("librdkafka: {line}");
        if facility == "ADDPARTS" && line.contains("Topic authorization failed") {
            self.heard().denied_topic = line.split('"').nth(1).map(str::to_owned);
        } else if facility == "FAIL" && line.contains("security.protocol") {
            self.heard().last = Some(line);
        }
    }

    pub fn note_login(&self) {
        self.has_logged_in.store(true, SeqCst);
        self.heard().refusal = None;
    }

    fn refusal(&self) -> Option<LoginError> {
        self.heard().refusal.clone().filter(|refusal| refusal.at.elapsed() < REFUSAL_LIFE)
    }

    /// Whether a broker has lately refused this client's login, or either has refused the other's certificate.
    pub fn is_refused(&self) -> bool {
        self.refusal().is_some()
    }

    pub fn denied_topic(&self) -> Option<String> {
        self.heard().denied_topic.clone()
    }

    pub fn is_group_denied(&self) -> bool {
        self.heard().is_group_denied
    }

    /// `doing` completes "could not ...".
    pub fn fault(&self, doing: &str, code: Kafka, detail: &str) -> Fault {
        let plain = fault(&self.settings, doing, code, detail);
        if plain.code != Code::KafkaUnavailable {
            return plain;
        }
        let last = self.heard().last.clone();
        match (self.refusal(), last) {
            (Some(refusal), _) => self.explain(doing, refusal),
            (None, Some(reason)) => fault(&self.settings, doing, code, &reason),
            (None, None) => plain,
        }
    }

    fn explain(&self, doing: &str, LoginError { is_tls, reason, .. }: LoginError) -> Fault {
        let signer = self.settings.signer.as_ref().filter(|_| !is_tls).inspect(|signer| signer.doubt());
        let may_be_stale = self.fingerprint != security::fingerprint(&self.settings.properties)
            || (signer.is_some() && self.has_logged_in.load(SeqCst));
        let (code, fix) = match (is_tls, signer) {
            _ if may_be_stale => {
                (Code::KafkaUnavailable, "Outfall connects again, with the secrets as they are now.")
            }
            (true, _) => (
                Code::Tls,
                "In [kafka.properties], ssl.ca.location must hold the CA of the brokers, whose certificates must name their advertised hosts. \
                 Brokers that ask for a certificate need ssl.certificate.location and ssl.key.location.",
            ),
            (false, Some(_)) => (
                Code::KafkaDenied,
                "Grant the AWS identity kafka-cluster:Connect on cluster/NAME/UUID. \
                 Check too that the brokers' port is the one for IAM (9098 or 9198), and that the region and this machine's clock are right.",
            ),
            (false, None) => (
                Code::KafkaDenied,
                "Check sasl.mechanism, sasl.username and sasl.password in [kafka.properties].",
            ),
        };
        Fault::new(code, format!("could not {doing}: {reason}"), fix)
    }
}

impl ClientContext for Context {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, line: &str) {
        self.note_log(facility, line);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.note(code_of(&error), reason);
    }
}

impl ConsumerContext for Context {}
