//! Crash points: named places in the protocol at which tests kill or freeze the process.
//!
//! With the Cargo feature `crash-points`, `OUTFALL_CRASH_AT=name` sends the process SIGKILL when it first reaches
//! that point, and `OUTFALL_CRASH_AT=name:3` when it reaches it for the third time. `OUTFALL_FREEZE_AT` sends SIGSTOP
//! in the same way. Tests always have the feature. A build for users has none of this code.

#[cfg(not(feature = "crash-points"))]
#[inline]
pub fn crash_point(_: &str) {}

#[cfg(feature = "crash-points")]
pub fn crash_point(name: &str) {
    use std::sync::LazyLock;
    use std::sync::atomic::{AtomicI64, Ordering};

    use rustix::process::{Pid, Signal, getpid, kill_process};

    struct Trap {
        name: String,
        /// How many more times the point must be reached before the signal is sent.
        countdown: AtomicI64,
        signal: Signal,
    }

    fn read_trap(variable: &str, signal: Signal) -> Option<Trap> {
        let text = std::env::var(variable).ok()?;
        let (name, count) = text.split_once(':').unwrap_or((&text, "1"));
        Some(Trap { name: name.to_owned(), countdown: AtomicI64::new(count.parse().ok()?), signal })
    }

    static TRAPS: LazyLock<[Option<Trap>; 2]> = LazyLock::new(|| {
        [read_trap("OUTFALL_CRASH_AT", Signal::KILL), read_trap("OUTFALL_FREEZE_AT", Signal::STOP)]
    });
    for trap in TRAPS.iter().flatten() {
        if trap.name == name && trap.countdown.fetch_sub(1, Ordering::SeqCst) == 1 {
            // Linux hands a signal that is addressed to a thread's id to that thread. If another thread got
            // the SIGSTOP, this one would continue past the point for a moment.
            let thread_path = std::fs::read_link("/proc/thread-self").unwrap_or_default();
            let thread_id = thread_path.file_name().and_then(|id| Pid::from_raw(id.to_str()?.parse().ok()?));
            let _ = kill_process(thread_id.unwrap_or_else(getpid), trap.signal);
        }
    }
}
