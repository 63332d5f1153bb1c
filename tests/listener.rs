//! The HTTP listener's checks of local users and of the token, its TLS, and its limits.
//!
//! `src/http/guard.rs` defines who may make which request.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use openssl::ssl::{SslConnector, SslMethod};
use openssl::x509::X509;
use serde_json::json;

use crate::rig::*;

fn token(number: u8) -> String {
    format!("{SECRET_MARKER}-of-the-api-{number}")
}

/// Sends a request such as `GET /status`, and returns the status code of the reply.
fn status_of(bridge: &Bridge, request: &str, headers: &str) -> u16 {
    bridge.send(&format!("{request} HTTP/1.0\r\n{headers}\r\n\r\n")).unwrap().0
}

/// Starts a worker that listens on a free port of `host`.
/// It logs everything, so that a leaked token would show.
fn start_worker(rig: &Rig, host: &str, flags: &[&str]) -> Bridge {
    let port = free_port();
    let mut command = rig.outfall();
    command
        .args(["run", &rig.connector_path(), "--log-level", "trace", "--listen", &format!("{host}:{port}")])
        .args(flags);
    let mut bridge = Bridge::spawn(&mut command);
    bridge.listen = format!("127.0.0.1:{port}");
    bridge.wait_for_log("listening on");
    bridge
}

/// Runs a listener as one user, and its clients as another.
///
/// When the tests run as root, these are two uids that need no account. Otherwise only one user is available.
/// The listener then runs in a user namespace that does not map that user, so the kernel reports every
/// client as another user.
struct Users {
    is_root: bool,
    /// The open `outfall` binary.
    /// It is run through its descriptor, because other users may not reach its path.
    binary: std::fs::File,
}

impl Users {
    const OWNER: u32 = 61_001;
    const OTHER_USER: u32 = 61_002;

    fn new() -> Users {
        // SAFETY: `geteuid` touches no memory.
        let is_root = unsafe { libc::geteuid() } == 0;
        Users { is_root, binary: std::fs::File::open(outfall().get_program()).unwrap() }
    }

    fn outfall(&self, rig: &Rig) -> Command {
        let mut program = command(&format!("/proc/self/fd/{}", self.binary.as_raw_fd()));
        program.env_clear().current_dir("/");
        program.envs(rig.outfall().get_envs().filter_map(|(name, value)| Some((name, value?))));
        program
    }

    /// Starts `outfall WORDS --listen` on a free port of `host`.
    fn listen(&self, rig: &Rig, host: &str, words: &[&str]) -> Bridge {
        let address = format!("{host}:{}", free_port());
        let mut program = self.outfall(rig);
        if self.is_root {
            program.uid(Users::OWNER).gid(Users::OWNER);
        } else {
            // SAFETY: `unshare` is a bare system call, which is safe between fork and exec.
            unsafe {
                program.pre_exec(|| match libc::unshare(libc::CLONE_NEWUSER) {
                    0 => Ok(()),
                    _ => Err(std::io::Error::last_os_error()),
                });
            }
        }
        let mut listener = Bridge::spawn(program.args(words).args(["--listen", &address]));
        listener.listen = address;
        listener.wait_for_log("listening on");
        listener
    }

    fn as_other_user(&self, mut program: Command) -> Command {
        if self.is_root {
            program.uid(Users::OTHER_USER).gid(Users::OTHER_USER);
        }
        program
    }

    /// Makes a request as the other user, and returns the status code and the body of the reply.
    fn request(&self, listener: &Bridge, path: &str, flags: &[&str]) -> (u16, String) {
        fetch(self.as_other_user(command("curl")), listener, path, flags)
    }
}

/// Makes a request with `curl`, and returns the status code and the body of the reply.
fn fetch(mut curl: Command, listener: &Bridge, path: &str, flags: &[&str]) -> (u16, String) {
    curl.args(["-q", "-sSg", "--noproxy", "*", "-w", "%{http_code}", "-H", "content-type: application/json"]);
    let output = run(curl.args(flags).arg(format!("http://{}{path}", listener.listen)));
    let (body, status) = output.split_at(output.len() - 3);
    (status.parse().unwrap(), body.to_owned())
}

#[test]
fn another_local_user_can_neither_read_nor_forge_an_event_without_the_token() {
    let users = Users::new();
    let mut rig = Rig::new();
    rig.file.outbox = "on_error = 'dead-letter'".into();
    let worker = users.listen(&rig, "127.0.0.1", &["run", &rig.connector_path()]);
    worker.wait_for_state("streaming");
    rig.pg.execute("INSERT INTO outbox (metadata) VALUES ('[]')");
    wait_for("a dead letter", || rig.pg.number("SELECT count(*) FROM outfall.dead_letters") == 1);

    let forgery =
        json!({ "connector": rig.name, "columns": { "metadata": "{}", "payload": "666" } }).to_string();
    let dead_letters_path = format!("/console/api/dead-letters?connector={}", rig.name);
    for (path, flags) in [
        ("/console/api/dead-letters/retry", &["-d", &forgery][..]),
        (&dead_letters_path, &[]),
        (&format!("/console/api/tail?connector={}", rig.name), &[]),
        (&format!("/connectors/{}/pause", rig.name), &["-X", "PUT"]),
        ("/settings", &[]),
    ] {
        let (status, body) = users.request(&worker, path, flags);
        assert!(
            status == 403 && body.contains("sudo") && body.contains("OUTFALL_API_TOKEN"),
            "{path}: {status} {body}"
        );
    }
    assert_eq!(["/health/ready", "/metrics"].map(|path| users.request(&worker, path, &[]).0), [200, 200]);
    let mut status_command = users.as_other_user(users.outfall(&rig));
    status_command.args(["status", &rig.connector_path(), "--listen", &worker.listen]);
    Bridge::spawn(&mut status_command).finish().says(&[
        "refuses the request",
        "Use sudo",
        "this report omits",
    ]);

    // With the token, the other user is admitted.
    rig.variables.push(("OUTFALL_API_TOKEN", token(1)));
    let standby_worker = users.listen(&rig, "127.0.0.1", &["run", &rig.connector_path()]);
    standby_worker.wait_for_state("standby");
    let (status, body) = users.request(&standby_worker, &dead_letters_path, &["--oauth2-bearer", &token(1)]);
    assert!(status == 200 && body.contains("holds a JSON array"), "{status} {body}");
}

#[test]
fn users_are_told_apart_in_each_address_family() {
    let users = Users::new();
    let rig = Rig::new();
    for host in ["127.0.0.1", "[::1]", "[::ffff:127.0.0.1]"] {
        let worker = users.listen(&rig, host, &["run", &rig.connector_path()]);
        let (status, body) = users.request(&worker, "/status", &[]);
        assert!(status == 403 && body.contains("came from uid"), "{host}: {status} {body}");
        // The worker's own user and root are admitted, but only root can act as both of them.
        // Without root, the other tests cover the worker's own user, since they run as that user.
        let admitted: &[u32] = if users.is_root { &[Users::OWNER, 0] } else { &[] };
        for uid in admitted {
            let mut curl = command("curl");
            curl.uid(*uid);
            assert_eq!(fetch(curl, &worker, "/status", &[]).0, 200, "{host}, uid {uid}");
        }
    }
}

#[test]
fn a_client_that_closes_its_socket_before_it_is_accepted_is_not_taken_for_root() {
    let rig = Rig::new();
    let worker = start_worker(&rig, "127.0.0.1", &[]);
    // The worker is frozen, so that it accepts the connection only after the client has closed it.
    worker.signal(libc::SIGSTOP);
    worker.wait_until_frozen();
    let mut client = TcpStream::connect(&worker.listen).unwrap();
    client.write_all(b"GET /status HTTP/1.0\r\n\r\n").unwrap();
    // Closing only one direction lets the test read the answer.
    // The unit tests in `src/http/peer.rs` cover a full close and a reset.
    client.shutdown(Shutdown::Write).unwrap();
    worker.signal(libc::SIGCONT);
    let (status, body) = Bridge::exchange(client, "").unwrap();
    assert!(status == 403 && body.contains("has closed its end"), "{status} {body}");
}

#[test]
fn another_local_user_can_read_the_route_map_but_not_change_it() {
    let users = Users::new();
    let rig = Rig::new();
    let topic = rig.topic("account");
    rig.kafka.create_topic(&topic, 1, &[]);
    let map = users.listen(
        &rig,
        "127.0.0.1",
        &["routes", "serve", "--database", &rig.file.url, "--brokers", &rig.file.brokers],
    );
    let sandbox = |words: &str| {
        let mut program = users.as_other_user(users.outfall(&rig));
        program.env("OUTFALL_ROUTES_URL", format!("http://{}", map.listen)).env("OUTFALL_SERVICE", &rig.name);
        Bridge::spawn(program.arg("sandbox").args(words.split(' '))).finish()
    };
    assert_eq!(users.request(&map, &format!("/v1/services/{}/snapshot?topic={topic}", rig.name), &[]).0, 200);
    sandbox(&format!("create pr-1 --topic {topic} --key k7"))
        .exits(2)
        .says(&["Use sudo", "OUTFALL_API_TOKEN"]);
    sandbox("reset --yes").exits(2).says(&["Use sudo"]);
    sandbox("list").succeeds().says(&["No sandboxes."]);
}

#[test]
fn beyond_loopback_only_health_and_metrics_are_served_without_a_token() {
    let mut rig = Rig::new();
    let bridge = start_worker(&rig, "0.0.0.0", &[]);
    bridge.wait_for_state("streaming");
    let requests = [
        "GET /health/live",
        "GET /health/ready",
        "GET /metrics",
        "GET /status",
        "GET /settings",
        "POST /connectors",
    ];
    assert_eq!(
        requests.map(|request| status_of(&bridge, request, "Host: localhost")),
        [200, 200, 200, 403, 403, 403]
    );

    // White space around the token is ignored.
    rig.variables.push(("OUTFALL_API_TOKEN", format!(" {}\n", token(1))));
    let bridge = start_worker(&rig, "0.0.0.0", &[]);
    bridge.wait_for_state("standby");
    let with_token = |number| {
        requests
            .map(|request| status_of(&bridge, request, &format!("Authorization: Bearer {}", token(number))))
    };
    // The POST is admitted, and then fails because it has no body.
    assert_eq!(with_token(1), [200, 200, 200, 200, 200, 400]);
    assert_eq!(with_token(2), [200, 200, 200, 401, 401, 401]);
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
    let bridge = start_worker(&rig, "127.0.0.1", &[]);
    let own_host = format!("Host: {}", bridge.listen);
    assert_eq!(status_of(&bridge, "GET /settings", &own_host), 200);
    // A page that reaches the listener through DNS rebinding sends its own host name.
    assert_eq!(status_of(&bridge, "GET /settings", "Host: rebound.test"), 403);
    for request in ["GET /settings", "POST /settings", "OPTIONS /settings"] {
        assert_eq!(status_of(&bridge, request, &format!("{own_host}\r\nOrigin: http://other.test")), 403);
    }
}

/// Requests `/status` with the token, over TLS that trusts this certificate. Returns the status code.
fn status_over_tls(bridge: &Bridge, certificate: &Certificate, token: &str) -> u16 {
    let mut client = SslConnector::builder(SslMethod::tls_client()).unwrap();
    client.cert_store_mut().add_cert(X509::from_pem(certificate.pem.as_bytes()).unwrap()).unwrap();
    let socket = TcpStream::connect(&bridge.listen).unwrap();
    let stream = client.build().connect("localhost", socket).unwrap();
    let request = format!("GET /status HTTP/1.0\r\nAuthorization: Bearer {token}\r\n\r\n");
    Bridge::exchange(stream, &request).unwrap().0
}

#[test]
fn a_new_certificate_and_a_new_token_need_no_restart() {
    let mut rig = Rig::new();
    let mut bridge = None;
    // The first round starts the worker. The second only replaces its files.
    for round in 1..=2 {
        let certificate = Certificate::self_signed("worker", &["localhost"]);
        let certificate_file = rig.write_file("Own.pem", &certificate.pem);
        let key_file = rig.write_file("own.key", certificate.key_pem(None));
        // The file has a byte order mark and a Windows line ending.
        let token_file = rig.write_file("token", format!("\u{feff}{}\r\n", token(round)));
        rig.variables = vec![("OUTFALL_API_TOKEN_FILE", token_file)];
        let tls_flags = ["--tls-cert", &certificate_file, "--tls-key", &key_file];
        let bridge: &Bridge = bridge.get_or_insert_with(|| start_worker(&rig, "127.0.0.1", &tls_flags));
        assert_eq!(status_over_tls(bridge, &certificate, &token(round)), 200);
        assert_eq!(status_over_tls(bridge, &certificate, &token(round - 1)), 401);
        assert_eq!(bridge.get("/metrics"), None, "a request without TLS was answered");

        let status = |certificate: &str| {
            rig.command("status", &["--listen", &bridge.listen, "--tls-cert", certificate])
        };
        status(&certificate_file).says(&["0 events published"]);
        status(&rig.write_file("other.pem", Certificate::self_signed("worker", &[]).pem))
            .says(&["does not show the certificate"]);

        // A broken key file does not replace the key that the worker has.
        rig.write_file("own.key", SECRET_MARKER);
        assert_eq!(status_over_tls(bridge, &certificate, &token(round)), 200);
    }
    bridge.unwrap().terminate().succeeds().says(&["continues to use its previous certificate"]);
}

#[test]
fn settings_that_cannot_secure_the_listener_stop_the_start() {
    let rig = Rig::new();
    let certificate = rig.write_file("own.pem", Certificate::self_signed("worker", &[]).pem);
    let other_key = rig.write_file("other.key", Certificate::authority("other").key_pem(None));
    let empty = rig.write_file("empty", "\n");
    for (variables, words) in [
        (vec![("OUTFALL_TLS_CERT", &*certificate)], "only one of"),
        (
            vec![("OUTFALL_TLS_CERT", &certificate), ("OUTFALL_TLS_KEY", &other_key)],
            "does not belong to the certificate",
        ),
        (vec![("OUTFALL_API_TOKEN_FILE", &empty)], "is empty"),
        (vec![("OUTFALL_API_TOKEN", &format!("{SECRET_MARKER} x"))], "is not one word"),
        (vec![("OUTFALL_API_TOKEN", SECRET_MARKER), ("OUTFALL_API_TOKEN_FILE", &empty)], "both"),
    ] {
        rig.spawn_with(&variables).finish().exits(2).says(&[words]);
    }
}

#[test]
fn oversized_requests_and_too_many_connections_are_refused_and_the_listener_recovers() {
    let rig = Rig::new();
    let bridge = start_worker(&rig, "127.0.0.1", &[]);
    assert_eq!(status_of(&bridge, "POST /status", "Content-Length: 1048577"), 413);
    assert_eq!(status_of(&bridge, "GET /metrics", &format!("X: {}", "x".repeat(17 * 1024))), 431);
    assert_eq!(status_of(&bridge, "GET /metrics", &["X: x"; 65].join("\r\n")), 431);
    assert_eq!(status_of(&bridge, "\0\0", ""), 400);

    // These are more than the listener keeps, and they come from the probe's own address.
    let mut idle: Vec<_> = (0..100).map(|_| TcpStream::connect(&bridge.listen).unwrap()).collect();
    assert_eq!(bridge.get("/health/live").unwrap().0, 200);
    // The listener must close each of these connections, including one that has sent half a request.
    let _ = idle[99].write_all(b"GET /metr");
    for socket in &mut idle {
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        socket.read_to_end(&mut Vec::new()).unwrap();
    }
    bridge.wait_for_state("streaming");
}
