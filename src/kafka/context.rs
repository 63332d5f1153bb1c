//! Collects the errors that a client reports in the background, and uses them to explain a failed call.
//!
//! A rejected login or certificate shows only in these errors. The call that needed the connection just
//! times out.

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

use super::codec_log::{self, Codecs};
use super::error::{code_of, fault};
use super::settings::Settings;
use super::{error_text, security};

/// How long a rejected login is remembered. librdkafka repeats an error that persists every 30 s.
const LOGIN_ERROR_LIFETIME: Duration = Duration::from_secs(35);

pub struct Context {
    settings: Settings,
    /// The fingerprint of the secrets at the time when the client was created.
    secrets_fingerprint: [u8; 32],
    has_logged_in: AtomicBool,
    errors: Mutex<Errors>,
    codecs: Mutex<Codecs>,
}

#[derive(Default)]
struct Errors {
    /// The text of the latest error that has no field of its own below.
    latest: Option<String>,
    login: Option<LoginError>,
    denied_topic: Option<String>,
    is_group_denied: bool,
}

#[derive(Clone)]
struct LoginError {
    /// Whether a certificate was rejected, as opposed to a SASL login.
    is_tls: bool,
    reason: String,
    reported_at: Instant,
}

impl Context {
    /// Call this before building the client's configuration. A secret that changes between the two then
    /// counts as changed, so a rejected login is retried.
    pub fn new(settings: &Settings) -> Context {
        Context {
            settings: settings.clone(),
            secrets_fingerprint: security::fingerprint(&settings.properties),
            has_logged_in: AtomicBool::new(false),
            errors: Mutex::default(),
            codecs: Mutex::default(),
        }
    }

    fn errors(&self) -> MutexGuard<'_, Errors> {
        self.errors.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn codecs(&self) -> MutexGuard<'_, Codecs> {
        self.codecs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn record_error(&self, code: Kafka, reason: &str) {
        let reason = printable(reason.as_bytes());
        let mut errors = self.errors();
        tracing::debug!("librdkafka: {reason}");
        let is_tls = code == Kafka::SSL || error_text::is_tls_alert(&reason);
        let is_about_login =
            is_tls || matches!(code, Kafka::Authentication | Kafka::SaslAuthenticationFailed);
        match code {
            // Each broker's own error comes before this one, and is more specific.
            Kafka::AllBrokersDown => {}
            Kafka::GroupAuthorizationFailed => errors.is_group_denied = true,
            _ if is_about_login && !error_text::is_transient_login_failure(&reason) => {
                errors.login = Some(LoginError { is_tls, reason, reported_at: Instant::now() });
            }
            _ => errors.latest = Some(reason),
        }
    }

    pub fn record_log(&self, facility: &str, line: &str) {
        self.codecs().extend(codec_log::in_log_line(line));
        let line = printable(line.as_bytes());
        tracing::debug!("librdkafka: {line}");
        if let Some(topic) = error_text::denied_topic(facility, &line) {
            self.errors().denied_topic = Some(topic.to_owned());
        }
    }

    pub fn record_successful_login(&self) {
        self.has_logged_in.store(true, SeqCst);
        self.errors().login = None;
    }

    fn recent_login_error(&self) -> Option<LoginError> {
        self.errors().login.clone().filter(|error| error.reported_at.elapsed() < LOGIN_ERROR_LIFETIME)
    }

    /// Whether a broker has recently rejected this client's login, or either side has rejected the other's
    /// certificate.
    pub fn is_login_rejected(&self) -> bool {
        self.recent_login_error().is_some()
    }

    /// The topic that a transaction of this client was not allowed to write to.
    pub fn denied_topic(&self) -> Option<String> {
        self.errors().denied_topic.clone()
    }

    /// Whether a broker has denied this client access to its consumer group.
    pub fn is_group_denied(&self) -> bool {
        self.errors().is_group_denied
    }

    /// The fault for a failed call. If the call's error only says that Kafka is unavailable, the background
    /// errors supply the reason. `action` completes the sentence "could not ...".
    pub fn fault(&self, action: &str, code: Kafka, detail: &str) -> Fault {
        let plain_fault = fault(&self.settings, action, code, detail);
        if plain_fault.code != Code::KafkaUnavailable {
            return plain_fault;
        }
        // "Broken pipe" only says that the broker hung up. The caller's detail may say why, so it is preferred.
        let is_informative =
            |reason: &String| detail.is_empty() || !error_text::is_write_to_closed_socket(reason);
        let latest = self.errors().latest.clone().filter(is_informative);
        match (self.recent_login_error(), latest) {
            (Some(error), _) => self.login_fault(action, error),
            (None, Some(reason)) => fault(&self.settings, action, code, &reason),
            (None, None) => plain_fault,
        }
    }

    fn login_fault(&self, action: &str, error: LoginError) -> Fault {
        let rejected_tokens = if error.is_tls { None } else { self.settings.tokens.as_ref() };
        if let Some(source) = rejected_tokens {
            source.invalidate();
        }
        let secrets_changed = self.secrets_fingerprint != security::fingerprint(&self.settings.properties);
        let token_may_be_stale = rejected_tokens.is_some() && self.has_logged_in.load(SeqCst);
        let (code, fix) = if secrets_changed || token_may_be_stale {
            (Code::KafkaUnavailable, "Outfall connects again, with the secrets as they are now.")
        } else if error.is_tls {
            (
                Code::Tls,
                "In [kafka.properties], ssl.ca.location or ssl.truststore.location must hold the root CA of the brokers, whose certificates must name their advertised hosts. \
                 Brokers that ask for a certificate need ssl.certificate.location and ssl.key.location, or ssl.keystore.location.",
            )
        } else if let Some(source) = rejected_tokens {
            (Code::KafkaDenied, source.fix_for_refusal())
        } else {
            (
                Code::KafkaDenied,
                "Check sasl.mechanism, sasl.username and sasl.password in [kafka.properties].",
            )
        };
        Fault::new(code, format!("could not {action}: {}", error.reason), fix)
    }
}

impl ClientContext for Context {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, line: &str) {
        self.record_log(facility, line);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.record_error(code_of(&error), reason);
    }
}

impl ConsumerContext for Context {}
