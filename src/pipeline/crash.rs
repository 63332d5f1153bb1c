//! The named steps of the protocol, at which tests kill or freeze the process.
//!
//! With the Cargo feature `crash-points`, `OUTFALL_CRASH_AT=step` sends the process SIGKILL when it first passes
//! that step, and `OUTFALL_CRASH_AT=step:3` when it passes it for the third time. `OUTFALL_FREEZE_AT` sends SIGSTOP
//! in the same way. Tests always have the feature. A build for users has none of this code.

#[cfg(not(feature = "crash-points"))]
#[inline]
pub fn step(_: &str) {}

#[cfg(feature = "crash-points")]
pub fn step(name: &str) {
    use std::sync::LazyLock;
    use std::sync::atomic::{AtomicI64, Ordering};

    use rustix::process::{Pid, Signal, getpid, kill_process};

    static TRAPS: LazyLock<Vec<(String, AtomicI64, Signal)>> = LazyLock::new(|| {
        let trap = |(variable, signal)| {
            let text = std::env::var(variable).ok()?;
            let (name, count) = text.split_once(':').unwrap_or((&text, "1"));
            Some((name.to_owned(), AtomicI64::new(count.parse().ok()?), signal))
        };
        [("OUTFALL_CRASH_AT", Signal::KILL), ("OUTFALL_FREEZE_AT", Signal::STOP)]
            .into_iter()
            .filter_map(trap)
            .collect()
    });
    for (wanted, left, signal) in &*TRAPS {
        if wanted == name && left.fetch_sub(1, Ordering::SeqCst) == 1 {
            // Linux hands a signal that is addressed to a thread's id to that thread. If another thread got
            // the SIGSTOP, this one would run on past the step for a moment.
            let thread_path = std::fs::read_link("/proc/thread-self").unwrap_or_default();
            let thread_id = thread_path.file_name().and_then(|id| Pid::from_raw(id.to_str()?.parse().ok()?));
            let _ = kill_process(thread_id.unwrap_or_else(getpid), *signal);
        }
    }
}
