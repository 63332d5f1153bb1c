//! Runs `examples/bank`, whose script checks the routing key and the trace over three services.

use crate::rig::*;

#[test]
fn a_request_reaches_the_last_consumer_with_its_routing_key_and_in_one_trace() {
    let rig = Rig::new();
    run(command(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/bank/ci/run"))
        .env("ADMIN_URL", rig.pg.url())
        .env("KAFKA_BROKERS", rig.kafka.brokers())
        .env("OUTFALL", outfall().get_program())
        .env("AWS_EC2_METADATA_DISABLED", "true"));
}

#[test]
fn the_services_have_no_code_about_baggage_or_tracing() {
    let sources = [
        include_str!("../examples/bank/payments/payments.py"),
        include_str!("../examples/bank/ledger/src/main/java/bank/Ledger.java"),
        include_str!("../examples/bank/ledger/src/main/java/bank/PaymentListener.java"),
        include_str!("../examples/bank/notifications/notifications.py"),
    ];
    let code = sources.concat().to_lowercase();
    for word in ["baggage", "routing", "trace", "tracing", "telemetry", "context"] {
        assert!(!code.contains(word), "a service mentions {word}");
    }
}
