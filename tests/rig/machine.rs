//! Folders, ports, child processes and waiting.

use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// For a JVM that is not measured. `scripts/servers` has the same.
pub const QUICK_START: &str =
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote";

/// Every child joins the group of a shell that waits on a pipe from this process. However this
/// process ends, the shell then ends them and removes their files.
static REAPER: LazyLock<(PathBuf, Child)> = LazyLock::new(|| {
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
    (root, shell.spawn().unwrap())
});

pub fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.process_group(REAPER.1.id() as i32).stdin(Stdio::null());
    command
}

pub fn servers() -> Command {
    command(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/servers"))
}

/// Runs a command that must succeed, and returns what it printed.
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

pub fn new_folder(kind: &str) -> PathBuf {
    static NEXT: AtomicU32 = AtomicU32::new(100);
    let folder = REAPER.0.join(format!("{kind}{}", NEXT.fetch_add(1, SeqCst)));
    std::fs::create_dir(&folder).unwrap();
    std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)).unwrap();
    folder
}

/// Replaces the file in one step. It belongs to the owner of its folder. Returns its path.
pub fn write_private(path: &Path, content: &[u8]) -> String {
    let (folder, draft) = (path.parent().unwrap(), path.with_extension("draft"));
    std::fs::write(&draft, content).unwrap();
    std::fs::set_permissions(&draft, PermissionsExt::from_mode(0o600)).unwrap();
    std::os::unix::fs::chown(&draft, Some(folder.metadata().unwrap().uid()), None).unwrap();
    std::fs::rename(draft, path).unwrap();
    path.to_str().unwrap().to_owned()
}

/// Below 32768, where the kernel gives no port to an outgoing connection.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let next = || 10_000 + ((std::process::id() % 10 * 2200 + NEXT.fetch_add(1, SeqCst)) % 22_000) as u16;
    std::iter::repeat_with(next).find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

#[track_caller]
pub fn wait_for(what: &str, condition: impl FnMut() -> bool) {
    wait_within(
        Duration::from_secs(std::env::var("RIG_PATIENCE").map_or(120, |seconds| seconds.parse().unwrap())),
        what,
        condition,
    );
}

#[track_caller]
pub fn wait_within(limit: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    loop {
        let asked = Instant::now();
        if condition() {
            return;
        }
        assert!(began.elapsed() < limit, "waited {limit:?} in vain for {what}");
        // A costly condition is asked less often, so that it leaves the cores to what it waits for.
        let pause = (began.elapsed() / 20).clamp(Duration::from_millis(2), Duration::from_millis(200));
        std::thread::sleep(pause.max(2 * asked.elapsed()).min(Duration::from_millis(500)));
    }
}
