//! Provokes the texts that `error_text.rs` matches on, from the linked librdkafka and OpenSSL.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::time::{Duration, Instant};

use outfall_core::fault::{Code, Fault};
use rdkafka::error::RDKafkaErrorCode as Kafka;
use rdkafka::mocking::MockCluster;
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

use super::error_text;
use super::ffi::{Outgoing, RawProducer};
use super::settings::Settings;
use super::shared::Shared;

const TIMEOUT: Duration = Duration::from_secs(30);
const TLS: [(&str, &str); 1] = [("security.protocol", "ssl")];

fn producer(brokers: &str, properties: &[(&str, &str)]) -> Result<Shared<RawProducer>, Fault> {
    let settings = Settings::for_test(brokers, properties);
    Shared::create(&settings, || settings.producer_config(1024))
}

/// Starts a server that answers the first bytes of each connection with `reply`, and then hangs up.
/// Returns its address.
fn server_that_replies(reply: &'static [u8]) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut connection in listener.incoming().flatten() {
            let _ = connection.read(&mut [0; 16 * 1024]);
            let _ = connection.write_all(reply);
        }
    });
    address
}

/// The fault that a call on this producer would report if it timed out now.
fn timeout_fault(producer: &Shared<RawProducer>) -> Fault {
    producer.context().fault("connect", Kafka::OperationTimedOut, "")
}

fn drain_until(producer: &Shared<RawProducer>, condition: impl Fn() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "{}", timeout_fault(producer));
        producer.client_ref().ping(Duration::from_millis(20));
        producer.drain();
    }
}

#[test]
fn a_tls_alert_is_recognized() {
    // A fatal alert with the description "bad certificate".
    let producer = producer(&server_that_replies(&[21, 3, 3, 0, 2, 2, 42]), &TLS).unwrap();
    drain_until(&producer, || producer.context().is_login_rejected());
    let fault = timeout_fault(&producer);
    assert_eq!(fault.code, Code::Tls);
    assert!(error_text::is_tls_alert(&fault.cause), "{fault}");
}

#[test]
fn a_connection_that_closes_during_the_handshake_is_not_a_rejection() {
    let producer = producer(&server_that_replies(&[]), &TLS).unwrap();
    drain_until(&producer, || timeout_fault(&producer).cause.contains("handshake"));
    let fault = timeout_fault(&producer);
    assert_eq!(fault.code, Code::KafkaUnavailable);
    assert!(error_text::is_transient_login_failure(&fault.cause), "{fault}");
}

#[test]
fn an_error_of_the_client_itself_is_transient_and_a_failed_authentication_is_not() {
    for (code, is_transient) in [
        (Kafka::OperationTimedOut, true),
        (Kafka::BrokerTransportFailure, true),
        (Kafka::SaslAuthenticationFailed, false),
        (Kafka::UnsupportedSASLMechanism, false),
    ] {
        assert_eq!(error_text::is_transient_login_failure(&code.to_string()), is_transient, "{code}");
    }
}

#[test]
fn the_topic_that_a_transaction_may_not_write_to_is_named() {
    let cluster = MockCluster::new(1).unwrap();
    cluster.create_topic("payments", 1, 1).unwrap();
    let denial = RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED;
    cluster.request_errors(RDKafkaApiKey::AddPartitionsToTxn, &[denial]);

    let producer = producer(&cluster.bootstrap_servers(), &[]).unwrap();
    assert!(producer.init_transactions(TIMEOUT).is_ok());
    assert!(producer.begin_transaction().is_ok());
    let topic = producer.open_topic("payments").unwrap();
    let record = Outgoing { topic, partition: 0, key: None, value: None, timestamp_ms: 0, tag: 0 };
    assert!(producer.produce(&record, std::iter::empty()).is_ok());

    drain_until(&producer, || producer.context().denied_topic().is_some());
    assert_eq!(producer.context().denied_topic().as_deref(), Some("payments"));
}

#[test]
fn a_missing_certificate_file_is_a_tls_fault() {
    let properties = [TLS[0], ("ssl.ca.location", "absent.pem")];
    let fault = producer("", &properties).err().unwrap();
    assert_eq!(fault.code, Code::Tls, "{fault}");
}

#[test]
fn a_write_to_a_closed_socket_differs_from_a_refused_connection() {
    for (errno, expected) in [(libc::EPIPE, true), (libc::ECONNRESET, true), (libc::ECONNREFUSED, false)] {
        let reason = format!("Send failed: {}", std::io::Error::from_raw_os_error(errno));
        assert_eq!(super::error_text::is_write_to_closed_socket(&reason), expected, "{reason}");
    }
}
