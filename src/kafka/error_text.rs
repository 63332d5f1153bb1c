//! Every decision that depends on the wording of librdkafka, OpenSSL or a broker.
//!
//! Each function here exists because the error code does not carry the information. None of them decides
//! what is delivered: they choose which fault is reported, and how soon.
//!
//! `error_text_tests.rs` provokes these texts from the linked libraries, so that an upgrade which rewords
//! one fails a test. The exceptions are the two texts of Amazon MSK, which only that service produces.

/// Whether the peer sent a TLS alert.
///
/// Under TLS 1.3, a broker rejects a client's certificate only after the handshake has seemed to succeed.
/// librdkafka then reports a transport error, and not a TLS error. The server test
/// `a_client_certificate_logs_in_and_a_bad_one_is_named` covers that case.
pub fn is_tls_alert(reason: &str) -> bool {
    reason.contains("SSL routines") && reason.contains(" alert ")
}

/// Whether a failed login or TLS handshake was interrupted or postponed, as opposed to rejected.
/// librdkafka uses the same error codes for both.
pub fn is_transient_login_failure(reason: &str) -> bool {
    const PHRASES: [&str; 5] = [
        // The start of librdkafka's description of each of its own errors, such as a timeout.
        "Local: ",
        // The connection closed, in the words of OpenSSL and of librdkafka.
        "unexpected eof",
        "Disconnected",
        // Amazon MSK wants a new connection, because the AWS session has changed.
        "Cannot change principals",
        // Amazon MSK limits the rate of new connections.
        "Too many connects",
    ];
    PHRASES.iter().any(|phrase| reason.contains(phrase))
}

/// Whether a broker closed the connection just before the client wrote to it. librdkafka has one error code
/// for this and for a refused connection, and adds the C library's text.
pub fn is_write_to_closed_socket(reason: &str) -> bool {
    reason.contains("Broken pipe") || reason.contains("Connection reset")
}

/// The topic that a transaction was not allowed to write to, if this log line reports one.
/// The transaction's own error has the code, but not the topic.
pub fn denied_topic<'a>(facility: &str, line: &'a str) -> Option<&'a str> {
    if facility == "ADDPARTS" && line.contains("Topic authorization failed") {
        return line.split('"').nth(1);
    }
    None
}

/// Whether a client could not be created because of an `ssl.*` setting. Creation fails with a text alone.
pub fn blames_tls_setting(reason: &str) -> bool {
    reason.starts_with("ssl.")
}
