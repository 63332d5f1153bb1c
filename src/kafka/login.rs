//! The start of every client: its token, if it needs one, and a first answer from a broker.
//!
//! Tokens are pushed to a client by a task, and not fetched by librdkafka's callback. That runs only
//! while somebody polls, which nobody does for an admin client or during a blocking call.

use std::time::{Duration, Instant, SystemTime};

use outfall_core::fault::Fault;
use outfall_core::text::quoted;
use rdkafka::admin::AdminClient;
use rdkafka::client::Client;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::RDKafkaErrorCode as Kafka;
use tracing::Instrument;

use super::context::Context;
use super::ffi::{self, RawProducer};
use super::settings::Settings;
use super::threads::{Shared, Weak};
use super::topics::METADATA_TIMEOUT;
use crate::support::credentials::aws::Signer;

const LISTENING_INTERVAL: Duration = Duration::from_millis(20);
/// After one broker's refusal, another has this long to answer.
const GRACE: Duration = Duration::from_millis(500);
const SHORTEST_TOKEN_PAUSE: Duration = Duration::from_millis(100);
/// A token is renewed at least this often, whatever happens to the wall clock.
const LONGEST_TOKEN_PAUSE: Duration = Duration::from_secs(60);
const FAILED_TOKEN_PAUSE: Duration = Duration::from_secs(2);

/// One of rdkafka's kinds of client.
pub trait Kind: Send + Sync + 'static {
    fn base(&self) -> &Client<Context>;
}

impl Kind for RawProducer {
    fn base(&self) -> &Client<Context> {
        self.client()
    }
}

impl Kind for BaseConsumer<Context> {
    fn base(&self) -> &Client<Context> {
        self.client()
    }
}

impl Kind for AdminClient<Context> {
    fn base(&self) -> &Client<Context> {
        self.inner()
    }
}

/// Writes nothing and needs no right beyond the login.
pub async fn log_in<T: Kind>(settings: &Settings, client: T) -> Result<Shared<T>, Fault> {
    let client = Shared::new(client);
    if let Some(signer) = &settings.signer {
        let token = signer.msk_token().await?;
        ffi::set_token(client.base(), &token);
        tokio::spawn(
            renew_tokens(signer.clone(), client.downgrade(), pause_until(token.renew_at)).in_current_span(),
        );
    }
    let (greet, began) = (|client: &T| ffi::greet(client.base(), METADATA_TIMEOUT), Instant::now());
    if call_unless(&client, Context::is_refused, greet).await? != Some(true) {
        let doing = format!("reach Kafka at {}", quoted(&settings.brokers));
        let (code, detail) = match began.elapsed() < METADATA_TIMEOUT / 2 {
            true => (
                Kafka::BrokerTransportFailure,
                "the broker hung up, as it does where its port wants SASL or TLS",
            ),
            false => (Kafka::OperationTimedOut, ""),
        };
        return Err(client.base().context().fault(&doing, code, detail));
    }
    client.base().context().note_login();
    Ok(client)
}

/// A blocking call on a client that has no records in flight. `None`: it was given up as hopeless.
pub async fn call_unless<T: Kind, R: Send + 'static>(
    client: &Shared<T>,
    is_hopeless: fn(&Context) -> bool,
    call: impl FnOnce(&T) -> R + Send + 'static,
) -> Result<Option<R>, Fault> {
    let give_up = async {
        while !is_hopeless(client.base().context()) {
            tokio::time::sleep(LISTENING_INTERVAL).await;
            ffi::listen(client.base());
        }
        tokio::time::sleep(GRACE).await;
    };
    let outcome = tokio::select! { answer = client.call(call) => answer.map(Some), () = give_up => Ok(None) };
    ffi::listen(client.base());
    outcome
}

fn pause_until(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::now())
        .unwrap_or_default()
        .clamp(SHORTEST_TOKEN_PAUSE, LONGEST_TOKEN_PAUSE)
}

/// Ends after the client has. Without a new token, a broker's refusal ends the run, and the next one says why.
async fn renew_tokens<T: Kind>(signer: Signer, client: Weak<T>, mut pause: Duration) {
    loop {
        tokio::time::sleep(pause).await;
        if client.upgrade().is_none() {
            return;
        }
        pause = match (signer.msk_token().await, client.upgrade()) {
            (Ok(token), Some(client)) if ffi::set_token(client.base(), &token) => pause_until(token.renew_at),
            _ => FAILED_TOKEN_PAUSE,
        };
    }
}
