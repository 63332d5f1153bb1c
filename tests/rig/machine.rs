//! Temporary folders, free ports, child processes, and waiting for a condition.

use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// JVM flags that trade peak speed for a fast start, so they do not suit benchmarks. `scripts/servers` uses the
/// same flags.
pub const QUICK_START: &str =
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote";

/// A shell that cleans up after the test process, even if that process is killed.
///
/// The shell blocks on a pipe from the test process. When the pipe closes, the shell kills its own process group,
/// which every child joins, and removes `root`.
struct Reaper {
    /// The parent of every temporary folder.
    root: PathBuf,
    shell: Child,
}

static REAPER: LazyLock<Reaper> = LazyLock::new(|| {
    let root = tempfile::Builder::new().prefix("outfall-rig.").tempdir().unwrap().keep();
    std::fs::set_permissions(&root, PermissionsExt::from_mode(0o755)).unwrap();
    let script = r#"trap '' TERM HUP; read -r _; kill -TERM 0; kill -CONT 0; sleep 2; rm -rf "$0" || rm -rf "$0"; kill -KILL 0"#;
    let mut shell = Command::new("sh");
    shell
        .args(["-c", script])
        .arg(&root)
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    Reaper { root, shell: shell.spawn().unwrap() }
});

/// Like `Command::new`, but the child is killed when the test process ends.
pub fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.process_group(REAPER.shell.id() as i32).stdin(Stdio::null());
    command
}

/// A command that runs `scripts/servers`, which fetches and starts the servers.
pub fn servers() -> Command {
    command(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/servers"))
}

/// Runs a command, asserts that it succeeds, and returns its trimmed stdout.
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{command:?}: {stdout}{}", String::from_utf8_lossy(&output.stderr));
    stdout.trim().to_owned()
}

pub fn signal(pid: u32, signal: i32) {
    // SAFETY: sending a signal touches no memory.
    unsafe { libc::kill(pid as i32, signal) };
}

/// Creates a folder with a unique name, such as `pg104`. It is removed when the test process ends.
pub fn new_folder(kind: &str) -> PathBuf {
    static NEXT: AtomicU32 = AtomicU32::new(100);
    let folder = REAPER.root.join(format!("{kind}{}", NEXT.fetch_add(1, SeqCst)));
    std::fs::create_dir(&folder).unwrap();
    std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)).unwrap();
    folder
}

/// Atomically writes a file with mode 0600, and returns its path. The file gets the owner of its folder, because
/// Postgres runs as another user when the tests run as root.
pub fn write_private(path: &Path, content: &[u8]) -> String {
    let folder = path.parent().unwrap();
    let draft = path.with_extension("draft");
    std::fs::write(&draft, content).unwrap();
    std::fs::set_permissions(&draft, PermissionsExt::from_mode(0o600)).unwrap();
    std::os::unix::fs::chown(&draft, Some(folder.metadata().unwrap().uid()), None).unwrap();
    std::fs::rename(draft, path).unwrap();
    path.to_str().unwrap().to_owned()
}

/// Returns an unused port. It is below 32768, so that the kernel does not give it to an outgoing connection.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    // Test processes that run at the same time usually start in different tenths of the range.
    let start = std::process::id() % 10 * 2200;
    let next = || 10_000 + ((start + NEXT.fetch_add(1, SeqCst)) % 22_000) as u16;
    std::iter::repeat_with(next).find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

/// Polls until `condition` is true, and panics after two minutes, or after `RIG_PATIENCE` seconds if that is set.
///
/// `what` completes the sentence "waiting for ...", as in "the slot to be free".
#[track_caller]
pub fn wait_for(what: &str, condition: impl FnMut() -> bool) {
    let seconds = std::env::var("RIG_PATIENCE").map_or(120, |seconds| seconds.parse().unwrap());
    wait_within(Duration::from_secs(seconds), what, condition);
}

/// Like [`wait_for`], with the given time limit.
#[track_caller]
pub fn wait_within(limit: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    loop {
        let check_started = Instant::now();
        if condition() {
            return;
        }
        assert!(started.elapsed() < limit, "timed out after {limit:?} waiting for {what}");
        // Poll less often as time passes, and if the check is slow, to leave the CPU to the processes under test.
        let pause = (started.elapsed() / 20).clamp(Duration::from_millis(2), Duration::from_millis(200));
        std::thread::sleep(pause.max(2 * check_started.elapsed()).min(Duration::from_millis(500)));
    }
}
