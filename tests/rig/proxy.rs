//! A loopback proxy that drops, delays and black-holes. For Kafka it also sees whole messages, and
//! writes its own ports into the brokers' answers, so that clients stay behind it.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use super::free_port;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weather {
    Clear,
    Delay(Duration),
    /// Nothing passes, not even a close, until the weather changes.
    BlackHole,
    /// New connections are closed at once.
    Refuse,
}

/// What a hook is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    /// A Kafka request with its API key. On a plain proxy, bytes from the client, with key 0.
    Request(i16),
    Response(i16),
}

impl Api {
    pub const PRODUCE: i16 = 0;
    pub const FETCH: i16 = 1;
    pub const HEARTBEAT: i16 = 12;
    pub const END_TXN: i16 = 26;
}

pub enum Verdict {
    Pass,
    /// Close both sides instead.
    Cut,
    /// Close the client's side now, and pass the message on when told to.
    Hold(mpsc::Receiver<()>),
}

type Hook = Box<dyn FnMut(Api, &mut Vec<u8>) -> Verdict + Send>;

pub struct Proxy(Arc<State>);

struct State {
    /// Each listening port and its target.
    routes: Vec<(u16, AtomicU16)>,
    is_kafka: bool,
    weather: Mutex<Weather>,
    hook: Mutex<Option<Hook>>,
    sockets: Mutex<Vec<TcpStream>>,
    /// Connections from an earlier era are silent for good.
    era: AtomicU64,
}

impl Proxy {
    pub fn plain(target: u16) -> Proxy {
        Proxy::start("127.0.0.1", &[target], false)
    }

    pub fn kafka(targets: &[u16]) -> Proxy {
        Proxy::start("127.0.0.1", targets, true)
    }

    pub fn start(host: &str, targets: &[u16], is_kafka: bool) -> Proxy {
        let routes = targets.iter().map(|target| (free_port(), (*target).into())).collect();
        let state = Arc::new(State {
            routes,
            is_kafka,
            weather: Weather::Clear.into(),
            hook: None.into(),
            sockets: Mutex::default(),
            era: 0.into(),
        });
        for route in 0..targets.len() {
            let (listener, state) =
                (TcpListener::bind((host, state.routes[route].0)).unwrap(), state.clone());
            std::thread::spawn(move || {
                listener.incoming().flatten().for_each(|client| drop(State::connect(&state, client, route)))
            });
        }
        Proxy(state)
    }

    pub fn port(&self) -> u16 {
        self.0.routes[0].0
    }

    pub fn addresses(&self) -> String {
        self.0.routes.iter().map(|(port, _)| format!("127.0.0.1:{port}")).collect::<Vec<_>>().join(",")
    }

    pub fn retarget(&self, port: u16) {
        self.0.routes[0].1.store(port, SeqCst);
    }

    pub fn set(&self, weather: Weather) {
        *self.0.weather.lock().unwrap() = weather;
    }

    pub fn hook(&self, hook: impl FnMut(Api, &mut Vec<u8>) -> Verdict + Send + 'static) {
        *self.0.hook.lock().unwrap() = Some(Box::new(hook));
    }

    /// Closes every open connection.
    pub fn reset(&self) {
        self.0.sockets.lock().unwrap().drain(..).for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }

    /// Leaves every open connection half-open. New ones work.
    pub fn abandon(&self) {
        self.0.era.fetch_add(1, SeqCst);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.set(Weather::Refuse);
        self.reset();
    }
}

impl State {
    fn connect(state: &Arc<State>, client: TcpStream, route: usize) -> std::io::Result<()> {
        if *state.weather.lock().unwrap() == Weather::Refuse {
            return Ok(());
        }
        let server = TcpStream::connect(("127.0.0.1", state.routes[route].1.load(SeqCst)))?;
        let (apis, era) = (Arc::new(Mutex::new(HashMap::new())), state.era.load(SeqCst));
        state.sockets.lock().unwrap().retain(|socket| socket.peer_addr().is_ok());
        for (from, to, is_request) in [(&client, &server, true), (&server, &client, false)] {
            from.set_nodelay(true)?;
            state.sockets.lock().unwrap().push(from.try_clone()?);
            let (state, mut from, mut to, apis) =
                (state.clone(), from.try_clone()?, to.try_clone()?, apis.clone());
            std::thread::spawn(move || {
                while state.pass_one(&mut from, &mut to, is_request, &apis, era).is_ok() {}
                if state.wait_for_passage(era) {
                    let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
                }
            });
        }
        Ok(())
    }

    /// False if the connection has been abandoned.
    fn wait_for_passage(&self, era: u64) -> bool {
        loop {
            let weather = *self.weather.lock().unwrap();
            match weather {
                Weather::BlackHole => std::thread::sleep(Duration::from_millis(10)),
                Weather::Delay(delay) => break std::thread::sleep(delay),
                _ => break,
            }
        }
        self.era.load(SeqCst) == era
    }

    fn pass_one(
        &self,
        from: &mut TcpStream,
        to: &mut TcpStream,
        is_request: bool,
        apis: &Mutex<HashMap<Vec<u8>, i16>>,
        era: u64,
    ) -> std::io::Result<()> {
        let ended = || Err(std::io::ErrorKind::ConnectionAborted.into());
        let mut message = vec![0; if self.is_kafka { 4 } else { 64 * 1024 }];
        let mut key = 0;
        if self.is_kafka {
            from.read_exact(&mut message)?;
            message.resize(4 + u32::from_be_bytes(message[..].try_into().unwrap()) as usize, 0);
            from.read_exact(&mut message[4..])?;
            if is_request {
                key = i16::from_be_bytes([message[4], message[5]]);
                apis.lock().unwrap().insert(message[8..12].to_vec(), key);
            } else {
                key = apis.lock().unwrap().remove(&message[4..8]).unwrap();
                self.advertise(&mut message);
            }
        } else {
            let count = from.read(&mut message)?;
            message.truncate(count);
        }
        if message.is_empty() || !self.wait_for_passage(era) {
            return ended();
        }
        let api = if is_request { Api::Request(key) } else { Api::Response(key) };
        let verdict =
            self.hook.lock().unwrap().as_mut().map_or(Verdict::Pass, |hook| hook(api, &mut message));
        match verdict {
            Verdict::Pass => {}
            Verdict::Cut => return ended(),
            Verdict::Hold(release) => {
                from.shutdown(Shutdown::Both)?;
                let _ = release.recv();
                to.write_all(&message)?;
                // The broker may drop a request whose connection closes before the answer.
                let _ = release.recv();
                return ended();
            }
        }
        to.write_all(&message)
    }

    /// In every answer that names a broker, its port follows its host.
    fn advertise(&self, message: &mut [u8]) {
        for (port, target) in &self.routes {
            let address = [b"127.0.0.1\0\0".as_slice(), &target.load(SeqCst).to_be_bytes()].concat();
            for at in memchr::memmem::find_iter(message, &address).collect::<Vec<_>>() {
                message[at + 11..at + 13].copy_from_slice(&port.to_be_bytes());
            }
        }
    }
}
