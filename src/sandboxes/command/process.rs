//! Starts and stops the commands of `sandbox exec` and `sandbox test`.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use rustix::process::{Pid, Signal, kill_process, kill_process_group, test_kill_process_group};
use tokio::process::{Child, Command};

/// How long a command gets between SIGTERM and SIGKILL.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a consumer gets to exit by itself, before SIGTERM.
const OWN_EXIT_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct Process {
    child: Child,
    /// The process group that the command leads, if it has one of its own.
    group: Option<Pid>,
}

impl Process {
    /// Starts a command that shares our terminal, and so gets its Ctrl-C.
    pub fn start(command: &mut Command) -> Result<Process, Fault> {
        let child = command.spawn().map_err(|error| {
            let program = quoted(command.as_std().get_program().as_encoded_bytes());
            Fault::new(
                Code::File,
                format!("could not run {program}: {error}"),
                "Correct the command after --.",
            )
        })?;
        Ok(Process { child, group: None })
    }

    /// Starts a command in a process group of its own, so that [`Process::stop`] also stops what a shell has started.
    pub fn start_as_group(command: &mut Command) -> Result<Process, Fault> {
        let mut process = Process::start(command.process_group(0).stdin(std::process::Stdio::null()))?;
        process.group = process.pid();
        Ok(process)
    }

    /// `None` once the process has been waited for, because another process may then have its id.
    fn pid(&self) -> Option<Pid> {
        self.child.id().and_then(|id| Pid::from_raw(id as i32))
    }

    /// Waits for the command to exit, and returns the status that a shell would report.
    pub async fn wait(&mut self) -> u8 {
        self.child.wait().await.map_or(1, shell_status)
    }

    /// The command's status, if it has exited.
    pub fn status(&mut self) -> Option<u8> {
        self.child.try_wait().ok().flatten().map(shell_status)
    }

    /// Stops a consumer whose sandbox has ended. A kit notices that by itself and leaves its group, so it gets a moment
    /// to do so. A consumer that a signal kills stays in the group until its session times out.
    pub async fn stop_consumer(&mut self) {
        let _ = tokio::time::timeout(OWN_EXIT_TIMEOUT, self.wait()).await;
        self.stop().await;
    }

    /// Stops the command, if it is still running.
    pub async fn stop(&mut self) {
        self.signal(Signal::TERM);
        let deadline = Instant::now() + STOP_TIMEOUT;
        while self.is_running() && Instant::now() < deadline {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        self.signal(Signal::KILL);
        self.wait().await;
    }

    fn is_running(&mut self) -> bool {
        self.status().is_none() || self.group.is_some_and(|group| test_kill_process_group(group).is_ok())
    }

    fn signal(&self, signal: Signal) {
        // These calls fail only if the processes are already gone.
        if let Some(group) = self.group {
            let _ = kill_process_group(group, signal);
        } else if let Some(pid) = self.pid() {
            let _ = kill_process(pid, signal);
        }
    }
}

/// The exit code, or 128 plus the number of the signal.
fn shell_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
