//! The real binary as a child process.

use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use super::machine::{command, new_folder, signal, wait_for, wait_within};

/// Every secret that a test makes holds this. Every output, log and reply is searched for it.
pub const MARKER: &str = "s3cr3tMARK";

/// Also for the start of an MSK token, which is in base64, for an RDS token, and for a private key.
#[track_caller]
fn assert_no_secret(text: &str) {
    for sign in [MARKER, "aHR0cHM6Ly9rYWZrYS5", "X-Amz-Signature", "PRIVATE KEY--"] {
        let line = text.lines().find(|line| line.contains(sign));
        assert!(line.is_none(), "a secret is shown in {line:?}");
    }
}

/// With none of this process's variables, so that no `PG*` or `OUTFALL_*` leaks in.
/// `RIG_BINARY` names another build to test, for example to see a new test fail on the last release.
pub fn outfall() -> Command {
    let binary = std::env::var("RIG_BINARY").unwrap_or_else(|_| env!("CARGO_BIN_EXE_outfall").into());
    outfall_at(&binary)
}

pub fn outfall_at(binary: &str) -> Command {
    let mut command = command(binary);
    command.env_clear().env("OUTFALL_LISTEN", "off").env("AWS_EC2_METADATA_DISABLED", "true");
    command.envs(std::env::var("RIG_LOG_LEVEL").map(|level| ("OUTFALL_LOG_LEVEL", level)));
    command
}

pub struct Bridge {
    process: Child,
    folder: PathBuf,
    pub listen: String,
}

pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Bridge {
    pub fn spawn(command: &mut Command) -> Bridge {
        let folder = new_folder("bridge");
        let [stdout, stderr] =
            ["stdout", "stderr"].map(|name| std::fs::File::create(folder.join(name)).unwrap());
        Bridge {
            process: command.stdout(stdout).stderr(stderr).spawn().unwrap(),
            folder,
            listen: String::new(),
        }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.folder.join("stderr")).unwrap()
    }

    pub fn stdout(&self) -> String {
        std::fs::read_to_string(self.folder.join("stdout")).unwrap()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_for(&format!("the log to say {text:?}"), || self.log().contains(text));
    }

    /// The status code and the body.
    pub fn get(&self, path: &str) -> Option<(u16, String)> {
        self.send(&format!("GET {path} HTTP/1.0\r\n\r\n"))
    }

    pub fn send(&self, request: &str) -> Option<(u16, String)> {
        let socket = std::net::TcpStream::connect(&self.listen).ok()?;
        socket.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
        Bridge::exchange(socket, request)
    }

    pub fn exchange(mut stream: impl Read + Write, request: &str) -> Option<(u16, String)> {
        // A listener that refuses a request does not read the rest of it.
        let mut answer = Vec::new();
        let _ = (stream.write_all(request.as_bytes()), stream.read_to_end(&mut answer));
        let answer = String::from_utf8_lossy(&answer);
        assert_no_secret(&answer);
        Some((answer.get(9..12)?.parse().ok()?, answer.split_once("\r\n\r\n")?.1.to_owned()))
    }

    /// The first sample of the metric that has `label` among its labels.
    pub fn metric(&self, name: &str, label: &str) -> Option<f64> {
        let (_, text) = self.get("/metrics")?;
        text.lines()
            .find(|line| line.starts_with(&format!("{name}{{")) && line.contains(label))?
            .rsplit(' ')
            .next()?
            .parse()
            .ok()
    }

    pub fn is_in_state(&self, state: &str) -> bool {
        self.metric("outfall_connector_state", &format!("state=\"{state}\"")) == Some(1.0)
    }

    #[track_caller]
    pub fn wait_for_state(&self, state: &str) {
        wait_for(&format!("the state {state}"), || self.is_in_state(state));
    }

    pub fn published(&self) -> u64 {
        self.metric("outfall_events_published_total", "").unwrap_or(0.0) as u64
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn signal(&self, which: i32) {
        signal(self.process.id(), which);
    }

    /// A line of `/proc/PID/status`.
    fn figure(&self, name: &str) -> String {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap_or_default();
        status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.split_whitespace().next())
            .unwrap_or_default()
            .to_owned()
    }

    pub fn wait_until_frozen(&self) {
        wait_for("the bridge to freeze", || self.figure("State:") == "T");
    }

    /// The most that has ever been resident, in millions of bytes. Zero once it has exited.
    pub fn peak_memory_mb(&self) -> f64 {
        self.figure("VmHWM:").parse::<f64>().unwrap_or(0.0) * 1024.0 / 1e6
    }

    pub fn has_exited(&mut self) -> bool {
        self.process.try_wait().unwrap().is_some()
    }

    pub fn terminate(self) -> Finished {
        self.signal(libc::SIGTERM);
        self.finish()
    }

    #[track_caller]
    pub fn finish(mut self) -> Finished {
        wait_within(
            Duration::from_secs(if cfg!(debug_assertions) { 150 } else { 900 }),
            "outfall to exit",
            || self.has_exited(),
        );
        let finished =
            Finished { status: self.process.wait().unwrap(), stdout: self.stdout(), stderr: self.log() };
        assert!(!finished.stderr.contains("panicked"), "outfall panicked");
        finished
    }
}

/// Dropping a bridge is `kill -9`.
impl Drop for Bridge {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- the end of outfall's log\n{}", lines[lines.len().saturating_sub(40)..].join("\n"));
        } else {
            assert_no_secret(&(self.log() + &self.stdout()));
        }
    }
}

impl Finished {
    pub fn output(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Finished {
        assert_eq!(self.status.code(), Some(code), "{}", self.output());
        self
    }

    #[track_caller]
    pub fn succeeds(self) -> Finished {
        self.exits(0)
    }

    #[track_caller]
    pub fn was_killed(self) {
        assert_eq!(self.status.signal(), Some(libc::SIGKILL), "{}", self.output());
    }

    #[track_caller]
    pub fn says(self, words: &[&str]) -> Finished {
        for word in words {
            assert!(self.output().contains(word), "{word:?} is not in:\n{}", self.output());
        }
        self
    }

    #[track_caller]
    pub fn never_says(self, word: &str) -> Finished {
        assert!(!self.output().contains(word), "{word:?} is in:\n{}", self.output());
        self
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}
