//! Mocks of AWS on loopback: services that hand out credentials, and a verifier of RDS tokens.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use openssl::hash::MessageDigest;
use openssl::pkey::PKey;
use openssl::sha::sha256;
use openssl::sign::Signer;

use super::{SECRET_MARKER, password_of};

/// Temporary AWS credentials. The token starts with its expiry time, which `Logins.java` reads in the broker.
pub struct Session {
    pub secret: String,
    pub token: String,
    pub expiry: jiff::Timestamp,
}

impl Session {
    /// Credentials for the access key id `key`, which expire in `seconds`.
    pub fn new(key: &str, seconds: i64) -> Session {
        let expiry_seconds = jiff::Timestamp::now().as_second() + seconds;
        Session {
            secret: password_of(key),
            token: format!("{expiry_seconds}-{SECRET_MARKER}/+="),
            expiry: jiff::Timestamp::from_second(expiry_seconds).unwrap(),
        }
    }
}

/// Handles connections one at a time on a new port, and returns the port.
pub(super) fn serve(answer: impl Fn(TcpStream) -> Option<()> + Send + 'static) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let _ = answer(socket);
        }
    });
    port
}

/// Starts an HTTP server, and returns its URL. `answer` gets the whole request, and returns a status and a body.
pub fn serve_http(answer: impl Fn(&str) -> (u16, String) + Send + 'static) -> String {
    let port = serve(move |socket| answer_http(socket, &answer));
    format!("http://127.0.0.1:{port}/")
}

/// Reads one HTTP request from a connection, and writes the status and the body that `answer` returns for it.
pub(super) fn answer_http(
    mut stream: impl Read + Write,
    answer: impl Fn(&str) -> (u16, String),
) -> Option<()> {
    let mut reader = BufReader::new(&mut stream);
    let mut request = String::new();
    // The headers end at a line that has only "\r\n".
    while reader.read_line(&mut request).ok()? > 2 {}
    let length =
        request.lines().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    reader.take(length.unwrap_or(0)).read_to_string(&mut request).ok()?;
    let (status, body) = answer(&request);
    write!(stream, "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len())
        .ok()
}

/// The response of the credentials endpoint of ECS or EKS Pod Identity.
pub fn container_answer(key: &str, seconds: i64) -> (u16, String) {
    let Session { secret, token, expiry } = Session::new(key, seconds);
    let body = serde_json::json!({
        "AccessKeyId": key,
        "SecretAccessKey": secret,
        "Token": token,
        "Expiration": expiry.to_string(),
    });
    (200, body.to_string())
}

/// The response of STS to an action such as `AssumeRole`.
pub fn sts_answer(action: &str, key: &str) -> (u16, String) {
    let Session { secret, token, expiry } = Session::new(key, 900);
    let credentials = format!(
        "<AccessKeyId>{key}</AccessKeyId><SecretAccessKey>{secret}</SecretAccessKey><SessionToken>{token}</SessionToken><Expiration>{expiry}</Expiration>"
    );
    let body = format!(
        "<{action}Response><{action}Result><Credentials>{credentials}</Credentials></{action}Result></{action}Response>"
    );
    (200, body)
}

/// Starts a minimal LDAP server, and returns its port. Postgres with `ldap` authentication passes each password to
/// it, and so behaves like RDS with IAM authentication.
///
/// The server accepts an RDS token for `user` at `endpoint`, if its secret key is [`password_of`] its access key
/// id.
pub fn rds_verifier(endpoint: String, user: &'static str) -> u16 {
    serve(move |mut socket| {
        let mut request = [0; 4096];
        let length = socket.read(&mut request).ok()?;
        let request = String::from_utf8_lossy(&request[..length]);
        let query = request.split_once(&format!("{endpoint}/?")).map(|(_, query)| query);
        let is_valid = query.and_then(|query| is_signed(&endpoint, user, query)) == Some(true);
        // An LDAP BindResponse, whose result code is 0 for success and 49 for invalid credentials.
        let result = if is_valid { 0 } else { 49 };
        socket.write_all(&[0x30, 12, 2, 1, 1, 0x61, 7, 10, 1, result, 4, 0, 4, 0]).ok()
    })
}

/// Checks the AWS Signature Version 4, the region and the user of a token. Returns `None` if a part is missing.
fn is_signed(endpoint: &str, user: &str, query: &str) -> Option<bool> {
    let hmac = |key: Vec<u8>, text: &str| {
        Signer::new(MessageDigest::sha256(), &PKey::hmac(&key).unwrap())
            .unwrap()
            .sign_oneshot_to_vec(text.as_bytes())
            .unwrap()
    };
    let mut pairs: BTreeMap<_, _> = query.split('&').filter_map(|pair| pair.split_once('=')).collect();
    let signature = pairs.remove("X-Amz-Signature")?;
    let credential = pairs.get("X-Amz-Credential")?.replace("%2F", "/");
    let (key, scope) = credential.split_once('/')?;
    let sorted: Vec<_> = pairs.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let canonical_request =
        format!("GET\n/\n{}\nhost:{endpoint}\n\nhost\n{}", sorted.join("&"), hex::encode(sha256(b"")));
    let string_to_sign = format!(
        "AWS4-HMAC-SHA256\n{}\n{scope}\n{}",
        pairs.get("X-Amz-Date")?,
        hex::encode(sha256(canonical_request.as_bytes()))
    );
    let secret = format!("AWS4{}", password_of(key)).into_bytes();
    let signing_key = scope.split('/').fold(secret, hmac);
    let expected = hmac(signing_key, &string_to_sign);
    Some(
        hex::encode(expected) == signature
            && scope.ends_with("/us-east-1/rds-db/aws4_request")
            && pairs.get("DBUser") == Some(&user),
    )
}
