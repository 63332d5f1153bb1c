//! Tests of the HTTP client, each against a server on loopback that handles one connection.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{self, JoinHandle};

use openssl::asn1::Asn1Time;
use openssl::ec::{EcGroup, EcKey};
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{PKey, Private};
use openssl::ssl::{SslAcceptor, SslMethod, SslVerifyMode};
use openssl::x509::X509Name;
use openssl::x509::extension::SubjectAlternativeName;

use super::*;

const HELLO: &str = "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 5\r\n\r\nhello";
const TOKEN: &str = "s3cret";

struct Server {
    url: String,
    /// Returns the head of the request that the server received.
    thread: JoinHandle<String>,
}

fn serve(scheme: &str, handle: impl FnOnce(TcpStream) -> String + Send + 'static) -> Server {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("{scheme}://{}/", listener.local_addr().unwrap());
    Server { url, thread: thread::spawn(move || handle(listener.accept().unwrap().0)) }
}

fn answer(mut stream: impl Read + Write, reply: &str) -> String {
    let lines = BufReader::new(&mut stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let _ = stream.write_all(reply.as_bytes());
    head.join("\n")
}

/// Reads until the client hangs up.
fn drain(mut socket: &TcpStream) -> String {
    let _ = io::copy(&mut socket, &mut io::sink());
    String::new()
}

fn serve_tls(certificate: &X509, key: &PKey<Private>, verify: SslVerifyMode) -> Server {
    let mut acceptor = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server()).unwrap();
    acceptor.set_certificate(certificate).unwrap();
    acceptor.set_private_key(key).unwrap();
    acceptor.set_verify(verify);
    serve("https", move |socket| match acceptor.build().accept(&socket) {
        Ok(stream) => answer(stream, HELLO),
        Err(_) => drain(&socket),
    })
}

fn self_signed(ip_address: &str) -> (X509, PKey<Private>) {
    let curve = EcGroup::from_curve_name(Nid::X9_62_PRIME256V1).unwrap();
    let key = PKey::from_ec_key(EcKey::generate(&curve).unwrap()).unwrap();
    let mut name = X509Name::builder().unwrap();
    name.append_entry_by_text("CN", "test").unwrap();
    let name = name.build();
    let mut builder = X509::builder().unwrap();
    builder.set_version(2).unwrap();
    builder.set_subject_name(&name).unwrap();
    builder.set_issuer_name(&name).unwrap();
    builder.set_pubkey(&key).unwrap();
    builder.set_not_before(&Asn1Time::days_from_now(0).unwrap()).unwrap();
    builder.set_not_after(&Asn1Time::days_from_now(1).unwrap()).unwrap();
    let hosts = SubjectAlternativeName::new().ip(ip_address).build(&builder.x509v3_context(None, None));
    builder.append_extension(hosts.unwrap()).unwrap();
    builder.sign(&key, MessageDigest::sha256()).unwrap();
    (builder.build(), key)
}

fn options() -> Options {
    let authorization = Some(Authorization::Bearer(ReloadingSecret::fixed(TOKEN)));
    Options { authorization, ..Options::new(Duration::from_secs(30), 1024) }
}

/// Returns the status of the reply.
fn get(options: Options, url: &str) -> Result<u16, ErrorKind> {
    let outcome = Client::new(options).send_blocking(Request::new("GET", url));
    outcome.map(|reply| reply.status).map_err(|error| error.kind)
}

#[test]
fn a_token_is_sent_only_to_a_server_with_a_trusted_certificate() {
    let own_host = self_signed("127.0.0.1");
    let other_host = self_signed("127.0.0.2");
    for (case, (certificate, key), trust, is_trusted) in [
        ("its own CA", &own_host, Trust::Cas(vec![own_host.0.clone()]), true),
        ("the system's CAs", &own_host, Trust::SystemCas, false),
        ("a CA, but another host", &other_host, Trust::Cas(vec![other_host.0.clone()]), false),
        ("pinned, with another host", &other_host, Trust::Pinned(other_host.0.clone()), true),
        ("another certificate is pinned", &own_host, Trust::Pinned(other_host.0.clone()), false),
    ] {
        let server = serve_tls(certificate, key, SslVerifyMode::NONE);
        let expected = if is_trusted { Ok(200) } else { Err(ErrorKind::Certificate) };
        assert_eq!(get(Options { trust, ..options() }, &server.url), expected, "{case}");
        assert_eq!(server.thread.join().unwrap().contains(TOKEN), is_trusted, "{case}");
    }
}

#[test]
fn a_missing_client_certificate_is_a_certificate_error() {
    let (certificate, key) = self_signed("127.0.0.1");
    let server = serve_tls(&certificate, &key, SslVerifyMode::PEER | SslVerifyMode::FAIL_IF_NO_PEER_CERT);
    let options = Options { trust: Trust::Cas(vec![certificate]), ..options() };
    assert_eq!(get(options, &server.url), Err(ErrorKind::Certificate));
}

#[test]
fn a_silent_server_times_out_and_is_not_taken_for_an_absent_one() {
    let short = Some(Duration::from_millis(500));
    for (scheme, trust) in [("http", Trust::SystemCas), ("https", Trust::Pinned(self_signed("127.0.0.1").0))]
    {
        let server = serve(scheme, |socket| drain(&socket));
        let options = Options { connect_timeout: short, reply_timeout: short, trust, ..options() };
        assert_eq!(get(options, &server.url), Err(ErrorKind::TimedOut), "{scheme}");
    }
}

#[test]
fn a_redirect_is_not_followed_and_a_long_reply_is_refused() {
    let redirect = "HTTP/1.1 302 Found\r\nlocation: /elsewhere\r\ncontent-length: 0\r\n\r\n";
    assert_eq!(get(options(), &serve("http", |socket| answer(socket, redirect)).url), Ok(302));

    let server = serve("http", |socket| answer(socket, HELLO));
    assert_eq!(get(Options { max_reply_bytes: 4, ..options() }, &server.url), Err(ErrorKind::Other));
}

#[tokio::test]
async fn an_illegal_header_is_not_quoted_in_the_error() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let request = Request::new("GET", &url).header("x-key", &format!("{TOKEN}\nmore"));
    let error = Client::new(options()).send(request).await.err().unwrap();
    assert_eq!(error.kind, ErrorKind::IllegalRequest);
    assert!(!format!("{error} {error:?}").contains(TOKEN));
}
