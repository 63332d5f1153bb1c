//! Connects a new client: gives it a token if it needs one, and waits for a broker's first answer.
//!
//! A background task pushes new tokens to the client. librdkafka's callback for tokens is not used, because
//! it runs only while the client is polled. Nothing polls an admin client, or a client in a blocking call.

use std::time::{Duration, Instant, SystemTime};

use outfall_core::fault::Fault;
use outfall_core::text::quoted;
use rdkafka::ClientConfig;
use rdkafka::config::FromClientConfigAndContext;
use rdkafka::error::RDKafkaErrorCode as Kafka;
use tracing::Instrument;

use super::context::Context;
use super::ffi::KafkaClient;
use super::settings::Settings;
use super::shared::{Shared, Weak};
use super::token_source::TokenSource;
use super::topics::METADATA_TIMEOUT;

const ERROR_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// After one broker has rejected a client, the other brokers have this long to answer.
const GRACE_PERIOD: Duration = Duration::from_millis(500);
const MIN_RENEWAL_PAUSE: Duration = Duration::from_millis(100);
/// A token is renewed at least this often, even if the wall clock jumps.
const MAX_RENEWAL_PAUSE: Duration = Duration::from_secs(60);
const FAILED_RENEWAL_PAUSE: Duration = Duration::from_secs(2);

/// Creates a client as [`Shared::create`] does, and waits until a broker has accepted its login.
/// This writes nothing, and needs no other permission.
pub async fn connect<T: KafkaClient + FromClientConfigAndContext<Context>>(
    settings: &Settings,
    configure: impl FnOnce() -> ClientConfig,
) -> Result<Shared<T>, Fault> {
    let client = Shared::<T>::create(settings, configure)?;
    if let Some(source) = &settings.tokens {
        let token = source.token().await?;
        client.client_ref().set_token(&token, source.extensions());
        let renewal = renew_tokens(source.clone(), client.downgrade(), pause_until(token.renew_at));
        tokio::spawn(renewal.in_current_span());
    }
    let started_at = Instant::now();
    let ping = |client: &T| client.client_ref().ping(METADATA_TIMEOUT);
    if call_unless(&client, Context::is_login_rejected, ping).await? != Some(true) {
        let action = format!("reach Kafka at {}", quoted(&settings.brokers));
        // librdkafka reports no error when a broker hangs up, so only the quick failure shows it.
        let (code, detail) = if started_at.elapsed() < METADATA_TIMEOUT / 2 {
            (
                Kafka::BrokerTransportFailure,
                "the broker hung up, as it does when its port expects SASL or TLS",
            )
        } else {
            (Kafka::OperationTimedOut, "")
        };
        return Err(client.context().fault(&action, code, detail));
    }
    client.context().record_successful_login();
    Ok(client)
}

/// Like [`Shared::call`], but stops waiting and returns `None` soon after `should_give_up` becomes true.
///
/// The client must have no records in flight, because watching its errors discards its other events.
pub async fn call_unless<T: KafkaClient, R: Send + 'static>(
    client: &Shared<T>,
    should_give_up: fn(&Context) -> bool,
    call: impl FnOnce(&T) -> R + Send + 'static,
) -> Result<Option<R>, Fault> {
    let give_up = async {
        while !should_give_up(client.context()) {
            tokio::time::sleep(ERROR_POLL_INTERVAL).await;
            client.client_ref().collect_errors();
        }
        tokio::time::sleep(GRACE_PERIOD).await;
    };
    let outcome = tokio::select! {
        answer = client.call(call) => answer.map(Some),
        () = give_up => Ok(None),
    };
    client.client_ref().collect_errors();
    outcome
}

fn pause_until(renew_at: SystemTime) -> Duration {
    let remaining = renew_at.duration_since(SystemTime::now()).unwrap_or_default();
    remaining.clamp(MIN_RENEWAL_PAUSE, MAX_RENEWAL_PAUSE)
}

/// Keeps the client's token fresh until the client is closed.
///
/// A failed renewal is retried but not reported. If the token expires, a broker rejects the client and the
/// run ends. The next run then reports why it cannot get a token.
async fn renew_tokens<T: KafkaClient>(source: TokenSource, client: Weak<T>, mut pause: Duration) {
    loop {
        tokio::time::sleep(pause).await;
        if client.upgrade().is_none() {
            return;
        }
        let token = source.token().await;
        pause = match (token, client.upgrade()) {
            (Ok(token), Some(client)) if client.client_ref().set_token(&token, source.extensions()) => {
                pause_until(token.renew_at)
            }
            _ => FAILED_RENEWAL_PAUSE,
        };
    }
}
