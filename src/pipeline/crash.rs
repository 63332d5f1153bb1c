//! The named steps of the protocol, at which tests kill or freeze the process.
//!
//! In a debug build, `OUTFALL_CRASH_AT=step` or `step:n` sends SIGKILL the first or n-th time that
//! the step is passed, and `OUTFALL_FREEZE_AT` sends SIGSTOP. A release build has none of this.

#[cfg(not(debug_assertions))]
#[inline]
pub fn step(_: &str) {}

#[cfg(debug_assertions)]
pub fn step(name: &str) {
    use std::sync::LazyLock;
    use std::sync::atomic::{AtomicI64, Ordering};

    static TRAPS: LazyLock<Vec<(String, AtomicI64, i32)>> = LazyLock::new(|| {
        let trap = |(variable, signal)| {
            let text = std::env::var(variable).ok()?;
            let (name, count) = text.split_once(':').unwrap_or((&text, "1"));
            Some((name.to_owned(), AtomicI64::new(count.parse().ok()?), signal))
        };
        [("OUTFALL_CRASH_AT", libc::SIGKILL), ("OUTFALL_FREEZE_AT", libc::SIGSTOP)]
            .into_iter()
            .filter_map(trap)
            .collect()
    });
    for (wanted, left, signal) in &*TRAPS {
        if wanted == name && left.fetch_sub(1, Ordering::SeqCst) == 1 {
            // SAFETY: raising a signal touches no memory.
            unsafe { libc::raise(*signal) };
        }
    }
}
