//! Stand-ins for AWS on loopback: sources of credentials, and a check of RDS tokens.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use openssl::hash::MessageDigest;
use openssl::pkey::PKey;
use openssl::sha::sha256;
use openssl::sign::Signer;

use super::{MARKER, password_of};

/// Temporary credentials, as the broker's `Logins` understands them.
pub struct Session {
    pub secret: String,
    pub token: String,
    pub expiry: jiff::Timestamp,
}

impl Session {
    pub fn new(key: &str, seconds: i64) -> Session {
        let end = jiff::Timestamp::now().as_second() + seconds;
        Session {
            secret: password_of(key),
            token: format!("{end}-{MARKER}/+="),
            expiry: jiff::Timestamp::from_second(end).unwrap(),
        }
    }
}

fn serve(answer: impl Fn(TcpStream) -> Option<()> + Send + 'static) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || listener.incoming().flatten().for_each(|socket| _ = answer(socket)));
    port
}

/// `answer` is given the whole request, and returns a status and a body. Returns the URL.
pub fn http(answer: impl Fn(&str) -> (u16, String) + Send + 'static) -> String {
    let port = serve(move |socket| {
        let (mut reader, mut request) = (BufReader::new(&socket), String::new());
        while reader.read_line(&mut request).ok()? > 2 {}
        let length = request
            .lines()
            .find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
        reader.take(length.unwrap_or(0)).read_to_string(&mut request).ok()?;
        let (status, body) = answer(&request);
        write!(
            &socket,
            "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
        .ok()
    });
    format!("http://127.0.0.1:{port}/")
}

/// What ECS and EKS Pod Identity answer.
pub fn container_answer(key: &str, seconds: i64) -> (u16, String) {
    let Session { secret, token, expiry } = Session::new(key, seconds);
    (200, serde_json::json!({ "AccessKeyId": key, "SecretAccessKey": secret, "Token": token, "Expiration": expiry.to_string() }).to_string())
}

pub fn sts_answer(action: &str, key: &str) -> (u16, String) {
    let Session { secret, token, expiry } = Session::new(key, 900);
    let credentials = format!(
        "<AccessKeyId>{key}</AccessKeyId><SecretAccessKey>{secret}</SecretAccessKey><SessionToken>{token}</SessionToken><Expiration>{expiry}</Expiration>"
    );
    (
        200,
        format!(
            "<{action}Response><{action}Result><Credentials>{credentials}</Credentials></{action}Result></{action}Response>"
        ),
    )
}

/// An LDAP server, for Postgres to hand each password to. It accepts an RDS token for `user` at
/// `endpoint` that is signed with [`password_of`] its key. Returns its port.
pub fn rds_verifier(endpoint: String, user: &'static str) -> u16 {
    serve(move |mut socket| {
        let mut request = [0; 4096];
        let length = socket.read(&mut request).ok()?;
        let request = String::from_utf8_lossy(&request[..length]);
        let query = request.split_once(&format!("{endpoint}/?")).map(|(_, query)| query);
        let result =
            if query.and_then(|query| is_signed(&endpoint, user, query)) == Some(true) { 0 } else { 49 };
        socket.write_all(&[0x30, 12, 2, 1, 1, 0x61, 7, 10, 1, result, 4, 0, 4, 0]).ok()
    })
}

fn is_signed(endpoint: &str, user: &str, query: &str) -> Option<bool> {
    let hmac = |key: Vec<u8>, text: &str| {
        Signer::new(MessageDigest::sha256(), &PKey::hmac(&key).unwrap())
            .unwrap()
            .sign_oneshot_to_vec(text.as_bytes())
            .unwrap()
    };
    let mut pairs: BTreeMap<_, _> = query.split('&').filter_map(|pair| pair.split_once('=')).collect();
    let (signature, credential) =
        (pairs.remove("X-Amz-Signature")?, pairs.get("X-Amz-Credential")?.replace("%2F", "/"));
    let (key, scope) = credential.split_once('/')?;
    let sorted: Vec<_> = pairs.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let request =
        format!("GET\n/\n{}\nhost:{endpoint}\n\nhost\n{}", sorted.join("&"), hex::encode(sha256(b"")));
    let text = format!(
        "AWS4-HMAC-SHA256\n{}\n{scope}\n{}",
        pairs.get("X-Amz-Date")?,
        hex::encode(sha256(request.as_bytes()))
    );
    let expected =
        scope.split('/').chain([&*text]).fold(format!("AWS4{}", password_of(key)).into_bytes(), hmac);
    Some(
        hex::encode(expected) == signature
            && scope.ends_with("/us-east-1/rds-db/aws4_request")
            && pairs.get("DBUser") == Some(&user),
    )
}
