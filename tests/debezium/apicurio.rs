//! The options that make Debezium write Avro, with Apicurio's converter and the rig's registry.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::rig::*;

/// With these options, the converter writes Confluent's wire format. Two schemas then have the same id exactly if they
/// have the same text, whatever their subjects are.
pub const AS_CONFLUENT: [(&str, &str); 3] = [
    ("apicurio.registry.as-confluent", "true"),
    ("apicurio.registry.use-id", "contentId"),
    ("apicurio.registry.headers.enabled", "false"),
];

const ATTEMPTS: usize = 10;

/// The registry's embedded database answers 500 to some concurrent registrations, and the converter then fails its task.
/// So it reaches the registry through this port, which repeats such a request.
static RETRYING_PORT: LazyLock<u16> = LazyLock::new(|| {
    let registry_port = Registry::shared().port;
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            std::thread::spawn(move || forward(&client, registry_port));
        }
    });
    port
});

/// Passes one HTTP/1.1 request on, and closes the connection after its reply.
fn forward(mut client: &TcpStream, registry_port: u16) -> io::Result<()> {
    let mut reader = BufReader::new(client);
    let mut request = Vec::new();
    let mut body_length = 0;
    for line in reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()) {
        match line.to_ascii_lowercase().split_once(':') {
            Some(("connection" | "upgrade" | "http2-settings", _)) => continue,
            Some(("content-length", length)) => body_length = length.trim().parse().unwrap(),
            _ => {}
        }
        write!(request, "{line}\r\n")?;
    }
    request.extend(b"connection: close\r\n\r\n");
    reader.take(body_length).read_to_end(&mut request)?;
    let mut reply = Vec::new();
    for _ in 0..ATTEMPTS {
        let mut registry = TcpStream::connect(("127.0.0.1", registry_port))?;
        registry.write_all(&request)?;
        reply.clear();
        registry.read_to_end(&mut reply)?;
        if !reply.starts_with(b"HTTP/1.1 500") {
            break;
        }
    }
    client.write_all(&reply)
}

/// Returns `more`, with the converter and its `options` under each of `class_keys`.
pub fn avro_under(class_keys: &[&str], options: &[(&str, &str)], mut more: Value) -> Value {
    let url = format!("http://127.0.0.1:{}/apis/registry/v2", *RETRYING_PORT);
    let always = [("apicurio.registry.url", url.as_str()), ("apicurio.registry.auto-register", "true")];
    for key in class_keys {
        more[key] = json!("io.apicurio.registry.utils.converter.AvroConverter");
        for (name, value) in always.iter().chain(options) {
            more[format!("{key}.{name}")] = json!(value);
        }
    }
    more
}

/// Returns `more`, with the converter for keys and for values.
pub fn avro(options: &[(&str, &str)], more: Value) -> Value {
    avro_under(&["key.converter", "value.converter"], options, more)
}
