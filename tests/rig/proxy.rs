//! A TCP proxy on loopback that injects network faults: it can close, delay or black-hole connections.
//!
//! A Kafka proxy also splits the stream into whole requests and responses. It replaces the brokers' ports in
//! responses with its own, so that clients keep connecting through it.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use super::free_port;

/// How the proxy treats all traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NetworkCondition {
    Normal,
    /// Each message waits this long.
    Delay(Duration),
    /// Nothing passes, not even a close, until the condition changes.
    BlackHole,
    /// New connections are closed at once. Open connections keep working.
    Refuse,
}

/// Tells a hook the direction of a message and its Kafka API key. On a plain proxy, the key is always 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    /// From the client to the server.
    Request(i16),
    /// From the server to the client.
    Response(i16),
}

impl Api {
    pub const PRODUCE: i16 = 0;
    pub const FETCH: i16 = 1;
    pub const HEARTBEAT: i16 = 12;
    pub const END_TXN: i16 = 26;
}

/// What a hook tells the proxy to do with a message.
pub enum Verdict {
    Pass,
    /// Drop the message, and close both sides of the connection.
    Cut,
    /// Close the sender's side now, and deliver the message late. The first signal on the channel delivers it, and
    /// the second closes the other side. Dropping the channel's sender does both.
    Hold(mpsc::Receiver<()>),
}

type Hook = Box<dyn FnMut(Api, &mut Vec<u8>) -> Verdict + Send>;

/// A running proxy. Dropping it closes its connections, and makes it refuse new ones.
pub struct Proxy(Arc<Shared>);

/// The state that a [`Proxy`] shares with its threads.
struct Shared {
    routes: Vec<Route>,
    is_kafka: bool,
    condition: Mutex<NetworkCondition>,
    hook: Mutex<Option<Hook>>,
    sockets: Mutex<Vec<TcpStream>>,
    /// Connections that were opened in an earlier generation never pass traffic again.
    generation: AtomicU64,
}

struct Route {
    listen_port: u16,
    target_port: AtomicU16,
}

/// One direction of a proxied connection. Each has its own thread.
struct Pipe {
    from: TcpStream,
    to: TcpStream,
    /// Whether data flows from the client to the server.
    carries_requests: bool,
    /// The API key of each unanswered Kafka request, by correlation id, because a response does not include its
    /// API key. Both directions share this map.
    api_keys: Arc<Mutex<HashMap<Vec<u8>, i16>>>,
    /// The proxy's generation when the connection was opened.
    generation: u64,
}

impl Proxy {
    /// Starts a proxy for any TCP protocol, in front of a local port.
    pub fn plain(target: u16) -> Proxy {
        Proxy::start("127.0.0.1", &[target], false)
    }

    /// Starts a Kafka proxy, with one listening port for each broker.
    pub fn kafka(targets: &[u16]) -> Proxy {
        Proxy::start("127.0.0.1", targets, true)
    }

    /// Starts a proxy that listens on `host`.
    pub fn start(host: &str, targets: &[u16], is_kafka: bool) -> Proxy {
        let routes = targets
            .iter()
            .map(|target| Route { listen_port: free_port(), target_port: (*target).into() })
            .collect();
        let shared = Arc::new(Shared {
            routes,
            is_kafka,
            condition: NetworkCondition::Normal.into(),
            hook: None.into(),
            sockets: Mutex::default(),
            generation: 0.into(),
        });
        for route in 0..targets.len() {
            let listener = TcpListener::bind((host, shared.routes[route].listen_port)).unwrap();
            let shared = shared.clone();
            std::thread::spawn(move || {
                for client in listener.incoming().flatten() {
                    // If the target is down, the client just sees its connection close.
                    let _ = Shared::connect(&shared, client, route);
                }
            });
        }
        Proxy(shared)
    }

    /// The first listening port.
    pub fn port(&self) -> u16 {
        self.0.routes[0].listen_port
    }

    /// All listening addresses, as a value for `bootstrap.servers`.
    pub fn addresses(&self) -> String {
        let addresses: Vec<_> =
            self.0.routes.iter().map(|route| format!("127.0.0.1:{}", route.listen_port)).collect();
        addresses.join(",")
    }

    /// Sends new connections on the first listening port to another local port.
    pub fn retarget(&self, port: u16) {
        self.0.routes[0].target_port.store(port, SeqCst);
    }

    pub fn set(&self, condition: NetworkCondition) {
        *self.0.condition.lock().unwrap() = condition;
    }

    /// Sets a function that sees each message, may change it, and decides what happens to it.
    pub fn set_hook(&self, hook: impl FnMut(Api, &mut Vec<u8>) -> Verdict + Send + 'static) {
        *self.0.hook.lock().unwrap() = Some(Box::new(hook));
    }

    /// Closes every open connection.
    pub fn reset(&self) {
        for socket in self.0.sockets.lock().unwrap().drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    /// Leaves every open connection half-open: it passes no more traffic, and neither side sees a close. New
    /// connections work.
    pub fn leave_half_open(&self) {
        self.0.generation.fetch_add(1, SeqCst);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.set(NetworkCondition::Refuse);
        self.reset();
    }
}

impl Shared {
    /// Connects a new client to the route's target, and starts a thread for each direction.
    fn connect(shared: &Arc<Shared>, client: TcpStream, route: usize) -> std::io::Result<()> {
        if *shared.condition.lock().unwrap() == NetworkCondition::Refuse {
            return Ok(());
        }
        let server = TcpStream::connect(("127.0.0.1", shared.routes[route].target_port.load(SeqCst)))?;
        let api_keys = Arc::new(Mutex::new(HashMap::new()));
        let generation = shared.generation.load(SeqCst);
        // Forget the sockets of connections that have closed.
        shared.sockets.lock().unwrap().retain(|socket| socket.peer_addr().is_ok());
        for (from, to, carries_requests) in [(&client, &server, true), (&server, &client, false)] {
            from.set_nodelay(true)?;
            shared.sockets.lock().unwrap().push(from.try_clone()?);
            let shared = shared.clone();
            let mut pipe = Pipe {
                from: from.try_clone()?,
                to: to.try_clone()?,
                carries_requests,
                api_keys: api_keys.clone(),
                generation,
            };
            std::thread::spawn(move || {
                while shared.forward_one(&mut pipe).is_ok() {}
                // A close is traffic too, so a black hole delays it and a half-open connection never shows it.
                if shared.wait_until_traffic_may_pass(generation) {
                    let _ = pipe.from.shutdown(Shutdown::Both);
                    let _ = pipe.to.shutdown(Shutdown::Both);
                }
            });
        }
        Ok(())
    }

    /// Waits out a delay or a black hole. Returns false if the connection has been left half-open.
    fn wait_until_traffic_may_pass(&self, generation: u64) -> bool {
        loop {
            let condition = *self.condition.lock().unwrap();
            match condition {
                NetworkCondition::BlackHole => std::thread::sleep(Duration::from_millis(10)),
                NetworkCondition::Delay(delay) => {
                    std::thread::sleep(delay);
                    break;
                }
                NetworkCondition::Normal | NetworkCondition::Refuse => break,
            }
        }
        self.generation.load(SeqCst) == generation
    }

    /// Forwards one Kafka message, or one chunk of bytes. An error means that the connection must end.
    fn forward_one(&self, pipe: &mut Pipe) -> std::io::Result<()> {
        let aborted = || Err(std::io::ErrorKind::ConnectionAborted.into());
        let (api_key, mut message) =
            if self.is_kafka { self.read_kafka_message(pipe)? } else { (0, read_chunk(&mut pipe.from)?) };
        if message.is_empty() || !self.wait_until_traffic_may_pass(pipe.generation) {
            return aborted();
        }
        let api = if pipe.carries_requests { Api::Request(api_key) } else { Api::Response(api_key) };
        let verdict = match self.hook.lock().unwrap().as_mut() {
            Some(hook) => hook(api, &mut message),
            None => Verdict::Pass,
        };
        match verdict {
            Verdict::Pass => pipe.to.write_all(&message),
            Verdict::Cut => aborted(),
            Verdict::Hold(release) => {
                pipe.from.shutdown(Shutdown::Both)?;
                let _ = release.recv();
                pipe.to.write_all(&message)?;
                // Keep the connection open, because a broker may drop a request whose connection has closed.
                let _ = release.recv();
                aborted()
            }
        }
    }

    /// Reads one request or response, and returns its API key and its bytes.
    ///
    /// Both start with a length (4 bytes). A request continues with its API key (2), its version (2) and a
    /// correlation id (4). A response continues with the correlation id.
    fn read_kafka_message(&self, pipe: &mut Pipe) -> std::io::Result<(i16, Vec<u8>)> {
        let mut length = [0; 4];
        pipe.from.read_exact(&mut length)?;
        let mut message = length.to_vec();
        message.resize(4 + u32::from_be_bytes(length) as usize, 0);
        pipe.from.read_exact(&mut message[4..])?;
        if pipe.carries_requests {
            let api_key = i16::from_be_bytes([message[4], message[5]]);
            pipe.api_keys.lock().unwrap().insert(message[8..12].to_vec(), api_key);
            Ok((api_key, message))
        } else {
            let api_key = pipe.api_keys.lock().unwrap().remove(&message[4..8]).unwrap();
            self.rewrite_broker_ports(&mut message);
            Ok((api_key, message))
        }
    }

    /// Replaces each broker's port with the proxy's. A search for bytes is enough, because every response that
    /// names a broker has the port directly after the host.
    fn rewrite_broker_ports(&self, message: &mut [u8]) {
        // The host, and the two high bytes of the 32-bit port.
        const BEFORE_PORT: &[u8] = b"127.0.0.1\0\0";
        for route in &self.routes {
            let address = [BEFORE_PORT, &route.target_port.load(SeqCst).to_be_bytes()].concat();
            let matches: Vec<_> = memchr::memmem::find_iter(message, &address).collect();
            for start in matches {
                let port_start = start + BEFORE_PORT.len();
                message[port_start..port_start + 2].copy_from_slice(&route.listen_port.to_be_bytes());
            }
        }
    }
}

/// Reads the bytes that are available. The result is empty at the end of the stream.
fn read_chunk(socket: &mut TcpStream) -> std::io::Result<Vec<u8>> {
    let mut chunk = vec![0; 64 * 1024];
    let length = socket.read(&mut chunk)?;
    chunk.truncate(length);
    Ok(chunk)
}

impl Proxy {
    /// Cuts every connection that asks about a consumer group, until the next [`Proxy::set_hook`].
    pub fn cut_off_group_coordinator(&self) {
        // These are JoinGroup, Heartbeat, LeaveGroup, SyncGroup, DescribeGroups and ConsumerGroupDescribe.
        self.set_hook(|message, _| {
            if matches!(message, Api::Request(11..=15 | 69)) { Verdict::Cut } else { Verdict::Pass }
        });
    }
}
