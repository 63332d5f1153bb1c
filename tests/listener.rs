//! The listener's token, TLS and limits. `guard.rs` has the table of who may ask what.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use openssl::ssl::{SslConnector, SslMethod};
use openssl::x509::X509;

use crate::rig::*;

fn token(number: u8) -> String {
    format!("{MARKER}-of-the-api-{number}")
}

fn code(bridge: &Bridge, line: &str, headers: &str) -> u16 {
    bridge.send(&format!("{line} HTTP/1.0\r\n{headers}\r\n\r\n")).unwrap().0
}

fn start(rig: &Rig, host: &str, flags: &[&str]) -> Bridge {
    let (port, mut command) = (free_port(), rig.outfall());
    command
        .args(["run", &rig.path(), "--log-level", "trace", "--listen", &format!("{host}:{port}")])
        .args(flags);
    let mut bridge = Bridge::spawn(&mut command);
    bridge.listen = format!("127.0.0.1:{port}");
    bridge.wait_for_log("listening on");
    bridge
}

#[test]
fn beyond_loopback_only_health_and_metrics_are_served_without_a_token() {
    let mut rig = Rig::new();
    let bridge = start(&rig, "0.0.0.0", &[]);
    bridge.wait_for_state("streaming");
    let paths = [
        "GET /health/live",
        "GET /health/ready",
        "GET /metrics",
        "GET /status",
        "GET /settings",
        "POST /connectors",
    ];
    assert_eq!(paths.map(|line| code(&bridge, line, "Host: localhost")), [200, 200, 200, 403, 403, 403]);
    rig.variables.push(("OUTFALL_API_TOKEN", format!(" {}\n", token(1))));
    let bridge = start(&rig, "0.0.0.0", &[]);
    bridge.wait_for_state("standby");
    let with =
        |number| paths.map(|line| code(&bridge, line, &format!("Authorization: Bearer {}", token(number))));
    assert_eq!((with(1), with(2)), ([200, 200, 200, 200, 200, 400], [200, 200, 200, 401, 401, 401]));
    rig.command("status", &["--listen", &bridge.listen]).succeeds().says(&["standby"]);
    rig.variables.clear();
    rig.command("status", &["--listen", &bridge.listen])
        .succeeds()
        .says(&["wants a token"])
        .never_says("standby");
    bridge.terminate().succeeds().says(&["travels in the clear"]);
}

#[test]
fn a_page_on_another_origin_is_refused_on_loopback() {
    let rig = Rig::new();
    let bridge = start(&rig, "127.0.0.1", &[]);
    let own = format!("Host: {}", bridge.listen);
    assert_eq!(code(&bridge, "GET /settings", &own), 200);
    assert_eq!(code(&bridge, "GET /settings", "Host: rebound.test"), 403);
    for line in ["GET /settings", "POST /settings", "OPTIONS /settings"] {
        assert_eq!(code(&bridge, line, &format!("{own}\r\nOrigin: http://other.test")), 403);
    }
}

#[test]
fn a_new_certificate_and_a_new_token_need_no_restart() {
    let (mut rig, mut bridge) = (Rig::new(), None);
    for round in 1..=2 {
        let certificate = Certificate::self_signed("worker", &["localhost"]);
        let (own, key) =
            (rig.write("Own.pem", &certificate.pem), rig.write("own.key", certificate.key_pem(None)));
        rig.variables =
            vec![("OUTFALL_API_TOKEN_FILE", rig.write("token", format!("\u{feff}{}\r\n", token(round))))];
        let bridge: &Bridge =
            bridge.get_or_insert_with(|| start(&rig, "127.0.0.1", &["--tls-cert", &own, "--tls-key", &key]));
        let ask = |number| {
            let mut client = SslConnector::builder(SslMethod::tls_client()).unwrap();
            client.cert_store_mut().add_cert(X509::from_pem(certificate.pem.as_bytes()).unwrap()).unwrap();
            let stream =
                client.build().connect("localhost", TcpStream::connect(&bridge.listen).unwrap()).unwrap();
            Bridge::exchange(
                stream,
                &format!("GET /status HTTP/1.0\r\nAuthorization: Bearer {}\r\n\r\n", token(number)),
            )
            .unwrap()
            .0
        };
        assert_eq!((ask(round), ask(round - 1), bridge.get("/metrics")), (200, 401, None));
        let status = |certificate: &str| {
            rig.command("status", &["--listen", &bridge.listen, "--tls-cert", certificate])
        };
        status(&own).says(&["0 events published"]);
        status(&rig.write("other.pem", Certificate::self_signed("worker", &[]).pem))
            .says(&["does not show the certificate"]);
        rig.write("own.key", MARKER);
        assert_eq!(ask(round), 200);
    }
    bridge.unwrap().terminate().succeeds().says(&["keeps to the certificate that it has"]);
}

#[test]
fn settings_that_cannot_secure_the_listener_stop_the_start() {
    let rig = Rig::new();
    let own = rig.write("own.pem", Certificate::self_signed("worker", &[]).pem);
    let (key, empty) =
        (rig.write("other.key", Certificate::authority("other").key_pem(None)), rig.write("empty", "\n"));
    for (variables, words) in [
        (vec![("OUTFALL_TLS_CERT", &*own)], "only one of"),
        (vec![("OUTFALL_TLS_CERT", &own), ("OUTFALL_TLS_KEY", &key)], "does not belong to the certificate"),
        (vec![("OUTFALL_API_TOKEN_FILE", &empty)], "is empty"),
        (vec![("OUTFALL_API_TOKEN", &format!("{MARKER} x"))], "is not one word"),
        (vec![("OUTFALL_API_TOKEN", MARKER), ("OUTFALL_API_TOKEN_FILE", &empty)], "both"),
    ] {
        rig.spawn_with(&variables).finish().exits(2).says(&[words]);
    }
}

#[test]
fn too_much_of_anything_is_refused_and_the_listener_recovers() {
    let rig = Rig::new();
    let bridge = start(&rig, "127.0.0.1", &[]);
    assert_eq!(code(&bridge, "POST /status", "Content-Length: 1048577"), 413);
    assert_eq!(code(&bridge, "GET /metrics", &format!("X: {}", "x".repeat(17 * 1024))), 431);
    assert_eq!(code(&bridge, "GET /metrics", &["X: x"; 65].join("\r\n")), 431);
    assert_eq!(code(&bridge, "\0\0", ""), 400);
    let mut idle: Vec<_> = (0..64).map(|_| TcpStream::connect(&bridge.listen).unwrap()).collect();
    assert_eq!(bridge.send("").unwrap(), (503, "Too many connections.\n".into()));
    let _ = idle[63].write_all(b"GET /metr");
    for socket in &mut idle {
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        socket.read_to_end(&mut Vec::new()).unwrap();
    }
    bridge.wait_for_state("streaming");
}
