//! How the process starts and ends, where librdkafka needs something unusual.

/// Turns off glibc's fast bins. Call this first in `main`: it does nothing once a second thread exists.
///
/// librdkafka makes seven small allocations for each record, and frees them on another thread. With fast
/// bins, that costs a fifth more CPU. Other allocators give the same gain, but use 25 MB more memory.
pub fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    if std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1) {
        // SAFETY: this is the only thread, so nothing allocates while the setting changes.
        unsafe { libc::mallopt(libc::M_MXFAST, 0) };
    }
}

/// Ends the process without running exit handlers. The caller must have flushed its output.
///
/// OpenSSL's exit handler frees memory that a Kafka client may still use while it closes on another thread.
pub fn exit_immediately(status: u8) -> ! {
    // SAFETY: `_exit` has no preconditions, and runs no more code in this process.
    unsafe { libc::_exit(status.into()) }
}
