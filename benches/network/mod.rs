//! Puts Postgres on a second test host, which the readers reach over a network and through TLS.
//!
//! The test host is a network namespace, and the network is a veth pair. Creating them needs root. Without that right,
//! Postgres stays on loopback, and the results say so.

mod delay_line;

use std::process::Child;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};
use std::time::Duration;

use crate::rig::{Certificate, Postgres, command, run, wait_for};

const LOOPBACK_NOTICE: &str =
    "This user may not create network namespaces, so Postgres ran on loopback, with no added delay.";

static HOST: LazyLock<Option<TestHost>> = LazyLock::new(TestHost::create);
static HAS_USED_LOOPBACK: AtomicBool = AtomicBool::new(false);

struct TestHost {
    /// The namespace and its links last as long as this process, which ends with the benchmarks.
    holder: Child,
    /// The host's address on the veth pair.
    address: String,
}

/// The names and addresses of the two ends of a link.
struct Link {
    our_device: String,
    host_device: String,
    our_address: String,
    host_address: String,
}

impl Link {
    /// The addresses come from 198.18.0.0/15, which is reserved for benchmarks.
    fn next() -> Link {
        static NEXT: AtomicU8 = AtomicU8::new(0);
        let number = NEXT.fetch_add(1, SeqCst);
        let pid = std::process::id();
        Link {
            our_device: format!("of{pid}a{number}"),
            host_device: format!("of{pid}b{number}"),
            our_address: format!("198.19.{}.{}", pid % 256, 4 * number + 1),
            host_address: format!("198.19.{}.{}", pid % 256, 4 * number + 2),
        }
    }
}

impl TestHost {
    fn create() -> Option<TestHost> {
        if !command("unshare").args(["--net", "true"]).output().is_ok_and(|output| output.status.success()) {
            eprintln!("{LOOPBACK_NOTICE}");
            return None;
        }
        let holder = command("unshare").args(["--net", "sleep", "infinity"]).spawn().unwrap();
        let namespace_of = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/net")).unwrap();
        wait_for("the test host", || namespace_of(&holder.id().to_string()) != namespace_of("self"));
        let link = Link::next();
        run_words(&format!("ip link add {} type veth peer name {}", link.our_device, link.host_device));
        let host = TestHost { holder, address: link.host_address.clone() };
        // Postgres 14 sends its statistics to itself over loopback.
        run_words(&format!("{} ip link set lo up", host.launcher()));
        host.attach(&link);
        Some(host)
    }

    /// The start of a command line that runs a program on this host.
    fn launcher(&self) -> String {
        format!("nsenter --net --target {}", self.holder.id())
    }

    /// Moves one end of `link` to this host, and brings both ends up.
    fn attach(&self, link: &Link) {
        run_words(&format!("ip link set {} netns {}", link.host_device, self.holder.id()));
        for (launcher, device, address) in [
            (String::new(), &link.our_device, &link.our_address),
            (self.launcher(), &link.host_device, &link.host_address),
        ] {
            run_words(&format!("{launcher} ip address add {address}/30 dev {device}"));
            run_words(&format!("{launcher} ip link set {device} txqueuelen 10000 up"));
        }
    }
}

fn run_words(line: &str) {
    let words: Vec<_> = line.split_whitespace().collect();
    run(command(words[0]).args(&words[1..]));
}

/// Returns a notice if a Postgres had to stay on loopback since the last call.
pub fn take_notice() -> Option<&'static str> {
    HAS_USED_LOOPBACK.swap(false, SeqCst).then_some(LOOPBACK_NOTICE)
}

/// Restarts `pg` on the test host, with TLS.
pub fn move_to_test_host(pg: &mut Postgres) {
    pg.stop();
    let certificate = Certificate::self_signed("postgres", &[]);
    pg.write("server.crt", &certificate.pem);
    pg.write("server.key", certificate.key_pem(None));
    pg.configure(&["ssl = on"]);
    if let Some(host) = &*HOST {
        pg.configure(&["listen_addresses = '*'"]);
        pg.write("pg_hba.conf", "host all all samenet trust\n");
        pg.address = host.address.clone();
        pg.launcher = host.launcher().split(' ').map(String::from).collect();
    } else {
        HAS_USED_LOOPBACK.store(true, SeqCst);
    }
    pg.start();
}

/// Adds a link with this round-trip time to the test host, and returns the host's address on it.
pub fn delayed_address(round_trip: Duration) -> String {
    let Some(host) = &*HOST else { return "127.0.0.1".into() };
    let link = Link::next();
    delay_line::connect(&link.our_device, &link.host_device, round_trip / 2);
    host.attach(&link);
    link.host_address
}

/// A URL for the server `pg` at `address`, which requires TLS.
pub fn tls_url(pg: &Postgres, address: &str) -> String {
    format!("postgres://postgres@{address}:{}/{}?sslmode=require", pg.port, pg.database)
}
