//! Runs the real `outfall` binary as a child process, and checks its exit status and output.

use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use super::machine::{command, new_folder, signal, wait_for, wait_within};

/// Every secret that a test creates contains this text. The rig fails a test if the text appears in the output of a
/// [`Bridge`], or in an HTTP response that a [`Bridge`] method receives.
pub const SECRET_MARKER: &str = "s3cr3tMARK";

/// Looks for the secret marker, the base64 starts of an MSK token and of a JWT, the signature of an RDS token, and a
/// private key.
#[track_caller]
fn assert_no_secret(text: &str) {
    for telltale in [SECRET_MARKER, "aHR0cHM6Ly9rYWZrYS5", "eyJhbGciOi", "X-Amz-Signature", "PRIVATE KEY--"] {
        let line = text.lines().find(|line| line.contains(telltale));
        assert!(line.is_none(), "a secret is shown in {line:?}");
    }
}

/// An `outfall` command with no arguments. It inherits no environment variables, so that the developer's `PG*` and
/// `OUTFALL_*` settings cannot affect a test.
///
/// `RIG_BINARY` selects another build, for example to confirm that a new test fails on the last release.
pub fn outfall() -> Command {
    let binary = std::env::var("RIG_BINARY").unwrap_or_else(|_| env!("CARGO_BIN_EXE_outfall").into());
    outfall_at(&binary)
}

/// Like [`outfall`], for the binary at this path.
pub fn outfall_at(binary: &str) -> Command {
    let mut command = command(binary);
    command.env_clear().env("OUTFALL_LISTEN", "off").env("AWS_EC2_METADATA_DISABLED", "true");
    command.envs(std::env::var("RIG_LOG_LEVEL").map(|level| ("OUTFALL_LOG_LEVEL", level)));
    command
}

/// A running child process whose output goes to files. It is usually Outfall, but can be any program.
pub struct Bridge {
    process: Child,
    /// Holds the files `stdout` and `stderr`.
    folder: PathBuf,
    /// The address of the process's HTTP listener, or empty if it has none.
    pub listen: String,
}

/// A process that has exited. Its assertions can be chained: `.exits(1).says(&["slot-lost"])`.
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Bridge {
    pub fn spawn(command: &mut Command) -> Bridge {
        let folder = new_folder("bridge");
        let stdout = std::fs::File::create(folder.join("stdout")).unwrap();
        let stderr = std::fs::File::create(folder.join("stderr")).unwrap();
        Bridge {
            process: command.stdout(stdout).stderr(stderr).spawn().unwrap(),
            folder,
            listen: String::new(),
        }
    }

    /// What the process has written to stderr so far.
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

    /// Sends a GET request to the listener. Returns the status code and the body, or `None` if there is no
    /// response.
    pub fn get(&self, path: &str) -> Option<(u16, String)> {
        self.send(&format!("GET {path} HTTP/1.0\r\n\r\n"))
    }

    /// Like [`Bridge::get`], for a raw HTTP request.
    pub fn send(&self, request: &str) -> Option<(u16, String)> {
        let socket = std::net::TcpStream::connect(&self.listen).ok()?;
        socket.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
        Bridge::exchange(socket, request)
    }

    /// Like [`Bridge::send`], over a connection that the caller has opened.
    pub fn exchange(mut stream: impl Read + Write, request: &str) -> Option<(u16, String)> {
        let mut response = Vec::new();
        // Errors are ignored, because a listener that refuses a request answers without reading all of it.
        let _ = stream.write_all(request.as_bytes());
        let _ = stream.read_to_end(&mut response);
        let response = String::from_utf8_lossy(&response);
        assert_no_secret(&response);
        // The status code follows "HTTP/1.1 ".
        let status = response.get(9..12)?.parse().ok()?;
        let (_headers, body) = response.split_once("\r\n\r\n")?;
        Some((status, body.to_owned()))
    }

    /// The value of the first sample of the metric whose line contains `label`. An empty `label` matches any.
    pub fn metric(&self, name: &str, label: &str) -> Option<f64> {
        let (_, text) = self.get("/metrics")?;
        let prefix = format!("{name}{{");
        let sample = text.lines().find(|line| line.starts_with(&prefix) && line.contains(label))?;
        sample.rsplit(' ').next()?.parse().ok()
    }

    pub fn is_in_state(&self, state: &str) -> bool {
        self.metric("outfall_connector_state", &format!("state=\"{state}\"")) == Some(1.0)
    }

    #[track_caller]
    pub fn wait_for_state(&self, state: &str) {
        wait_for(&format!("the state {state}"), || self.is_in_state(state));
    }

    /// The number of events that this process has published, or zero if its listener does not answer.
    pub fn published(&self) -> u64 {
        self.metric("outfall_events_published_total", "").unwrap_or(0.0) as u64
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn signal(&self, number: i32) {
        signal(self.process.id(), number);
    }

    /// The value of a field in `/proc/PID/status`, or empty if it is missing.
    fn proc_status_field(&self, name: &str) -> String {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap_or_default();
        status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.split_whitespace().next())
            .unwrap_or_default()
            .to_owned()
    }

    /// Waits until SIGSTOP has stopped the process.
    pub fn wait_until_frozen(&self) {
        wait_for("the bridge to freeze", || self.proc_status_field("State:") == "T");
    }

    /// The peak resident memory, in millions of bytes. It is zero once the process has exited.
    pub fn peak_memory_mb(&self) -> f64 {
        self.proc_status_field("VmHWM:").parse::<f64>().unwrap_or(0.0) * 1024.0 / 1e6
    }

    pub fn has_exited(&mut self) -> bool {
        self.process.try_wait().unwrap().is_some()
    }

    /// Sends SIGTERM, and waits for the process to exit.
    pub fn terminate(self) -> Finished {
        self.signal(libc::SIGTERM);
        self.finish()
    }

    /// Waits for the process to exit by itself, and asserts that it did not panic.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        let timeout = Duration::from_secs(if cfg!(debug_assertions) { 150 } else { 900 });
        wait_within(timeout, "outfall to exit", || self.has_exited());
        let finished =
            Finished { status: self.process.wait().unwrap(), stdout: self.stdout(), stderr: self.log() };
        assert!(!finished.stderr.contains("panicked"), "outfall panicked");
        finished
    }
}

/// Kills the process with SIGKILL. Prints the end of its log if the test is failing, and otherwise checks that it
/// printed no secret.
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
    /// Stdout, followed by stderr.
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

    /// Asserts that each of `words` appears in stdout or stderr.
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

    /// Parses stdout as JSON.
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}
