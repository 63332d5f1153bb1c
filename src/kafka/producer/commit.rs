//! The steps that decide what becomes durable: fencing, flushing, committing and aborting.

use std::time::{Duration, Instant};

use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use rdkafka::error::RDKafkaErrorCode as Kafka;

use super::blame::{blame, denied_write, is_refusal};
use super::failure::{Failure, PUBLISHING};
use super::state::Producer;
use crate::kafka::ffi::CallError;
use crate::kafka::settings::Delivery;

/// A long wait is cut into slices of this length. Between them, the producer checks for errors and the run
/// can be stopped.
const WAIT_SLICE: Duration = Duration::from_millis(20);
/// How long a wait lasts if a broker has rejected the login.
const REJECTED_LOGIN_TIMEOUT: Duration = Duration::from_secs(2);
/// How much longer than `transaction.timeout.ms` any other wait lasts.
const TIMEOUT_MARGIN: Duration = Duration::from_secs(2);
const ABORT_TIMEOUT: Duration = Duration::from_secs(1);

impl Producer {
    /// Shuts out every earlier producer of this connector, and settles its open transaction.
    /// Under at-least-once delivery, this does nothing.
    pub async fn fence(&mut self) -> Result<(), Failure> {
        if self.settings.delivery == Delivery::AtLeastOnce {
            return Ok(());
        }
        let mut outcome = self.init_transactions().await;
        if let Err(Failure::Fault(fault @ Fault { code: Code::KafkaUnavailable, .. })) = &mut outcome {
            fault.fix += " A cluster of one broker also needs transaction.state.log.replication.factor=1 and transaction.state.log.min.isr=1.";
        }
        outcome
    }

    /// Repeating the call also makes librdkafka ask a busy coordinator again at once.
    async fn init_transactions(&mut self) -> Result<(), Failure> {
        let started_at = Instant::now();
        loop {
            match self.client.init_transactions(WAIT_SLICE) {
                Ok(()) => return Ok(()),
                Err(error) if error.is_retriable && !self.has_timed_out(started_at) => self.check().await?,
                Err(error) => return Err(self.explain("start Kafka transactions", error).await),
            }
            tokio::task::yield_now().await;
        }
    }

    /// Waits until the brokers have acknowledged every record that was sent.
    pub async fn flush(&mut self) -> Result<(), Failure> {
        let started_at = Instant::now();
        loop {
            // librdkafka requeues a record that was sent after a failed one, and keeps it until it times out.
            if self.has_undelivered_record {
                self.client.purge_queued();
            }
            let is_done = self.client.flush(WAIT_SLICE);
            self.check().await?;
            if is_done {
                self.flush_number += 1;
                self.flushed_at = Instant::now();
                self.window.acknowledge(self.flushed_at);
                self.unacknowledged.clear();
                return Ok(());
            }
            if self.has_timed_out(started_at) {
                return Err(self.fault(PUBLISHING, Kafka::MessageTimedOut, "").into());
            }
            tokio::task::yield_now().await;
        }
    }

    /// Makes every record that was sent durable, and visible to consumers.
    /// After a failure, the transaction may still commit, until the next producer has fenced this one.
    pub async fn commit(&mut self) -> Result<(), Failure> {
        self.flush().await?;
        if !std::mem::take(&mut self.in_transaction) {
            return Ok(());
        }
        self.commit_transaction().await?;
        // librdkafka keeps one epoch across transactions. So a late copy of the commit request would commit
        // the first half of the next transaction. Only a new epoch makes that copy harmless.
        if self.client.requests().has_unanswered_end_txn() {
            let cause = "a request to commit a Kafka transaction went unanswered and was sent again";
            let fix = "Outfall starts a new producer, so that the first copy can do no harm.";
            return Err(Fault::new(Code::KafkaUnavailable, cause, fix).into());
        }
        Ok(())
    }

    /// librdkafka's commit must not be repeated, so this wait cannot be cut into several calls.
    /// It is one call on another thread, while this task checks for errors.
    async fn commit_transaction(&mut self) -> Result<(), Failure> {
        const ACTION: &str = "commit a Kafka transaction";
        let started_at = Instant::now();
        let timeout = self.wait_timeout();
        let client = self.client.clone();
        let mut call = std::pin::pin!(client.call(move |client| client.commit_transaction(timeout)));
        let outcome = loop {
            if let Ok(outcome) = tokio::time::timeout(WAIT_SLICE, &mut call).await {
                break outcome?;
            }
            self.check().await?;
            if self.has_timed_out(started_at) {
                return Err(self.fault(ACTION, Kafka::OperationTimedOut, "").into());
            }
        };
        match outcome {
            Ok(()) => Ok(()),
            Err(error) => Err(self.explain(ACTION, error).await),
        }
    }

    /// Fails if a record could not be delivered, or if the producer has a fatal error.
    pub async fn check(&mut self) -> Result<(), Failure> {
        let undelivered = self.client.drain();
        self.has_undelivered_record |= !undelivered.is_empty();
        if let Some(fault) = denied_write(&self.client, &self.unacknowledged, &undelivered) {
            return Err(fault.into());
        }
        // A broker's refusal explains the most. A purged record is only the result of another failure.
        let most_telling = undelivered.into_iter().min_by_key(|record| {
            let is_purged = matches!(record.code, Kafka::PurgeQueue | Kafka::PurgeInflight);
            (!is_refusal(record.code), is_purged)
        });
        match (most_telling, self.client.fatal_error()) {
            (Some(record), _) if is_refusal(record.code) => {
                Err(blame(&self.client, self.batch_bytes, &self.unacknowledged, record).await)
            }
            (_, Some((code, detail))) => Err(self.fault(PUBLISHING, code, &detail).into()),
            (Some(record), None) => {
                let action = format!("publish to the topic {}", quoted(&record.topic));
                Err(self.fault(&action, record.code, "").into())
            }
            (None, None) => Ok(()),
        }
    }

    /// The failure to report for a failed call. A call often fails because a record did, and then the
    /// record's own error says more.
    pub(super) async fn explain(&mut self, action: &str, error: CallError) -> Failure {
        self.client.flush(WAIT_SLICE);
        match self.check().await {
            Err(failure) => failure,
            Ok(()) => self.fault(action, error.code, &error.detail).into(),
        }
    }

    /// The limit on any one wait for the brokers.
    fn wait_timeout(&self) -> Duration {
        self.settings.transaction_timeout() + TIMEOUT_MARGIN
    }

    fn has_timed_out(&self, started_at: Instant) -> bool {
        let waited = started_at.elapsed();
        waited >= self.wait_timeout()
            || (waited >= REJECTED_LOGIN_TIMEOUT && self.client.context().is_login_rejected())
    }
}

/// Discards the unsent records and tries briefly to abort the open transaction. Otherwise consumers would
/// have to wait until the transaction times out.
impl Drop for Producer {
    fn drop(&mut self) {
        self.client.purge();
        if !self.in_transaction {
            return;
        }
        // An abort waits until the report of every discarded record has been handled.
        let deadline = Instant::now() + ABORT_TIMEOUT;
        self.client.drain();
        while !self.client.flush(WAIT_SLICE) && Instant::now() < deadline {
            self.client.drain();
        }
        // If the abort fails, the transaction ends when the next producer fences this one.
        let _ = self.client.abort_transaction(deadline.saturating_duration_since(Instant::now()));
    }
}
